"""The microphone and the speakers, through sounddevice."""

import queue
import threading
from collections import deque
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import msr_framework as msr
from msr_live._cli.echo import Canceller

Samples = NDArray[np.float32]

_BLOCK_SECONDS = 0.02


class NoSound(Exception):
    """Its message says what is missing, and what to do."""


class NoDevice(NoSound):
    """The machine has none of the kind at all."""


def sound_library() -> Any:
    try:
        import sounddevice  # type: ignore[import-untyped]
    except OSError as error:
        raise NoSound(
            f"sound needs the library PortAudio ({error}). Install it, as with `apt install libportaudio2` "
            "or `dnf install portaudio`"
        ) from error
    except Exception as error:  # Its own error type cannot be named while it fails to import.
        raise NoSound(f"the package sounddevice cannot start: {error}") from error
    return sounddevice


def _open(kind: str, name: str | None, callback: Any) -> Any:
    library, what = sound_library(), {"input": "microphone", "output": "speaker"}[kind]
    device = int(name) if name and name.isdecimal() else name
    try:
        rate = int(library.query_devices(device, kind)["default_samplerate"])
        make = library.InputStream if kind == "input" else library.OutputStream
        block = round(rate * _BLOCK_SECONDS)
        return make(
            device=device, samplerate=rate, blocksize=block, channels=1, dtype="float32", callback=callback
        )
    except (library.PortAudioError, ValueError, OverflowError) as error:
        found = [
            f"  {number}: {each['name']}"
            for number, each in enumerate(library.query_devices())
            if each[f"max_{kind}_channels"]
        ]
        if not found:
            raise NoDevice(
                f"this machine has no {what}. Connect one; or type with `msr chat`; or, on a remote machine, "
                "run `msr serve voice-chat` and talk in a browser"
            ) from error
        which = f"the default {what}" if name is None else f"the {what} '{name}'"
        raise NoSound(
            "\n".join([f"cannot open {which}: {error}. Choose one with --{what}:", *found])
        ) from error


class _Device:
    stream: Any

    def start(self) -> None:
        try:
            self.stream.start()
        except sound_library().PortAudioError as error:
            raise NoSound(f"cannot start the {type(self).__name__.lower()}: {error}") from error

    def close(self) -> None:
        self.stream.close()


class Speaker(_Device):
    def __init__(self, name: str | None) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[str, Samples]] = deque()
        self._played: dict[str, int] = {}
        self._quiet = float("inf")
        #: The blocks that went to the device lately, silent ones too.
        self._sent: deque[Samples] = deque(maxlen=round(30 / _BLOCK_SECONDS))
        self.stream = _open("output", name, self._fill)
        self.rate = int(self.stream.samplerate)

    @property
    def quiet_seconds(self) -> float:
        """Since its last sound came out."""
        return self._quiet / self.rate - float(self.stream.latency)

    @property
    def has_more(self) -> bool:
        """Whether some sound has not been handed to the device yet."""
        with self._lock:
            return bool(self._waiting)

    def play(self, message_id: str, audio: msr.Audio) -> None:
        """The audio is mono, at `rate`."""
        with self._lock:
            self._waiting.append((message_id, audio.samples.numpy()))

    def hush(self) -> None:
        with self._lock:
            self._waiting.clear()

    def played(self) -> dict[str, float]:
        """Seconds by message, for those that have been playing since the last call."""
        with self._lock:
            played, waiting = self._played, {message_id for message_id, _ in self._waiting}
            # The newest stays, since more of its sound may be on the way.
            self._played = {m: count for m, count in played.items() if m in waiting or m == list(played)[-1]}
        return {message_id: count / self.rate for message_id, count in played.items()}

    def sent(self) -> msr.Audio:
        """All that has gone to the device since the last call."""
        blocks = [self._sent.popleft() for _ in range(len(self._sent))]
        return msr.Audio(np.concatenate([np.zeros(0, np.float32), *blocks]), self.rate)

    def _fill(self, out: Samples, frames: int, *_: object) -> None:
        out.fill(0)
        filled = 0
        with self._lock:
            while self._waiting and filled < frames:
                message_id, samples = self._waiting.popleft()
                count = min(len(samples), frames - filled)
                out[filled : filled + count, 0] = samples[:count]
                self._played[message_id] = self._played.get(message_id, 0) + count
                filled += count
                if count < len(samples):
                    self._waiting.appendleft((message_id, samples[count:]))
            self._quiet = 0 if filled else self._quiet + frames
        self._sent.append(out[:, 0].copy())


class Microphone(_Device):
    """It may `cancel` the speaker's echo, or `avoid` it by giving silence while the room rings."""

    ECHO_SECONDS = 0.4

    def __init__(self, name: str | None, speaker: Speaker, echo: Literal["cancel", "avoid", "none"]) -> None:
        self._speaker, self._avoids = speaker, echo == "avoid"
        self._canceller = Canceller(float(speaker.stream.latency)) if echo == "cancel" else None
        self._blocks: queue.SimpleQueue[Samples] = queue.SimpleQueue()
        self.heard_anything = self.overflowed = False
        self.stream = _open("input", name, self._take)
        self.rate = int(self.stream.samplerate)

    def read(self, timeout: float) -> msr.Audio | None:
        """All that has come since the last call."""
        try:
            blocks = [self._blocks.get(timeout=timeout)]
        except queue.Empty:
            return None
        blocks += [self._blocks.get() for _ in range(self._blocks.qsize())]
        heard = msr.Audio(np.concatenate(blocks), self.rate)
        return self._canceller.push(heard, self._speaker.sent()) if self._canceller else heard

    def _take(self, block: Samples, frames: int, _time: object, status: Any) -> None:
        self.heard_anything = self.heard_anything or bool(block.any())
        self.overflowed |= status.input_overflow
        echoes = self._avoids and self._speaker.quiet_seconds < self.ECHO_SECONDS + self.stream.latency
        self._blocks.put(np.zeros(frames, np.float32) if echoes else block[:, 0].copy())
