"""The native step's weights, from the cache of converted models."""

import hashlib
import json
import mmap
from functools import partial
from pathlib import Path

import numpy as np

from msr_framework.modeling import cached
from msr_kernels.blocks import Source
from msr_llm._engine.native import weights as _weights
from msr_llm._engine.native.plan import Plan
from msr_llm._loading.checkpoint import checkpoint_at
from msr_llm._model.architecture import code_version
from msr_llm._model.family import Family

# One line of a table may bring this much into the process.
_HUGE_PAGE = 2**21


def packed_once(path: Path, family: Family, source: Source, precision: str) -> _weights.Packed:
    def convert() -> tuple[object, object]:
        made = _weights.pack(family, source, precision)
        return [made.layout.hex(), made.plan, made.step_bytes, made.tables], made.data

    # Not "int8", since quantised weights stay as they are under it.
    form = "int4 weights" if precision == "int4" else "weights"
    settings = hashlib.sha256(json.dumps(dict(family.settings), sort_keys=True).encode()).hexdigest()[:16]
    version = _weights.VERSION, code_version(family), settings
    (layout, plan, step_bytes, tables), data = cached(
        path, checkpoint_at(path).files(), form, version, convert
    )
    packed = _weights.Packed(
        np.frombuffer(data, np.uint8),
        bytes.fromhex(layout),
        Plan.from_json(*plan),
        step_bytes,
        [_weights.Table(*it) for it in tables],
    )
    if isinstance(mapping := data.obj, mmap.mmap):
        start = len(mapping) - len(data) + packed.step_bytes
        if (start := start + -start % _HUGE_PAGE) < len(mapping):
            return packed._replace(release=partial(mapping.madvise, mmap.MADV_DONTNEED, start))
    return packed
