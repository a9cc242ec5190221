"""Lanes in real child processes: their deaths, their memory, other interpreters, and the server."""

import contextlib
import json
import os
import signal
import site
import socket
import subprocess
import sys
import textwrap
import types
import venv
from pathlib import Path

import psutil
import pytest
import torch
from odd_requests import send
from served import serve
from toys import PATIENCE, ask, eventually

import msr_framework as msr
from msr_framework._elsewhere import process
from msr_framework._elsewhere.process import SHARED_FROM, SocketLink

STEPS = """
import ctypes, logging, os, subprocess, sys, time
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msr_framework as msr

class Pair(NamedTuple):
    block: object
    pid: int

@msr.stage
def act(text: str) -> Iterator[str]:
    yield str(os.getpid())
    if text == "segfault":
        ctypes.string_at(0)
    elif text == "hog":
        ctypes.PyDLL(None).sleep(3600)
    elif text == "spawn":
        yield str(subprocess.Popen(["sleep", "3600"]).pid)
        ctypes.PyDLL(None).sleep(3600)
    elif text == "raise":
        logging.getLogger("steps").info("about to %s", text)
        raise KeyError("gone")

@msr.stage
def double(thing: Annotated[object, msr.Kind("thing")]) -> Annotated[object, msr.Kind("thing")]:
    return Pair(thing * 2, os.getpid())

@msr.stage
def echo(text: str) -> str:
    return text
"""
TOPOLOGY = """
schema_version = 1
terminals = { text = "act:text", thing = "double:thing", echo = "echo:text" }
lanes.here.device = "cpu"
lanes.far = { device = "cpu", process = true }
stages.act = { runner = "steps.py:act", lane = "far", inputs.text = "request:text" }
stages.double = { runner = "steps.py:double", lane = "far", inputs.thing = "request:thing" }
stages.echo = { runner = "steps.py:echo", inputs.text = "request:echo" }
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "topology.toml").write_text(TOPOLOGY)
    return tmp_path


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def shared_blocks(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("msr-chunk")


def test_a_child_logs_here_shares_memory_holds_up_no_timeout_and_is_back_after_a_segfault(folder, caplog):
    caplog.set_level("INFO", "steps")
    before = {child.pid for child in psutil.Process().children()}
    with msr.Engine.load(folder) as engine:
        pid = int(engine.generate(text="pid").text)
        assert pid != os.getpid() and not psutil.Process(pid).net_connections("inet")

        with pytest.raises(msr.RequestFailed, match="stage 'act' failed in act: KeyError: 'gone'"):
            engine.generate(text="raise")
        said, failure = caplog.records[-2:]
        assert (said.name, said.getMessage(), said.process) == ("steps", "about to raise", pid)
        assert failure.exc_info and 'raise KeyError("gone")' in caplog.text

        block, files = torch.rand(300_000), psutil.Process().num_fds()
        replies = [engine.generate(thing=block).thing for _ in range(20)]
        assert type(replies[0]).__name__ == "Pair" and replies[0].pid == pid
        assert torch.equal(replies[0].block.add_(1), 2 * block + 1) and torch.equal(
            replies[1].block, 2 * block
        )
        if sys.platform == "linux":
            assert (shared_blocks(), psutil.Process().num_fds()) == (20, files)
            del replies
            eventually(lambda: engine.generate(text="pid") and shared_blocks() == shared_blocks(pid) == 0)

        os.killpg(os.getpgid(pid), signal.SIGTERM)
        assert int(engine.generate(text="pid").text) == pid

        # More than its socket holds is sent to a child that reads nothing.
        os.kill(pid, signal.SIGSTOP)
        request, _ = ask(engine, "x" * 2_000_000)
        eventually(lambda: engine.status().slots_held["act"])
        request.cancel()
        with pytest.raises(msr.RequestFailed, match="timed out"):
            engine.generate(thing=1, timeout=0.2)
        assert request.result(PATIENCE).ok and engine.status().slots_held["act"] == 1
        os.kill(pid, signal.SIGCONT)
        assert int(engine.generate(text="pid").text) == pid

        request, channel = ask(engine, "segfault")
        error = "stage 'act' failed: lane 'far' was lost: its process was killed by SIGSEGV"
        assert (request.result(PATIENCE).error, channel.closes) == (error, 1)
        assert engine.generate(echo="still here").echo == "still here"
        assert int(engine.generate(text="pid").text) != pid
    assert {child.pid for child in psutil.Process().children()} == before


@pytest.mark.parametrize("platform", ["darwin", *["linux"] * (sys.platform == "linux")])
def test_buffers_cross_whole_and_aligned_in_each_systems_shared_memory(monkeypatch, platform):
    one, other = map(SocketLink, socket.socketpair())
    monkeypatch.setattr(sys, "platform", platform)
    for given in ([], [b"", b"abc"], [b"odd", os.urandom(SHARED_FROM), b"", b"z"]):
        one.send(b"head", list(map(memoryview, given)))
        head, buffers = other.receive()
        assert (head, list(map(bytes, buffers))) == (b"head", given)
    assert torch.frombuffer(buffers[1], dtype=torch.uint8).data_ptr() % 64 == 0
    one.close()
    with pytest.raises(msr.LinkLost):
        other.receive()


def test_windows_is_told_before_anything_loads(monkeypatch):
    monkeypatch.setattr(process, "os", types.SimpleNamespace(name="nt", environ={}))
    with pytest.raises(msr.LoadError, match="needs Linux or macOS; on Windows, use WSL"):
        process.ChildProcess().start("far")


def test_a_script_with_no_guard_serves_its_own_stage_and_nothing_outlives_its_kill(folder):
    topology = TOPOLOGY.replace("steps.py:act", "act").replace("steps.py", "script.py")
    (folder / "topology.toml").write_text(topology)
    ending = """
        engine = msr.Engine.load(sys.argv[1], runners=msr.StageRegistry([act]))
        import torch
        kept = engine.generate(thing=torch.ones(1 << 20)).thing
        print(type(kept) is Pair, flush=True)
        engine.submit({"request:text": "spawn"}, msr.Sinks(text=(channel := msr.StreamChannel())))
        if not os.fork():
            time.sleep(3600)
        time.sleep(3600)
    """
    (folder / "script.py").write_text(STEPS + textwrap.dedent(ending))
    named = set(Path("/dev/shm").glob("*"))
    with psutil.Popen(
        [sys.executable, folder / "script.py", folder], stdout=subprocess.PIPE, text=True
    ) as script:
        try:
            assert script.stdout.readline() == "True\n"
            # Its fork; the child, which holds the GIL, with its watcher; and the child's own child.
            eventually(lambda: len(script.children(recursive=True)) == 4)
        finally:
            family = script.children(recursive=True)
            forks = [it for it in family if it.cmdline() == script.cmdline()]
            script.kill()
        try:
            eventually(lambda: all(is_gone(it.pid) for it in family if it not in forks))
        finally:
            for fork in forks:
                fork.kill()
    assert len(forks) == 1 and not [it for it in set(Path("/dev/shm").glob("*")) - named if "msr" in it.name]


def environment(path, *sites):
    venv.create(path, symlinks=True)
    (packages,) = path.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text("".join(f"import site; site.addsitedir({it!r})\n" for it in sites))
    return packages


PLUGIN = """
import sys
import msr_framework as msr

