"""Functions that take and give every kind of value."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import torch

import msr_framework as msr

Tokens, Embeds = Annotated[torch.Tensor, msr.Kind("tokens")], Annotated[torch.Tensor, msr.Kind("embeds")]
Segments, Data = Annotated[list, msr.Kind("segments")], Annotated[Any, msr.Kind("data")]


@dataclasses.dataclass
class Box:
    corner: torch.Tensor
    area: float


class Described(NamedTuple):
    text: str
    given: Data
    box: Annotated[Box, msr.Kind("box")]


@msr.stage
def describe(
    note: str = "",
    loud: bool = False,
    extra: Data = None,
    options: dict | None = None,
    messages: msr.Messages = (),
    segments: Segments | None = None,
    tokens: Tokens | None = None,
    embeds: Embeds | None = None,
) -> Iterator[Described]:
    if note == "crash":
        yield Described("so far", None, None)
        time.sleep(0.1)
        raise RuntimeError("it was told to")
    given = {"extra": extra, "options": options, "messages": list(messages), "segments": segments}
    tensors = {"tokens": tokens, "embeds": embeds}
    given |= {name: [str(it.dtype), it.tolist()] for name, it in tensors.items() if it is not None}
    given = {name: value for name, value in given.items() if value}
    yield Described(note.upper() if loud else note, given, Box(torch.tensor([1, 2]), float("nan")))


class Shown(NamedTuple):
    flipped: msr.Image
    halves: list[msr.Image]
    film: msr.Video


@msr.stage
def show(image: msr.Image) -> Shown:
    frames = torch.zeros(3, 16, 16, 3, dtype=torch.uint8) + image[0, 0]
    return Shown(image.flip(1), [image[:1], image[-1:]], msr.Video(frames, 10))


@msr.stage
def width(image: msr.Image) -> int:
    return image.shape[1]


@msr.stage
def twice(audio: msr.Audio) -> Iterator[msr.Audio]:
    yield from [audio.mono()] * 2


@msr.stage
def upper(text: str) -> str:
    return text.upper()


@msr.stage(batch=True)
def embed(text: list[str], options: list[dict | None] | None = None) -> list[Embeds]:
    """A text's length, its vowels, and the size of its batch."""
    time.sleep(0.02 * any(one.startswith("slow") for one in text))
    vectors = []
    for one, asked in zip(text, options or [None] * len(text), strict=True):
        if len(one) > 1000 and not (asked or {}).get("truncate"):
            raise msr.Refused("it has over 1000 characters", code="context_length_exceeded")
        numbers = [min(len(one), 1000), sum(map(one.count, "aeiou")), len(text)]
        vectors.append(torch.tensor([numbers[: (asked or {}).get("dimensions")]], dtype=torch.bfloat16))
    return vectors


@msr.stage
def score(query: str, text: str, report: msr.Diagnostics) -> float:
    report.update(msr.Usage(prompt_tokens=len(text.split())))
    return float(len(set(query.split()) & set(text.split())))
