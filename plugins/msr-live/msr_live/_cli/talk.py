"""The verb `msr talk`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING

import msr_framework as msr
from msr_live import _events as events
from msr_live._cli import options
from msr_live._cli.screen import Screen
from msr_live._conversation import Conversation
from msr_live._settings import Settings

if TYPE_CHECKING:
    from msr_live._cli.devices import Microphone, Speaker

_SYSTEM = "You are a helpful voice assistant. Answer in one or two plain spoken sentences."
# How long a microphone may give nothing, or nothing but zeros, before the person is told.
_DEAD_SECONDS = 5.0


def talk(arguments: list[str]) -> int:
    """Talk hands-free, through the microphone and speakers."""
    given = _parser().parse_args(arguments)
    timing = {"silence_seconds": given.silence, "patience_seconds": given.patience}
    Settings(**timing)
    from msr_live._cli.devices import Microphone, NoSound, Speaker

    screen = Screen("MSR: ")
    try:
        with contextlib.ExitStack() as stack:
            # Before the models load, so that a missing device is reported at once.
            speaker = stack.enter_context(contextlib.closing(Speaker(given.speaker)))
            microphone = Microphone(given.microphone, speaker, given.echo)
            stack.callback(microphone.close)
            loaded = stack.enter_context(options.conversation(given, speak=True, **timing))
            loaded.clear_audio()  # Loads the detector, or says that this topology cannot listen.
            speaker.start()
            microphone.start()
            how = "Press Enter" if given.echo == "avoid" else "Speak or press Enter"
            screen.note(f"Listening. {how} to interrupt a reply, and Ctrl-C to leave.")
            return _Talk(loaded, microphone, speaker, screen).run()
    except NoSound as error:
        screen.note(f"error: {error}")
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = options.parser("talk", talk.__doc__, "voice-chat", _SYSTEM)
    add = parser.add_argument
    parser.set_defaults(echo="cancel")
    echo = parser.add_mutually_exclusive_group()
    for flag, kind, about in [
        ("--headphones", "none", "there is no echo to cancel"),
        ("--half-duplex", "avoid", "do not listen during a reply, for a room whose echo gets through"),
    ]:
        echo.add_argument(flag, dest="echo", action="store_const", const=kind, help=about)
    add(
        "--silence",
        type=float,
        default=0.5,
        metavar="SECONDS",
        help="the pause that ends a turn (%(default)s)",
    )
    add(
        "--patience",
        type=float,
        default=2.0,
        metavar="SECONDS",
        help="the pause that ends an unfinished sentence (%(default)s)",
    )
    add("--microphone", metavar="DEVICE", help="a number, or part of a name")
    add("--speaker", metavar="DEVICE", help="a number, or part of a name")
    return parser


class _Talk:
    """One loop does it all, paced by the microphone's blocks of 20 ms."""

    def __init__(self, talk: Conversation, microphone: Microphone, speaker: Speaker, screen: Screen) -> None:
        self._talk, self._microphone, self._speaker, self._screen = talk, microphone, speaker, screen
        self._resampler = msr.Resampler(speaker.rate)
        self._entered = threading.Event()
        self._said: set[str] = set()

    def run(self) -> int:
        if sys.stdin.isatty():
            threading.Thread(target=self._watch_keys, name="msr talk keys", daemon=True).start()
        # From the first reply on, only what is played counts as heard.
        self._talk.played("", 0)
        with contextlib.suppress(KeyboardInterrupt):
            while (audio := self._microphone.read(_DEAD_SECONDS)) is not None and self._speaker.stream.active:
                self._step(audio)
            self._screen.note(
                f"error: the {'speaker' if audio else 'microphone'} has stopped; was it unplugged?"
            )
            return 1
        self._screen.note("")
        return 0

    def _step(self, audio: msr.Audio) -> None:
        talk = self._talk
        for message_id, seconds in self._speaker.played().items():
            talk.played(message_id, seconds)
        if self._entered.is_set():
            self._entered.clear()
            talk.interrupt()
        talk.push_audio(audio)
        while event := talk.next_event(0):
            self._screen.show(event)
            self._play(event)
        if self._microphone.overflowed:
            self._say_once("[the machine fell behind the microphone, and some sound was lost]")
        if talk.audio_seconds > _DEAD_SECONDS and not self._microphone.heard_anything:
            self._say_once("[the microphone gives only silence: is it muted, or barred to this terminal?]")

    def _play(self, event: events.Event) -> None:
        match event:
            case events.ReplyAudio():
                self._speaker.play(event.message_id, self._resampler.push(event.audio))
            case events.Interrupted():
                self._speaker.hush()
            case events.ReplyEnded():
                rest = self._resampler.flush()
                if event.messages and event.status != "interrupted":
                    self._speaker.play(event.messages[0].id, rest)

    def _say_once(self, remark: str) -> None:
        if remark not in self._said:
            self._said.add(remark)
            self._screen.note(remark)

    def _watch_keys(self) -> None:
        # Not through sys.stdin, whose lock a thread must not hold when the interpreter exits.
        with contextlib.suppress(OSError):
            while os.read(sys.stdin.fileno(), 1024):
                self._press_enter()

    def _press_enter(self) -> None:
        self._entered.set()
