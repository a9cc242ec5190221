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
BARE_IMPORT = "from bare_folder import words\nWORD = words.WORD"
LISTER = """
import os
import msr_framework as msr

@msr.stage
class say:
    def __init__(self, ctx: msr.StageContext) -> None:
        folder = ctx.fetch("*.md")
        self.names = ctx.shared.get(folder, lambda: sorted(os.listdir(folder)))

    def __call__(self, text: str) -> str:
        return " ".join(self.names)
"""
TOPOLOGY = """
schema_version = 1
terminals.text = "say:text"
stages.say.runner = "steps.py:say"
stages.say.inputs.text = "request:text"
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


def test_an_edit_is_seen_in_a_folder_with_no_init_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "bare_folder").mkdir()
    (tmp_path / "steps.py").write_text(STEPS.replace("from .words import WORD", BARE_IMPORT))
    (tmp_path / "topology.toml").write_text(TOPOLOGY)
    for word in "ab":
        (tmp_path / "bare_folder" / "words.py").write_text(f"WORD = {word!r}")
        with msr.reloading(msr.SharedResources()) as shared, msr.Engine.load(tmp_path, shared) as engine:
            assert engine.generate(text="").text == f"{word} 1"


def test_a_shared_thing_is_made_again_only_for_a_new_file_that_its_stage_asks_for(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (tmp_path / "steps.py").write_text(LISTER)
    (tmp_path / "topology.toml").write_text(TOPOLOGY + "stages.say.artifact = 'notes'")
    shared = msr.SharedResources()
    for added, seen in [("a.md", "a.md"), ("other.txt", "a.md"), ("b.md", "a.md b.md other.txt")]:
        (notes / added).touch()
        with msr.reloading(shared) as shared, msr.Engine.load(tmp_path, shared) as engine:
            assert engine.generate(text="").text == seen


def test_the_new_store_keeps_only_what_was_asked_for():
    shared = msr.SharedResources()
    kept, dropped = (weakref.ref(shared.get(key, set)) for key in ("kept", "dropped"))
    with msr.reloading(shared) as renewed:
        assert renewed.get("kept", set) is kept()
    assert shared.get("dropped", set) is dropped()
    del shared
    gc.collect()
    assert kept() is not None and dropped() is None
