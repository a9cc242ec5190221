import contextlib
import email
import io
import json
import threading
import types
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import msr_framework as msr
import msr_openai
from msr_framework import testing

RUNNERS = {runner.name.removeprefix("openai."): runner for runner in msr_openai.msr_runners()}


class Exchange(BaseHTTPRequestHandler):
    """One call to the mock, with the ways to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        kind = self.headers["Content-Type"]
        if kind.startswith("multipart/"):
            form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + data).get_payload()
            names = [part.get_param("name", header="content-disposition") for part in form]
            self.body = {name: part.get_payload(decode=True) for name, part in zip(names, form, strict=True)}
        else:
            self.body = json.loads(data)
        self.server.calls.append(types.SimpleNamespace(path=self.path, headers=self.headers, body=self.body))
        self.server.answer(self)

    def whole(self, body, status=200, kind="application/json", headers=(), reason=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status, reason)
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def begin(self, kind="text/event-stream"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def write(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, event):
        self.write(b"data: %s\n\n" % json.dumps(event).encode())

    def delta(self, delta, finish_reason=None):
        delta = {"content": delta} if isinstance(delta, str) else delta
        self.event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    def end(self):
        self.write(b"")

    def break_off(self):
        self.close_connection = True

    def reply(self, *deltas, finish_reason="stop", usage=True):
        self.begin()
        for delta in deltas:
            self.delta(delta)
        self.delta({}, finish_reason)
        if usage:
            self.event({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}})
        self.write(b"data: [DONE]\n\n")
        self.end()

    def hang(self):
        """Until the client hangs up."""
        self.server.hanging.release()
        with contextlib.suppress(ConnectionError):
            self.rfile.read(1)
        self.server.hung_up.release()
        self.break_off()

    def sound(self, samples, rate=22_050):
        file = io.BytesIO()
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, rate, 0, "NONE", ""))
            wav.writeframes(np.asarray(samples, np.int16).tobytes())
        return file.getvalue()

    def usual(self):
        """An answer that depends on the request, so that a mix-up shows."""
        if self.path.endswith("/chat/completions"):
            self.reply("You", " said: ", str(self.body["messages"][-1]["content"]))
        elif self.path.endswith("/audio/speech"):
            self.whole(self.sound([ord(c) % 30_000 for c in self.body["input"]]), kind="audio/wav")
        else:
            self.whole({"text": f" {len(msr.Audio.load(self.body['file']).samples)} samples "})

    def log_message(self, *arguments):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, stack):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url, self.calls, self.answer = f"http://127.0.0.1:{self.server_port}/v1", [], Exchange.usual
        self.hanging, self.hung_up = threading.Semaphore(0), threading.Semaphore(0)
        self.runners, self._stack = RUNNERS, stack

    def config(self, **config):
        return {"base_url": self.url, "model": "far", **config}

    def run(self, runner, inputs, **config):
        return testing.run(RUNNERS[runner], inputs, config=self.config(**config), timeout=60)

    def engine(self, folder, runner, **config):
        inputs = ", ".join(f'{name} = "request:{name}"' for name in RUNNERS[runner].inputs)
        terminals = ", ".join(f'{port} = "far:{port}"' for port in RUNNERS[runner].ports)
        (folder / "topology.toml").write_text(
            f'schema_version = 1\nterminals = {{ {terminals} }}\nlanes.main.device = "cpu"\n'
            f'[stages.far]\nrunner = "openai.{runner}"\nmax_batch = 4\ninputs = {{ {inputs} }}\n'
        )
        overrides = {f"stages.far.config.{key}": value for key, value in self.config(**config).items()}
        return self._stack.enter_context(msr.Engine.load(folder, overrides=overrides))

    def handle_error(self, request, client_address):
        """A client that hangs up is no error here."""


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def mock():
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Mock(stack))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        yield server
