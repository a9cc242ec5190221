import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests, and the programs that they start, keep converted models out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSR_CACHE", str(tmp_path_factory.mktemp("msr-cache")))
        yield
