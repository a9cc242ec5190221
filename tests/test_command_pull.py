"""`msr pull`, and loading from a hub that is slow, stalled or out of reach."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mock_hub import mock_hub
from toys import PATIENCE

from msr_framework._downloads import artifacts

pytestmark = pytest.mark.slow

PLUGIN = """
import attrs

@attrs.frozen
class Config:
    extras: dict[str, msr.Artifact] = attrs.Factory(dict)

class Reader(msr.IStage):
    def __init__(self, ctx):
        super().__init__(ctx)
        folder = ctx.fetch("config.txt")
        # As a model's config says which weights it has.
        ctx.fetch(name := (folder / "config.txt").read_text())
        files = [folder / name, *(ctx.fetch(artifact=extra) for extra in ctx.config.extras.values())]
        self.text = " ".join(file.read_text()[:10] for file in files)

    def step(self, seat):
        seat.emit("text", self.text)
        return msr.Step.DONE

def too_large(ctx):
    raise MemoryError

@msr.stage
def late(prompt: str, ctx: msr.StageContext) -> str:
    return (ctx.fetch("a.txt") / "a.txt").read_text()

@msr.hookimpl
def msr_runners():
    shape = {"inputs": {"prompt": msr.Input("text")}, "ports": {"text": msr.Port("text")}}
    return [
        msr.Runner("reader", build=Reader, config=Config, **shape),
        msr.Runner("giant", build=too_large, on_pull=lambda ctx: ctx.fetch("b.txt"), **shape),
        msr.Runner("broken", build=too_large, **shape),
    ]
"""
TOPOLOGY = """
schema_version = 1
terminals.text = "read:text"
lanes.main.device = "cpu"
stages.read = { runner = "reader", artifact = "hf:some/model", inputs.prompt = "request:prompt" }
"""
FILES = {"config.txt": b"a.txt", "a.txt": b"first", "b.txt": b"second"}
RUN = "run t.toml --prompt a"


@pytest.fixture
def hub(command, install, tmp_path):
    install("msr-reader", PLUGIN)
    Path("t.toml").write_text(TOPOLOGY)
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish("some/model", FILES)
        yield hub


def process(line, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "msr_framework", *line.split()],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout, done.stderr


def test_pull_fetches_just_what_a_runner_and_its_config_need_and_then_it_runs_offline(command, hub):
    hub.publish("some/voices", {"one.txt": b"one", "two.txt": b"two"})
    extra = " --set stages.read.config.extras.x=hf:some/voices/two.txt"
    status, _, err = process(RUN + extra, HF_HUB_OFFLINE="1")
    assert status == 2 and "not in the cache" in err and "msr pull" in err
    assert command("pull t.toml" + extra)[0] == 0
    assert sorted(hub.sent) == ["a.txt", "config.txt", "two.txt"]
    assert process(RUN + extra, HF_HUB_OFFLINE="1")[:2] == (0, "first two\n")


def test_pull_needs_neither_the_device_nor_the_memory_of_the_topology(command, hub):
    assert command("pull t.toml --set lanes.main.device=cuda:63")[0] == 0
    hub.sent.clear()
    assert command("pull t.toml --set stages.read.runner=giant")[0] == 0 and hub.sent == ["b.txt"]


def test_pull_takes_the_whole_artifact_of_a_stage_that_fetches_only_for_a_request(command, hub):
    assert command("pull t.toml --set stages.read.runner=msr_reader.late")[0] == 0
    assert sorted(hub.sent) == sorted(FILES)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("artifact=hf:no/such", "cannot download hf:no/such"), ("runner=broken", "MemoryError")],
)
def test_a_pull_that_fails_names_the_stage_and_the_cause(command, hub, setting, message):
    status, _, err = command(f"pull t.toml --set stages.read.{setting}")
    assert status == 2 and "stage 'read'" in err and message in err


@pytest.mark.parametrize("in_a_terminal", [True, False])
def test_a_plugins_command_shows_downloads_in_a_terminal(command, install, hub, monkeypatch, in_a_terminal):
    hook = "@msr.hookimpl\ndef msr_commands(): return {'load': lambda _: msr.Engine.load('t.toml').close()}"
    install("msr-loader", hook)
    shown, download = [], artifacts.download
    monkeypatch.setattr(artifacts, "download", lambda *a, **k: shown.append(k["shown"]) or download(*a, **k))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: in_a_terminal)
    assert command("load")[0] == 0 and set(shown) == {in_a_terminal}


def test_a_cached_model_starts_without_a_word_to_the_hub_and_only_pull_updates_it(command, hub):
    assert command(RUN)[1] == "first\n"
    hub.publish("some/model", FILES | {"a.txt": b"newer"})
    hub.asked.clear()
    assert command(RUN)[1] == "first\n" and hub.asked == []
    assert command("pull t.toml")[0] == 0 and command(RUN)[1] == "newer\n"


@pytest.mark.parametrize("listed", [True, False], ids=["filled by msr", "filled by another program"])
def test_files_that_are_fetched_later_are_of_the_cached_version(command, hub, listed):
    command("pull t.toml --set stages.read.runner=giant")
    if not listed:
        shutil.rmtree(next(hub.cache.glob("*/trees")))
    hub.publish("some/model", FILES | {"a.txt": b"newer"})
    assert command(RUN)[1] == "first\n"


def test_a_mirror_that_names_a_commit_which_it_cannot_list_gives_the_one_that_it_holds(command, hub):
    hub.announced = "f" * 40
    assert command(RUN)[:2] == (0, "first\n")
    hub.asked.clear()
    assert command(RUN)[1] == "first\n" and hub.asked == []
    # transformers takes the mirror at its word, and fetches single files under that commit.
    next(hub.cache.glob("*/refs/main")).write_text(hub.announced)
    (snapshot := next(hub.cache.glob("*/snapshots")) / hub.announced).mkdir()
    (snapshot / "config.txt").write_text("a.txt")
    assert command(RUN)[:2] == (0, "first\n")


def test_pull_replaces_a_cached_file_that_is_cut_off(command, hub):
    command("pull t.toml")
    next(hub.cache.rglob("a.txt")).write_text("fi")
    assert command("pull t.toml")[0] == 0 and command(RUN)[1] == "first\n"


def test_a_cache_that_has_no_list_of_files_is_used_when_the_hub_stalls(command, hub):
    command("pull t.toml")
    shutil.rmtree(next(hub.cache.glob("*/trees")))
    hub.stalls, hub.asked = ("tree",), []
    status, out, err = process(RUN)
    assert (status, out) == (0, "first\n") and "does not answer" in err and hub.asked.count("tree") == 1


@pytest.mark.parametrize("where", ["revision", "tree", "head", "body"])
def test_a_download_that_stalls_gives_up_with_a_message_and_the_next_try_works(command, hub, where):
    hub.stalls = (where,)
    status, _, err = process(RUN, HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert status == 2 and f"cannot download hf:some/model: nothing came from {hub.url} for 1 s" in err
    hub.stalls = ()
    assert command(RUN)[:2] == (0, "first\n")


def test_a_slow_download_is_not_taken_for_a_stalled_one(hub):
    hub.publish("some/model", FILES | {"a.txt": b"x" * (50 << 16)})
    hub.pause_per_block = 0.1
    assert process(RUN, HF_HUB_DOWNLOAD_TIMEOUT="4")[:2] == (0, "x" * 10 + "\n")


def test_a_download_leaves_no_thread(command, hub):
    before = set(threading.enumerate())
    assert command(RUN)[0] == 0 and hub.sent
    assert [t.name for t in set(threading.enumerate()) - before if "process_request" not in t.name] == []
