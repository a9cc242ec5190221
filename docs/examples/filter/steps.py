"""A filter that rewrites a reply as it streams: by sentences, since a phrase may span tokens."""

import re
from collections.abc import Iterator

import msr_framework as msr

SENTENCE_END = re.compile(r"(?<=[.!?]\s)|(?<=\n)")


@msr.stage(pure=True)
def reword(text: Iterator[str], *, replace: dict[str, str]) -> Iterator[str]:
    for sentence in sentences(text):
        for old, new in replace.items():
            sentence = sentence.replace(old, new)
        yield sentence


def sentences(text: Iterator[str]) -> Iterator[str]:
    unfinished = ""
    for piece in text:
        *finished, unfinished = SENTENCE_END.split(unfinished + piece)
        yield from finished
    if unfinished:
        yield unfinished
