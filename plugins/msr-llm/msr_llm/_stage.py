"""The stage `llm.backbone`: each step decodes a token for every seat, and reads some of the new prompts."""

import itertools
import logging
import weakref
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, cast

import attrs
import torch

import msr_framework as msr
from msr_llm._chat import images
from msr_llm._chat.questions import Question, Questions
from msr_llm._chat.reader import Reader
from msr_llm._engine.backend import Feed, Speculating
from msr_llm._engine.draft import MOST_GUESSES, Draft, open_draft
from msr_llm._engine.reply import Reply
from msr_llm._engine.rows import Rows
from msr_llm._loading.load import find_model

_log = logging.getLogger("msr_llm")
_Plan = dict[msr.Seat, Feed]


class Backbone(msr.IStage):
    """A seat's state is its `Reply`, or None if it has nothing to answer."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        model = find_model(ctx)
        if (shared := ctx.config.cache_tokens) is not None and shared < model.max_seq:
            raise ValueError(f"cache_tokens ({shared}) must be at least max_seq ({model.max_seq})")
        self._max_seq, self._image_token = model.max_seq, model.image_token
        self._questions = Questions(model, ctx.config, ctx.max_batch)
        choice, has_draft = model.choose_backend(), ctx.config.draft is not None
        if has_draft and not choice.own_kernels:
            _log.warning("config.draft is not used: this model's slower path checks no guesses")
        if shared is not None and not choice.own_kernels:
            _log.warning("config.cache_tokens is not used: this model's slower path has no paged cache")
        self._draft: Draft | None = None
        # The draft is first, because the large model's cache may take what memory is left.
        if has_draft and choice.own_kernels:
            self._draft = open_draft(ctx, model, self._questions.tokenizer)
        self._backend = choice.open()
        self._rows = Rows(self._backend, ctx.max_batch, self._questions.eos)
        self._arrivals = itertools.count()
        #: Kept until `prepare`, so that the lane finds each one's grammar compiled.
        self._checked = weakref.WeakKeyDictionary[msr.Seat, Question | None]()
        kept = (shared if choice.own_kernels else None) or ctx.max_batch * model.max_seq
        reuses = self._backend.reuse_multiple < model.max_seq
        ctx.state_limits(msr.Limits(context_tokens=model.max_seq, cache_tokens=kept if reuses else 0))

    def admit(self, seat: msr.Seat) -> None:
        awaited = {name for name, source in seat.inputs.items() if not source.ended}
        self._checked[seat] = self._questions.check(_values(seat), awaited, seat.leads_to("audio"))

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(_values(seat), seat.leads_to("audio"))
        except msr.Refused:
            raise
        except ValueError as error:
            raise msr.Refused(str(error)) from error
        finally:
            self._checked.pop(seat, None)

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        plan = self._plan([seat for seat in seats if seat.state is not None])
        if self._draft is not None and plan:
            plan = self._with_guesses(plan, self._draft)
        tokens = iter(self._run(list(plan.values())) if plan else ())
        for seat, feed in plan.items():
            self._rows.advance(seat.state, len(feed.tokens))
            if feed.sample:
                self._take(seat, feed, next(tokens))
        return [
            msr.Step.DONE if seat.state is None or seat.state.reader.stop_reason else msr.Step.MORE
            for seat in seats
        ]

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            self._rows.release(seat.state)
            if self._draft is not None:
                self._draft.release(seat.state)

    def diagnostics(self, seat: msr.Seat) -> dict[str, Any] | None:
        usage = self._usage(seat)
        return None if usage is None else {**usage, "backend": self._backend.name}

    def _usage(self, seat: msr.Seat) -> msr.Usage | None:
        reply: Reply | None = seat.state
        if reply is None:
            return msr.Usage(stop_reason="empty_input") if seat.prepared else None
        # A reply that was cancelled has no stop reason of its own.
        reader = reply.reader
        return msr.Usage(
            prompt_tokens=len(reply.prompt),
            completion_tokens=reader.count,
            cached_tokens=reply.cached,
            reasoning_tokens=reader.reasoning_count or None,
            stop_reason=reader.stop_reason,
        )

    def close(self) -> None:
        self._backend.close()
        if self._draft is not None:
            self._draft.close()

    def _start(self, given: Mapping[str, Any], spoken: bool) -> Reply | None:
        if (question := self._questions.ask(given, spoken)) is None:
            return None
        prompt, options, tokenizer = question.prompt, question.rules.options, self._questions.tokenizer
        limit = min(len(prompt) + (options.max_tokens or self._max_seq), self._max_seq)
        reader = Reader(tokenizer, question.rules, limit - len(prompt))
        reply = Reply(next(self._arrivals), options, prompt, reader, limit, keys=list(prompt))
        image_embeds, token = given.get("image_embeds"), self._image_token
        if token is not None and (question.images or image_embeds is not None):
            counts = [text.count(tokenizer.id_to_token(token) or "") for text in question.images]
            reply.embeds = self._backend.embed(prompt)
            image_embeds = torch.as_tensor(() if image_embeds is None else image_embeds)
            reply.keys = images.place(image_embeds, counts, prompt, token, reply.embeds)
        return reply

    def _plan(self, seats: Sequence[msr.Seat]) -> _Plan:
        seats = sorted(seats, key=lambda seat: seat.state.arrival)
        # A reply whose reader has paused it may be the one that holds the room.
        return self._feeds(seats, None) or self._feeds(seats, {seat.state for seat in seats})

    def _feeds(self, seats: Sequence[msr.Seat], running: set[Reply] | None) -> _Plan:
        plan: _Plan = {}
        for seat in seats:
            if seat.state.decoding and self._rows.grow(seat.state, running):
                self._add_feed(plan, seat)
        # The oldest prompt goes first so that none starves, then the shortest, which are soonest answered.
        readers = [seat for seat in seats if not seat.state.decoding]
        tokens_left, is_full = self._backend.prompt_tokens_per_step, False
        for seat in readers[:1] + sorted(readers[1:], key=lambda seat: seat.state.unread):
            if tokens_left <= 0:
                break
            if seat.state.has_room or not is_full:
                is_full |= not self._rows.make_room(seat.state, running)
            if seat.state.has_room:
                tokens_left -= self._add_feed(plan, seat)
        return plan

    def _add_feed(self, plan: _Plan, seat: msr.Seat) -> int:
        try:
            plan[seat] = seat.state.next_feed(seat.state.row, self._backend.max_feed_tokens)
        except ValueError as error:
            # One request's grammar must not fail its neighbours.
            seat.refuse(str(error))
            return 0
        return len(plan[seat].tokens)

    def _with_guesses(self, plan: _Plan, draft: Draft) -> _Plan:
        """Guesses pay only while a pass is waiting for memory, and so has arithmetic to spare."""
        most = min(cast(Speculating, self._backend).cheap_tokens // len(plan) - 1, MOST_GUESSES)
        if most < 1 or not all(seat.state.decoding for seat in plan):
            return plan
        rows = {seat.state: feed.row for seat, feed in plan.items() if self._rows.spare(seat.state, most)}
        guesses = draft.guess(rows, most)
        return {seat: attrs.evolve(feed, guesses=guesses.get(seat.state, ())) for seat, feed in plan.items()}

    def _run(self, feeds: Sequence[Feed]) -> list[int]:
        start = perf_counter()
        tokens = self._backend.step(feeds)
        if self._draft is not None:
            count = sum(len(feed.tokens) + len(feed.guesses) for feed in feeds)
            self._draft.costs.note_pass(count, perf_counter() - start)
        return tokens

    def _take(self, seat: msr.Seat, feed: Feed, token: int) -> None:
        """Every token is the model's own draw. A right guess only means that the next logits are at hand."""
        reply: Reply = seat.state
        right = 0
        try:
            while True:
                reply.keys.append(token)
                for port, chunk in reply.reader.take(token):
                    seat.emit(port, chunk)
                if right == len(feed.guesses) or token != feed.guesses[right] or reply.reader.stop_reason:
                    break
                right += 1
                self._rows.advance(reply, 1)
                token = cast(Speculating, self._backend).draw_after(feed.row, right, reply.reader.allowed())
        except ValueError as error:
            seat.refuse(str(error))
        if feed.guesses and self._draft is not None:
            self._draft.note(reply, right)


def _values(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}
