"""`hf.entities`: from a tag for each token to spans of the text."""

import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
from tokenizers import Encoding

import msr_framework as msr
from msr_transformers._batching import Piece, Work
from msr_transformers._checkpoint import TOKENIZER, Task
from msr_transformers._labels import label_names
from msr_transformers._text.stage import TextStage
from msr_transformers._text.tokens import Cutting, Text, body_of

#: The marks before a tag in the usual schemes: for the first word of an entity, and for the last.
_OPENS, _CLOSES = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")
_MARKS = ("I-", *_OPENS, *_CLOSES)


class _Word(NamedTuple):
    start: int
    end: int
    tag: str
    score: float

    @property
    def label(self) -> str:
        return self.tag[2:] if self.tag.startswith(_MARKS) else self.tag


@attrs.define
class _Tagging(Work):
    #: For each of the text's own tokens: its word's number, and its characters.
    tokens: list[tuple[int | None, tuple[int, int]]] = attrs.Factory(list)


class Entities(TextStage):
    head = "tokens"
    task = Task(
        "a tagger of tokens",
        ("ForTokenClassification",),
        ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",),
        TOKENIZER,
    )

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._names = label_names(self.settings)

    def cutting(self) -> Cutting:
        return "overlapping"

    def work_of(self, seat: msr.Seat, text: Text, encoding: Encoding) -> Work:
        work, body = super().work_of(seat, text, encoding), body_of(encoding, text)
        tokens = list(zip(encoding.word_ids, encoding.offsets, strict=True))[body.start : body.stop]
        return _Tagging(work.pieces, work.report, tokens=tokens)

    def run(self, batch: list[Piece]) -> list[list[tuple[int, float]]]:
        scores, numbers = self.rows(batch).softmax(-1).max(-1)
        tags, first, results = list(zip(numbers.tolist(), scores.tolist(), strict=True)), 0, []
        for piece in batch:
            results.append(tags[first + piece.data.own.start : first + piece.data.own.stop])
            first += piece.size
        return results

    def answer(self, seat: msr.Seat, work: Work) -> None:
        text, words, last = seat.inputs["text"].value, list[_Word](), None
        tags = (tag for piece in work.pieces for tag in piece.result)
        # A text that was cut has fewer tags than tokens.
        for (word, (start, end)), (number, score) in zip(seat.state.tokens, tags, strict=False):
            # SentencePiece counts the space before a word, and the marks around it, as part of it.
            start = end - len(text[start:end].lstrip())
            if start == end:
                continue
            if word == last and _joins(text[words[-1].end - 1]) and _joins(text[start]):
                # Models are taught only the tag of a word's first token.
                words[-1] = words[-1]._replace(end=end)
            else:
                words.append(_Word(start, end, self._names[number], score))
            last = word
        seat.emit("entities", [_entity(span, text) for span in _spans(words)])


def _joins(character: str) -> bool:
    return unicodedata.category(character)[0] not in "PZ"


def _spans(words: Sequence[_Word]) -> Iterator[Sequence[_Word]]:
    first = 0
    for at, word in enumerate(words):
        after = words[at + 1] if at + 1 < len(words) else None
        if (
            not after
            or after.label != word.label
            or after.tag.startswith(_OPENS)
            or word.tag.startswith(_CLOSES)
        ):
            if word.label != "O":
                yield words[first : at + 1]
            first = at + 1


def _entity(words: Sequence[_Word], text: str) -> dict[str, Any]:
    start, end, score = words[0].start, words[-1].end, statistics.fmean(word.score for word in words)
    return {"label": words[0].label, "text": text[start:end], "start": start, "end": end, "score": score}
