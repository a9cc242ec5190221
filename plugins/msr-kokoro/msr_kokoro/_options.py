"""The stage's config."""

import attrs
from attrs import validators

from msr_text.voice import VoiceConfig

#: By the first letter of a published voice's name. Japanese and Chinese need phonemes that eSpeak lacks.
LANGUAGES = {"a": "en-us", "b": "en-gb", "e": "es", "f": "fr-fr", "h": "hi", "i": "it", "p": "pt-br"}


@attrs.frozen
class KokoroOptions(VoiceConfig):
    model: str = attrs.field(
        default="onnx/model.onnx",
        validator=validators.matches_re(r"(?:\w[\w.-]*/)*\w[\w.-]*\.onnx"),
        metadata={"help": "The model's file within the artifact, such as onnx/model_quantized.onnx."},
    )
    language: str = attrs.field(
        default="en-us",
        validator=validators.in_(tuple(LANGUAGES.values())),
        metadata={"help": "The language of a voice whose file is not named like af_heart.bin."},
    )
