"""Which words of a reply lie in the first seconds of its sound."""

import functools
import re
from pathlib import Path

import attrs

import msr_framework as msr

# Only for a reply whose sound is unfinished, from a voice whose pieces are unknown.
_CHARACTERS_PER_SECOND = 15
# Players count in whole milliseconds or blocks, and a voice ends on silence.
_SLACK_SECONDS = 0.05
# Scripts without spaces may be cut anywhere.
_LAST_WORD = re.compile(r"[^\s\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]*\Z")


@attrs.define
class Sound:
    """What is kept of a spoken reply."""

    #: All that was written, heard or not.
    text: str = ""
    #: The seconds of each chunk.
    chunks: list[float] = attrs.field(factory=list)
    #: Whether the chunks cover all of the text.
    whole: bool = False
    played: float = 0.0
    #: Whether it was cut short, so that no more of it will be played.
    stopped: bool = False

    @property
    def seconds(self) -> float:
        return sum(self.chunks)

    def reaches_the_end(self, seconds: float) -> bool:
        return self.whole and seconds >= self.seconds - _SLACK_SECONDS


def heard(sound: Sound, seconds: float, engine: msr.Engine) -> str:
    if sound.reaches_the_end(seconds):
        return sound.text
    if seconds <= 0:
        return ""
    if not _speaks_sentences(engine):
        length = sound.seconds if sound.whole else len(sound.text) / _CHARACTERS_PER_SECOND
        return _first_words(sound.text, seconds / length) if length else ""
    words = ""
    for piece, length in zip(_pieces(sound.text), sound.chunks, strict=False):
        if seconds < length - _SLACK_SECONDS:
            return (words + _first_words(piece, max(seconds, 0) / length)).rstrip()
        words, seconds = words + piece, seconds - length
    return words.rstrip()


def _first_words(text: str, share: float) -> str:
    cut = int(len(text) * share)
    if text[cut : cut + 1].strip():
        # Searched from near the end, since a word is short and the text may be long.
        cut = next(_LAST_WORD.finditer(text, max(cut - 200, 0), cut)).start()
    return text[:cut].rstrip()


def _speaks_sentences(engine: msr.Engine) -> bool:
    return any(stage.runner == "text.sentences" for stage in engine.config.stages.values())


@functools.cache
def _runners() -> msr.StageRegistry:
    return msr.StageRegistry.discover()


def _pieces(text: str) -> list[str]:
    """The pieces have no terminal in `voice-chat`, and they depend on the text alone."""
    with msr.Engine.load(Path(__file__).with_name("pieces.toml"), runners=_runners()) as cutter:
        cutter.submit({"request:text": text}, msr.Sinks(pieces=(pieces := msr.StreamChannel())))
        return list(pieces)
