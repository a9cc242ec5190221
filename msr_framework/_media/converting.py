"""FFmpeg's resampler, with no threads of its own, and freed as soon as it is dropped."""

import gc

import av
from av.filter import Graph


class Converter:
    """Frames to interleaved floats of one layout and rate."""

    def __init__(self, layout: av.AudioLayout | str, rate: int) -> None:
        self._resampler = av.AudioResampler("flt", layout, rate, threads=1)

    def convert(self, frame: av.AudioFrame | None) -> list[av.AudioFrame]:
        """None ends the stream."""
        return self._resampler.resample(frame)

    def __del__(self) -> None:
        # PyAV's graph and its filters refer to each other, and it has no call that parts them. The collector
        # cannot see FFmpeg's buffers, so a server would pile them up between collections.
        graphs = [part for part in gc.get_referents(self._resampler) if isinstance(part, Graph)]
        for filters in gc.get_referents(*graphs):
            if isinstance(filters, dict | list):
                filters.clear()
