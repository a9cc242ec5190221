"""`hf.rewrite`: a model with an encoder and a decoder, such as a translator or a summariser.

It is a function, and so runs beside its lane: transformers' search has no steps at which to take turns.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msr_framework as msr
from msr_transformers import _config

if TYPE_CHECKING:
    from msr_transformers._checkpoint import Task

#: The tokens that are read for one batch.
_ON_A_CPU, _ON_A_GPU = 2048, 16384
#: What transformers writes into a checkpoint that states no length of its own.
_UNSTATED_LENGTH = 20
_DEFAULT_NEW_TOKENS = 512
_Options = dict[str, Any] | None


def _task() -> "Task":
    """Imports are put off in this file, since `msr check` reads it."""
    from msr_transformers._checkpoint import GENERATION, TOKENIZER, Task

    return Task(
        "a model that rewrites text",
        ("ForConditionalGeneration", "MTModel", "WithLMHeadModel", "EncoderDecoderModel"),
        ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",),
        (*TOKENIZER, GENERATION),
    )


def fetch(ctx: msr.StageContext) -> Path:
    from msr_transformers import _checkpoint

    return _checkpoint.fetch(ctx, _task())


def _admit(self: Any, text: str, options: _Options) -> None:
    self.read(text, options or {})


@msr.stage(name="hf.rewrite", batch=True, pure=True, admit=_admit)
class Rewrite:
    """Translates, sums up or rewrites a text, with T5, BART, Marian and their like."""

    def __init__(
        self,
        ctx: msr.StageContext,
        *,
        precision: Annotated[_config.Precision, _config.PRECISION_HELP] = "auto",
        max_tokens: Annotated[int | None, "The most that are read; by default, the checkpoint's."] = None,
        max_new_tokens: Annotated[
            int | None, "The most that are written; by default, the checkpoint's."
        ] = None,
        beams: Annotated[int | None, "1 is greedy, and quickest; by default, the checkpoint's."] = None,
    ) -> None:
        from msr_transformers import _checkpoint
        from msr_transformers._batching import padded_budget
        from msr_transformers._text.padded import positions_of
        from msr_transformers._text.tokens import limit_of, tokenizer_limit

        for name, value in {
            "max_tokens": max_tokens,
            "max_new_tokens": max_new_tokens,
            "beams": beams,
        }.items():
            if value is not None and value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value}")
        folder = fetch(ctx)
        self._model = _checkpoint.open_model(ctx, folder, _task())
        self._tokenizer = _checkpoint.open_tokenizer(folder)
        self._budget = padded_budget(ctx, _ON_A_CPU, _ON_A_GPU)
        positions, stated = positions_of(self._model), self._model.generation_config
        self._limit = limit_of(max_tokens, tokenizer_limit(self._tokenizer), positions)
        length = stated.max_length - 1 if stated.max_length not in (None, _UNSTATED_LENGTH) else None
        self._most = max_new_tokens or stated.max_new_tokens or length or _DEFAULT_NEW_TOKENS
        self._most = min(self._most, positions - 1) if positions else self._most
        ends = stated.eos_token_id
        self._ends = set(ends) if isinstance(ends, list) else {ends}
        # The end that is forced at the last place is no sign that the text was whole.
        self._forces_end = stated.forced_eos_token_id is not None
        self._search = {"max_length": self._most + 1, "max_new_tokens": None, "num_return_sequences": 1}
        self._search |= {"num_beams": beams} if beams else {}
        # A tokenizer's first call changes its settings, which two threads must not do at once.
        self.read("a", {})

    def read(self, text: str, options: dict[str, Any]) -> tuple[list[int], int]:
        """Its tokens, and how many were cut off."""
        _config.check_options(options, "truncate")
        _config.check_text("text", text, _config.MAX_CHARACTERS)
        # Not by the tokenizer's own truncation, which is a setting that other threads would see.
        encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, excess = encoded["input_ids"], len(encoded["input_ids"]) - self._limit
        if max(ids, default=0) >= self._model.get_input_embeddings().num_embeddings:
            raise msr.Refused("the text has a special token that the model's weights lack")
        if excess <= 0:
            return ids, 0
        if not options.get("truncate"):
            raise msr.Refused(
                f"the text has {len(ids):,} tokens, and the model reads {self._limit:,}; "
                "ask for options.truncate, or give it in parts with 'each'",
                code=_config.TOO_LONG,
            )
        end = len(ids) - encoded["special_tokens_mask"][::-1].index(0)
        return ids[: end - excess] + ids[end:], excess

    def __call__(
        self, text: list[str], report: list[msr.Diagnostics], options: list[_Options] | None = None
    ) -> list[str]:
        from msr_transformers._batching import Piece

        read = [self.read(one, asked or {}) for one, asked in zip(text, options or (), strict=True)]
        # Of no text, a model would make something up.
        pieces = [
            Piece(ids, len(ids), result=None if one.strip() else [])
            for one, (ids, _) in zip(text, read, strict=True)
        ]
        while waiting := [piece for piece in pieces if piece.result is None]:
            batch = self._budget.batch_of(waiting)
            for piece, ids in zip(batch, self._written([piece.data for piece in batch]), strict=True):
                piece.result = ids
        for piece, (_, excess), own in zip(pieces, read, report, strict=True):
            count = len(piece.result)
            is_cut = count >= self._most and (self._forces_end or piece.result[-1] not in self._ends)
            reason = "length" if is_cut else "stop"
            own.update(msr.Usage(prompt_tokens=piece.size, completion_tokens=count, stop_reason=reason))
            own.update({"truncated_tokens": excess} if excess else {})
        return [self._tokenizer.decode(piece.result, skip_special_tokens=True).strip() for piece in pieces]

    def _written(self, batch: list[list[int]]) -> list[list[int]]:
        """Without the token that starts the decoder, and without the padding after the end."""
        inputs = self._tokenizer.pad({"input_ids": batch}, return_tensors="pt", verbose=False)
        rows = self._model.generate(**inputs.to(self._model.device), **self._search)[:, 1:].tolist()
        return [
            row[: next((n + 1 for n, token in enumerate(row) if token in self._ends), None)] for row in rows
        ]

    def close(self) -> None:
        del self._model
