"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import msr_framework as msr

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"(?:(?:Write|Replace) `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def small(text):
    return text.replace("whisper-base", "whisper-tiny").replace("SmolLM2-360M", "SmolLM2-135M")


def blocks(page, language):
    return [code for _, its, code in BLOCK.findall((DOCS / page).read_text("utf-8")) if its == language]


@pytest.fixture
def small_voice_chat(tmp_path):
    """A folder that the name `voice-chat` then means: the shipped topology, on the smaller models."""
    (tmp_path / "voice-chat").mkdir()
    (tmp_path / "voice-chat/topology.toml").write_text(
        small(msr.find_topology("voice-chat").read_text("utf-8"))
    )
    return tmp_path


@pytest.mark.parametrize(
    "page",
    ["embedding.md", "functions.md", "static-cohorts.md", "tools.md", "tutorial-model.md", "../README.md"],
)
def test_a_pages_python_runs_as_one_program(page, small_voice_chat):
    program = "\n".join(blocks(page, "python"))
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=small_voice_chat, capture_output=True, text=True
    )
    assert program and done.returncode == 0, done.stderr


def test_the_tutorial_goes_from_a_function_to_an_installed_plugin(small_voice_chat):
    folder, output = small_voice_chat, ""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(folder / "site")}
    for file, language, code in BLOCK.findall((DOCS / "tutorial.md").read_text("utf-8")):
        if file:
            assert (folder / file).exists() == file.startswith("msr-stats/")
            (folder / file).write_text(code)
        elif language == "sh":
            # Into a folder of the test's own, and with no package index.
            code = code.replace(
                "pip install -e", "pip install --no-index --no-deps --no-build-isolation -t site"
            )
            done = subprocess.run(
                ["sh", "-ec", code], cwd=folder, env=environment, capture_output=True, text=True
            )
            output += done.stdout + done.stderr
            assert done.returncode == 0, output
    assert output.count('stats: {"words": ') == 3 and 'stats: {"words": 3, "seconds": 1.5}' in output
    assert (folder / "hello.wav").exists()


def test_the_reference_topology_passes_the_checks(tmp_path):
    (tmp_path / "topology.toml").write_text(*blocks("topologies.md", "toml"))
    config = msr.MultiStageConfig.load(tmp_path)
    msr.MultiStageRuntime.check_loadable(config)
    assert list(config.stages) == ["llm", "sentences", "tts"]


@pytest.mark.parametrize(("page", "block"), [("../README.md", 1), ("functions.md", 0)])
def test_a_pages_topology_fits_its_function(page, block, tmp_path):
    (tmp_path / "steps.py").write_text(blocks(page, "python")[block])
    (tmp_path / "topology.toml").write_text(*blocks(page, "toml"))
    config = msr.MultiStageConfig.load(tmp_path)
    msr.MultiStageRuntime.check_loadable(config)
    assert any(stage.runner.startswith("steps.py:") for stage in config.stages.values())


def test_the_branching_page_shows_the_guard_that_ships():
    assert blocks("branching.md", "toml") == [(DOCS / "examples/guard/topology.toml").read_text("utf-8")]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    assert [name for name in msr.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_every_relative_link_leads_to_a_file():
    pages = [ROOT / "README.md", *DOCS.glob("*.md"), *ROOT.glob("plugins/*/README.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([^):#]+)[#)]", page.read_text("utf-8"))
    ]
    assert links and [(page, link) for page, link in links if not (page.parent / link).exists()] == []
