"""Sound as the protocol carries it: base64 of bare mono samples."""

import base64
from typing import Any

import av
import numpy as np

import msr_framework as msr
from msr_live._realtime.errors import BadEvent

#: The codec, the rate and the bytes of a sample.
_FORMATS = {
    "audio/pcm": ("pcm_s16le", 24_000, 2),
    "audio/pcmu": ("pcm_mulaw", 8_000, 1),
    "audio/pcma": ("pcm_alaw", 8_000, 1),
}
# A long sentence in one event would pass the 1 MiB at which WebSocket libraries hang up.
_PIECE_SECONDS = 1


def _codec(name: str, mode: Any) -> Any:
    codec, rate, _ = _FORMATS[name]
    context: Any = av.CodecContext.create(codec, mode)
    context.sample_rate, context.layout, context.format = rate, "mono", "s16"
    return context


class Decoder:
    """Reads one stream, whose pieces may end in the middle of a sample."""

    def __init__(self, name: str) -> None:
        self.name = name
        _, self._rate, self._width = _FORMATS[name]
        self._codec = _codec(name, "r")
        self._rest = b""

    def decode(self, text: str, param: str) -> msr.Audio:
        try:
            data = self._rest + base64.b64decode(text, validate=True)
        except ValueError as error:
            raise BadEvent(f"'{param}' is not base64: {error}", param) from None
        whole = len(data) - len(data) % self._width
        self._rest = data[whole:]
        frames = self._codec.decode(av.Packet(data[:whole])) if whole else []
        samples = np.concatenate([np.zeros(0, np.int16), *(frame.to_ndarray()[0] for frame in frames)])
        return msr.Audio(samples / np.float32(32768), self._rate)


class Encoder:
    """Writes one reply, whatever its voice's rate."""

    def __init__(self, name: str) -> None:
        _, self._rate, _ = _FORMATS[name]
        self._codec = _codec(name, "w")
        self._resampler = msr.Resampler(self._rate)

    def push(self, audio: msr.Audio) -> list[str]:
        return self._encode(self._resampler.push(audio))

    def flush(self) -> list[str]:
        return self._encode(self._resampler.flush())

    def _encode(self, audio: msr.Audio) -> list[str]:
        samples = np.clip(np.rint(audio.samples.detach().numpy() * 32768), -32768, 32767).astype(np.int16)
        pieces = []
        for start in range(0, len(samples), step := _PIECE_SECONDS * self._rate):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + step], "s16", "mono")
            frame.sample_rate = self._rate
            pieces.append(base64.b64encode(b"".join(map(bytes, self._codec.encode(frame)))).decode())
        return pieces
