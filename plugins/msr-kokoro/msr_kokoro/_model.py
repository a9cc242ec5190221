"""The model and its voices' files. They keep no state between calls, so several engines may share them."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SAMPLE_RATE = 24_000
_STYLE_SIZE, _STYLES = 256, 510
_EDGE = 0


def read_styles(file: Path) -> Floats:
    """A voice: its style for each number of phonemes, as raw floats."""
    rows, rest = divmod(file.stat().st_size, 4 * _STYLE_SIZE)
    # The oldest voices have two rows more.
    if rest or rows not in (_STYLES, _STYLES + 2):
        raise ValueError(
            f"{file} is not a Kokoro voice: a .bin file of {_STYLES} x {_STYLE_SIZE} float32 values"
        )
    styles = np.fromfile(file, "<f4").reshape(rows, 1, _STYLE_SIZE)
    if not np.isfinite(styles).all():
        raise ValueError(f"the voice {file} is damaged: some of its values are not finite")
    return styles


class Model:
    def __init__(self, file: Path, tokenizer: Path, threads: int) -> None:
        try:
            self._ids: dict[str, int] = json.loads(tokenizer.read_bytes())["model"]["vocab"]
        except (OSError, ValueError, KeyError) as error:
            raise ValueError(f"cannot read Kokoro's alphabet from {tokenizer}: {error!r}") from error
        # For Windows' own telemetry, and for an application that started ONNX Runtime before us.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # Idle workers sleep, and no plan is kept for each length of piece.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads, options.enable_mem_pattern = threads, False
        try:
            self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no class of their own.
            raise ValueError(f"{file} is cut off, damaged or no ONNX model: {error}") from error

    def say(self, phonemes: Sequence[str], styles: Floats, speed: float) -> Floats:
        # As the makers' tokenizer does, this drops the few marks of IPA that the model lacks.
        ids = [self._ids[phoneme] for phoneme in phonemes if phoneme in self._ids]
        inputs = {
            "input_ids": np.array([[_EDGE, *ids, _EDGE]], np.int64),
            "style": styles[len(ids)],
            "speed": np.array([speed], np.float32),
        }
        samples: Floats = self._session.run(None, inputs)[0].reshape(-1)
        return samples
