"""From a stage's artifact to a backend, in two steps, so that mistakes show before any weights load.

A model type is run by the package that adds it, or else by our own back ends, or else by transformers.
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

import msr_framework as msr
from msr_llm._backend import Backend
from msr_llm._checkpoint import Checkpoint, choose_max_seq
from msr_llm._choose import open_architecture, open_transformers
from msr_llm._model._architecture import from_plugin, installed
from msr_llm._model._llama import FAMILIES, WRAPPERS, Llama, Unsupported
from msr_llm._transformers._config import max_positions

_log = logging.getLogger("msr_llm")


@attrs.frozen
class Found:
    """What is known of a model without its weights."""

    folder: Path
    vocab: int
    max_seq: int
    eos: frozenset[int]
    image_token: int | None
    open_backend: Callable[[], Backend]


def find_model(ctx: msr.StageContext, artifact: str | None = None) -> Found:
    """The stage's own model, or else the one that `artifact` names."""
    if artifact is not None:
        fetch = ctx.fetch
        ctx = attrs.evolve(ctx, fetch=lambda globs, _: fetch(*globs, artifact=artifact))
    folder = Path(ctx.fetch("*config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"))
    checkpoint = Checkpoint(folder)
    if (added := from_plugin(checkpoint.settings)) is not None:
        max_seq = choose_max_seq(ctx.config.max_seq, added.max_positions)
        eos = checkpoint.end_tokens(checkpoint.settings.get("eos_token_id"))
        open_backend = partial(open_architecture, ctx, folder, added, max_seq)
        return Found(folder, added.shape.vocab, max_seq, eos, None, open_backend)
    try:
        return _ported(ctx, checkpoint)
    except Unsupported as reason:
        # transformers' path reads no images.
        if checkpoint.family in WRAPPERS:
            raise
        return _through_transformers(ctx, checkpoint, str(reason))


def _ported(ctx: msr.StageContext, checkpoint: Checkpoint) -> Found:
    family = checkpoint.family
    if family in WRAPPERS:
        family = checkpoint.settings.get("text_config", {}).get("model_type", "llama")
    if family not in FAMILIES:
        raise Unsupported(f"the model type {family!r} is not one of {', '.join(FAMILIES)}")
    config = checkpoint.config()
    llama = Llama(config, ctx.config.max_seq)
    max_seq = choose_max_seq(ctx.config.max_seq, llama.max_positions)
    eos = checkpoint.end_tokens(config.get_text_config().eos_token_id)
    open_backend = partial(open_architecture, ctx, checkpoint.folder, llama, max_seq)
    return Found(checkpoint.folder, llama.shape.vocab, max_seq, eos, llama.image_token, open_backend)


def _through_transformers(ctx: msr.StageContext, checkpoint: Checkpoint, reason: str) -> Found:
    family = checkpoint.family
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"the model type {family!r} is not supported: it is not one of "
            f"{', '.join([*FAMILIES, *installed()])}, nor a causal language model that transformers knows. "
            "A checkpoint's own code is never run"
        )
    config = checkpoint.config()
    if config.is_encoder_decoder:
        raise ValueError(f"this {family!r} checkpoint has an encoder, so it is not a causal language model")
    if ctx.config.precision == "int8":
        raise ValueError(f"this {family!r} model runs through transformers, in bf16 or fp32 but not 'int8'")
    text = config.get_text_config(decoder=True)
    max_seq = choose_max_seq(ctx.config.max_seq, max_positions(text))
    eos = checkpoint.end_tokens(checkpoint.settings.get("eos_token_id", text.to_dict().get("eos_token_id")))
    _log.warning("this model runs through transformers, which is the slower path (%s)", reason)
    open_backend = partial(open_transformers, ctx, checkpoint.folder, config, max_seq)
    return Found(checkpoint.folder, text.vocab_size, max_seq, eos, None, open_backend)
