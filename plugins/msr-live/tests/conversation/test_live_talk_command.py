"""`msr talk` on a fake sound device, in a room where the microphone may hear the speaker."""

import _thread
import os
import signal
import sys
import threading
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import msr_framework as msr
from msr_framework._cli import main
from msr_live import Conversation
from msr_live._cli import talk as command
from msr_live._cli.devices import Microphone

RATE, BLOCK = 48000, 960
LONG_REPLY = ["--set", "stages.llm.config.more=' and then went on at some length about it'"]
MICROPHONE = {"name": "Desk microphone", "max_input_channels": 1, "max_output_channels": 0}
SPEAKER = {"name": "Desk speaker", "max_input_channels": 0, "max_output_channels": 2}


class Room:
    """Stands for the module sounddevice. `person` yields what is said in each block, or None for nothing."""

    class PortAudioError(Exception):
        pass

    def __init__(self):
        self.devices, self.streams, self.person, self.echo = [MICROPHONE, SPEAKER], {}, iter(()), 0.0
        self.played, self.sounding, self.overflow, self.unplugged = 0.0, False, False, None
        self.talk, self.closed, self.clock = None, [], threading.Thread(target=self._run)
        self.reads = threading.Semaphore(0)

    def query_devices(self, device=None, kind=None):
        if kind is None:
            return self.devices
        for number, each in enumerate(self.devices):
            named = device in (None, number) or (isinstance(device, str) and device in each["name"])
            if named and each[f"max_{kind}_channels"]:
                return each | {"default_samplerate": float(RATE)}
        raise (
            ValueError(f"No {kind} device matching {device!r}")
            if device
            else self.PortAudioError("no default")
        )

    def InputStream(self, **options):
        return self._stream("input", self.clock.start, **options)

    def OutputStream(self, **options):
        return self._stream("output", lambda: None, **options)

    def _stream(self, kind, start, *, samplerate, blocksize, callback, **_):
        assert (samplerate, blocksize) == (RATE, BLOCK)
        self.streams[kind] = callback
        stream = SimpleNamespace(samplerate=RATE, latency=0.02, active=kind != self.unplugged, start=start)
        stream.close = lambda: self.closed.append(kind)
        return stream

    def _run(self):
        # The echo comes 200 ms late.
        air = deque(np.zeros((10, BLOCK, 1), np.float32))
        self._wait()
        for said in self.person:
            self.streams["output"](out := np.ones((BLOCK, 1), np.float32), BLOCK, None, None)
            self.sounding = bool(out.any())
            self.played += self.sounding * BLOCK / RATE
            air.append(out)
            heard = self.echo * air.popleft() + (0 if said is None else said[:, None])
            self.streams["input"](heard, BLOCK, None, SimpleNamespace(input_overflow=self.overflow))
            self._wait()
            if self.closed:
                return
        if not self.unplugged:
            _thread.interrupt_main()
            self.streams["input"](heard, BLOCK, None, SimpleNamespace(input_overflow=False))

    def _wait(self):
        """The room's time waits for the command's, so that a slow machine changes nothing."""
        while not (self.closed or self.reads.acquire(timeout=0.01)):
            pass
        floor = self.talk._floor
        while not self.closed and (floor.awaits_words or ((look := floor._turn.look) and not look.done)):
            time.sleep(0.001)

    def says(self, samples):
        samples = msr.Audio(samples, 16000).mono(RATE).samples.numpy()
        yield from np.pad(samples, (0, -len(samples) % BLOCK)).reshape(-1, BLOCK)

    def waits(self, seconds):
        yield from [None] * round(seconds * RATE / BLOCK)

    def hears(self, seconds):
        while self.played < seconds:
            yield None


@pytest.fixture
def room(monkeypatch):
    room, make, read = Room(), Conversation.__init__, Microphone.read

    def noted(talk, *arguments, **settings):
        room.talk = talk
        make(talk, *arguments, **settings)

    monkeypatch.setattr(Conversation, "__init__", noted)
    monkeypatch.setattr(Microphone, "read", lambda *given: room.reads.release() or read(*given))
    monkeypatch.setitem(sys.modules, "sounddevice", room)
    # A shell starts a job in the background with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield room
    if room.clock.ident:
        room.clock.join()
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def run(toys, capsys):
    return lambda *arguments: (main(["talk", str(toys), *arguments]), *capsys.readouterr())


