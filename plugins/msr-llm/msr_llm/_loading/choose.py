"""Chooses the back end for a model, a device and a precision, and loads the weights for it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import attrs
import torch

import msr_framework as msr
from msr_kernels.cuda.needs import kernels_run_on
from msr_llm._engine.backend import Backend
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._engine.portable.decoder import Decoder
from msr_llm._loading.checkpoint import WEIGHT_FILES, checkpoint_at
from msr_llm._model.architecture import Architecture, Model
from msr_llm._model.family import Family, Transformer
from msr_llm._model.stack import Stack
from msr_llm._model.weights import GpuWeights, Int8Weights, Weights

_log = logging.getLogger("msr_llm")
_T = TypeVar("_T")
_GPU_BITS = {"auto": None, "bf16": 16, "int8": 8, "int4": 4}


@attrs.frozen
class Choice:
    """A back end whose weights are yet to be loaded."""

    open: Callable[[], Backend]
    #: Only those back ends are `Paged` and `Speculating`.
    own_kernels: bool = False


def choose_architecture(ctx: msr.StageContext, folder: Path, design: Architecture, max_seq: int) -> Choice:
    device, precision = ctx.device, ctx.config.precision
    if precision == "auto" and device.type != "cpu" and not checkpoint_at(folder).is_quantised():
        # So that stages which ask for the same weights under either name share them.
        precision = "bf16"
    small_on_cpu = precision in ("auto", "int8", "int4") and device.type == "cpu"
    if small_on_cpu and isinstance(design, Family) and (native := _native(ctx, folder, design, max_seq)):
        return native
    if precision == "int4" and device.type != "cuda":
        raise ValueError(
            f"precision 'int4' needs the native step, which cannot run this model on {device}; "
            "the choices are auto, int8, bf16, fp32"
        )
    dtype = torch.float32 if small_on_cpu or precision == "fp32" else torch.bfloat16
    in_kernels = isinstance(design, Family) and kernels_run_on(device, dtype)

    def load(source: Any) -> Model:
        if device.type == "cuda" and precision in _GPU_BITS:
            return design.load(GpuWeights(source, device, _GPU_BITS[precision], sliced=in_kernels))
        kind = Int8Weights if small_on_cpu or precision == "int8" else Weights
        return design.load(kind(source, device, dtype))

    def open_backend() -> Backend:
        model = _shared(ctx, folder, "int8" if small_on_cpu else precision, load)
        if not in_kernels:
            return PortableBackend(model, design.shape, max_seq, ctx.max_batch, device, dtype)
        from msr_llm._engine.cuda.backend import CudaBackend

        has_draft = ctx.config.draft is not None
        return CudaBackend(
            cast(Transformer, model), max_seq, ctx.max_batch, ctx.config.cache_tokens, has_draft
        )

    return Choice(open_backend, in_kernels)


def choose_transformers(ctx: msr.StageContext, folder: Path, config: Any, max_seq: int) -> Choice:
    from msr_llm._engine.through_transformers.open import open_backend, read_model

    wide = ctx.config.precision == "fp32" or (ctx.config.precision == "auto" and ctx.device.type == "cpu")
    dtype = torch.float32 if wide else torch.bfloat16

    def read(tensors: Any) -> Any:
        return read_model(config, tensors, ctx.device, dtype)

    form = f"transformers {dtype}"
    return Choice(lambda: open_backend(_shared(ctx, folder, form, read), max_seq, ctx.max_batch))


def open_decoder(stack: Stack, rows: int, max_seq: int, levels: int = 1, tap: int = 0) -> Decoder:
    """A `Decoder` on the quickest back end for the stack's device and dtype."""
    if kernels_run_on(stack.norm.weight.device, stack.norm.weight.dtype):
        from msr_llm._engine.cuda.decoder import FusedDecoder

        return FusedDecoder(stack, rows, max_seq, levels, tap)
    return Decoder(stack, rows, max_seq, levels, tap)


def _native(ctx: msr.StageContext, folder: Path, llama: Family, max_seq: int) -> Choice | None:
    try:
        from msr_kernels import cpu
        from msr_llm._engine.native import backend as _native
        from msr_llm._engine.native import weights as _weights
        from msr_llm._loading.packed import packed_once
    except ImportError:
        _log.warning(
            "msr-llm was installed without a working C compiler, so it uses the slower portable path"
        )
        return None
    if not _weights.supports(llama.shape):
        _log.warning(
            "the native step does not fit this model's widths, so msr-llm uses the slower portable path"
        )
        return None
    best = cpu.instruction_sets()[0]
    precision = "int4" if ctx.config.precision == "int4" else "int8"

    def read(source: Any) -> _weights.PackedWeights:
        return _weights.PackedWeights(llama, packed_once(folder, llama, source, precision), best)

    def open_backend() -> Backend:
        weights = _shared(ctx, folder, f"{precision} {best}", read)
        threads = _native.useful_threads(weights, ctx.threads)
        _log.info("using the native step with %s on %d threads", best, threads)
        return _native.NativeBackend(weights, max_seq, ctx.max_batch, threads, ctx.config.cache_tokens)

    return Choice(open_backend, own_kernels=True)


def _shared(ctx: msr.StageContext, folder: Path, form: str, read: Callable[[Any], _T]) -> _T:
    """The weights in one form, read once for all the stages and runtimes that share resources."""

    def first_use() -> _T:
        checkpoint = checkpoint_at(folder)
        # Asking the hub again would cost a round trip.
        if not checkpoint.has_weights():
            ctx.fetch(*WEIGHT_FILES)
        weights = read(checkpoint.source(mapped=ctx.device.type == "cuda"))
        if ctx.device.type == "cuda":
            # Whoever shares these reads them on another stream.
            torch.cuda.current_stream().synchronize()
        return weights

    return ctx.shared.get(("msr-llm", str(folder.resolve()), form, str(ctx.device)), first_use)
