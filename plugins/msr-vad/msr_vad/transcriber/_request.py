"""What a request asks of a transcriber. Whether a model can honour it is for its stage to say."""

import numbers
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch

import msr_framework as msr
from msr_vad.transcriber._languages import language_code
from msr_vad.transcriber._spectrum import RATE

_KEYS = ("task", "prompt", "keywords", "languages", "temperature", "timestamps")


@attrs.frozen
class Asked:
    """The input `language`, and the keys of the input `transcription`."""

    language: str = ""
    task: str | None = None
    prompt: str = ""
    keywords: Sequence[str] = ()
    languages: Sequence[str] = ()
    temperature: float = 0.0
    timestamps: str | None = None

    def choices(self, known: Collection[str]) -> list[str]:
        """The codes of its `languages`, each of which must be among the `known`."""
        return sorted({language_code(name, known) for name in set(self.languages)})


def read_request(seat: msr.Seat, max_seconds: float) -> tuple[msr.Audio, Asked]:
    """Raises `Refused`. Call it in `prepare` too, for inputs that come from other stages."""
    audio = seat.inputs["audio"].value
    if audio is None:
        audio = msr.Audio(torch.zeros(0), RATE)
    if audio.duration > max_seconds:
        raise msr.Refused(
            f"the audio lasts {audio.duration:.1f} s, and the limit (max_seconds) is {max_seconds} s"
        )
    given = {name: source.value for name, source in seat.inputs.items()}
    return audio, _checked(given.get("language", "").strip(), given.get("transcription") or {})


def _checked(language: str, given: Mapping[str, Any]) -> Asked:
    for key in given:
        if key not in _KEYS:
            raise msr.Refused(
                f"unknown transcription key {reprlib.repr(key)}; the keys are {', '.join(_KEYS)}"
            )
    asked = Asked(language, **{key: value for key, value in given.items() if value is not None})
    if asked.task not in (None, "transcribe", "translate"):
        raise _invalid("task", "'transcribe' or 'translate'", asked.task)
    if not isinstance(asked.prompt, str):
        raise _invalid("prompt", "text", asked.prompt)
    for key, texts in (("keywords", asked.keywords), ("languages", asked.languages)):
        if not isinstance(texts, list | tuple) or not all(isinstance(one, str) for one in texts):
            raise _invalid(key, "a list of texts", texts)
    temperature: object = asked.temperature
    if (
        isinstance(temperature, bool)
        or not isinstance(temperature, numbers.Real)
        or not 0 <= float(temperature) <= 1
    ):
        raise _invalid("temperature", "a number from 0 to 1", temperature)
    if asked.timestamps not in (None, "segment", "word"):
        raise _invalid("timestamps", "'segment' or 'word'", asked.timestamps)
    return attrs.evolve(asked, temperature=float(temperature))


def _invalid(key: str, wanted: str, value: object) -> msr.Refused:
    return msr.Refused(f"transcription.{key} must be {wanted}, not {reprlib.repr(value)}")
