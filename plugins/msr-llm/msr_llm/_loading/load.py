"""From a stage's artifact to a backend, in two steps, so that mistakes show before any weights load.

A model type is run by the architecture that claims it, or else by transformers.
"""

import glob
import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import attrs

import msr_framework as msr
from msr_llm._loading.checkpoint import Checkpoint, checkpoint_at, choose_max_seq
from msr_llm._loading.choose import Choice, choose_architecture, choose_transformers
from msr_llm._loading.gguf.file import part_names
from msr_llm._loading.settings import max_positions
from msr_llm._model.architecture import Unsupported
from msr_llm._model.family import Family

_log = logging.getLogger("msr_llm")
# None is of the form `*.ending`, for which the hub would be asked a second time beside a GGUF file.
_SETTINGS_FILES = (
    "*config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# What is published beside a model in GGUF: its image encoder, and the statistics that it was quantised by.
# And the twin that macOS gives each file in an archive or on another system's disk.
_NO_MODEL = re.compile(r"mmproj|^\._|^imatrix|\.imatrix\.gguf$", re.IGNORECASE)


@attrs.frozen
class Found:
    """What is known of a model without its weights."""

    #: Or a GGUF file.
    folder: Path
    vocab: int
    #: Of its states.
    width: int
    max_seq: int
    eos: frozenset[int]
    image_token: int | None
    choose_backend: Callable[[], Choice]
    #: Its `generation_config.json`, unchecked, or a GGUF file's sampling keys under that file's names.
    generation: Mapping[str, Any]
    family: Family | None = None

    @property
    def image_mark(self) -> int | None:
        """What its chat template writes in an image's place."""
        mark = None if self.family is None else self.family.image_mark
        return self.image_token if mark is None else mark


#: From a model's limit on positions, if it has one, and whether it reads images, to its `max_seq`.
_Fit = Callable[[int | None, bool], int]


def find_model(ctx: msr.StageContext) -> Found:
    return _find(ctx, ctx.list_files(), partial(choose_max_seq, ctx.config.max_seq))


def find_draft(ctx: msr.StageContext, model: Found) -> Found:
    """It may reach less far than the model, whose longer replies then go on without it."""
    fetch, artifact, config = ctx.fetch, ctx.config.draft, attrs.evolve(ctx.config, max_seq=None)
    ctx = attrs.evolve(ctx, config=config, fetch=lambda globs, _: fetch(*globs, artifact=artifact))
    try:
        return _find(
            ctx, ctx.list_files(artifact), lambda limit, _: min(model.max_seq, limit or model.max_seq)
        )
    except ValueError as error:
        raise ValueError(f"config.draft: {error}") from error


def _find(ctx: msr.StageContext, names: list[str], fit: _Fit) -> Found:
    path = _fetch(ctx, names)
    checkpoint = checkpoint_at(path)
    try:
        design = checkpoint.architecture()
    except Unsupported as reason:
        if not isinstance(checkpoint, Checkpoint):
            raise
        return _through_transformers(ctx, checkpoint, str(reason), fit)
    family = design if isinstance(design, Family) else None
    image_token, settings = (None, {}) if family is None else (family.image_token, family.settings)
    max_seq, eos = fit(design.max_positions, image_token is not None), checkpoint.end_tokens(settings)
    choose = partial(choose_architecture, ctx, path, design, max_seq)
    vocab, width = design.shape.vocab, design.shape.hidden
    return Found(path, vocab, width, max_seq, eos, image_token, choose, checkpoint.generation(), family)


def _fetch(ctx: msr.StageContext, names: list[str]) -> Path:
    """A folder without its weights, or a GGUF file with all its parts."""
    if (name := _only_gguf(names)) is not None:
        return ctx.fetch(*map(glob.escape, part_names(name))) / name
    path = ctx.fetch(*_SETTINGS_FILES)
    if path.is_file() and len(parts := part_names(path.name)) > 1:
        ctx.fetch(*(f"./{glob.escape(part)}" for part in parts))
    return path


def _only_gguf(names: list[str]) -> str | None:
    """The model of a folder that has no safetensors. It may well have a config.json."""
    if any(name.startswith("model") and ".safetensors" in name for name in names):
        return None
    files = [name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name)]
    # One part stands for each model, and the first is the one that is left.
    models = sorted({part_names(name)[0]: name for name in sorted(files, reverse=True)}.values())
    if len(models) > 1:
        raise ValueError(
            f"the artifact has {len(models)} GGUF files; add /NAME to it for one of: {', '.join(models)}"
        )
    return models[0] if models else None


def _through_transformers(ctx: msr.StageContext, checkpoint: Checkpoint, reason: str, fit: _Fit) -> Found:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    family = checkpoint.model_type
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"the model type {family!r} is not supported: it is no causal language model that transformers "
            f"knows, and {reason}. A checkpoint's own code is never run"
        )
    if checkpoint.scheme is not None:
        method = checkpoint.scheme.method.upper()
        raise ValueError(f"this model runs through transformers ({reason}), where {method} is not supported")
    config = checkpoint.transformers_config()
    if config.is_encoder_decoder:
        raise ValueError(f"this {family!r} checkpoint has an encoder, so it is not a causal language model")
    text = config.get_text_config(decoder=True)
    max_seq = fit(max_positions(text), False)
    eos = checkpoint.end_tokens(text.to_dict())
    _log.warning("this model runs through transformers, which is the slower path (%s)", reason)
    choose = partial(choose_transformers, ctx, checkpoint.folder, config, max_seq)
    vocab, width = text.vocab_size, getattr(text, "hidden_size", 0)
    return Found(checkpoint.folder, vocab, width, max_seq, eos, None, choose, checkpoint.generation())
