"""From texts to tokens, and from too many tokens to pieces that each fit the model."""

import importlib.metadata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs
from tokenizers import Encoding, Tokenizer

import msr_framework as msr
from msr_framework.modeling import cached
from msr_transformers._checkpoint import TOKENIZER, VOCABULARIES, open_tokenizer
from msr_transformers._config import TOO_LONG

#: What is read of a text that is too long: its start, or all of it, in pieces that may see their neighbours.
Cutting = Literal["start", "pieces", "overlapping"]

#: Raise it whenever `_converted` would give something else, since that is kept on disk.
_VERSION = 1
#: transformers writes a huge number where a tokenizer has no limit.
_NO_LIMIT = 10**8
_DEFAULT_LIMIT = 512


class Text(NamedTuple):
    """What a run gives the model. A prompt or a query comes before every piece of the text."""

    text: str
    query: str | None = None
    prompt: str = ""


@attrs.frozen
class Tokens:
    """One piece."""

    ids: list[int]
    #: 0 and 1 tell a query from its text. None for a model that is not told.
    types: list[int] | None
    #: Its own share of the text, by place in `ids`. Around that may be some of its neighbours', as context.
    own: range
    prompted: bool


@attrs.frozen
class Vocabulary:
    tokenizer: Tokenizer
    #: The tokenizer's own limit, if it has one.
    limit: int | None
    has_types: bool

    @classmethod
    def of(cls, folder: Path) -> "Vocabulary":
        """As transformers builds it, but from the cache, which spares later starts its import."""
        files = filter(Path.is_file, (folder / name for name in ("config.json", *TOKENIZER, *VOCABULARIES)))
        version = _VERSION, *map(importlib.metadata.version, ("transformers", "tokenizers"))
        notes, data = cached(folder, files, "hf tokenizer", version, lambda: _converted(folder))
        tokenizer = Tokenizer.from_buffer(bytes(data))
        # Many a tokenizer.json has these switched on.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return cls(tokenizer, **notes)

    def encode(self, texts: Sequence[Text]) -> list[Encoding]:
        given = [prompt + text if query is None else (prompt + query, text) for text, query, prompt in texts]
        encodings: list[Encoding] = self.tokenizer.encode_batch(given)
        return encodings

    def pieces(self, encoding: Encoding, text: Text, limit: int, cutting: Cutting) -> Iterator[Tokens]:
        """Each has the text's special tokens, and its prompt or query."""
        ids, types, body = (
            encoding.ids,
            encoding.type_ids if self.has_types else None,
            body_of(encoding, text),
        )
        if len(ids) <= limit:
            yield Tokens(ids, types, body, bool(text.prompt))
            return
        fixed = len(ids) - len(body)
        if (room := limit - fixed) < max(limit // 8, 1):
            raise msr.Refused(
                f"the {'prompt' if text.query is None else 'query'} and the special tokens take {fixed:,} of "
                f"the {limit:,} tokens that the model reads, which leaves too few for the text",
                code=TOO_LONG,
            )
        margin = room // 8 if cutting == "overlapping" else 0
        for own in [body[:room]] if cutting == "start" else _shares(encoding, body, room - 2 * margin):
            seen = slice(max(own.start - margin, body.start), min(own.stop + margin, body.stop))
            shift = body.start - seen.start
            yield Tokens(
                ids[: body.start] + ids[seen] + ids[body.stop :],
                types and types[: body.start] + types[seen] + types[body.stop :],
                range(own.start + shift, own.stop + shift),
                bool(text.prompt),
            )


def body_of(encoding: Encoding, text: Text) -> range:
    """The places of the text's own tokens."""
    owners, own = encoding.sequence_ids, int(text.query is not None)
    if own not in owners:
        return range(len(owners) - 1, len(owners) - 1)
    start, stop = owners.index(own), len(owners) - owners[::-1].index(own)
    if text.prompt and not own:
        offsets = encoding.offsets
        while start < stop and offsets[start][1] <= len(text.prompt):
            start += 1
    return range(start, stop)


def _shares(encoding: Encoding, body: range, most: int) -> Iterator[range]:
    """They end between words, unless that would lose half of one."""
    words, start = encoding.word_ids, body.start
    while body.stop - start > most:
        ends = range(start + most, start + most // 2, -1)
        stop = next((at for at in ends if words[at] != words[at - 1]), ends[0])
        yield range(start, stop)
        start = stop
    yield range(start, body.stop)


def tokenizer_limit(tokenizer: Any) -> int | None:
    limit = tokenizer.model_max_length
    return int(limit) if limit and limit < _NO_LIMIT else None


def limit_of(chosen: int | None, stated: int | None, positions: int | None) -> int:
    """How many tokens are read at once: as the config or else the checkpoint says, within the positions."""
    if chosen and positions and chosen > positions:
        raise ValueError(f"max_tokens is {chosen:,}, but the model has positions for only {positions:,}")
    return chosen or min(filter(None, (stated, positions)), default=_DEFAULT_LIMIT)


def _converted(folder: Path) -> tuple[dict[str, Any], bytes]:
    tokenizer = open_tokenizer(folder)
    if not tokenizer.is_fast:
        raise ValueError(f"its {type(tokenizer).__name__} is not one that the tokenizers library can run")
    notes = {
        "limit": tokenizer_limit(tokenizer),
        "has_types": "token_type_ids" in tokenizer.model_input_names,
    }
    return notes, tokenizer.backend_tokenizer.to_str().encode()
