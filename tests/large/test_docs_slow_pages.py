"""The examples of the pages that load models or start servers many times."""

import pytest
from manual import exempt, reader


@pytest.mark.parametrize("page", exempt.SLOW_PAGES)
def test_a_pages_examples_run(page, tmp_path):
    examples = reader.to_run(page)
    assert examples
    reader.follow(examples, tmp_path)
