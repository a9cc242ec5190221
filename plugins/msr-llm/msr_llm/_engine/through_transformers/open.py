"""Builds one of transformers' models from our own reading of its weights, and finds how to run it."""

import logging
import resource
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from msr_framework.modeling import Tensors
from msr_kernels.cuda.needs import kernels_run_on
from msr_llm._engine.backend import Backend, Feed, Unfit
from msr_llm._engine.portable.backend import PortableBackend, TorchBackend
from msr_llm._engine.through_transformers.backends import BatchedBackend, UnbatchedBackend
from msr_llm._engine.through_transformers.products import give_products
from msr_llm._engine.through_transformers.wrapped import Wrapped

_log = logging.getLogger("msr_llm")
# The error in the logits, as a share of their size, that rounding explains: in fp32, and at the very most.
_EXACT, _LOOSEST = 1e-3, 0.2
_LEAST_MAPPED_BYTES = 2**20
_Kind = Callable[[Any, int, int], TorchBackend]


def open_model(
    config: Any, tensors: Tensors, device: torch.device, precision: str, limit: int | None
) -> "Opened":
    """`tensors` may be mapped, and `limit` is the model's own on positions."""
    if precision != "auto" or device.type != "cpu":
        return Opened(config, tensors, device, "bf16" if precision == "auto" else precision, limit)
    try:
        return Opened(config, tensors, device, "int8", limit)
    except _FailsRounded as error:
        _log.warning("%s, so it runs in fp32", error)
    return Opened(config, tensors, device, "fp32", limit)


class _FailsRounded(ValueError):
    """As does a model that changes its own weights."""


class Opened:
    """A model with our products, and the quickest way of running it that gives the right logits.

    Models differ in how they use a cache, so each way is tried on a few tokens before it is trusted.
    """

    def __init__(
        self, config: Any, tensors: Tensors, device: torch.device, precision: str, limit: int | None
    ) -> None:
        wide = precision == "fp32" or (device.type == "cpu" and precision != "bf16")
        dtype = torch.float32 if wide else torch.bfloat16
        weights = _read(tensors)
        # Matrices that are to be rounded stay as they are stored until then.
        stored = max(weights.values(), key=Tensor.numel).dtype if wide and precision != "fp32" else dtype
        # In bf16, a GPU's own attention is very slow for each length that it has not seen, and all are new
        # here. torch's has no soft cap, which transformers then leaves out.
        capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        model = _built(config, weights, stored, eager=bool(capped) or (device.type == "cuda" and not wide))
        del weights
        try:
            give_products(model, device, dtype, precision, limit)
            check = _Check(model, rounded=precision != "fp32")
        except (RuntimeError, TypeError, AttributeError) as error:
            if precision not in ("int8", "int4") or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _FailsRounded(f"this {config.model_type!r} model fails in {precision} ({error})") from error
        self._in_kernels = kernels_run_on(device, dtype)
        self._model, self._kind = self._best_way(model, limit, check)

    def backend(self, max_seq: int, max_batch: int, cache_tokens: int | None) -> Backend:
        backend: Backend
        if isinstance(self._model, Wrapped):
            backend = (_on_cuda if self._in_kernels else _in_torch)(
                self._model, max_seq, max_batch, cache_tokens
            )
            backend.name = "transformers"
            return backend
        backend = self._kind(self._model, max_seq, max_batch)
        # The first pass claims the cache, so a device that is too small fails the load and not a request.
        backend.forward([Feed(0, 0, [0])])
        return backend

    def _best_way(self, model: Any, limit: int | None, check: "_Check") -> tuple[Any, _Kind]:
        family, batched = model.config.model_type, BatchedBackend.fits(model)

        def wrapped() -> tuple[Any, _Kind]:
            if not batched:
                raise Unfit("it has more state than keys and values, or takes no positions")
            if model.device.type != "cpu" and not self._in_kernels:
                raise Unfit("our kernels do not run on this device in this precision")
            with ExitStack() as undo:
                way = check(Wrapped(model, limit, undo), _in_torch)
                undo.pop_all()
            return way

        if not isinstance(way := _tried(wrapped), Exception):
            return way
        _log.warning("a %r model runs with its own attention, which is slower: %s", family, way)
        if batched and not isinstance(way := _tried(lambda: check(model, BatchedBackend)), Exception):
            return way
        if isinstance(way := _tried(lambda: check(model, UnbatchedBackend)), Exception):
            raise ValueError(f"this {family!r} model cannot be run a token at a time: {way}") from way
        _log.warning("the state of a %r model cannot be batched or reused, so requests take turns", family)
        return way


