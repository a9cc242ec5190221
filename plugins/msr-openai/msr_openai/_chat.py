"""The stage `openai.chat`."""

import asyncio
import contextlib
import logging
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import msr_framework as msr
from msr_openai._chat_body import chat_body, conversation
from msr_openai._pictures import fill_marks
from msr_openai._reply import Reply
from msr_openai._server import Answer, events, is_refusal
from msr_openai._stage import Parts, RemoteStage, Work, values_of

_TURN_INPUTS = ("transcript", "prompt")
_PICTURE_INPUTS = ("image_text", "image_embeds")
_UNKNOWN = re.compile(r"unknown|unrecognized|unexpected|unsupported|not (supported|permitted|allowed)", re.I)

_log = logging.getLogger("msr_openai")


class Chat(RemoteStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        ctx.state_limits(msr.Limits(context_tokens=ctx.config.context_tokens))
        # OpenAI's API has no place for earlier reasoning. Servers want it back under the name that they
        # give it, and some refuse the fields that only others make.
        self._reasoning_field = "reasoning_content"
        self._refused_fields: set[str] = set()

    def admit(self, seat: msr.Seat) -> None:
        if pictures := [name for name in _PICTURE_INPUTS if name in seat.inputs]:
            raise ValueError(
                f"a remote model cannot read a local encoder's output ({', '.join(pictures)}); "
                "give the pictures to its input `images`"
            )
        given = values_of(seat)
        # What has not ended is still to come from upstream. A transcript may be empty: that is silence.
        awaited = {name for name, source in seat.inputs.items() if not source.ended}
        said = _has_words(given)
        coming = said or "transcript" in given or "prompt" in awaited or "images" in seat.inputs
        if not (coming or "messages" in awaited or given.get("messages")):
            raise ValueError("there is nothing to answer: give a prompt or messages")
        messages = conversation(self.ctx.config, given, user_turn=said)
        chat_body(self.ctx.config, messages, given, awaited=awaited)

    def prepare(self, seat: msr.Seat) -> None:
        try:
            seat.state = self._start(values_of(seat), spoken=seat.leads_to("audio"))
        except ValueError as error:
            raise msr.Refused(str(error), code="invalid_value") from None

    def _start(self, given: Mapping[str, Any], *, spoken: bool) -> Work:
        said = _has_words(given)
        messages = conversation(self.ctx.config, given, user_turn=said)
        body = chat_body(self.ctx.config, messages, given)
        if (
            spoken
            and self.ctx.config.extensions
            and "reasoning_effort" not in {*body, *self.ctx.config.extra_body}
        ):
            # Not by reasoning_effort, which servers refuse for a model that cannot think.
            body["chat_template_kwargs"] = {"enable_thinking": False} | body.get("chat_template_kwargs", {})
        # Silence must not be answered, unless the messages themselves wait for an answer.
        silent = not said and any(name in given for name in _TURN_INPUTS)
        waits = "continue_final_message" in body or (messages and messages[-1]["role"] in ("user", "tool"))
        if not messages or (silent and not waits):
            return Work(report=lambda: msr.Usage(stop_reason="empty_input"))
        reply = Reply(body, separate=self.ctx.config.reasoning == "separate")
        return Work(deque([self._ask(body, given.get("images") or (), reply)]), report=reply.report)

    async def _ask(self, body: Mapping[str, Any], images: Sequence[Any], reply: Reply) -> Parts:
        if images:
            await asyncio.to_thread(fill_marks, body["messages"], images)
        async with contextlib.AsyncExitStack() as stack:
            answer = await self._post(body, stack)
            async for event in await stack.enter_async_context(contextlib.aclosing(events(answer))):
                yield reply.add(event)
        self._reasoning_field = reply.reasoning_field or self._reasoning_field
        yield await asyncio.to_thread(reply.end)

    async def _post(self, body: Mapping[str, Any], stack: contextlib.AsyncExitStack) -> Answer:
        """Asks again without each added field that the server names in a refusal."""
        field, refused = self._reasoning_field, set(self._refused_fields)
        while True:
            sent, added = _with_added_fields(body["messages"], field, refused)
            try:
                answer = await stack.enter_async_context(
                    self._server.post("/chat/completions", {**body, "messages": sent})
                )
            except Exception as error:
                named = {name for name in added if is_refusal(error) and _names_as_unknown(str(error), name)}
                if not named:
                    raise
                refused |= named
            else:
                for name in refused - self._refused_fields:
                    _log.warning(
                        "stage '%s': the server refuses %s, so it is not sent", self.ctx.stage_id, name
                    )
                self._refused_fields |= refused
                return answer


def _with_added_fields(
    messages: Sequence[dict[str, Any]], reasoning_field: str, refused: set[str]
) -> tuple[list[dict[str, Any]], set[str]]:
    """The messages as this server takes them, and those of their fields that OpenAI's API lacks."""
    sent, added = [dict(message) for message in messages], set[str]()
    for message in sent:
        if (thought := message.pop("reasoning_content", None)) and reasoning_field not in refused:
            message[reasoning_field] = thought
            added.add(reasoning_field)
        if "tool_calls" in message:
            calls = [{key: call[key] for key in call if key not in refused} for call in message["tool_calls"]]
            message["tool_calls"] = calls
            added |= {"extra_content" for call in calls if "extra_content" in call}
    return sent, added


def _names_as_unknown(error: str, field: str) -> bool:
    return bool(re.search(rf"\b{field}\b", error) and _UNKNOWN.search(error))


def _has_words(given: Mapping[str, Any]) -> bool:
    return any(given.get(name, "").strip() for name in _TURN_INPUTS)
