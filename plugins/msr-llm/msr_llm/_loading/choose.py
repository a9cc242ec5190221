"""Chooses the back end for a model, a device and a precision, and loads the weights for it."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch

import msr_framework as msr
from msr_kernels.cuda.needs import kernels_run_on
from msr_llm._engine.backend import Backend, Unfit
from msr_llm._engine.engine import TokenEngine
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._engine.portable.decoder import Decoder
from msr_llm._loading.checkpoint import WEIGHT_FILES, checkpoint_at
from msr_llm._loading.four_bits import InFourBits
from msr_llm._loading.settings import max_positions
from msr_llm._model.architecture import Architecture, Model
from msr_llm._model.family import Family, Transformer
from msr_llm._model.gpu_weights import CalledGpuWeights, GpuWeights
from msr_llm._model.stack import Stack
from msr_llm._model.weights import Int4Weights, Int8Weights, Weights

_log = logging.getLogger("msr_llm")
_T = TypeVar("_T")
_GPU_BITS = {"auto": None, "bf16": 16, "int8": 8, "int4": 4}
_WEIGHTS = {"int8": Int8Weights, "int4": Int4Weights}


@attrs.frozen
class Choice:
    """A back end whose weights are yet to be loaded."""

    open: Callable[[], Backend]
    #: Whether it may turn out to be `Speculating`.
    own_kernels: bool = False


def choose_architecture(ctx: msr.StageContext, folder: Path, design: Architecture, max_seq: int) -> Choice:
    """Our kernels if they run on the device. Whether they know every part shows only with the weights."""
    device, precision, sizes = ctx.device, ctx.config.precision, (max_seq, ctx.max_batch)
    if precision == "auto" and device.type != "cpu":
        precision = checkpoint_at(folder).gpu_precision()
    small_on_cpu = precision in ("auto", "int8", "int4") and device.type == "cpu"
    dtype = torch.float32 if small_on_cpu or precision == "fp32" else torch.bfloat16
    form = "int8" if small_on_cpu and precision == "auto" else precision
    run = design.image_run if isinstance(design, Family) else 0

    def load(source: Any, sliced: bool) -> Model:
        if precision == "int4":
            source = InFourBits(source, design, device)
        if device.type == "cuda" and precision in _GPU_BITS:
            kind = GpuWeights if sliced else CalledGpuWeights
            return design.load(kind(source, device, _GPU_BITS[precision], sliced=sliced))
        return design.load(_WEIGHTS.get(form, Weights)(source, device, dtype))

    def in_torch() -> Backend:
        model = _shared(ctx, folder, form, partial(load, sliced=False))
        return PortableBackend(
            model, design.shape, *sizes, device, dtype, ctx.config.cache_tokens, longest_run=run
        )

    def without_kernels(reason: Unfit | None = None) -> Choice:
        if reason is not None:
            _warn(reason)
        return Choice(in_torch)

    def in_cuda(levels: int) -> Backend:
        from msr_llm._engine.cuda.backend import CudaBackend
        from msr_llm._engine.cuda.fit import check

        def read(source: Any) -> Model:
            # Before it is shared, or it would stay in memory beside the form that torch needs.
            check(model := load(source, sliced=True))
            return model

        model = _shared(ctx, folder, f"{precision} sliced", read)
        has_draft = ctx.config.draft is not None
        return CudaBackend(model, *sizes, ctx.config.cache_tokens, has_draft, levels, longest_run=run)

    def in_kernels(family: Family) -> Backend:
        try:
            return _native(ctx, folder, family, max_seq) if small_on_cpu else in_cuda(family.image_levels)
        except Unfit as error:
            fallback = without_kernels(error)
        # Not within `except`, whose traceback holds what the kernels had loaded.
        return fallback.open()

    if not (small_on_cpu or kernels_run_on(device, dtype)):
        return without_kernels()
    try:
        return Choice(partial(in_kernels, _in_parts(design, small_on_cpu)), own_kernels=True)
    except Unfit as reason:
        return without_kernels(reason)


def choose_transformers(ctx: msr.StageContext, folder: Path, config: Any, max_seq: int) -> Choice:
    from msr_llm._engine.through_transformers.open import open_model

    precision, limit = ctx.config.precision, max_positions(config.get_text_config(decoder=True))
    read = partial(open_model, config, device=ctx.device, precision=precision, limit=limit)

    def open_backend() -> Backend:
        opened = _shared(ctx, folder, f"transformers {precision}", read, mapped=True)
        return opened.backend(max_seq, ctx.max_batch, ctx.config.cache_tokens)

    return Choice(open_backend)


def open_engine(
    model: Transformer,
    rows: int,
    max_seq: int,
    eos: Collection[int],
    *,
    cache_tokens: int | None = None,
    levels: int = 1,
    tap: int | None = None,
    longest_run: int = 0,
) -> TokenEngine:
    """A `TokenEngine` for the model's device and dtype: in the kernels for bf16 on a GPU, or else in torch.

    Embeddings may have `levels`. With a `tap`, generations get their states after so many layers.
    `longest_run` is the most tokens that a prompt may have `together`.
    """
    check_cache_tokens(cache_tokens, max_seq)
    shape, state = model.stack.shape, model.stack.norm.weight
    backend: Backend | None = None
    if not 0 <= (tap or 0) <= shape.layers:
        raise ValueError(f"tap must be from 0 to the model's {shape.layers} layers, not {tap}")
    if kernels_run_on(state.device, state.dtype):
        from msr_llm._engine.cuda.backend import CudaBackend

        try:
            backend = CudaBackend(
                model, max_seq, rows, cache_tokens, levels=levels, tap=tap, longest_run=longest_run
            )
        except Unfit as reason:
            _warn(reason)
    if backend is None:
        backend = PortableBackend(
            model,
            shape,
            max_seq,
            rows,
            state.device,
            state.dtype,
            cache_tokens,
            tap or 0,
            longest_run=longest_run,
        )
    return TokenEngine(backend, rows, max_seq, shape.vocab, eos, None, levels, None if tap is None else state)


def open_decoder(stack: Stack, rows: int, max_seq: int, levels: int = 1, tap: int = 0) -> Decoder:
    """A `Decoder` on the quickest back end for the stack's device and dtype."""
    if kernels_run_on(stack.norm.weight.device, stack.norm.weight.dtype):
        from msr_llm._engine.cuda.decoder import FusedDecoder

        try:
            return FusedDecoder(stack, rows, max_seq, levels, tap)
        except Unfit as reason:
            _warn(reason)
    return Decoder(stack, rows, max_seq, levels, tap)


