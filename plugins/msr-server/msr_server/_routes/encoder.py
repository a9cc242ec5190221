"""Audio chunks as one file, written while they come."""

import asyncio
import io
import threading
from fractions import Fraction
from typing import Any, Self

import av
import numpy as np

import msr_framework as msr

#: What OpenAI's clients assume for raw samples: 16 bits, little-endian, mono, at this rate.
RATE = 24_000

#: Format to container, codec, bit rate and media type.
FORMATS = {
    "pcm": ("s16le", "pcm_s16le", 0, "audio/pcm"),
    "pcm16": ("s16le", "pcm_s16le", 0, "audio/pcm"),
    "wav": ("wav", "pcm_s16le", 0, "audio/wav"),
    "flac": ("flac", "flac", 0, "audio/flac"),
    "mp3": ("mp3", "libmp3lame", 96_000, "audio/mpeg"),
    "opus": ("ogg", "libopus", 48_000, "audio/ogg"),
    "aac": ("adts", "aac", 64_000, "audio/aac"),
}
# Hand over each packet at once. Leave out the encoder's name, which would lengthen a WAV's 44-byte header.
_OPTIONS = {"flush_packets": "1", "fflags": "+bitexact"}


class _Pipe(io.BytesIO):
    """Tells the muxer not to come back to a header that has been sent."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """Unless `streamed`, all bytes come from `finish`, and the header states the length."""

    def __init__(self, name: str, *, streamed: bool) -> None:
        container, codec, bit_rate, _ = FORMATS[name]
        self._streamed = streamed
        self._file = _Pipe() if streamed else io.BytesIO()
        options = _OPTIONS | ({"page_duration": "100000"} if container == "ogg" else {})
        self._container = av.open(self._file, "w", format=container, container_options=options)
        self._stream: Any = self._container.add_stream(codec, rate=RATE)
        context: Any = self._stream.codec_context
        context.layout, context.bit_rate = "mono", bit_rate
        # Its resampler would start a thread for each core, which would stay until a garbage collection.
        context.thread_count = 1
        self._rate, self._position = 0, 0
        # A cancelled request leaves while its thread still encodes.
        self._lock = threading.Lock()
        self._open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        with self._lock:
            self._container.close()

    async def add(self, audio: msr.Audio) -> bytes:
        return await asyncio.to_thread(self._add, audio)

    async def finish(self) -> bytes:
        if not self._position:
            # Players take a file with no samples for a damaged one.
            head = await self.add(msr.Audio(np.zeros(RATE // 10, np.float32), RATE))
            return head + await self.finish()
        with self._lock:
            self._container.mux(self._stream.encode(None))
            self._container.close()
            return self._take()

    def _add(self, audio: msr.Audio) -> bytes:
        # The stream's own resampler carries its state across chunks, but accepts only the first one's rate.
        self._rate = self._rate or audio.sample_rate
        samples = audio.mono(self._rate).samples.numpy()
        for start in range(0, len(samples), RATE):
            block = np.clip(samples[None, start : start + RATE], -1, 1)
            frame = av.AudioFrame.from_ndarray(block, format="flt", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._position
            frame.time_base = Fraction(1, self._rate)
            self._position += frame.samples
            with self._lock:
                if not self._open:
                    return b""
                self._container.mux(self._stream.encode(frame))
        with self._lock:
            return self._take() if self._streamed else b""

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
