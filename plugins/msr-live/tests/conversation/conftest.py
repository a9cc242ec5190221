import contextlib
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import msr_framework as msr
import msr_live

TOYS = Path(__file__).with_name("toys")
EXAMPLES = Path(__file__).parents[4] / "docs/examples"
#: Far longer than anything here takes: it only turns a hang into a failure.
PATIENCE = 120


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Talk(msr_live.Conversation):
    """With short ways to speak and to read."""

    def say(self, *parts):
        """Each part is samples at 16 kHz, or seconds of silence."""
        parts = [np.zeros(round(p * 16000), np.float32) if np.isscalar(p) else p for p in parts]
        self.push_audio(msr.Audio(np.concatenate(parts), 16000))

    def until(self, kind=msr_live.ReplyEnded):
        events = []
        while not (events and isinstance(events[-1], kind)):
            events.append(self.next_event(PATIENCE))
            assert events[-1], events
        return events

    def unread(self):
        return list(iter(lambda: self.next_event(0), None))

    def ask(self, text):
        self.send_text(text)
        return self.until()[-1]

    @property
    def texts(self):
        return [message.text for message in self.messages]


@pytest.fixture(scope="session")
def wait():
    return wait_until


@pytest.fixture(scope="session")
def toys():
    return TOYS


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture(scope="session")
def question():
    """Piper's "What is the capital of France?", from its first sound to its last."""
    samples = msr.Audio.load(EXAMPLES / "question.ogg").mono(16000).samples.numpy()
    loud = np.flatnonzero(np.abs(samples) > 0.03 * np.abs(samples).max())
    return samples[loud[0] : loud[-1]]


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def engine(closing):
    return closing(msr.Engine.load(TOYS))


@pytest.fixture
def ears(engine):
    return engine.stage("asr")


@pytest.fixture
def writer(engine):
    return engine.stage("llm")


@pytest.fixture
def talk_with():
    """Opens conversations. Once they are closed, no request and no thread of theirs may be left."""
    before, opened = set(threading.enumerate()), []

    def make(engine, **settings):
        opened.append((engine, Talk(engine, **settings)))
        return opened[-1][1]

    yield make
    for _, talk in opened:
        talk.close()
    wait_until(lambda: not any(engine.status().live for engine, _ in opened))
    wait_until(lambda: not any("msr-live" in t.name for t in set(threading.enumerate()) - before))


@pytest.fixture
def weighed(talk, wait):
    def until_weighed():
        wait(lambda: not talk._floor.awaits_words)
        with talk._state.lock:
            return talk.unread()

    return until_weighed


@pytest.fixture
def talk(engine, talk_with):
    return talk_with(engine)
