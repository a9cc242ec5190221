"""Reads the settings of a Parakeet TDT checkpoint, in the layout that transformers saves."""

from pathlib import Path
from typing import Any

import attrs
from huggingface_hub import metadata_load

import msr_framework as msr
from msr_framework.modeling import read_config
from msr_vad.transcriber import HOP, RATE

#: The spectrogram's frames in one of the encoder's positions, which so lasts 80 ms.
STRIDE = 8
FFT = 512
FRAME = 400
PREEMPHASIS = 0.97

# Settings that our code takes for granted. One that a file leaves out has this value in transformers too.
_JOINT = {"hidden_act": "relu"}
_ENCODER = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_factor": STRIDE,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_FEATURES = {
    "sampling_rate": RATE,
    "hop_length": HOP,
    "n_fft": FFT,
    "win_length": FRAME,
    "preemphasis": PREEMPHASIS,
}


@attrs.frozen
class Shape:
    """Under their names in `config.json` and its `encoder_config`."""

    num_mel_bins: int
    subsampling_conv_channels: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    conv_kernel_size: int
    decoder_hidden_size: int
    num_decoder_layers: int
    vocab_size: int
    blank_token_id: int
    max_symbols_per_step: int
    durations: list[int]
    scale_input: bool
    attention_bias: bool
    convolution_bias: bool


def fetch(ctx: msr.StageContext) -> Path:
    """The checkpoint's folder. One that cannot run is refused before its weights are downloaded."""
    read_shape(ctx.fetch("config.json", "processor_config.json", "preprocessor_config.json"))
    return ctx.fetch("config.json", "README.md", "tokenizer.json", "model.safetensors", "model-*.safetensors")


def read_shape(folder: Path) -> Shape:
    config = read_config(file := folder / "config.json")
    if (kind := config.get("model_type")) != "parakeet_tdt":
        raise ValueError(f"parakeet.transcriber runs checkpoints of the type parakeet_tdt, not {kind}")
    encoder = config.get("encoder_config") or {}
    _expect(file, config, _JOINT)
    _expect(file, encoder, _ENCODER | {"num_key_value_heads": encoder.get("num_attention_heads")})
    for other in (folder / "processor_config.json", folder / "preprocessor_config.json"):
        if other.is_file():
            settings = read_config(other)
            _expect(other, settings.get("feature_extractor", settings), _FEATURES)
    values: dict[str, Any] = {}
    for field in attrs.fields(Shape):
        value = values[field.name] = encoder.get(field.name, config.get(field.name))
        if field.type is bool:
            sound = isinstance(value, bool)
        elif field.type is int:
            sound = isinstance(value, int) and value >= (field.name != "blank_token_id")
        else:
            sound = isinstance(value, list) and value != [] and all(type(n) is int and n >= 0 for n in value)
        if not sound:
            raise ValueError(f"{file} is damaged: its {field.name} is {value}")
    return Shape(**values)


def _expect(file: Path, settings: dict[str, Any], expected: dict[str, Any]) -> None:
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise ValueError(f"{file} has {key} = {settings[key]!r}, and only {value!r} is supported")


def read_languages(folder: Path) -> list[str]:
    """Those of the model card. No other file of a checkpoint says which it was trained on."""
    if not (card := folder / "README.md").is_file():
        return []
    try:
        named = (metadata_load(card) or {}).get("language") or []
    except Exception as error:  # YAML's errors, which name no file.
        raise ValueError(f"the header of {card} is damaged: {error}") from error
    # YAML reads Norwegian's code as a boolean.
    return ["no" if code is False else str(code) for code in (named if isinstance(named, list) else [named])]