@msr.stage(pure=True)
def read(text: str, *, ctx: msr.StageContext, words: msr.Artifact, other: msr.Callee) -> str:
    return f"{sys.prefix} {ctx.fetch(artifact=words).read_text()} {other(text=text).result().text}"
"""
WITH_A_PLUGIN = """
schema_version = 1
requires = ["msr-ocr"]
terminals.text = "read:text"
lanes.here.device = "cpu"
lanes.far = { device = "cpu", python = "ocr/bin/python" }
stages.echo = { runner = "steps.py:echo" }

[stages.read]
runner = "ocr.read"
lane = "far"
inputs.text = "request:text"
config = { words = "words.txt", other = "echo" }
"""


def test_another_interpreter_is_asked_for_its_plugins_and_what_it_lacks_is_named(folder, command):
    (folder / "topology.toml").write_text(WITH_A_PLUGIN)
    (folder / "words.txt").write_text("some words")
    python = folder / "ocr/bin/python"

    def error_of(line):
        status, _, error = command(line)
        assert status == 2
        return error

    missing = (
        f"lanes.far.python: there is no interpreter {python}; make it with: python3 -m venv {folder}/ocr && "
    )
    assert missing in error_of(f"check {folder}")
    packages = environment(folder / "ocr")
    assert f"does not have msr-framework; install ours with: {python} -m pip install /" in error_of(
        f"graph {folder}"
    )
    (packages / "msr_framework").mkdir()
    (packages / "msr_framework/__init__.py").touch()
    assert "has another version of, or a broken, msr-framework" in error_of(f"plugins --python {python}")
    (packages / "msr_framework/__init__.py").unlink()
    (packages / "msr_framework").rmdir()

    environment(folder / "ocr", *site.getsitepackages())
    (other := packages / "msr_framework-9.dist-info").mkdir()
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: msr-framework\nVersion: 9\n")
    assert f"{python} has msr-framework 9 (" in error_of(f"check {folder}")
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: msr-ocr\nVersion: 1\n")
    other = other.rename(packages / "msr_ocr-1.dist-info")
    assert f"install its plugin there with: {python} -m pip install PATH/TO/msr-ocr" in error_of(
        f"pull {folder}"
    )
    (other / "entry_points.txt").write_text("[msr]\nocr = msr_ocr\n")
    (packages / "msr_ocr.py").write_text(PLUGIN)

    assert "ocr.read" in command(f"plugins --python {python}")[1] and "ocr.read" not in command("plugins")[1]
    wrong = error_of(f"check {folder} --set stages.read.config.word=1 --set terminals.text=read:txt")
    assert "config.word: unknown key" in wrong and "stage 'read' has no port 'txt'" in wrong
    shown = command(f"show {folder}")[1]
    assert f'python = "{python}"' in shown and f'"{folder}/words.txt"' in shown
    assert command(f"run {folder} --input text=hello")[:2] == (0, f"{folder}/ocr some words hello\n")


def test_a_program_that_is_no_interpreter_is_named(folder):
    with pytest.raises(msr.TopologyError, match=r"true did not start as a Python interpreter: .* status 0"):
        msr.Engine.load(folder, overrides={"lanes.far.python": "true"})


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_the_server_ends_a_stuck_lane_says_so_meanwhile_and_reloads(folder):
    pytest.importorskip("msr_server")
    with serve(folder, str(folder), "--stuck-after=2", may_grow=1 << 40) as server:

        def run(**fields):
            status, body = send(
                server.port,
                "POST",
                f"/v1/run/{folder.name}",
                json.dumps(fields).encode(),
                {"Content-Type": "application/json"},
            )[:2]
            return status, json.loads(body)

        first = int(run(text="pid")[1]["outputs"]["text"])
        status, answer = run(text="hog")
        assert status == 500 and "it was ended, since it had not answered for over 2 s" in str(answer)
        status, body = send(server.port, "GET", "/health")[:2]
        assert (
            status == 503
            and "lane 'far' was lost" in body.decode()
            and "being started again" in body.decode()
        )
        assert run(echo="here")[1]["outputs"] == {"echo": "here"} and is_gone(first)
        second = int(run(text="pid")[1]["outputs"]["text"])
        assert send(server.port, "GET", "/health")[0] == 200

        (folder / "steps.py").write_text(STEPS.replace("str(os.getpid())", "'edited'"))
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: is_gone(second))
        assert run(text="pid")[1]["outputs"]["text"] == "edited"
