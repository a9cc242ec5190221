"""Reads a Whisper checkpoint in the layout that transformers saves."""

import re
from pathlib import Path
from typing import Any

import attrs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import msr_framework as msr
from msr_framework.modeling import read_config

# The English checkpoints have one token less.
_MULTILINGUAL_TOKENS = 51865


@attrs.frozen
class Shape:
    """The sizes in `config.json`, under their names there."""

    num_mel_bins: int
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    decoder_layers: int
    decoder_attention_heads: int
    max_source_positions: int
    max_target_positions: int
    vocab_size: int


def fetch(ctx: msr.StageContext) -> Path:
    """The checkpoint's folder. Another architecture is refused before its weights are downloaded."""
    config = read_config(ctx.fetch("config.json") / "config.json")
    if config.get("model_type") != "whisper":
        found = (
            ", ".join(config.get("architectures") or ()) or config.get("model_type") or "of no stated type"
        )
        raise ValueError(f"whisper.transcriber runs Whisper checkpoints, and this one is {found}")
    if config.get("activation_function", "gelu") != "gelu":
        raise ValueError(
            f"only Whisper's own activation, gelu, is supported, not {config['activation_function']}"
        )
    # Not model*.safetensors: some repositories hold a second copy, as model.fp32-*.
    folder = ctx.fetch(
        "config.json", "generation_config.json", "tokenizer.json", "model.safetensors", "model-*.safetensors"
    )
    if not (folder / "tokenizer.json").is_file():
        ctx.fetch("vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json")
    return folder


def read_generation(folder: Path) -> dict[str, Any]:
    """`generation_config.json`. Early fine-tunes have none, and keep those settings in `config.json`."""
    if (file := folder / "generation_config.json").is_file():
        return read_config(file)
    config = read_config(folder / "config.json")
    suppressed = {key: config.get(key) for key in ("suppress_tokens", "begin_suppress_tokens")}
    return suppressed | {"is_multilingual": config["vocab_size"] >= _MULTILINGUAL_TOKENS}


def read_tokenizer(folder: Path) -> Tokenizer:
    """From `tokenizer.json`, or from the files that transformers' slow tokenizer saves."""
    whole, vocab, merges = (folder / name for name in ("tokenizer.json", "vocab.json", "merges.txt"))
    if not whole.is_file() and not (vocab.is_file() and merges.is_file()):
        raise ValueError(f"{folder} has no tokenizer.json, nor a vocab.json with a merges.txt")
    try:
        return Tokenizer.from_file(str(whole)) if whole.is_file() else _from_parts(vocab, merges)
    except Exception as error:  # The library's errors have no class of their own, and name no file.
        raise ValueError(f"the tokenizer in {folder} is cut off or damaged: {error}") from error


def _from_parts(vocab: Path, merges: Path) -> Tokenizer:
    ids, pairs = models.BPE.read_file(str(vocab), str(merges))
    if (file := vocab.with_name("added_tokens.json")).is_file():
        ids |= read_config(file)
    if (file := vocab.with_name("tokenizer_config.json")).is_file():
        added = read_config(file).get("added_tokens_decoder", {})
        ids |= {token["content"]: int(number) for number, token in added.items()}
    tokenizer = Tokenizer(models.BPE(ids, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in ids if re.fullmatch(r"<\|[a-z]+\|>", token)])
    return tokenizer


def read_shape(folder: Path) -> Shape:
    config = read_config(file := folder / "config.json")
    sizes: dict[str, Any] = {name: config.get(name) for name in attrs.fields_dict(Shape)}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{file} is damaged: its {name} is {size}")
    return Shape(**sizes)


def read_alignment_heads(folder: Path, shape: Shape) -> list[tuple[int, int]]:
    """The layer and number of each head whose attention follows the speech.

    Where none are named, all of the upper half stand in. A distilled checkpoint may name its teacher's.
    """
    layers, heads = shape.decoder_layers, shape.decoder_attention_heads
    named = read_generation(folder).get("alignment_heads") or []
    if named and all(layer < layers and head < heads for layer, head in named):
        return [(layer, head) for layer, head in named]
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
