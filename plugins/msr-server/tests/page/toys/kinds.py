"""Stages that take and give every kind that the form shows."""

import time
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np

import msr_framework as msr


class Told(NamedTuple):
    text: str | None = None
    given: Annotated[dict | None, msr.Kind("data")] = None


@msr.stage
def tell(
    text: str,
    extra: Annotated[object, msr.Kind("data")] = None,
    brief: bool | None = None,
    options: dict | None = None,
    clip: msr.Audio | None = None,
    photos: Annotated[list, msr.Kind("images")] = (),
) -> Iterator[Told]:
    """Says the text, and then what else it was given. It never gets past "forever"."""
    if "unknown" in (options or {}):
        raise msr.Refused("there is no option 'unknown'")
    for word in text.splitlines(keepends=True):
        if word == "crash":
            raise ValueError("it was told to")
        while word == "forever":
            time.sleep(0.02)
            yield Told(".")
        yield Told("" if word == "silence" else word)
    sizes = [list(photo.shape[:2]) for photo in photos]
    seconds = clip and round(clip.duration, 1)
    yield Told(
        given={"extra": extra, "brief": brief, "options": repr(options), "clip": seconds, "photos": sizes}
    )


@msr.stage
def loud(text: str) -> str:
    return text.upper()


class Shown(NamedTuple):
    sound: msr.Audio | None = None
    crops: Annotated[list | None, msr.Kind("images")] = None
    film: msr.Video | None = None
    lines: Annotated[list | None, msr.Kind("segments")] = None
    rows: Annotated[list | None, msr.Kind("data")] = None
    vector: Annotated[object, msr.Kind("embeds")] = None


@msr.stage
def show(text: str) -> Iterator[Shown]:
    for index in range(2):
        yield Shown(
            sound=msr.Audio(0.1 * np.sin(2 * np.pi * 440 * np.arange(8000) / 16000), 16000),
            crops=[np.full((30, 40 + index, 3), 120 * index, np.uint8)],
            lines=[{"start": 61.0 * index, "end": 61.0 * index + 1.5, "text": text}],
            vector=np.full((1, 384), 0.25, np.float32),
        )
    film = msr.Video(np.zeros((4, 32, 48, 3), np.uint8), 4)
    yield Shown(film=film, rows=[{text: "a", "count": 1}, {text: text, "count": 2}])