def check_cache_tokens(cache_tokens: int | None, max_seq: int) -> None:
    if cache_tokens is not None and cache_tokens < max_seq:
        raise ValueError(f"cache_tokens ({cache_tokens}) must be at least max_seq ({max_seq})")


def _in_parts(design: Architecture, on_cpu: bool) -> Family:
    """Raises Unfit for what is known to keep a model from the kernels before its weights are."""
    if not isinstance(design, Family):
        raise Unfit(f"{type(design).__name__} is not a Family")
    if on_cpu:
        try:
            import_module("msr_kernels.cpu")
        except ImportError:
            raise Unfit("msr-kernels was installed without a working C compiler") from None
    return design


def _warn(reason: Unfit) -> None:
    _log.warning("the kernels cannot run this model (%s), so it takes the slower portable path", reason)


def _native(ctx: msr.StageContext, folder: Path, family: Family, max_seq: int) -> Backend:
    from msr_kernels import cpu
    from msr_llm._engine.native.backend import NativeBackend, useful_threads
    from msr_llm._engine.native.weights import PackedWeights
    from msr_llm._loading.packed import packed_once

    best = cpu.instruction_sets()[0]
    precision = "int4" if ctx.config.precision == "int4" else "int8"

    def read(source: Any) -> PackedWeights:
        if precision == "int4":
            source = InFourBits(source, family, ctx.device)
        return PackedWeights(family, packed_once(folder, family, source, precision), best)

    weights = _shared(ctx, folder, f"{precision} {best}", read)
    threads = useful_threads(weights, ctx.threads)
    _log.info("using the native step with %s on %d threads", best, threads)
    return NativeBackend(
        weights,
        max_seq,
        ctx.max_batch,
        threads,
        ctx.config.cache_tokens,
        family.image_levels,
        family.image_run,
    )


def _shared(
    ctx: msr.StageContext, folder: Path, form: str, read: Callable[[Any], _T], mapped: bool = False
) -> _T:
    """The weights in one form, read once for all the stages and runtimes that share resources."""

    def first_use() -> _T:
        checkpoint = checkpoint_at(folder)
        # Asking the hub again would cost a round trip.
        if not checkpoint.has_weights():
            ctx.fetch(*WEIGHT_FILES)
        weights = read(checkpoint.source(mapped=mapped or ctx.device.type == "cuda"))
        if ctx.device.type == "cuda":
            # Whoever shares these reads them on another stream.
            torch.cuda.current_stream().synchronize()
        return weights

    return ctx.shared.get(("msr-llm", str(folder.resolve()), form, str(ctx.device)), first_use)
