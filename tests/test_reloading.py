"""`msr.reloading`. The server's tests reload files of stages, and their weights."""

import gc
import sys
import weakref

import pytest

import msr_framework as msr

STEPS = """
import msr_framework as msr
from .words import WORD

CALLS = []

@msr.stage
def say(text: str) -> str:
    CALLS.append(text)
    return f"{WORD} {len(CALLS)}"
"""


@pytest.fixture
def words(tmp_path, monkeypatch):
    """A module of the package whose function the topology names."""
    (package := tmp_path / "reloaded_package").mkdir()
    for name, text in {"__init__": "", "steps": STEPS, "words": "WORD = 'a'"}.items():
        (package / f"{name}.py").write_text(text)
    lines = ["schema_version = 1", "terminals.text = 'say:text'", "stages.say.inputs.text = 'request:text'"]
    (tmp_path / "topology.toml").write_text(
        "\n".join([*lines, "stages.say.runner = 'reloaded_package.steps:say'"])
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return package / "words.py"


def test_a_named_module_is_imported_anew_only_after_an_edit_that_loads(words, tmp_path):
    def reload():
        with msr.reloading(msr.SharedResources()) as shared, msr.Engine.load(tmp_path, shared) as engine:
            return engine.generate(text="").text

    assert (reload(), reload()) == ("a 1", "a 2")
    words.write_text("WORD = 'b'")
    assert reload() == "b 1"
    working = sys.modules["reloaded_package.words"]
    words.write_text("WORD = ")
    with pytest.raises(msr.TopologyError, match="SyntaxError"):
        reload()
    assert sys.modules["reloaded_package.words"] is working


def test_the_new_store_keeps_only_what_was_asked_for():
    shared = msr.SharedResources()
    kept, dropped = (weakref.ref(shared.get(key, set)) for key in ("kept", "dropped"))
    with msr.reloading(shared) as renewed:
        assert renewed.get("kept", set) is kept()
    assert shared.get("dropped", set) is dropped()
    del shared
    gc.collect()
    assert kept() is not None and dropped() is None
