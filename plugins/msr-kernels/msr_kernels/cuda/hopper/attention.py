"""Launches `attention.cu`."""

import functools

import torch
from torch import Tensor

from msr_kernels.cuda.attention import LEAST_SPLIT, PAGE, SPLITS, Heads
from msr_kernels.cuda.hopper.kernel import Kernel
from msr_kernels.cuda.tiles import card_of


class StepAttention:
    """`rotate_and_store` and `TokenAttention` in one, for heads that are no more and no wider than these."""

    def __init__(self, max_tokens: int, heads: int, head_dim: int, device: torch.device) -> None:
        self._splits = torch.empty(
            max_tokens, SPLITS, heads, head_dim + 2, dtype=torch.float32, device=device
        )
        self._arrived = torch.zeros(max_tokens, heads, dtype=torch.int32, device=device)

    @staticmethod
    def takes(heads: Heads) -> bool:
        fits = heads.head_dim in (64, 128, 256) and heads.count <= 8 * heads.kv_heads
        return heads.pages is not None and fits and heads.is_plain

    def __call__(
        self,
        heads: Heads,
        qkv: Tensor,
        rows: Tensor,
        positions: Tensor,
        angles: Tensor | None,
        out: Tensor,
        rows_repeat: bool,
    ) -> None:
        """`qkv` is `[parts, tokens, width]`. `rows_repeat` says that a row may have several tokens."""
        count, (scale, cap), norms = len(rows), heads.in_base_two(), heads.norms
        # A multiprocessor holds three programs with deep rings, or four with shallow ones.
        slots = 4 if count * heads.kv_heads <= 3 * card_of(qkv.device).processors else 3
        kernel = _kernel(
            qkv.device,
            DIM=heads.head_dim,
            GROUP=heads.count // heads.kv_heads,
            PROJECTED="float" if qkv.dtype == torch.float32 else "bf16",
            PARTS=len(qkv),
            HEAD_NORMS=int(norms is not None),
            OFFSET=norms[0].offset if norms else 0,
            TURNED=heads.turned,
            ANGLES=int(angles is not None),
            WINDOW=heads.window or 0,
            CAP=cap or 0,
            # A larger ring would find no room beside the product before it.
            SLOTS=2 if heads.head_dim > 128 else slots,
        )
        buffers = (
            qkv,
            *(heads.rope or (None, None)),
            *([norm.weight for norm in norms] if norms else (None, None)),
            rows,
            positions,
            heads.pages,
            heads.keys,
            heads.values,
            self._splits,
            self._arrived,
        )
        last = float(norms[0].eps if norms else 0), scale, angles
        if rows_repeat:
            kernel((heads.kv_heads, count, 1), *buffers, None, heads.width, False, *last)
        grid = heads.kv_heads, count, heads.programs_sharing(count)
        kernel(grid, *buffers, out, heads.width, rows_repeat, *last)


@functools.cache
def _kernel(device: torch.device, DIM: int, SLOTS: int, **macros: object) -> Kernel:
    macros |= {"DIM": DIM, "SLOTS": SLOTS, "PAGE": PAGE.value, "SPLITS": SPLITS, "LEAST_SPLIT": LEAST_SPLIT}
    return Kernel("attention", macros, 128, SLOTS * PAGE.value * 2 * DIM)
