"""What the stages that run an encoder over a text share: loading it, and what becomes of a long text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from tokenizers import Encoding
from torch import Tensor

import msr_framework as msr
from msr_framework.modeling import read_config
from msr_transformers._batching import Batching, Budget, Piece, Work, padded_budget
from msr_transformers._checkpoint import open_model
from msr_transformers._config import TOO_LONG, check_options, check_text
from msr_transformers._text.packed import Head, Packed, runs_packed
from msr_transformers._text.padded import Padded
from msr_transformers._text.tokens import Cutting, Text, Vocabulary, limit_of

#: The tokens of one batch.
_ON_A_CPU, _ON_A_GPU = 768, 32768


class TextStage(Batching):
    head: ClassVar[Head]
    option_keys: ClassVar[tuple[str, ...]] = ("truncate",)
    model: Packed | Padded

    def __init__(self, ctx: msr.StageContext, folder: Path | None = None, limit: int | None = None) -> None:
        """`limit` is one that the checkpoint states in place of its tokenizer's."""
        super().__init__(ctx)
        folder = folder or self.fetch(ctx)
        self.settings = read_config(folder / "config.json")
        self.budget = padded_budget(ctx, _ON_A_CPU, _ON_A_GPU)
        if runs_packed(self.settings):
            how = self.head, ctx.device, ctx.config.precision == "fp32"
            self.model = ctx.shared.get((Packed, folder, *how), lambda: Packed(folder, self.settings, *how))
            self.budget = Budget(self.budget.size)
        else:
            self.model = Padded(open_model(ctx, folder, self.task), self.head)
            if self.head == "text" and self.model.padding is None:
                self.budget = Budget(0)
        self.vocabulary = ctx.shared.get((Vocabulary, folder), lambda: Vocabulary.of(folder))
        self.limit = limit_of(ctx.config.max_tokens, limit or self.vocabulary.limit, self.model.positions)
        ctx.state_limits(msr.Limits(context_tokens=self.limit))

    def preallocate(self) -> None:
        # Kernels are chosen on first use, and a checkpoint whose parts do not fit should fail the load.
        self.trial()

    def trial(self) -> Any:
        """The result for a short text."""
        (encoding,) = self.vocabulary.encode([text := Text("a")])
        (tokens,) = self.vocabulary.pieces(encoding, text, self.limit, "start")
        return self.run([Piece(tokens, len(tokens.ids))])[0]

    def options(self, seat: msr.Seat) -> Mapping[str, Any]:
        given = seat.inputs.get("options")
        return (given and given.value) or {}

    def text_of(self, seat: msr.Seat) -> Text:
        return Text(seat.inputs["text"].value)

    def cutting(self) -> Cutting | None:
        """For a long text whose request does not ask to have it cut. None refuses it."""
        return "pieces" if self.ctx.config.long_text == "pieces" else None

    def admit(self, seat: msr.Seat) -> None:
        check_options(self.options(seat), *self.option_keys)
        for name in ("query", "text"):
            if name in seat.inputs:
                check_text(name, seat.inputs[name].value, self.ctx.config.max_characters)

    def prepare(self, seat: msr.Seat) -> None:
        # Now with what came from other stages.
        self.admit(seat)

    def step_cohort(self, seats: list[msr.Seat]) -> list[msr.Step]:
        refused = {}
        # The newcomers are tokenised together, which takes several cores and frees the GIL.
        if texts := {seat: self.text_of(seat) for seat in seats if seat.state is None}:
            for seat, encoding in zip(texts, self.vocabulary.encode(list(texts.values())), strict=True):
                try:
                    seat.state = self.work_of(seat, texts[seat], encoding)
                except msr.Refused as refusal:
                    refused[seat] = seat.refuse(str(refusal), code=refusal.code)
        steps = iter(super().step_cohort([seat for seat in seats if seat not in refused]))
        return [refused[seat] if seat in refused else next(steps) for seat in seats]

    def work_of(self, seat: msr.Seat, text: Text, encoding: Encoding) -> Work:
        count, cutting = len(encoding), "start" if self.options(seat).get("truncate") else self.cutting()
        if not count:
            raise msr.Refused("the text has no tokens")
        if count > self.limit and cutting is None:
            what = "the text has" if text.query is None else "the query and the text have"
            raise msr.Refused(
                f"{what} {count:,} tokens, and the model reads {self.limit:,}; "
                'ask for options.truncate, or set config.long_text = "pieces"',
                code=TOO_LONG,
            )
        cut = self.vocabulary.pieces(encoding, text, self.limit, cutting or "start")
        pieces = [Piece(tokens, len(tokens.ids), self.model.shape_of(tokens)) for tokens in cut]
        if (last := max(max(piece.data.ids) for piece in pieces)) >= self.model.words:
            name = self.vocabulary.tokenizer.id_to_token(last)
            raise msr.Refused(f"the text has the token {name!r}, which the model's weights lack")
        read = sum(piece.size for piece in pieces)
        report = dict(msr.Usage(prompt_tokens=read, stop_reason="stop"))
        if count > self.limit:
            report |= {"truncated_tokens": count - read} if cutting == "start" else {"pieces": len(pieces)}
        return Work(pieces, report)

    def rows(self, batch: Sequence[Piece]) -> Tensor:
        return self.model([piece.data for piece in batch])


def mean_of(pieces: Sequence[Piece]) -> Tensor:
    """Of their results, each counted by its share of the text."""
    if len(pieces) == 1:
        only: Tensor = pieces[0].result
        return only
    shares = torch.tensor([float(len(piece.data.own)) for piece in pieces])
    return shares @ torch.stack([piece.result for piece in pieces]) / shares.sum()
