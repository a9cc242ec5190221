import numpy as np
import pytest
import torch

import msr_kernels
from msr_kernels import _linear

WEIGHT, X = torch.randn(2, 45, 70, generator=torch.Generator().manual_seed(0))


def parts():
    return {
        "int8": msr_kernels.linear(WEIGHT, X[:, 0]),
        "int4": msr_kernels.linear(WEIGHT, precision="int4"),
        "norm": WEIGHT[:3].T.bfloat16(),
        "gain": torch.tensor(2.5),
        "table": WEIGHT.half().numpy()[:, ::2],
    }


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("MSR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "weights").write_text("a")

    def load(version=1, make=parts):
        made = []
        found = msr_kernels.converted(
            tmp_path, [tmp_path / "weights"], "parts", version, lambda: made.append(1) or make()
        )
        return found, bool(made)

    return load


def assert_whole(found):
    wanted = parts()
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name](X), wanted[name](X)) for name in ("int8", "int4"))
    assert all(torch.equal(found[name], wanted[name]) for name in ("norm", "gain"))
    np.testing.assert_array_equal(found["table"], wanted["table"], strict=True)


def test_a_second_load_makes_nothing_and_gives_the_same(load):
    (first, made_first), (second, made_second) = load(), load()
    assert (made_first, made_second) == (True, False)
    assert_whole(first)
    assert_whole(second)
    second["norm"].zero_()
    assert not second["table"].flags.writeable
    assert_whole(load()[0])


def test_a_changed_file_or_version_is_converted_again(load, tmp_path):
    load()
    (tmp_path / "weights").write_text("bc")
    assert [load()[1], load()[1], load(version=2)[1]] == [True, False, True]


def test_it_works_with_the_cache_off_and_without_the_c_code(load, monkeypatch):
    monkeypatch.setenv("MSR_CACHE", "off")
    assert_whole(load()[0])
    monkeypatch.setattr(_linear, "is_built", lambda: False)
    assert_whole(load()[0])


@pytest.mark.parametrize("part", ["text", msr_kernels.linear(WEIGHT, precision="fp32"), np.array(["a"])])
def test_what_cannot_be_kept_is_named(load, part):
    with pytest.raises(TypeError, match=r"odd is a .* cannot be kept"):
        load(make=lambda: {"odd": part})
