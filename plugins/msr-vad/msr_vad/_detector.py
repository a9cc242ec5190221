"""The model, run over a stream."""

import functools
import importlib.metadata
import os
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

import msr_framework as msr

Floats = NDArray[np.float32]

_MODEL = "silero_vad/data/silero_vad_16k_sequence.onnx"
# The model reads each frame with this many samples of the one before.
_OVERLAP = 64
_FRAMES_PER_CALL = 512


@functools.cache
def _session() -> Any:
    """One for the process: it keeps no state, and any thread may run it."""
    # ONNX Runtime reports to Microsoft by default. Only this, set before it starts, stops every event.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # type: ignore[import-untyped]

    # For Windows' own telemetry, and for an application that started ONNX Runtime before us.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False
    # Importing silero_vad would set torch to one thread.
    model = importlib.metadata.distribution("silero-vad").locate_file(_MODEL)
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


class Detector:
    """How likely each 32 ms of one stream is to be speech. The size of the pieces makes no difference."""

    RATE: Final = 16000
    #: A frame's samples at `RATE`.
    FRAME: Final = 512

    def __init__(self) -> None:
        self._session = _session()
        self._resampler = msr.Resampler(self.RATE)
        self._restart()

    def push(self, audio: msr.Audio) -> Floats:
        """A probability for each frame that this piece completes. It may have any rate and channels."""
        if isinstance(audio, msr.Audio) and not np.isfinite(audio.samples.detach().numpy()).all():
            # The model's memory would carry one such sample into every later frame.
            raise ValueError("the audio holds NaN or infinite samples")
        return self._read(self._resampler.push(audio).samples.detach().numpy())

    def flush(self) -> Floats:
        """The last frames, filled up with silence. The next `push` begins another stream."""
        rest = self._resampler.flush().samples.numpy()
        missing = -(len(self._unread) - _OVERLAP + len(rest)) % self.FRAME
        probabilities = self._read(np.pad(rest, (0, missing)))
        self._restart()
        return probabilities

    def _restart(self) -> None:
        self._unread: Floats = np.zeros(_OVERLAP, np.float32)
        self._memory = {name: np.zeros((1, 1, 128), np.float32) for name in "hc"}

    def _read(self, samples: Floats) -> Floats:
        samples = np.concatenate([self._unread, samples])
        count = (len(samples) - _OVERLAP) // self.FRAME
        self._unread = samples[count * self.FRAME :].copy()
        found = [np.zeros(0, np.float32)]
        for first in range(0, count, _FRAMES_PER_CALL):
            frames = np.lib.stride_tricks.sliding_window_view(samples, _OVERLAP + self.FRAME)[:: self.FRAME]
            inputs = {"input": frames[first : first + _FRAMES_PER_CALL].copy(), **self._memory}
            probabilities, hidden, cell = self._session.run(["speech_probs", "hn", "cn"], inputs)
            self._memory = {"h": hidden, "c": cell}
            found.append(probabilities)
        return np.concatenate(found)
