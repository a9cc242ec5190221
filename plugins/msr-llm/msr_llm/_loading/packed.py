"""The native step's weights, from the cache of converted models."""

import mmap
from functools import partial
from pathlib import Path

import numpy as np

from msr_framework.modeling import cached
from msr_kernels.blocks import Source
from msr_llm._engine.native import weights as _weights
from msr_llm._loading.checkpoint import checkpoint_at
from msr_llm._model.family import Family

# One row of the embedding may bring this much into the process.
_HUGE_PAGE = 2**21


def packed_once(path: Path, llama: Family, source: Source, precision: str) -> _weights.Packed:
    def convert() -> tuple[object, object]:
        made = _weights.pack(llama, source, precision)
        return [made.layout.hex(), made.table_start, made.table_kind], made.data

    # Not "int8", since quantised weights stay as they are under it.
    form = "int4 weights" if precision == "int4" else "weights"
    (layout, *table), data = cached(path, checkpoint_at(path).files(), form, _weights.VERSION, convert)
    packed = _weights.Packed(np.frombuffer(data, np.uint8), bytes.fromhex(layout), *table)
    if isinstance(mapping := data.obj, mmap.mmap):
        start = len(mapping) - len(data) + packed.table_start
        if (start := start + -start % _HUGE_PAGE) < len(mapping):
            return packed._replace(release=partial(mapping.madvise, mmap.MADV_DONTNEED, start))
    return packed