def _tried(way: Callable[[], tuple[Any, _Kind]]) -> tuple[Any, _Kind] | Exception:
    try:
        return way()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _log.debug("one way of running the model failed", exc_info=True)
        return error


def _in_torch(model: Wrapped, max_seq: int, max_batch: int, cache_tokens: int | None = None) -> TorchBackend:
    layers = {number: (it.shape, it.window) for number, it in enumerate(model.layers)}
    place = model.device, model.dtype
    return PortableBackend(model, model.shape, max_seq, max_batch, *place, cache_tokens, layers=layers)


def _on_cuda(model: Wrapped, max_seq: int, max_batch: int, cache_tokens: int | None) -> Backend:
    from msr_llm._engine.cuda.backend import CudaBackend
    from msr_llm._engine.cuda.cache import Held
    from msr_llm._engine.cuda.opaque import Design

    held = [Held(it.shape.heads, it.shape.kv_heads, it.shape.head_dim, it.window) for it in model.layers]
    design = Design(model.shape.vocab, model.shape.hidden, held, model.device)
    return CudaBackend(model, max_seq, max_batch, cache_tokens, design=design)


def _read(tensors: Tensors) -> dict[str, Tensor]:
    """Large tensors stay mapped, so that they take no memory, as far as there are file descriptors for it."""
    weights, spare = {}, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    for name in tensors.names():
        tensor = tensors.stored(name)
        mapped = tensor.nbytes >= _LEAST_MAPPED_BYTES and spare != 0
        weights[name], spare = tensor if mapped else tensor.clone(), spare - mapped
    return weights


def _built(config: Any, weights: dict[str, Tensor], dtype: torch.dtype, eager: bool) -> Any:
    """transformers is given tensors and no folder, so it opens no pickle, adapter or code that lies there."""
    cls: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if cls.config_class is not type(config) and cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    # Even a bar that is switched off would start a thread of tqdm's, which never ends.
    hook = set_tqdm_hook(lambda make, args, kwargs: EmptyTqdm(*args, **kwargs))
    try:
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            # Both are set, because config.json could name code on the hub for either.
            attn_implementation="eager" if eager else None,
            experts_implementation=None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        set_tqdm_hook(hook)
    # transformers only warns, and goes on with random weights in their place.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint has no tensor {missing[0]}; it lacks {len(missing)} in all")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise ValueError(f"{name} has the shape {tuple(found)}, but config.json implies {tuple(expected)}")
    return model.requires_grad_(False)


class _Check:
    """Two rows of different lengths, decoded together, against one plain pass over each."""

    _LENGTHS, _STEPS = (2, 9), 3

    def __init__(self, model: Any, rounded: bool) -> None:
        vocab, random = (
            model.config.get_text_config(decoder=True).vocab_size,
            torch.Generator().manual_seed(0),
        )
        self._texts = torch.randint(vocab, (2, max(self._LENGTHS) + self._STEPS), generator=random)
        self._expected, self._tolerance = self._plain(model), _EXACT
        if not rounded:
            return

        def nudge(_: Any, __: Any, rows: Tensor) -> Tensor:
            return rows * (1 + torch.randn(rows.shape, generator=random) / 256).to(rows)

        # Where states are rounded, the least change sets off other roundings. So we measure what that does.
        with model.get_input_embeddings().register_forward_hook(nudge):
            noise = float(self._errors(self._plain(model))[-1])
        self._tolerance = min(max(4 * noise, _EXACT), _LOOSEST)

    def __call__(self, model: Any, kind: _Kind) -> tuple[Any, _Kind]:
        backend, texts, lengths = kind(model, 16, 2), self._texts.tolist(), list(enumerate(self._LENGTHS))
        found = backend.forward([Feed(row, 0, texts[row][:n]) for row, n in lengths])
        for step in range(self._STEPS):
            found += backend.forward([Feed(row, n + step, [texts[row][n + step]]) for row, n in lengths])
        # The worst is let off, because rounding now and then tips a token to another expert.
        if not self._errors(torch.stack(found))[-2] <= self._tolerance:
            raise ValueError("its logits then differ from those of one pass over the whole text")
        return model, kind

    def _plain(self, model: Any) -> Tensor:
        # Not as a batch: some state-space layers take gigabytes for each row, however short.
        logits = torch.cat([model(text.to(model.device)).logits for text in self._texts.split(1)]).float()
        steps, lengths = range(-1, self._STEPS), list(enumerate(self._LENGTHS))
        return torch.stack([logits[row, n + step] for step in steps for row, n in lengths])

    def _errors(self, logits: Tensor) -> Tensor:
        errors: Tensor = (logits - self._expected).norm(dim=1) / self._expected.norm(dim=1)
        return errors.sort().values
