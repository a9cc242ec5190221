"""The passes of a model that is torch code of its own, with our attention over the paged cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from msr_kernels.cuda.attention import Heads
from msr_kernels.cuda.heads import Attention
from msr_kernels.cuda.norm import GIVEN, SAMPLED
from msr_llm._engine.cuda.cache import Held
from msr_llm._model.architecture import Model
from msr_llm._model.stack import Visit


class Design(NamedTuple):
    """What the back end must know of a model before it runs it."""

    vocab: int
    hidden: int
    layers: Sequence[Held]
    device: torch.device


class OpaqueModel:
    """As `FusedModel`, for a `Model` in bf16 that never waits for the device. It takes no given positions."""

    def __init__(
        self, model: Model, design: Design, caches: Sequence[Heads], max_tokens: int, max_decoded: int
    ) -> None:
        self._model, self._caches = model, caches
        self._attention = Attention(caches, max_tokens, max_decoded)
        self.stream = torch.zeros(max_tokens, design.hidden, dtype=torch.bfloat16, device=design.device)
        self.states = torch.zeros_like(self.stream)

    def embed(self, tokens: Tensor, rows: Tensor, sampled: Tensor) -> None:
        stream = self.stream[: len(tokens)]
        last = sampled.index_select(0, rows.clamp(0, len(sampled) - 1))
        ids = torch.where(tokens == SAMPLED.value, last, tokens)
        given = (tokens == GIVEN.value) & (rows >= 0)
        stream.copy_(torch.where(given[:, None], stream, self._model.embed(ids.clamp_min(0).long())))

    def decode(
        self,
        rows: Tensor,
        places: Tensor,
        positions: Tensor | None = None,
        rows_repeat: bool = True,
        beside: object = None,
    ) -> Tensor:
        return self._run(rows, places, partial(self._attention.decode, rows_repeat=rows_repeat))

    def read(
        self,
        rows: Tensor,
        places: Tensor,
        tiles: Tensor,
        positions: Tensor | None = None,
        visit: Visit | None = None,
        beside: object = None,
    ) -> Tensor:
        return self.states[: len(rows)].copy_(
            self._run(rows, places, partial(self._attention.read, tiles=tiles))
        )

    def logits(self, states: Tensor, out: Tensor) -> None:
        out.copy_(self._model.logits(states))

    def _run(self, rows: Tensor, places: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        def attend(
            layer: int,
            q: Tensor,
            k: Tensor,
            v: Tensor,
            window: int | None = None,
            scale: float | None = None,
            cap: float | None = None,
        ) -> Tensor:
            heads = attrs.evolve(self._caches[layer], scale=scale, cap=cap)
            found = Held(q.shape[1], k.shape[1], k.shape[2], window)
            if found != (held := Held(heads.count, heads.kv_heads, heads.head_dim, heads.window)):
                raise ValueError(f"layer {layer} attends as {found}, but its cache was made for {held}")
            qkv = torch.cat([q, k, v], 1).bfloat16().reshape(1, len(rows), -1).contiguous()
            return attention(heads, qkv, rows=rows, places=places).to(q.dtype)

        # A padding line's place is stale, and the model may look its position up in a table.
        return self._model(self.stream[: len(rows)], torch.where(rows < 0, 0, places).long(), attend)
