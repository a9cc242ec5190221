"""Comparing, cutting and counting the values that the conformance check handles."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import logging
import reprlib
import threading
import types
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from .._media.audio import Audio
from .._media.video import Video


def difference(got: Any, expected: Any, tolerance: float) -> str:
    """How two values differ, or "" if they do not. Numbers may differ by `tolerance`."""
    import numpy as np
    import torch

    unequal = f"{reprlib.repr(got)} instead of {reprlib.repr(expected)}"
    if type(got) is not type(expected):
        return unequal
    if isinstance(got, torch.Tensor | np.ndarray | float):
        a, b = torch.as_tensor(got), torch.as_tensor(expected)
        if a.shape != b.shape:
            return f"shape {list(a.shape)} instead of {list(b.shape)}"
        if torch.allclose(a.double(), b.double(), rtol=0, atol=tolerance, equal_nan=True):
            return ""
        return f"values differ by up to {(a.double() - b.double()).abs().max().item():.3g}"
    if attrs.has(type(got)):
        got, expected = attrs.asdict(got, recurse=False), attrs.asdict(expected, recurse=False)
    elif dataclasses.is_dataclass(got):
        names = [field.name for field in dataclasses.fields(got)]
        got, expected = ({name: getattr(value, name) for name in names} for value in (got, expected))
    elif isinstance(got, list | tuple):
        got, expected = dict(enumerate(got)), dict(enumerate(expected))
    if not isinstance(got, Mapping):
        return "" if got == expected else unequal
    if got.keys() != expected.keys():
        return unequal
    found = ((key, difference(got[key], expected[key], tolerance)) for key in got)
    return next((f"{key}: {text}" for key, text in found if text), "")


def length(value: Any) -> int:
    """Along time, for a value of a kind that joins."""
    if isinstance(value, Audio):
        return value.samples.shape[-1]
    return len(value.frames if isinstance(value, Video) else value)


def cut(value: Any, points: Iterable[int]) -> list[Any]:
    spans = [slice(*span) for span in itertools.pairwise([0, *sorted(points), length(value)])]
    if isinstance(value, Audio):
        return [Audio(value.samples[..., span], value.sample_rate) for span in spans]
    if isinstance(value, Video):
        return [Video(value.frames[span], value.fps) for span in spans]
    return [value[span] for span in spans]


#: These lead to the whole process, whose growth is not the stage's.
_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.FrameType, logging.Logger, threading.Thread)


def references_from(stage: object) -> int:
    """How many references can be followed from a stage and from its class's attributes."""
    waiting = [stage, *vars(type(stage)).values()]
    seen, count = set(), 0
    while waiting:
        thing = waiting.pop()
        count += 1
        if id(thing) not in seen and not issubclass(type(thing), _NOT_STATE):
            seen.add(id(thing))
            waiting += gc.get_referents(thing)
    return count
