"""`hf.classify_text` and `hf.rerank`, whose model classifies a query and a text together."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import msr_framework as msr
from msr_transformers._batching import Piece, Work
from msr_transformers._checkpoint import TOKENIZER, Task
from msr_transformers._labels import emit_labels, label_names, scores_of
from msr_transformers._text.pooling import (
    ENCODER_SETTINGS,
    encoder_settings,
    fetch_modules,
    optional_settings,
)
from msr_transformers._text.stage import TextStage, mean_of
from msr_transformers._text.tokens import Text

_TASK = Task(
    "a classifier of texts",
    ("ForSequenceClassification",),
    ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",),
    (*TOKENIZER, ENCODER_SETTINGS),
)


class Classify(TextStage):
    head, task = "text", _TASK

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._names = label_names(self.settings)

    def run(self, batch: list[Piece]) -> Sequence[Tensor]:
        return scores_of(self.rows(batch), self.settings).cpu().unbind()

    def answer(self, seat: msr.Seat, work: Work) -> None:
        emit_labels(seat, mean_of(work.pieces), self._names, self.ctx.config.top)


class Rerank(TextStage):
    head, task = "text", _TASK

    @classmethod
    def fetch(cls, ctx: msr.StageContext) -> Path:
        if len(modules := fetch_modules(ctx)[1]) > 1:
            kinds = ", ".join(module.kind for module in modules)
            raise ValueError(f"its modules are {kinds}, and a reranker must be one classifier of texts")
        return super().fetch(ctx)

    def __init__(self, ctx: msr.StageContext) -> None:
        folder = self.fetch(ctx)
        super().__init__(ctx, folder, encoder_settings(folder).get("max_seq_length"))
        if (count := len(label_names(self.settings))) != 1:
            raise ValueError(f"a reranker gives one score, and this checkpoint gives {count}")
        own = optional_settings(folder)
        self._prompt = (own.get("prompts") or {}).get(own.get("default_prompt_name"), "")
        # The three places in which versions of sentence-transformers have written it.
        stated = (
            own.get("activation_fn")
            or self.settings.get("sentence_transformers", {}).get("activation_fn")
            or self.settings.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
        chosen = ctx.config.activation
        name = stated.rpartition(".")[2] if chosen == "auto" else chosen
        if name not in ("Sigmoid", "sigmoid", "Identity", "none"):
            raise ValueError(f"its activation is {stated}; set config.activation to sigmoid or none")
        self._squashes = name.lower() == "sigmoid"

    def text_of(self, seat: msr.Seat) -> Text:
        return Text(seat.inputs["text"].value, seat.inputs["query"].value, self._prompt)

    def run(self, batch: list[Piece]) -> list[float]:
        logits = self.rows(batch)[:, 0]
        return (torch.sigmoid(logits) if self._squashes else logits).tolist()

    def answer(self, seat: msr.Seat, work: Work) -> None:
        # A text answers a query if any part of it does.
        seat.emit("score", max(piece.result for piece in work.pieces))
