"""Two real stages that no one environment can hold. `make conflict` makes the second environment."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NEW, OLD = ROOT / ".venv/bin", ROOT / ".venv-conflict/bin"
PASSAGE = "Rome is the capital of Italy. The capital of France is Paris, and its largest port is Marseille."


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=HERE)


def msr(environment, verb, *options):
    return run(environment / "python", "-m", "msr_framework", verb, "topology.toml", *options)


def test_pip_finds_no_version_that_suits_both():
    [old] = tomli.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["conflict"]
    [new] = [
        line
        for line in importlib.metadata.requires("msr-transformers")
        if Requirement(line).name == Requirement(old).name
    ]
    result = run(sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", old, new)
    assert result.returncode and "ResolutionImpossible" in result.stderr


def test_the_old_environment_is_sound():
    assert run(OLD / "python", "-m", "pip", "check").returncode == 0


def test_the_reader_cannot_be_imported_in_the_new_environment():
    result = msr(NEW, "check", f"--set=lanes.old.python={NEW}/python")
    assert result.returncode == 2 and "cannot import name 'QuestionAnsweringPipeline'" in result.stderr


def test_the_recogniser_would_not_load_in_the_old_environment_even_if_it_were_forced_in():
    forced = """if True:
        import sys
        sys.path += sys.argv[1:]
        import msr_framework as msr, msr_transformers
        runners = msr.StageRegistry(msr_transformers.msr_runners())
        here = {"stages.hear.lane": "here", "lanes.here": {}}
        msr.Engine.load("topology.toml", runners=runners, overrides=here)
    """
    result = run(
        OLD / "python", "-c", forced, ROOT / "plugins/msr-transformers", ROOT / "plugins/msr-kernels"
    )
    assert "stage 'hear'" in result.stderr and "has no attribute 'set_tqdm_hook'" in result.stderr


@pytest.mark.parametrize("parent", [NEW, OLD], ids=["new", "old"])
def test_one_topology_runs_both_from_either_environment(parent):
    assert msr(parent, "check").returncode == 0
    result = msr(parent, "run", "--audio", ROOT / "docs/examples/question.ogg", "--text", PASSAGE, "--json")
    assert result.returncode == 0, result.stderr
    outputs = json.loads(result.stdout)["outputs"]
    assert "CAPITAL OF FRANCE" in outputs["question"] and outputs["answer"] == "Paris"
