"""A real server on loopback, and the stock client with every event checked against its types."""

import asyncio
import base64
import contextlib
import json
import runpy
import socket
import threading
import time
from pathlib import Path

import numpy as np
import openai
import pydantic
import pytest
import uvicorn
from openai.types.realtime import RealtimeServerEvent

import msr_framework as msr
import msr_server
import msr_text

HERE = Path(__file__).parent
RATE = 24_000
_EVENT = pydantic.TypeAdapter(RealtimeServerEvent)


class Line:
    """`events` holds all that the server has sent."""

    def __init__(self, connection):
        self.connection, self.events = connection, []

    def next(self):
        self.events.append(event := _EVENT.validate_json(self.connection.recv_bytes(), strict=True))
        return event

    def until(self, kind):
        """The events up to the next of this type. Any other error fails the test."""
        events = [self.next()]
        while events[-1].type != kind:
            assert events[-1].type != "error", events[-1].error
            events.append(self.next())
        return events

    def expect(self, kind):
        return self.until(kind)[-1]

    def send(self, kind, **fields):
        self.connection.send_raw(json.dumps({"type": kind, **fields}))

    def refusal(self, kind, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.expect("error").error
        assert error.event_id == "mine"
        return error

    def update(self, heard=None, spoken=None, **session):
        audio = {"input": heard or {}, "output": spoken or {}}
        self.connection.session.update(session={"audio": audio, **session})
        return self.expect("session.updated").session

    def play(self, *sounds, piece=4800):
        """A number stands for that many seconds of silence."""
        data = b"".join(s if isinstance(s, bytes) else bytes(2 * round(RATE * s)) for s in sounds)
        for start in range(0, len(data), piece):
            self.connection.input_audio_buffer.append(
                audio=base64.b64encode(data[start : start + piece]).decode()
            )

    def add(self, text, role="user", after=openai.omit, **item):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        item = {"type": "message", "role": role, "content": [part], **item}
        self.connection.conversation.item.create(item=item, previous_item_id=after)
        return self.expect("conversation.item.done")

    def ask(self, text, **response):
        self.add(text)
        self.connection.response.create(response=response)
        return self.expect("response.done").response

    def item(self, item_id):
        self.connection.conversation.item.retrieve(item_id=item_id)
        return self.expect("conversation.item.retrieved").item

    def of(self, kind):
        return [event for event in self.events if event.type == kind]

    def sound(self, response):
        deltas = [e.delta for e in self.of("response.output_audio.delta") if e.response_id == response.id]
        return b"".join(map(base64.b64decode, deltas))


class Served:
    def __init__(self, engines, port, stack):
        self.engines, self._stack = engines, stack
        self.address = f"ws://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", websocket_base_url=self.address, api_key="key"
        )

    def dial(self, model="gpt-realtime", **options):
        # A client whose queue is full of unread events would wait for its closing handshake in vain.
        options.setdefault("websocket_connection_options", {"max_queue": None})
        connecting = self.client.realtime.connect(model=model, **options)
        return Line(self._stack.enter_context(connecting))

    def call(self, model="gpt-realtime", **options):
        line = self.dial(model, **options)
        line.session = line.expect("session.created").session
        return line

    def stage(self, name, model="voice"):
        return self.engines[model].stage(name)

    def wait_until_idle(self):
        deadline = time.monotonic() + 60
        while any(s.live or any(s.slots_held.values()) for s in (e.status() for e in self.engines.values())):
            assert time.monotonic() < deadline, "work goes on"
            time.sleep(0.01)


@pytest.fixture
def serve():
    """Starts a server on the toy topologies that are named, or on a mapping of engines."""
    toys = runpy.run_path(str(HERE / "toys.py"))["RUNNERS"]
    runners = msr.StageRegistry([*toys, *msr_text.msr_runners()])

    def start(*names, engines=None, **options):
        engines = engines or {
            name: stack.enter_context(msr.Engine.load(HERE / f"{name}.toml", runners=runners))
            for name in names
        }
        app = msr_server.create_app(engines, **options)
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, lifespan="off", ws_per_message_deflate=False)
        )
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        served, loop = Served(engines, listener.getsockname()[1], stack), asyncio.new_event_loop()
        served.begin_to_stop = lambda: asyncio.run_coroutine_threadsafe(app.state.shutdown.drain(), loop)

        def run():
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(server.serve([listener]))

        stack.callback(served.client.close)
        (thread := threading.Thread(target=run)).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return served

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def served(serve):
    return serve("voice")


@pytest.fixture
def line(served):
    return served.call()


@pytest.fixture(scope="session")
def pcm():
    def convert(audio):
        return (np.clip(audio.mono(RATE).samples.numpy(), -1, 1) * 32767).astype("<i2").tobytes()

    return convert


@pytest.fixture(scope="session")
def question(pcm):
    """The manual's spoken question, without the quiet at its ends."""
    audio = msr.Audio.load(HERE.parents[3] / "docs" / "examples" / "question.ogg").mono()
    loud = np.flatnonzero(audio.samples.abs().numpy() > 0.02)
    return pcm(msr.Audio(audio.samples[loud[0] : loud[-1]], audio.sample_rate))
