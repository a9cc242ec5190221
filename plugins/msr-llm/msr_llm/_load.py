"""From a stage's artifact to a backend, in two steps, so that mistakes show before any weights load."""

from collections.abc import Callable
from pathlib import Path

import attrs

import msr_framework as msr
from msr_llm._backend import Backend
from msr_llm._checkpoint import Checkpoint
from msr_llm._choose import choose_backend


@attrs.frozen
class Found:
    """What is known of a model without its weights."""

    folder: Path
    vocab: int
    max_seq: int
    eos: frozenset[int]
    image_token: int | None
    open_backend: Callable[[], Backend]


def find_model(ctx: msr.StageContext) -> Found:
    folder = Path(ctx.fetch("*config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"))
    checkpoint = Checkpoint(folder)
    max_seq = checkpoint.max_seq(ctx.config.max_seq)

    def open_backend() -> Backend:
        ctx.fetch("model*.safetensors", "model.safetensors.index.json")
        return choose_backend(ctx, checkpoint, max_seq)

    return Found(
        folder, checkpoint.shape.vocab, max_seq, checkpoint.eos, checkpoint.image_token, open_backend
    )
