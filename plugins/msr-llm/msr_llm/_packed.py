"""The native step's weights, from the cache of converted models."""

from pathlib import Path

import numpy as np

from msr_llm._checkpoint import checkpoint_at
from msr_llm._converted._store import cached
from msr_llm._cpu import _weights
from msr_llm._model._blocks import Source
from msr_llm._model._llama import Llama


def packed_once(path: Path, llama: Llama, source: Source, precision: str) -> _weights.Packed:
    def convert() -> tuple[object, object]:
        data, layout, *table = _weights.pack(llama, source, precision)
        return [layout.hex(), *table], data

    # Not "int8", since quantised weights stay as they are under it.
    form = "int4 weights" if precision == "int4" else "weights"
    (layout, *table), data = cached(path, checkpoint_at(path).files(), form, _weights.VERSION, convert)
    return _weights.Packed(np.frombuffer(data, np.uint8), bytes.fromhex(layout), *table)
