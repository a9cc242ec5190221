"""Follows a page as a reader would: saves its files and runs its code and commands, in order."""

import contextlib
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
import types
import urllib.request
from pathlib import Path

import pytest
from manual import exempt, pages
from PIL import Image

import msr_framework as msr

ADDRESS = "127.0.0.1:8000"
SHIPPED = ("voice-chat", "chat", "transcribe", "agent", "voice-agent")
SOUNDS = ("question.ogg", "question.mp3", "interview.mp3", "meeting.mp3", "clips/one.wav", "clips/two.wav")
PICTURES = ("photo.jpg", "one.jpg", "two.jpg")


def small(text):
    for model, stand_in in exempt.STAND_INS.items():
        text = text.replace(model, stand_in)
    return text


def furnish(folder):
    """Puts there the recordings, pictures and topologies that the examples name."""
    question = msr.Audio.load(pages.ROOT / "docs/examples/question.ogg")
    (folder / "clips").mkdir()
    for name in (*SOUNDS, "film.webm"):
        question.save(folder / name)
    (folder / "film.webm").rename(folder / "film.mkv")
    for name in PICTURES:
        Image.new("RGB", (64, 64), "red").save(folder / name)
    shutil.copytree(pages.ROOT / "docs/examples", folder / "docs/examples")
    # A folder with a topology's name takes the place of the shipped one.
    for name in SHIPPED:
        (folder / name).mkdir()
        text = small(msr.find_topology(name).read_text("utf-8"))
        (folder / name / "topology.toml").write_text(text.replace('extends = "', 'extends = "../'))
    for file in folder.glob("docs/examples/*/topology.toml"):
        file.write_text(small(file.read_text("utf-8")).replace('extends = "', 'extends = "../../../'))


class Reader:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.address = folder, stack, None
        self.printed = []
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        sites = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {"PATH": path, "PYTHONPATH": os.pathsep.join(sites)}
        # A page's Python blocks make one program. It runs in this process, which has imported torch already.
        self.program = types.ModuleType("manual_page")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setitem(sys.modules, "manual_page", self.program)
        patch.chdir(folder)

    def follow(self, example):
        if example.language == "sh":
            self.printed.append(self.run_command(example))
        elif example.file or example.language == "toml":
            self.save(example)
        elif example.language == "python":
            exec(compile(self.adapted(example.code), example.page, "exec"), vars(self.program))
        else:
            pytest.fail(
                f"nothing runs a '{example.language}' block: name a file for it, or list it in exempt.py"
            )

    def adapted(self, code):
        if ADDRESS in code:
            assert self.address, "the example calls a server, but the page has started none"
            code = code.replace(ADDRESS, self.address)
        # Into a folder of the test's own, and with no package index.
        code = code.replace("pip install -e", "pip install --no-index --no-deps --no-build-isolation -t site")
        return small(code)

    def save(self, example):
        file = self.folder / (example.file or "unnamed.toml")
        if example.file.startswith("docs/"):
            assert example.code == pages.text_of(example.file), "the page differs from the file that it shows"
        else:
            file.write_text(small(example.code))
        # A file in a package is run by the commands that test and install the package.
        if file.parent == self.folder or example.file.startswith("docs/"):
            if file.suffix == ".toml":
                msr.MultiStageRuntime.check_loadable(msr.MultiStageConfig.load(file))
            elif file.suffix == ".py":
                runpy.run_path(str(file))

    def run_command(self, example):
        line = self.adapted(example.code)
        if line.startswith("msr serve "):
            return self.serve(line)
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            input="Hello.\n",
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        if example.shown:
            assert done.stdout == example.shown, f"{line} prints:\n{done.stdout}"
        return done.stdout

    def serve(self, line):
        """The server stays up for the rest of the page, on a free port."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = subprocess.Popen(["bash", "-c", f"exec {line} --port {port}"], env=self.environment)
        self.stack.callback(server.wait)
        self.stack.callback(server.send_signal, signal.SIGTERM)
        self.address = f"127.0.0.1:{port}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while server.poll() is None:
            with contextlib.suppress(OSError), direct.open(f"http://{self.address}/health", timeout=5):
                return
            time.sleep(0.2)
        pytest.fail(f"{line} ended with status {server.returncode}")


def follow(examples, folder):
    """Gives each command's standard output."""
    furnish(folder)
    with contextlib.ExitStack() as stack:
        reader = Reader(folder, stack)
        for example in examples:
            reader.follow(example)
        return reader.printed


def to_run(page):
    return [example for example in pages.examples(page) if exempt.is_run(example)]
