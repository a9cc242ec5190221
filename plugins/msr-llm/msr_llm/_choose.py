"""Chooses the backend for a device and a precision."""

import importlib.util
import logging
import os
import shutil

import torch

import msr_framework as msr
from msr_llm._backend import Backend
from msr_llm._checkpoint import Checkpoint
from msr_llm._config import Precision
from msr_llm._decoder import Decoder
from msr_llm._portable import PortableBackend

_log = logging.getLogger("msr_llm")


def choose_backend(ctx: msr.StageContext, checkpoint: Checkpoint, max_seq: int) -> Backend:
    default: Precision = "int8" if ctx.device.type == "cpu" else "bf16"
    precision: Precision = default if ctx.config.precision == "auto" else ctx.config.precision
    if precision == "int8" and ctx.device.type == "cuda":
        raise ValueError("precision 'int8' is for CPUs; on a GPU the choices are auto, bf16, fp32")
    key = ("msr-llm", str(checkpoint.folder.resolve()), precision, str(ctx.device))
    if (
        precision == "int8"
        and ctx.device.type == "cpu"
        and (native := _native(ctx, checkpoint, max_seq, key))
    ):
        return native
    if precision == "bf16" and ctx.device.type == "cuda" and (fused := _fused(ctx, checkpoint, max_seq, key)):
        return fused
    decoder = ctx.shared.get(key, lambda: Decoder(checkpoint, precision, ctx.device))
    return PortableBackend(decoder, checkpoint.rope(max_seq), ctx.max_batch)


def _native(
    ctx: msr.StageContext, checkpoint: Checkpoint, max_seq: int, key: tuple[str, ...]
) -> Backend | None:
    try:
        from msr_llm._cpu import _native, _step, _weights
    except ImportError:
        _log.warning(
            "msr-llm was installed without a working C compiler, so it uses the slower portable path"
        )
        return None
    if not _weights.supports(checkpoint.shape):
        _log.warning(
            "the native step does not fit this model's widths, so msr-llm uses the slower portable path"
        )
        return None
    instructions = _step.instruction_sets()[0]
    weights = ctx.shared.get((*key, instructions), lambda: _weights.PackedWeights(checkpoint, instructions))
    threads = _native.useful_threads(weights, ctx.threads)
    _log.info("using the native step with %s on %d threads", instructions, threads)
    return _native.NativeBackend(weights, checkpoint.rope(max_seq), ctx.max_batch, threads)


def _fused(
    ctx: msr.StageContext, checkpoint: Checkpoint, max_seq: int, key: tuple[str, ...]
) -> Backend | None:
    needs = {
        "an NVIDIA card of compute capability 8.0 or later": (
            torch.version.cuda and torch.cuda.get_device_capability(ctx.device) >= (8, 0)
        ),
        "the triton package": importlib.util.find_spec("triton"),
        "a C compiler for Triton": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
    }
    if missing := [need for need, met in needs.items() if not met]:
        _log.warning("without %s, msr-llm uses the slower portable path", " and ".join(missing))
        return None
    from msr_llm._cuda._backend import CudaBackend
    from msr_llm._cuda._forward import Weights

    weights = ctx.shared.get((*key, "fused"), lambda: Weights(checkpoint, torch.bfloat16, ctx.device))
    return CudaBackend(weights, checkpoint.rope(max_seq), ctx.max_batch)
