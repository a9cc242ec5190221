"""The thinker: each step reads a piece of the oldest new prompt, and writes a token for every other seat."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import msr_framework as msr
from msr_llm.parts import Readers, Stack, open_decoder, seed_of
from msr_qwen_omni._checkpoint import Checkpoint, Weights
from msr_qwen_omni._config import ThinkerConfig
from msr_qwen_omni._context import describe
from msr_qwen_omni._positions import Cursors, positions_of
from msr_qwen_omni._prompt import Prompt, PromptWriter
from msr_qwen_omni._reply import Reply
from msr_qwen_omni._stack import read_stack

_GENERATION = "generation_config.json"


@attrs.define
class _Thought:
    slot: int
    prompt: Prompt
    reply: Reply
    seed: int
    embeds: Tensor
    positions: Tensor
    middle: Tensor
    """The prompt's states at the layer that the talker takes."""
    token: int
    """What the next step is fed. The prompt's last token is the first."""
    position: int
    place: int = 0

    @property
    def reading(self) -> bool:
        return self.place < len(self.prompt.tokens) - 1


class Thinker(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        checkpoint = Checkpoint(ctx)
        generation = checkpoint.json(_GENERATION) if (checkpoint.folder / _GENERATION).is_file() else {}
        self._config: ThinkerConfig = ctx.config.with_checkpoint(generation)
        self._model = checkpoint.config
        limit = self._model.thinker_config.text_config.max_position_embeddings
        if self._config.max_seq > limit:
            raise ValueError(f"max_seq is {self._config.max_seq}, but this model's limit is {limit}")
        ctx.state_limits(msr.Limits(context_tokens=self._config.max_seq))
        self._writer = PromptWriter(checkpoint, self._config)
        self._eos = {self._model.im_end_token_id}
        stack, self._embedding, self._head = checkpoint.load(self._read, "thinker.model.", "thinker.lm_head.")
        levels = 1 + len(self._model.thinker_config.vision_config.deepstack_visual_indexes)
        tap = self._model.talker_config.accept_hidden_layer
        self._decoder = open_decoder(stack, ctx.max_batch, self._config.max_seq, levels, tap)
        self._cursors = Cursors(ctx.max_batch, ctx.device)
        self._samplers = self._decoder.samplers(len(self._head))
        self._readers = Readers(self._writer.template, len(self._head), self._eos)

    def preallocate(self) -> None:
        self._next_tokens = self._decoder.repeatable(self._forward)

    def admit(self, seat: msr.Seat) -> None:
        given, spoken = _values(seat), seat.leads_to("audio")
        self._writer.check(given, self._config.with_options(given.get("sampling"), spoken=spoken), spoken)

    def prepare(self, seat: msr.Seat) -> None:
        given, spoken = _values(seat), seat.leads_to("audio")
        try:
            sampling = self._config.with_options(given.get("sampling"), spoken=spoken)
            prompt = self._writer.write(given, sampling, spoken or seat.wants("context"))
        except msr.Refused:
            raise
        except ValueError as error:
            raise msr.Refused(str(error)) from error
        if not prompt.tokens or seat.slot is None:
            return
        sampling = attrs.evolve(sampling, seed=(seed := seed_of(sampling)))
        embeds = prompt.embed(self._embedding, self._decoder.levels)
        positions = positions_of(len(embeds), prompt.image_at, prompt.grid)
        self._samplers.begin(seat.slot, prompt.tokens, sampling, self._eos)
        reader = self._readers(prompt.tokens, sampling, self._config.max_seq - len(embeds))
        seat.state = _Thought(
            slot=seat.slot,
            prompt=prompt,
            reply=Reply(self._writer.template.tokenizer, reader, self._eos),
            seed=seed,
            embeds=embeds,
            positions=positions,
            middle=torch.zeros_like(embeds[:, 0]),
            token=prompt.tokens[-1],
            position=int(positions[-1, 0]),
        )

    def step_cohort(self, seats: list[msr.Seat]) -> list[msr.Step]:
        live = [seat for seat in seats if seat.state is not None]
        if readers := [seat for seat in live if seat.state.reading]:
            self._read_piece(min(readers, key=lambda seat: seat.request_id))
        if writers := [seat for seat in live if not seat.state.reading]:
            self._write(writers)
        return [
            msr.Step.DONE if seat.state is None or seat.state.reply.reader.stop_reason else msr.Step.MORE
            for seat in seats
        ]

    def diagnostics(self, seat: msr.Seat) -> msr.Usage | None:
        thought: _Thought | None = seat.state
        if thought is None:
            return msr.Usage(stop_reason="empty_input") if seat.prepared else None
        reader = thought.reply.reader
        return msr.Usage(
            prompt_tokens=len(thought.prompt.tokens),
            completion_tokens=reader.count,
            reasoning_tokens=reader.reasoning_count or None,
            stop_reason=reader.stop_reason,
        )

    def _read(self, weights: Weights) -> tuple[Stack, Tensor, Tensor]:
        config = self._model.thinker_config.text_config
        stack, size = read_stack(weights, config, "thinker.model."), (config.vocab_size, config.hidden_size)
        embedding = weights.read("thinker.model.embed_tokens.weight", *size)
        return stack, embedding, weights.read("thinker.lm_head.weight", *size)

    def _read_piece(self, seat: msr.Seat) -> None:
        thought: _Thought = seat.state
        piece = slice(thought.place, min(thought.place + self._decoder.max_read, len(thought.embeds) - 1))
        x, positions = thought.embeds[piece], thought.positions[piece]
        thought.middle[piece] = self._decoder.read(thought.slot, piece.start, x, positions)
        thought.place = piece.stop
        if not thought.reading and seat.wants("context"):
            context = describe(
                thought.prompt, thought.embeds[:, 0], thought.middle, self._embedding, self._model
            )
            seat.emit("context", context._replace(seed=thought.seed))

    def _write(self, seats: Sequence[msr.Seat]) -> None:
        thoughts: list[_Thought] = [seat.state for seat in seats]
        self._cursors.set({it.slot: (it.place, it.position, it.token) for it in thoughts})
        tokens = self._next_tokens().tolist()
        for seat, thought in zip(seats, thoughts, strict=True):
            token = tokens[thought.slot]
            thought.token, thought.place, thought.position = token, thought.place + 1, thought.position + 1
            chunks, spoken = thought.reply.take(token)
            if spoken and seat.wants("embeds"):
                seat.emit("embeds", torch.stack([self._embedding[token] for token in spoken]))
            for port, text in chunks:
                seat.emit(port, text)

    def _forward(self) -> Tensor:
        cursors = self._cursors
        x = F.embedding(cursors.tokens, self._embedding)
        hidden = self._decoder.step(x, cursors.rows, cursors.places, cursors.positions)
        return self._samplers(F.linear(hidden, self._head), cursors.rows)


def _values(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}
