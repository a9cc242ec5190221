"""`hf.embed`."""

import reprlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

import msr_framework as msr
from msr_transformers import _checkpoint
from msr_transformers._batching import Piece, Work
from msr_transformers._text import pooling
from msr_transformers._text.stage import TextStage, mean_of
from msr_transformers._text.tokens import Text

#: What checkpoints call the prompt for the texts that are searched.
_DOCUMENT = ("document", "passage", "corpus")


class Embed(TextStage):
    head = "states"
    option_keys = ("truncate", "prompt", "dimensions")
    task = _checkpoint.Task(
        "an encoder of text",
        ("",),
        ("MODEL_FOR_TEXT_ENCODING_MAPPING", "MODEL_MAPPING"),
        (*_checkpoint.TOKENIZER, pooling.ENCODER_SETTINGS),
        unused=("pooler.",),
    )

    @classmethod
    def fetch(cls, ctx: msr.StageContext) -> Path:
        return cls._fetch_encoder(ctx, pooling.fetch_modules(ctx)[1])

    @classmethod
    def _fetch_encoder(cls, ctx: msr.StageContext, modules: Sequence[pooling.Module]) -> Path:
        pooling.check_modules(modules)
        return _checkpoint.fetch(ctx, cls.task, modules[0].path if modules else "")

    def __init__(self, ctx: msr.StageContext) -> None:
        root, modules = pooling.fetch_modules(ctx)
        folder = self._fetch_encoder(ctx, modules)
        own, encoders = pooling.optional_settings(root), pooling.encoder_settings(folder)
        super().__init__(ctx, folder, encoders.get("max_seq_length"))
        self._lowers = encoders.get("do_lower_case", False)
        is_causal = any(name.endswith("ForCausalLM") for name in self.settings.get("architectures") or ())
        default = "lasttoken" if is_causal and self.settings.get("is_causal", True) else "mean"
        self._pooling = pooling.Pooling(root, modules, default, ctx.device)
        prompts = {
            name: text for name, text in (own.get("prompts") or {}).items() if text
        } | ctx.config.prompts
        document = next((prompts[name] for name in _DOCUMENT if name in prompts), "")
        # Every checkpoint answers to these two, so that a topology need not know whether it has them.
        self._prompts = {"query": "", "document": document} | prompts
        self._default_prompt = self._prompts.get(own.get("default_prompt_name") or "", "")
        self._default_width = own.get("truncate_dim")

    def preallocate(self) -> None:
        self._width = len(self.trial())

    def admit(self, seat: msr.Seat) -> None:
        super().admit(seat)
        options = self.options(seat)
        if (name := options.get("prompt")) is not None and name not in self._prompts:
            raise msr.Refused(f"unknown prompt {reprlib.repr(name)}; choices: {', '.join(self._prompts)}")
        if (width := options.get("dimensions")) is not None and not 1 <= width <= self._width:
            raise msr.Refused(f"dimensions must be from 1 to {self._width}, not {reprlib.repr(width)}")

    def text_of(self, seat: msr.Seat) -> Text:
        name, text = self.options(seat).get("prompt"), seat.inputs["text"].value
        prompt = self._default_prompt if name is None else self._prompts[name]
        return Text(text.lower(), prompt=prompt.lower()) if self._lowers else Text(text, prompt=prompt)

    def run(self, batch: list[Piece]) -> Sequence[Tensor]:
        return self._pooling(self.rows(batch), [piece.data for piece in batch]).cpu().unbind()

    def answer(self, seat: msr.Seat, work: Work) -> None:
        width = self.options(seat).get("dimensions") or self._default_width
        # A copy, which neither keeps nor shows the batch's other vectors.
        vector = mean_of(work.pieces)[None, :width].clone()
        if self._pooling.normalizes and (width or len(work.pieces) > 1):
            vector = F.normalize(vector)
        if np.isfinite(vector.numpy()).all():
            seat.emit("embedding", vector)
        else:
            seat.fail('the vector is not finite; try config.precision = "fp32"')
