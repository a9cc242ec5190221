"""Two ways to run a model with its own attention: in batches, or a request at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import TorchBackend
from msr_llm._engine.through_transformers.cache import RowCache, arguments, state_name

# They take no positions, but their attention's bias allows for padding.
_ALIBI = ("bloom", "mpt")


class _ModelBackend(TorchBackend):
    name = "transformers"

    def __init__(self, model: Any, max_batch: int) -> None:
        super().__init__(model.config.get_text_config(decoder=True).vocab_size, max_batch, model.device)
        self._model, self._takes, self._state_name = model, arguments(model), state_name(model)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        embeds: Tensor = self._model.get_input_embeddings()(torch.tensor(tokens, device=self._device))
        return embeds

    def _call(self, feeds: Sequence[Feed], state: Any, **inputs: Any) -> Any:
        if any(feed.embeds is not None for feed in feeds):
            raise ValueError("a model that runs through transformers takes tokens, not embeddings")
        tokens = torch.tensor([feed.tokens for feed in feeds], device=self._device)
        inputs |= {self._state_name: state, "use_cache": True, "logits_to_keep": 1}
        return self._model(tokens, **{name: value for name, value in inputs.items() if name in self._takes})


class BatchedBackend(_ModelBackend):
    """For models whose only state is the keys and values of their attention."""

    def __init__(self, model: Any, max_seq: int, max_batch: int) -> None:
        super().__init__(model, max_batch)
        self._cache = RowCache(
            len(DynamicCache(config=model.config).layers), max_batch, max_seq, model.device
        )

    @staticmethod
    def fits(model: Any) -> bool:
        if "position_ids" not in arguments(model) and model.config.model_type not in _ALIBI:
            return False
        layers = DynamicCache(config=model.config).layers
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._cache.copy_prefix(source, target, length)

    def _read(self, feed: Feed) -> Tensor:
        return self._run([feed])[0]

    def _decode(self, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        # Rounding depends on a batch's size and its longest row, so a seeded request has a pass of its own.
        free = [feed for feed in feeds if not self._seeded[feed.row]]
        together = iter(self._run(free) if free else ())
        return [self._run([feed])[0] if self._seeded[feed.row] else next(together) for feed in feeds]

    def _run(self, feeds: Sequence[Feed]) -> Tensor:
        rows, starts = [feed.row for feed in feeds], [feed.start for feed in feeds]
        logits: Tensor = self._call(feeds, **self._cache.inputs(rows, starts, len(feeds[0].tokens))).logits
        return logits[:, -1]


class UnbatchedBackend(_ModelBackend):
    """For models with other state, such as state-space layers. Each row keeps what the model itself made."""

    def __init__(self, model: Any, max_seq: int, max_batch: int) -> None:
        super().__init__(model, max_batch)
        # Such a state cannot be taken back to an earlier position, and not every model can go on from it by
        # several tokens. So a prompt is read whole, and never reused.
        self.max_feed_tokens = self.reuse_multiple = max_seq
        self._states: dict[int, Any] = {}

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        raise ValueError("this model's state cannot be reused")

    def close(self) -> None:
        super().close()
        self._states.clear()

    def _read(self, feed: Feed) -> Tensor:
        end = feed.start + len(feed.tokens)
        positions = torch.arange(feed.start, end, device=self._device)[None]
        state = self._states[feed.row] if feed.start else None
        output = self._call([feed], state, position_ids=positions)
        self._states[feed.row] = output[self._state_name]
        logits: Tensor = output.logits[0, -1]
        return logits

    def _decode(self, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        return [self._read(feed) for feed in feeds]
