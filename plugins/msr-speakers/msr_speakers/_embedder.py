"""From two seconds of speech to a vector that stands for the voice."""

import functools
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray

Floats = NDArray[np.float32]

RATE = 16000
_BANDS, _FFT = 80, 512
_FRAME, _HOP = 400, 160
#: The model always gets this many frames. CAM++ pools them in 200s, and an exported model may count
#: the padding of an incomplete pool into its mean.
_FRAMES = 200
#: The samples that make those frames.
WINDOW = _FRAME + (_FRAMES - 1) * _HOP


class Embedder:
    """It keeps no state, so several stages may share one."""

    def __init__(self, artifact: Path, threads: int) -> None:
        files = sorted(artifact.glob("*.onnx")) if artifact.is_dir() else [artifact]
        if [file.suffix for file in files] != [".onnx"]:
            found = ", ".join(file.name for file in files) or "none"
            raise ValueError(f"expected one .onnx file of a speaker embedder at {artifact}; found {found}")
        # This covers Windows' events, and an application that has imported ONNX Runtime already.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its idle workers leave the cores to the transcriber.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(files[0], options, ["CPUExecutionProvider"])
            self._input = self._session.get_inputs()[0].name
            trial = self._run(np.random.default_rng(0).standard_normal((_FRAMES, _BANDS), np.float32))
        except Exception as error:  # ONNX Runtime's have no common class.
            wanted = f"an ONNX model that takes [batch, frames, {_BANDS}] filter banks"
            raise ValueError(f"{files[0]} is damaged, or is not {wanted}: {error}") from error
        if trial.ndim != 2 or not np.isfinite(trial).all():
            raise ValueError(f"{files[0]} is damaged, or is no speaker embedder: it gives no finite vector")

    def embed(self, samples: Floats) -> Floats:
        """A unit vector for up to `WINDOW` samples at `RATE`. Fewer are repeated."""
        # Otherwise a quiet voice would lose its weaker bands to the floor of the logarithm.
        banks = np.resize(filter_banks(samples / max(2 * abs(samples).max(), 1e-9)), (_FRAMES, _BANDS))
        vector = self._run(banks - banks.mean(0))[0]
        unit: Floats = vector / np.float32(max(float(np.linalg.norm(vector)), 1e-9))
        return unit

    def _run(self, banks: Floats) -> Floats:
        return np.asarray(self._session.run(None, {self._input: banks[None]})[0], np.float32)


def filter_banks(samples: Floats) -> Floats:
    """Kaldi's log energies, with its default settings and no dither: [frames, bands].

    It uses neither torch nor BLAS, whose threads would go on spinning on the cores that the model needs next.
    """
    padded = np.pad(samples, (0, max(0, _FRAME - len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::_HOP]
    frames = frames - frames.mean(1, keepdims=True)
    frames -= 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], 1)
    power = abs(np.fft.rfft(frames * np.hanning(_FRAME) ** 0.85, _FFT)) ** 2
    energies = np.einsum("tf,bf->tb", power.astype(np.float32), _triangles())
    banks: Floats = np.log(energies.clip(np.finfo(np.float32).eps))
    return banks


@functools.cache
def _triangles() -> Floats:
    """Evenly spaced in mels, from 20 Hz up: [bands, frequencies]."""
    mels = np.log1p(np.linspace(0, RATE / 2, _FFT // 2 + 1) / 700)
    peaks, step = np.linspace(np.log1p(20 / 700), mels[-1], _BANDS + 2, retstep=True)
    return np.asarray((1 - abs(mels - peaks[1:-1, None]) / step).clip(0), np.float32)
