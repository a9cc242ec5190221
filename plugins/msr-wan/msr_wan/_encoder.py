"""The text encoder: a prompt and a negative prompt to their embeddings."""

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from transformers import AutoTokenizer, UMT5EncoderModel

import msr_framework as msr
from msr_wan._checkpoint import fetch_part, load_model
from msr_wan._options import TEXT_TOKENS, with_sampling

# Far more than 512 tokens can hold; longer text is refused without the cost of tokenising it.
_MOST_CHARACTERS = 20_000


class TextEncoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        tokenizer = AutoTokenizer.from_pretrained(fetch_part(ctx, "tokenizer"), trust_remote_code=False)
        self._pad_id = tokenizer.pad_token_id
        # The wrapper changes its settings on each call, and `admit` runs on several threads.
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokens("negative prompt", ctx.config.negative_prompt)
        self._model = load_model(ctx, "text_encoder", UMT5EncoderModel, ctx.config.precision)

    def admit(self, seat: msr.Seat) -> None:
        self._negative(seat)
        # A prompt that another stage writes is not there yet.
        if seat.inputs["prompt"].ended:
            self._positive(seat)

    def step(self, seat: msr.Seat) -> msr.Step:
        try:
            positive, negative = self._positive(seat), self._negative(seat)
        except ValueError as error:
            return seat.fail(str(error))
        seat.emit("positive", self._embed(positive))
        seat.emit("negative", self._embed(negative))
        return msr.Step.DONE

    def _positive(self, seat: msr.Seat) -> list[int]:
        prompt = seat.inputs["prompt"].value
        if not prompt.strip():
            raise ValueError("the prompt is empty")
        return self._tokens("prompt", prompt)

    def _negative(self, seat: msr.Seat) -> list[int]:
        return self._tokens("negative prompt", with_sampling(self.ctx.config, seat).negative_prompt)

    def _tokens(self, what: str, text: str) -> list[int]:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(
                f"the {what} has {len(text):,} characters; Wan reads at most {TEXT_TOKENS} tokens"
            )
        ids: list[int] = self._tokenizer.encode(prompt_clean(text)).ids
        if len(ids) > TEXT_TOKENS:
            raise ValueError(f"the {what} has {len(ids):,} tokens; Wan reads at most {TEXT_TOKENS}")
        return ids

    def _embed(self, ids: list[int]) -> torch.Tensor:
        # Padded as in `WanPipeline`: another length rounds differently, and denoising magnifies that.
        padded = torch.tensor([ids + [self._pad_id] * (TEXT_TOKENS - len(ids))], device=self.ctx.device)
        mask = (torch.arange(TEXT_TOKENS, device=self.ctx.device) < len(ids)).long()[None]
        states: torch.Tensor = self._model(padded, mask).last_hidden_state
        return states[0, : len(ids)]
