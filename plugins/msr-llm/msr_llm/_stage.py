"""The stage `llm.backbone`: each step decodes a token for every seat, and reads some of the new prompts."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import msr_framework as msr
from msr_llm._backend import Feed
from msr_llm._chat import images
from msr_llm._chat.questions import Questions
from msr_llm._chat.reader import Reader
from msr_llm._load import find_model
from msr_llm._prefix import PrefixCache
from msr_llm._reply import Reply


class Backbone(msr.IStage):
    """A seat's state is its `Reply`, or None if it has nothing to answer."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        model = find_model(ctx)
        self._max_seq, self._image_token = model.max_seq, model.image_token
        self._questions = Questions(model, ctx.config, ctx.max_batch)
        self._backend = model.open_backend()
        self._prefixes = PrefixCache(self._backend, ctx.max_batch)
        self._arrivals = itertools.count()

    def admit(self, seat: msr.Seat) -> None:
        awaited = {name for name, source in seat.inputs.items() if not source.ended}
        self._questions.check(_values(seat), awaited)

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(_values(seat))
        except msr.Refused:
            raise
        except ValueError as error:
            seat.fail(str(error))

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        plan = self._plan([seat for seat in seats if seat.state is not None])
        tokens = iter(self._backend.step([feed for _, feed in plan]) if plan else ())
        for seat, feed in plan:
            self._record(seat.state, feed)
            if feed.sample:
                self._take(seat, next(tokens))
        return [
            msr.Step.DONE if seat.state is None or seat.state.reader.stop_reason else msr.Step.MORE
            for seat in seats
        ]

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None and seat.state.row is not None:
            self._prefixes.release(seat.state.row)

    def diagnostics(self, seat: msr.Seat) -> dict[str, Any]:
        reply: Reply | None = seat.state
        if reply is None:
            empty = {"prompt_tokens": 0, "completion_tokens": 0, "stop_reason": "empty_input"}
            return empty if seat.prepared else {}
        # A reply that was cancelled has no stop reason of its own.
        return {
            "prompt_tokens": len(reply.prompt),
            "completion_tokens": reply.reader.count,
            "stop_reason": reply.reader.stop_reason,
        }

    def close(self) -> None:
        self._backend.close()

    def _start(self, given: Mapping[str, Any]) -> Reply | None:
        if (question := self._questions.ask(given)) is None:
            return None
        prompt, options, tokenizer = question.prompt, question.rules.options, self._questions.tokenizer
        reader = Reader(tokenizer, question.rules, min(options.max_tokens, self._max_seq - len(prompt)))
        reply = Reply(next(self._arrivals), options, prompt, reader, keys=prompt)
        image_embeds, token = given.get("image_embeds"), self._image_token
        if token is not None and (question.images or image_embeds is not None):
            counts = [text.count(tokenizer.id_to_token(token) or "") for text in question.images]
            reply.embeds = self._backend.embed(prompt)
            image_embeds = torch.as_tensor(() if image_embeds is None else image_embeds)
            reply.keys = images.place(image_embeds, counts, prompt, token, reply.embeds)
        return reply

    def _plan(self, seats: Sequence[msr.Seat]) -> list[tuple[msr.Seat, Feed]]:
        plan = [(seat, feed) for seat in seats if not seat.state.unread and (feed := self._feed(seat))]
        # The oldest prompt goes first so that none starves, then the shortest, which are soonest answered.
        readers = sorted((seat for seat in seats if seat.state.unread), key=lambda seat: seat.state.arrival)
        tokens_left = self._backend.prompt_tokens_per_step
        for seat in readers[:1] + sorted(readers[1:], key=lambda seat: seat.state.unread):
            if tokens_left <= 0:
                break
            if feed := self._feed(seat):
                plan.append((seat, feed))
                tokens_left -= len(feed.tokens)
        return plan

    def _feed(self, seat: msr.Seat) -> Feed | None:
        reply: Reply = seat.state
        if reply.row is None:
            # Claimed only now, so that requests that arrive together share what the first of them read.
            reply.row, reply.position = self._prefixes.claim(reply.keys)
            eos, constrained = self._questions.eos, reply.reader.constrained
            self._backend.begin(reply.row, reply.prompt, reply.sampling, eos, constrained)
        try:
            return reply.next_feed(reply.row, self._backend.max_feed_tokens)
        except ValueError as error:
            # One request's grammar must not fail its neighbours.
            seat.fail(str(error))
            return None

    def _take(self, seat: msr.Seat, token: int) -> None:
        reply: Reply = seat.state
        reply.last = token
        try:
            for port, chunk in reply.reader.take(token):
                seat.emit(port, chunk)
        except ValueError as error:
            seat.fail(str(error))

    def _record(self, reply: Reply, feed: Feed) -> None:
        end = feed.start + len(feed.tokens)
        if reply.unread:
            self._prefixes.extend(feed.row, reply.keys[feed.start : end])
        elif self._backend.reuse_multiple == 1:
            self._prefixes.extend(feed.row, feed.tokens)
        reply.position = end


def _values(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}
