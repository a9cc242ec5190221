import base64
import contextlib
import http.client
import io
import json
import re
import runpy
import socket
import subprocess
import sys
import threading
import time
import types
import wave
from pathlib import Path

import openai
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import msr_framework as msr
import msr_server
from msr_server._command.listener import Listener

TOYS = Path(__file__).with_name("toys")


class Server:
    """A real server on loopback, with the stock client and a plain one."""

    def __init__(self, engines, port, key):
        self.engines, self.port, self.url = engines, port, f"http://127.0.0.1:{port}"
        # Strict, so that every answer is checked against the types made from OpenAI's specification.
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=120,
            _strict_response_validation=True,
        )

    def chat(self, content, model="omni", **options):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30))

    def fetch(self, path, body=None, headers=()):
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, dict(headers))
            response = connection.getresponse()
            return types.SimpleNamespace(
                status=response.status, headers=response.headers, body=response.read()
            )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def idle(self):
        statuses = [engine.status() for engine in self.engines.values()]
        return not any(status.live or any(status.slots_held.values()) for status in statuses)


@contextlib.contextmanager
def running(engines, **options):
    app = msr_server.create_app(engines, **options)
    server = Listener(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        handle = Server(engines, listener.getsockname()[1], options.get("api_key"))
        handle.listener = server
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield handle
        finally:
            handle.client.close()
            server.should_exit = server.force_exit = True
            thread.join()
            for engine in engines.values():
                engine.close()


def toy_engines(*names, **options):
    runners = msr.StageRegistry(runpy.run_path(str(TOYS / "msr_server_toys.py"))["msr_runners"]())
    return {name: msr.Engine.load(TOYS / f"{name}.toml", runners=runners, **options) for name in names}


@pytest.fixture(scope="module")
def server():
    with running(toy_engines("omni", "plain", "say", "hear")) as handle:
        yield handle


@pytest.fixture(scope="module")
def agent_server():
    with running(toy_engines("agent", "omni", "plain")) as handle:
        yield handle


@pytest.fixture
def actor(agent_server):
    """The stage of the model `agent`, with a plain reply as its script."""
    stage = agent_server.engines["agent"].stage("actor")
    stage.script, stage.seen = [("text", "Hello.")], None
    return stage


@pytest.fixture
def start():
    """Starts a server of the test's own on toy topologies."""
    with contextlib.ExitStack() as stack:
        yield lambda *names, max_pending=128, **options: stack.enter_context(
            running(toy_engines(*names, max_pending=max_pending), max_pending=max_pending, **options)
        )


@pytest.fixture(scope="session")
def engines():
    return toy_engines


@pytest.fixture
def command(tmp_path, eventually):
    """Runs `msr serve` in a process of its own, and expects it to end well."""

    @contextlib.contextmanager
    def serve(*arguments):
        line, log = [Path(sys.executable).with_name("msr"), "serve", *arguments, "--port=0"], tmp_path / "log"
        with log.open("w") as file, subprocess.Popen(line, stderr=file) as process:
            try:
                eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 120)
                port = re.search(r"Serving .* at http://[\d.]+:(\d+)", log.read_text())
                assert port, log.read_text()
                served = Server({}, int(port[1]), None)
                served.process, served.log = process, log.read_text
                with served.client:
                    yield served
                process.terminate()
                assert process.wait(60) == 0
            finally:
                process.kill()

    return serve


@pytest.fixture(scope="session")
def serving():
    return running


@pytest.fixture
def toys(tmp_path, monkeypatch):
    """The folder of the toy plugin, which counts as installed in this process and its children."""
    record = tmp_path / "msr_server_toys-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: msr-server-toys\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[msr]\ntoys = msr_server_toys\n")
    for folder in (tmp_path, TOYS):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    return TOYS


@pytest.fixture(scope="session")
def eventually():
    def wait(condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)

    return wait


class Media:
    @staticmethod
    def wav(seconds):
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(2 * round(8000 * seconds)))
        return file.getvalue()

    @staticmethod
    def png(width, height):
        file = io.BytesIO()
        Image.new("RGB", (width, height), "teal").save(file, "PNG")
        return file.getvalue()

    def audio_part(self, seconds):
        data = base64.b64encode(self.wav(seconds)).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}

    def image_part(self, width, height):
        url = f"data:image/png;base64,{base64.b64encode(self.png(width, height)).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="session")
def media():
    return Media()
