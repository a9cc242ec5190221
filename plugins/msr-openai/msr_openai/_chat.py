"""The stage `openai.chat`."""

import contextlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import msr_framework as msr
from msr_openai._chat_body import chat_body, conversation
from msr_openai._reply import Reply
from msr_openai._server import events
from msr_openai._stage import Parts, RemoteStage, Work, values_of

_TURN_INPUTS = ("transcript", "prompt")
_PICTURE_INPUTS = ("image_text", "image_embeds")


class Chat(RemoteStage):
    def admit(self, seat: msr.Seat) -> None:
        if pictures := [name for name in _PICTURE_INPUTS if name in seat.inputs]:
            raise ValueError(
                f"a remote model cannot read what a local encoder makes of a picture ({', '.join(pictures)})"
            )
        given = values_of(seat)
        # What has not ended is still to come from upstream. A transcript may be empty: that is silence.
        awaited = {name for name, source in seat.inputs.items() if not source.ended}
        said = _has_words(given)
        coming = said or "transcript" in given or "prompt" in awaited
        if not (coming or "messages" in awaited or given.get("messages")):
            raise ValueError("there is nothing to answer: give a prompt or messages")
        messages = conversation(self.ctx.config, given, user_turn=said)
        chat_body(self.ctx.config, messages, given, tools_awaited="tools" in awaited)

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(values_of(seat))
        except ValueError as error:
            raise msr.Refused(str(error), code="invalid_value") from None

    def _start(self, given: Mapping[str, Any]) -> Work:
        said = _has_words(given)
        messages = conversation(self.ctx.config, given, user_turn=said)
        body = chat_body(self.ctx.config, messages, given)
        # Silence must not be answered, unless the messages themselves wait for an answer.
        silent = not said and any(name in given for name in _TURN_INPUTS)
        waits = "continue_final_message" in body or (messages and messages[-1]["role"] in ("user", "tool"))
        if not messages or (silent and not waits):
            return Work(
                report=lambda: {"prompt_tokens": 0, "completion_tokens": 0, "stop_reason": "empty_input"}
            )
        reply = Reply(body, separate=self.ctx.config.reasoning == "separate")
        return Work(deque([self._ask(body, reply)]), report=reply.report)

    async def _ask(self, body: Mapping[str, Any], reply: Reply) -> Parts:
        async with (
            self._server.post("/chat/completions", body) as answer,
            contextlib.aclosing(events(answer)) as stream,
        ):
            async for event in stream:
                yield reply.add(event)
        yield reply.end()


def _has_words(given: Mapping[str, Any]) -> bool:
    return any(given.get(name, "").strip() for name in _TURN_INPUTS)
