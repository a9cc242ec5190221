"""Notes on a recording of any length. No prompt holds much more than `size` bytes of it."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated

import msr_framework as msr

Segments = Annotated[list, msr.Kind("segments")]


def packed(texts: Iterable[str], size: int, least: int = 1) -> Iterator[str]:
    """Bytes follow tokens more closely than characters do, whatever the script."""
    lines: list[str] = []
    for text in texts:
        if len(lines) >= least and len("\n".join([*lines, text]).encode()) > size:
            yield "\n".join(lines)
            lines = []
        lines.append(text.strip())
    if lines:
        yield "\n".join(lines)


@msr.stage(pure=True)
def passages(segments: Iterator[Segments], *, size: int = 4000) -> Iterator[str]:
    yield from packed((segment["text"] for chunk in segments for segment in chunk), size)


@msr.stage(pure=True)
def summary(notes: Iterator[str], *, llm: msr.Callee, size: int = 4000, max_tokens: int = 200) -> str:
    """The notes may be too long as well, so they are summed up in groups until one text is left."""
    texts = list(notes)
    while len(texts) > 1:
        runs = [
            llm(prompt=f"Sum up these notes of a meeting:\n{group}", sampling={"max_tokens": max_tokens})
            for group in packed(texts, size, least=2)
        ]
        texts = [run.result().text for run in runs]
    return "".join(texts)


@msr.stage(pure=True)
def actions(lists: Iterator[str]) -> list[dict[str, str]]:
    found = {(task["who"], task["what"]): task for text in lists for task in json.loads(text)}
    return list(found.values())
