"""The stage `llm.backbone`: chat on top of the token engine."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import torch

import msr_framework as msr
from msr_llm._chat import images
from msr_llm._chat.questions import Question, Questions
from msr_llm._chat.reader import Reader
from msr_llm._engine.backend import Paged, Speculating
from msr_llm._engine.engine import TokenEngine
from msr_llm._engine.generation import Generation, Prompt
from msr_llm._loading.choose import check_cache_tokens
from msr_llm._loading.draft import open_draft
from msr_llm._loading.load import find_model

_log = logging.getLogger("msr_llm")


@attrs.frozen
class _Answer:
    generation: Generation
    reader: Reader


class Backbone(msr.IStage):
    """A seat's state is its `_Answer`, or None if it has nothing to answer."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        model, shared, wants_draft = find_model(ctx), ctx.config.cache_tokens, ctx.config.draft is not None
        check_cache_tokens(shared, model.max_seq)
        self._max_seq, self._family = model.max_seq, model.family
        questions = self._questions = Questions(model, ctx.config, ctx.max_batch)
        choice = model.choose_backend()
        # The draft is first, because the large model's cache may take what memory is left.
        draft = open_draft(ctx, model, questions.tokenizer) if wants_draft and choice.own_kernels else None
        backend = choice.open()
        if wants_draft and not isinstance(backend, Speculating):
            _log.warning("config.draft is not used: this model's slower path checks no guesses")
            if draft is not None:
                draft.close()
                draft = None
        if shared is not None and not isinstance(backend, Paged):
            _log.warning("config.cache_tokens is not used: this model's slower path has no paged cache")
            shared = None
        levels = 1 if model.family is None else model.family.image_levels
        self._engine = TokenEngine(
            backend, ctx.max_batch, model.max_seq, model.vocab, questions.eos, draft, levels
        )
        #: Kept until `prepare`, so that the lane finds each one's grammar compiled.
        self._checked = weakref.WeakKeyDictionary[msr.Seat, Question | None]()
        kept = (shared or ctx.max_batch * model.max_seq) if backend.reuse_multiple < model.max_seq else 0
        self._keeps_states = getattr(backend, "keeps_states", False)
        ctx.state_limits(msr.Limits(context_tokens=model.max_seq, cache_tokens=kept))

    def admit(self, seat: msr.Seat) -> None:
        awaited = {name for name, source in seat.inputs.items() if not source.ended}
        self._checked[seat] = self._questions.check(_values(seat), awaited, seat.leads_to("audio"))

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(seat, _values(seat))
        except msr.Refused:
            raise
        except ValueError as error:
            raise msr.Refused(str(error)) from error
        finally:
            self._checked.pop(seat, None)

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        self._engine.step([seat.state.generation for seat in seats if seat.state is not None])
        return list(map(_outcome, seats))

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            self._engine.release(seat.state.generation)

    def diagnostics(self, seat: msr.Seat) -> dict[str, Any] | None:
        if not seat.prepared:
            return None
        answer: _Answer | None = seat.state
        usage = (
            msr.Usage(stop_reason="empty_input") if answer is None else answer.reader.usage(answer.generation)
        )
        return {**usage, "backend": self._engine.backend}

    def close(self) -> None:
        self._engine.close()

    def _start(self, seat: msr.Seat, given: Mapping[str, Any]) -> _Answer | None:
        if (question := self._questions.ask(given, seat.leads_to("audio"))) is None:
            return None
        options, room = question.rules.options, self._max_seq - len(question.prompt)
        reader = Reader(self._questions.tokenizer, question.rules, min(options.max_tokens or room, room))
        prompt, allowed = self._prompt(question, given), reader.allowed if reader.constrained else None
        if self._keeps_states:
            prompt = attrs.evolve(prompt, marks=question.branches())
        return _Answer(self._engine.start(prompt, options, partial(_hear, seat, reader), allowed), reader)

    def _prompt(self, question: Question, given: Mapping[str, Any]) -> Prompt:
        prompt, family, image_embeds = Prompt(question.prompt), self._family, given.get("image_embeds")
        if family is None or family.image_token is None or not (question.images or image_embeds is not None):
            return prompt
        return images.with_images(
            prompt,
            self._engine.embed(prompt.tokens),
            family,
            self._questions.tokenizer.id_to_token(family.image_token) or "",
            given.get("image_text", ""),
            torch.as_tensor(() if image_embeds is None else image_embeds),
        )


def _hear(seat: msr.Seat, reader: Reader, token: int) -> bool:
    for port, chunk in reader.take(token):
        seat.emit(port, chunk)
    return reader.stop_reason is None


def _outcome(seat: msr.Seat) -> msr.Step:
    if seat.state is None:
        return msr.Step.DONE
    if not (generation := seat.state.generation).ended:
        return msr.Step.MORE
    return msr.Step.DONE if generation.error is None else seat.refuse(str(generation.error))


def _values(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}
