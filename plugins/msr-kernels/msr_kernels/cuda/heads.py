"""A layer's attention from its projection on, in whichever kernels are quickest for it on this card."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msr_kernels.cuda import needs
from msr_kernels.cuda.attention import Heads, TokenAttention, attend_tiles
from msr_kernels.cuda.rotary import rotate_and_store


class Attention:
    """Holds the buffers for any of these layers. A result, `[tokens, heads, head_dim]`, lasts one call.

    `qkv` is `[parts, tokens, width]`, to be summed. `rows` and `places` are int32 `[tokens]`, and a token
    with a negative row is padding. `angles` are the tokens' lines of the rope, if not their places.
    """

    def __init__(self, layers: Sequence[Heads], max_tokens: int, max_decoded: int) -> None:
        heads, head_dim = max(it.count for it in layers), max(it.head_dim for it in layers)
        keys = layers[0].keys
        self._queries, self._results = (keys.new_zeros(max_tokens * heads * head_dim) for _ in range(2))
        self._gates = torch.zeros_like(self._queries) if any(it.gated for it in layers) else None
        self._by_token = TokenAttention(max_decoded, heads, head_dim, keys.device)
        self._in_one = None
        if needs.hopper_kernels_run_on(keys.device):
            from msr_kernels.cuda.hopper.attention import StepAttention

            self._in_one = StepAttention(max_decoded, heads, head_dim, keys.device)

    def decode(
        self,
        heads: Heads,
        qkv: Tensor,
        *,
        rows: Tensor,
        places: Tensor,
        angles: Tensor | None = None,
        rows_repeat: bool = True,
    ) -> Tensor:
        """Each token attends by itself. `rows_repeat` says that a row may have several tokens."""
        queries, out, gates = self._buffers(heads, len(rows))
        if self._in_one is not None and self._in_one.takes(heads):
            self._in_one(heads, qkv, rows, places, angles, out, rows_repeat)
        else:
            rotate_and_store(heads, qkv, rows, places, angles, queries, gates)
            self._by_token(heads, queries, rows, places, out, gates)
        return out

    def read(
        self,
        heads: Heads,
        qkv: Tensor,
        *,
        rows: Tensor,
        places: Tensor,
        tiles: Tensor,
        angles: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """For pieces of prompts, end to end. `attend_tiles` says what `tiles` and `ahead` are."""
        queries, out, gates = self._buffers(heads, len(rows))
        rotate_and_store(heads, qkv, rows, places, angles, queries, gates)
        attend_tiles(heads, queries, tiles, out, gates, ahead)
        return out

    def _buffers(self, heads: Heads, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
        size = torch.Size((count, heads.count, heads.head_dim))
        queries, out = (buffer[: size.numel()].view(size) for buffer in (self._queries, self._results))
        return queries, out, self._gates if heads.gated else None
