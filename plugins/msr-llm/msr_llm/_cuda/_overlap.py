# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Starts a kernel while the one before it still runs, on the cards that can (Hopper and later).

A step is hundreds of kernels of a few microseconds, so the gaps between them would be much of its time.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MODE = 1


@functools.cache
def overlap(device: torch.device) -> dict[str, int]:
    """The launch options of a kernel that calls `take_turn`."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"OVERLAP": MODE if able else 0, "launch_pdl": able and MODE > 0}


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Waits for all earlier kernels. Every program calls it before it touches anything but weights."""
    if OVERLAP == 2:
        gdc_launch_dependents()
    if OVERLAP:
        gdc_wait()
    if OVERLAP == 1:
        gdc_launch_dependents()
