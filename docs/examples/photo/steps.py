"""A detector finds the parts of a photo, and a classifier takes a closer look at each."""

from collections.abc import Iterator

import msr_framework as msr


@msr.stage(pure=True)
def parts(objects: list[dict], scores: Iterator[list[dict]]) -> list[dict]:
    return [found | {"closer": labels[0]} for found, labels in zip(objects, scores, strict=True)]


@msr.stage(pure=True)
def describe(parts: list[dict]) -> str:
    lines = [f"{part['label']} at {part['box']}: {part['closer']['label']}" for part in parts]
    return "\n".join(lines) or "Nothing was found."
