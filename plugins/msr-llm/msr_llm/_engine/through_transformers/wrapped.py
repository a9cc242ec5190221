"""One of transformers' models as a `Model`, which our own back ends run with their attention and cache.

It is given each token as a sequence of its own, with its position. So tokens can affect each other only
through the attention function that we register, which hands them to the back end's `attend`.
"""

import copy
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from msr_llm._engine.backend import Unfit
from msr_llm._engine.through_transformers.cache import empty_cache_at, state_name
from msr_llm._engine.through_transformers.fusions import fuse
from msr_llm._engine.through_transformers.operators import OnlyStaticOperators
from msr_llm._model.layers import Attend, Shape

_NAME = "msr"
_WIDEST_HEAD = 512
# How far masks and positions are tried in a model that states no limit.
_FAR = 2**20
# What models hand on to any attention function, and which changes no result. The mask has the window.
_IDLE = ("position_ids", "cache_position", "sliding_window", "logits_to_keep", "return_dict")
_pass: ContextVar[Callable[..., Tensor]] = ContextVar("pass")


class Attention(NamedTuple):
    """What one call of the attention function asks for."""

    shape: Shape
    window: int | None
    scale: float | None
    cap: float | None


@attrs.frozen
class _Mask:
    """In place of a mask: the function that says whether a position sees another."""

    sees: Callable[..., Tensor]


def _attention(module: nn.Module, *given: Any, **options: Any) -> tuple[Tensor, None]:
    return _pass.get()(*given, **options), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda *, mask_function, **_: _Mask(mask_function))


class Wrapped:
    def __init__(self, model: Any, limit: int | None, undo: ExitStack) -> None:
        """Changes the model until `undo` is closed. `limit` is the most positions that it takes."""
        undo.callback(setattr, model.config, "_attn_implementation", model.config._attn_implementation)
        model.config._attn_implementation = _NAME
        self._model, self._base, self._embedding = model, model.base_model, model.get_input_embeddings()
        self._limit = min(limit or _FAR, _FAR)
        x = self.embed(torch.arange(3, device=model.device))
        self.device, self.dtype = x.device, x.dtype
        #: Only its vocabulary and its width. Each layer has its own heads.
        self.shape = Shape(
            model.config.get_text_config(decoder=True).vocab_size, x.shape[1], 0, 0, 0, 0, 0, 0.0
        )
        self.layers: list[Attention] = []
        try:
            output = self._run(x, self._describe)
        except (TypeError, AttributeError) as error:
            raise Unfit(f"its code does not take our attention and mask ({error})") from error
        if not self.layers:
            raise Unfit("its attention is its own")
        # The model without its layers, since many scale or cap the logits in their own code.
        self._head = copy.copy(model)
        self._head._modules = model._modules | {model.base_model_prefix: _Given(type(output))}
        fuse(model, undo)
        self._check_positions(x)
        self._keeps_results = self._uses_old_results(x)
        for count in (1, len(x)):
            self._check_operators(torch.arange(count, device=x.device))

    def embed(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._embedding(tokens)
        return rows

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        numbers = itertools.count()

        def ours(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
            layer = self.layers[number := next(numbers)]
            options = {"window": layer.window, "scale": layer.scale, "cap": layer.cap}
            attended = attend(number, q.squeeze(2), k.squeeze(2), v.squeeze(2), **options).unsqueeze(1)
            return attended.clone() if self._keeps_results else attended

        states: Tensor = self._run(x, ours, positions).last_hidden_state
        return states.squeeze(1)

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=states.unsqueeze(1), use_cache=False).logits
        return logits.squeeze(1)

    def _run(
        self, x: Tensor, attention: Callable[..., Tensor], positions: Tensor | None = None, **inputs: Any
    ) -> Any:
        positions = torch.arange(len(x), device=x.device) if positions is None else positions
        # With no mask, transformers would read the positions on the host, to look for joined sequences.
        inputs["attention_mask"] = x.new_ones(len(x), 1, dtype=torch.bool)
        token = _pass.set(attention)
        try:
            return self._base(
                inputs_embeds=x.unsqueeze(1), position_ids=positions.unsqueeze(1), use_cache=False, **inputs
            )
        finally:
            _pass.reset(token)

    def _describe(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        scale, cap = options.pop("scaling", None), options.pop("softcap", None)
        if options.pop("is_causal", None) is False:
            raise Unfit("its attention looks ahead")
        for name, value in options.items():
            if name not in _IDLE and (isinstance(value, Tensor) or value):
                raise Unfit(f"its attention takes {name}")
        if not isinstance(attention_mask, _Mask):
            raise Unfit("it makes its own mask")
        if not (k.shape == v.shape and q.shape[2:] == k.shape[2:] == (1, q.shape[3])):
            raise Unfit("its queries, keys and values differ in size")
        if q.shape[3] > _WIDEST_HEAD or {q.dtype, k.dtype, v.dtype} != {self.dtype}:
            raise Unfit(f"its heads are {q.shape[3]} wide, in {q.dtype}")
        shape = attrs.evolve(self.shape, heads=q.shape[1], kv_heads=k.shape[1], head_dim=q.shape[3])
        self.layers.append(Attention(shape, _window(attention_mask, self._limit), scale, cap))
        return _stand_in(q, k, v)

    def _check_positions(self, x: Tensor) -> None:
        """Some count positions by their cache, for an effect that only shows after thousands of tokens."""
        caches = (empty_cache_at(self._model, length) for length in (0, max(self._limit - 8, 1)))
        near, far = (self._run(x.clone(), _stand_in, None, **{state_name(self._model): it}) for it in caches)
        if not torch.equal(near.last_hidden_state, far.last_hidden_state):
            raise Unfit("it takes positions from its own cache")

    def _uses_old_results(self, x: Tensor) -> bool:
        """What `attend` gives may last only until its next call."""
        results: list[Tensor] = []

        def spoiling(*given: Any, **_: Any) -> Tensor:
            if results:
                results.pop().fill_(torch.nan)
            results.append(_stand_in(*given))
            return results[0]

        return bool(self._run(x.clone(), spoiling).last_hidden_state.isnan().any())

    def _check_operators(self, tokens: Tensor) -> None:
        def run() -> None:
            self.logits(self._run(self.embed(tokens), _stand_in, tokens).last_hidden_state.squeeze(1))

        # What only the first pass does, such as compiling a kernel, is done before a capture too.
        run()
        with OnlyStaticOperators():  # type: ignore[no-untyped-call]
            run()


def _stand_in(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    """Of the shape of attention, and dependent on all three."""
    return (q + (k + v).mean(1, keepdim=True)).transpose(1, 2).contiguous()


def _window(mask: _Mask, limit: int) -> int | None:
    """From the mask, which is what transformers' own attention goes by."""
    keys, zero = torch.arange(limit), torch.tensor(0)
    window = int(mask.sees(zero, zero, keys[-1], keys).sum())
    for query in {min(it, limit - 1) for it in (0, window - 1, window, limit // 2 + 1, limit)}:
        if not torch.equal(
            mask.sees(zero, zero, keys[query], keys), (keys <= query) & (keys > query - window)
        ):
            raise Unfit("its mask is neither causal nor a sliding window")
    return window if window < limit else None


class _Given(nn.Module):
    """In place of a model's layers: gives its input as their output."""

    def __init__(self, output: type) -> None:
        super().__init__()
        self._output = output

    @property
    def decoder(self) -> "_Given":
        """Where OPT and its like keep their layers."""
        return self

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output(last_hidden_state=inputs_embeds)