@pytest.mark.parametrize("options", [[], ["--half-duplex"]])
def test_it_holds_two_turns_and_does_not_answer_its_own_voice(room, run, question, options):
    def person():
        for turn in (1, 2):
            yield from room.says(question)
            yield from room.hears(0.8 * turn)
            yield from room.waits(2)

    room.person, room.echo = person(), 0.8
    status, out, err = run(*options)
    assert (status, out) == (0, "You: 2 seconds\nMSR: You said 2 seconds\n" * 2) and "interrupted" not in err
    assert room.played == pytest.approx(1.8, abs=0.15) and sorted(room.closed) == ["input", "output"]


def test_the_same_echo_does_start_a_turn_if_it_is_told_of_headphones(room, run, question):
    def person():
        yield from room.says(question)
        yield from room.hears(0.1)
        yield from room.waits(2)

    room.person, room.echo = person(), 0.8
    assert "[interrupted]" in run("--headphones", *LONG_REPLY)[2]


@pytest.mark.parametrize("how", ["speech", "enter"])
def test_an_interruption_stops_the_sound_and_keeps_the_words_that_were_played(
    room, run, question, how, monkeypatch
):
    ours, theirs = os.openpty()
    after = []

    def person():
        yield from room.says(question)
        yield from room.hears(0.3)
        if how == "speech":
            # The reply's voice is this recording too, so at the same pitch it would be an echo.
            yield from room.says(msr.Audio(question, 13000).mono(16000).samples.numpy()[:20000])
        else:
            os.write(ours, b"\n")
            deadline = time.monotonic() + 120
            while not entered.is_set() and time.monotonic() < deadline:
                time.sleep(0.001)
            yield from room.waits(0.2)
        after.extend([room.sounding, room.talk.messages[1].text])

    entered, press = threading.Event(), command._Talk._press_enter
    monkeypatch.setattr(command._Talk, "_press_enter", lambda talk: (press(talk), entered.set()))
    room.person, room.echo = person(), 0.8
    with os.fdopen(theirs) as keyboard:
        monkeypatch.setattr(sys, "stdin", keyboard)
        try:
            status, _, err = run(*LONG_REPLY)
        finally:
            os.close(ours)
    assert status == 0 and "[interrupted]" in err and room.played < 1.6
    assert after[0] is False and after[1].startswith("You") and len(after[1]) < 32


def test_it_tells_of_a_silent_microphone_and_of_lost_sound(room, run):
    room.person, room.overflow = room.waits(6), True
    _, _, err = run()
    assert err.count("is it muted") == err.count("some sound was lost") == 1


@pytest.mark.parametrize(
    ("kind", "name", "patience"), [("input", "microphone", 0.2), ("output", "speaker", 120)]
)
def test_it_tells_of_a_device_that_stops(room, run, monkeypatch, kind, name, patience):
    monkeypatch.setattr(command, "_DEAD_SECONDS", patience)
    room.person, room.unplugged = room.waits(0.1), kind
    status, _, err = run()
    assert status == 1 and f"the {name} has stopped" in err


@pytest.mark.parametrize(
    ("devices", "arguments", "advice"),
    [
        ([SPEAKER], [], "has no microphone. Connect one"),
        ([MICROPHONE], [], "has no speaker. Connect one"),
        ([MICROPHONE, SPEAKER], ["--microphone", "USB"], "--microphone:\n  0: Desk microphone\n"),
        ([MICROPHONE, SPEAKER], ["--speaker", "7"], "--speaker:\n  1: Desk speaker\n"),
        ([MICROPHONE, SPEAKER], ["--silence", "-1"], "must be a number from 0"),
    ],
)
def test_a_missing_device_is_explained_before_any_model_loads(room, run, devices, arguments, advice):
    room.devices = devices
    status, _, err = run(*arguments)
    assert status == 2 and advice in err and room.talk is None and room.closed == list(room.streams)


def test_a_missing_portaudio_is_explained(run, tmp_path, monkeypatch):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sounddevice", raising=False)
    status, _, err = run()
    assert status == 2 and "apt install libportaudio2" in err
