# mypy: allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"
"""Starts a kernel while the one before it still runs, on the cards that can (Hopper and later).

A step is hundreds of kernels of a few microseconds, so the gaps between them would be much of its time.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def overlap(device: torch.device) -> dict[str, bool]:
    """The launch options of a kernel that calls `take_turn`."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"OVERLAP": able, "launch_pdl": able}


@triton.jit
def take_turn(OVERLAP: tl.constexpr, LET_NEXT_START: tl.constexpr = True) -> None:
    """Waits for the kernel before this one, and lets the next one start, or leaves that to `let_next_start`.

    Until then a program writes nothing, and reads only what that kernel does not write.
    """
    if OVERLAP:
        gdc_wait()
    let_next_start(OVERLAP and LET_NEXT_START)


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, length: tl.tensor, wanted: tl.tensor = True) -> None:
    """Asks for runs of `length` 16-bit values, aligned to 16 bytes, to be brought to the L2 cache.

    A warp's threads ask one after another, so a few long runs are cheaper than many short ones.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred go; setp.ne.b32 go, $2, 0; @go cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [starts.to(tl.int64), tl.where(wanted, 2 * length, 0)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
