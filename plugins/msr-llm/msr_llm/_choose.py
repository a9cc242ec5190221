"""Chooses the backend for a device and a precision."""

import msr_framework as msr
from msr_llm._backend import Backend
from msr_llm._checkpoint import Checkpoint
from msr_llm._config import Precision
from msr_llm._decoder import Decoder
from msr_llm._portable import PortableBackend


def choose_backend(ctx: msr.StageContext, checkpoint: Checkpoint, max_seq: int) -> Backend:
    default: Precision = "int8" if ctx.device.type == "cpu" else "bf16"
    precision: Precision = default if ctx.config.precision == "auto" else ctx.config.precision
    key = ("msr-llm", str(checkpoint.folder.resolve()), precision, str(ctx.device))
    decoder = ctx.shared.get(key, lambda: Decoder(checkpoint, precision, ctx.device))
    return PortableBackend(decoder, checkpoint.rope(max_seq), ctx.max_batch)
