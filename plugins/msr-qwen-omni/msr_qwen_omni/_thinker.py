"""The thinker: chat on msr-llm's token engine, which also tells the talker what it heard and what to say."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import torch

import msr_framework as msr
from msr_llm.parts import Generation, Readers, Transformer, open_engine, seed_of
from msr_qwen_omni._checkpoint import Checkpoint, Weights
from msr_qwen_omni._config import ThinkerConfig
from msr_qwen_omni._context import describe
from msr_qwen_omni._prompt import PromptWriter, Question
from msr_qwen_omni._reply import Reply
from msr_qwen_omni._stack import read_stack

_GENERATION = "generation_config.json"


@attrs.frozen
class _Thought:
    question: Question
    generation: Generation
    reply: Reply
    seed: int


class Thinker(msr.IStage):
    """A seat's state is its `_Thought`, or None if it has nothing to answer."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        checkpoint = Checkpoint(ctx)
        generation = checkpoint.json(_GENERATION) if (checkpoint.folder / _GENERATION).is_file() else {}
        self._config: ThinkerConfig = ctx.config.with_checkpoint(generation)
        self._model, max_seq, shared = checkpoint.config, self._config.max_seq, self._config.cache_tokens
        if max_seq > (limit := self._model.thinker_config.text_config.max_position_embeddings):
            raise ValueError(f"max_seq is {max_seq}, but this model's limit is {limit}")
        ctx.state_limits(msr.Limits(context_tokens=max_seq, cache_tokens=shared or ctx.max_batch * max_seq))
        self._writer = PromptWriter(checkpoint, self._config)
        self._eos = {self._model.im_end_token_id}
        thinker = checkpoint.load(self._read, "thinker.model.", "thinker.lm_head.")
        self._embedding = thinker.embedding
        self._levels = 1 + len(self._model.thinker_config.vision_config.deepstack_visual_indexes)
        tap = self._model.talker_config.accept_hidden_layer
        self._engine = open_engine(
            thinker, ctx.max_batch, max_seq, self._eos, cache_tokens=shared, levels=self._levels, tap=tap
        )
        self._readers = Readers(self._writer.template, len(self._embedding), self._eos)

    def admit(self, seat: msr.Seat) -> None:
        given, spoken = _values(seat), seat.leads_to("audio")
        self._writer.check(given, self._config.with_options(given.get("sampling"), spoken=spoken), spoken)

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(seat, _values(seat), seat.leads_to("audio"))
        except msr.Refused:
            raise
        except ValueError as error:
            raise msr.Refused(str(error)) from error

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        self._engine.step([seat.state.generation for seat in seats if seat.state is not None])
        return list(map(_outcome, seats))

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            self._engine.release(seat.state.generation)

    def diagnostics(self, seat: msr.Seat) -> msr.Usage | None:
        thought: _Thought | None = seat.state
        if thought is None:
            return msr.Usage(stop_reason="empty_input") if seat.prepared else None
        return thought.reply.reader.usage(thought.generation)

    def close(self) -> None:
        self._engine.close()

    def _read(self, weights: Weights) -> Transformer:
        stack = read_stack(weights, self._model.thinker_config.text_config, "thinker.model.")
        vocab, hidden = stack.shape.vocab, stack.shape.hidden
        embedding = weights.embedding("thinker.model.embed_tokens", vocab, hidden)
        return Transformer(embedding, stack, weights.linear({"thinker.lm_head": vocab}, hidden))

    def _start(self, seat: msr.Seat, given: dict[str, Any], spoken: bool) -> _Thought | None:
        sampling = self._config.with_options(given.get("sampling"), spoken=spoken)
        question = self._writer.write(given, sampling, spoken or seat.wants("context"))
        if not question.tokens:
            return None
        sampling = attrs.evolve(sampling, seed=(seed := seed_of(sampling)))
        reader = self._readers(question.tokens, sampling, self._config.max_seq - len(question.tokens))
        prompt = question.prompt(self._embedding, self._levels)
        generation = self._engine.start(prompt, sampling, partial(self._take, seat))
        return _Thought(question, generation, Reply(self._writer.template.tokenizer, reader, self._eos), seed)

    def _take(self, seat: msr.Seat, token: int) -> bool:
        thought: _Thought = seat.state
        if not thought.reply.reader.count and seat.wants("context"):
            context = describe(thought.question, thought.generation, self._embedding, self._model)
            seat.emit("context", context._replace(seed=thought.seed))
        chunks, spoken = thought.reply.take(token)
        if spoken and seat.wants("embeds"):
            seat.emit("embeds", torch.stack([self._embedding[token] for token in spoken]))
        for port, text in chunks:
            seat.emit(port, text)
        return thought.reply.reader.stop_reason is None


def _outcome(seat: msr.Seat) -> msr.Step:
    if seat.state is None:
        return msr.Step.DONE
    if (error := seat.state.generation.error) is not None:
        return seat.fail(str(error))
    return msr.Step.DONE if seat.state.generation.ended else msr.Step.MORE


def _values(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}
