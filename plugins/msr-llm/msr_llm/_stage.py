"""The stage `llm.backbone`: each step decodes a token for every seat, and reads some of the new prompts."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import msr_framework as msr
from msr_llm._backend import Feed
from msr_llm._config import Config
from msr_llm._detokenizer import Detokenizer
from msr_llm._load import find_model
from msr_llm._prefix import PrefixCache
from msr_llm._prompt import ChatTemplate, Message, read_messages
from msr_llm._reply import Reply

_TURN_INPUTS = ("transcript", "prompt", "image_text")


class Backbone(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._config: Config = ctx.config
        model = find_model(ctx)
        self._max_seq, self._vocab, self._image_token = model.max_seq, model.vocab, model.image_token
        self._template = ChatTemplate(model.folder, model.image_token)
        ends = model.eos | {self._template.eos}
        self._eos = frozenset(token for token in ends if token is not None and 0 <= token < self._vocab)
        self._backend = model.open_backend()
        self._prefixes = PrefixCache(self._backend, ctx.max_batch)
        self._arrivals = itertools.count()
        # `admit` tokenises on the caller's thread, which spares the lane from doing it again.
        self._tokenize = functools.lru_cache(4 * ctx.max_batch)(
            functools.partial(_tokenize, self._template, self._max_seq)
        )

    def admit(self, seat: msr.Seat) -> None:
        given = _values(seat)
        self._config.with_options(given.get("sampling"))
        if ("image_text" in given) != ("image_embeds" in given):
            raise ValueError("an image needs both image_text and image_embeds")
        if "image_embeds" in given and self._image_token is None:
            raise ValueError("this model reads no images")
        # What has not ended is still to come from upstream. A transcript may be empty: that is silence.
        awaited = {name for name, source in seat.inputs.items() if not source.ended}
        coming = "transcript" in given or any(
            name in awaited or given.get(name, "").strip() for name in _TURN_INPUTS
        )
        if not (coming or "messages" in awaited or given.get("messages")):
            raise ValueError("there is nothing to answer: give a prompt or messages")
        if messages := self._conversation(given, user_turn=coming):
            self._encode(messages, given.get("image_text", ""))

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(_values(seat))
        except ValueError as error:
            seat.fail(str(error))

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        plan = self._plan([seat for seat in seats if seat.state.stop_reason is None])
        tokens = iter(self._backend.step([feed for _, feed in plan]) if plan else ())
        for seat, feed in plan:
            reply: Reply = seat.state
            self._record(reply, feed)
            if feed.sample and (text := reply.take(next(tokens), self._eos)):
                seat.emit("text", text)
        return [msr.Step.DONE if seat.state.stop_reason else msr.Step.MORE for seat in seats]

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None and seat.state.row is not None:
            self._prefixes.release(seat.state.row)

    def diagnostics(self, seat: msr.Seat) -> dict[str, Any]:
        reply: Reply | None = seat.state
        if reply is None:
            return {}
        # A reply that was cancelled has no stop reason of its own.
        return {
            "prompt_tokens": len(reply.prompt),
            "completion_tokens": reply.count,
            "stop_reason": reply.stop_reason,
        }

    def close(self) -> None:
        self._backend.close()

    def _start(self, given: Mapping[str, Any]) -> Reply:
        sampling = self._config.with_options(given.get("sampling"))
        said = any(given.get(name, "").strip() for name in _TURN_INPUTS)
        messages = self._conversation(given, user_turn=said)
        # Silence must not be answered, unless the messages themselves end with a question.
        silent = not said and any(name in given for name in _TURN_INPUTS)
        empty = not messages or (silent and messages[-1]["role"] != "user")
        prompt = [] if empty else self._encode(messages, given.get("image_text", ""))
        reply = Reply(
            arrival=next(self._arrivals),
            sampling=sampling,
            prompt=prompt,
            keys=prompt,
            text=Detokenizer(self._template.tokenizer, sampling.stop),
            limit=min(sampling.max_tokens, self._max_seq - len(prompt)),
            stop_reason="empty_input" if empty else None,
        )
        image = given.get("image_embeds")
        if self._image_token is not None and prompt and (image is not None or given.get("image_text")):
            image = torch.empty(0) if image is None else torch.as_tensor(image)
            reply.place_image(image, self._image_token, self._backend)
        return reply

    def _conversation(self, given: Mapping[str, Any], user_turn: bool) -> list[Message]:
        messages = read_messages(given.get("messages"), self._max_seq)
        if user_turn:
            texts = (given.get("transcript", "").strip(), given.get("prompt", ""))
            messages.append({"role": "user", "content": "\n".join(text for text in texts if text)})
        system = self._config.system_prompt
        if messages and system is not None and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _encode(self, messages: Sequence[Message], image_text: str) -> list[int]:
        tokens = self._tokenize(tuple((turn["role"], turn["content"]) for turn in messages), image_text)
        if max(tokens) >= self._vocab:
            raise ValueError(f"the tokenizer gives token {max(tokens)}, but the model has only {self._vocab}")
        return list(tokens)

    def _plan(self, seats: Sequence[msr.Seat]) -> list[tuple[msr.Seat, Feed]]:
        plan = [(seat, self._feed(seat.state)) for seat in seats if not seat.state.unread]
        # The oldest prompt goes first so that none starves, then the shortest, which are soonest answered.
        readers = sorted((seat for seat in seats if seat.state.unread), key=lambda seat: seat.state.arrival)
        tokens_left = self._backend.prompt_tokens_per_step
        for seat in readers[:1] + sorted(readers[1:], key=lambda seat: seat.state.unread):
            if tokens_left <= 0:
                break
            feed = self._feed(seat.state)
            plan.append((seat, feed))
            tokens_left -= len(feed.tokens)
        return plan

    def _feed(self, reply: Reply) -> Feed:
        if reply.row is None:
            # Claimed only now, so that requests that arrive together share what the first of them read.
            reply.row, reply.position = self._prefixes.claim(reply.keys)
            self._backend.begin(reply.row, reply.prompt, reply.sampling, self._eos)
        return reply.next_feed(reply.row, self._backend.max_feed_tokens)

    def _record(self, reply: Reply, feed: Feed) -> None:
        end = feed.start + len(feed.tokens)
        if reply.unread:
            self._prefixes.extend(feed.row, reply.keys[feed.start : end])
        elif self._backend.reuse_multiple == 1:
            self._prefixes.extend(feed.row, feed.tokens)
        reply.position = end


def _tokenize(
    template: ChatTemplate, max_seq: int, turns: Sequence[tuple[str, str]], image_text: str
) -> list[int]:
    return template.encode(
        [{"role": role, "content": content} for role, content in turns], max_seq, image_text
    )


def _values(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}
