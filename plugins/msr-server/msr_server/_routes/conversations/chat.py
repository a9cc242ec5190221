"""/v1/chat/completions."""

import base64
import contextlib
import time
import uuid
from typing import Any

import msr_framework as msr
import msr_server
from msr_server._routes.conversations.chat_schema import ChatBody
from msr_server._routes.conversations.reply import (
    check_continuation,
    check_length,
    offer,
    reply_options,
    reply_terminals,
)
from msr_server._routes.conversations.turns import audio_id, conversation_fields
from msr_server._routes.encoder import Encoder
from msr_server._routes.speech import voice_options
from msr_server.routing import EVENTS, JSON, Answer, ApiError, Exchange, Model, Pieces, Run, dumps, event

_CHAT = "/v1/chat/completions"
#: A spoken reply's id never expires. This is the latest time that fits every client's integer.
_NEVER = 2**31 - 1


class Chat(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        offer(server, _CHAT, ("messages", "prompt", "audio", "image", "images"))
        server.post(_CHAT, ChatBody)(_answer)


def _answer(exchange: Exchange, body: ChatBody) -> Answer:
    completion = _Completion(exchange, body)
    if body.stream:
        return Answer(completion.stream(), EVENTS, streamed=True)
    return Answer(completion.whole(), JSON, streamed=False)


def _options(model: Model, body: ChatBody) -> dict[str, Any]:
    if body.language is not None:
        model.need_field("language", "language")
    limits = body.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)
    if len(set(limits.values())) > 1:
        raise ApiError("'max_tokens' and 'max_completion_tokens' disagree", param="max_tokens")
    own = limits | {"response_format": body.response_format.json_schema_asked()}
    own["reasoning_effort"] = body.reasoning_effort
    options = reply_options(model, body, [tool.function for tool in body.tools], body.choice(), own)
    return options | {"speech": _speech(model, body), "language": body.language}


def _speech(model: Model, body: ChatBody) -> dict[str, Any] | None:
    if "audio" not in body.modalities:
        if body.audio is not None:
            raise ApiError("'audio' needs 'modalities' to include \"audio\"", param="modalities")
        return None
    if "audio" not in model.terminals:
        raise ApiError(f"the model '{model.name}' gives no audio", param="modalities", code="invalid_value")
    if body.audio is None:
        text = "'audio' is required when 'modalities' includes \"audio\""
        raise ApiError(text, param="audio", code="missing_required_parameter")
    return voice_options(model, body.audio.voice, "audio.voice") or None


class _Completion:
    def __init__(self, exchange: Exchange, body: ChatBody) -> None:
        model = exchange.model
        self._exchange, self._body, self._options = exchange, body, _options(model, body)
        self._turns = body.turns()
        check_continuation(body, self._turns)
        check_length(self._turns, self._options, "messages")
        self._with_usage = body.stream_options is not None and body.stream_options.include_usage
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self._texts: dict[str, list[str]] = {"text": [], "reasoning": [], "transcript": []}
        self._calls: list[dict[str, Any]] = []
        self._steps: list[Any] = []

    async def whole(self) -> Pieces:
        async with contextlib.AsyncExitStack() as stack:
            run, encoder = await self._start(stack)
            async for chunks in run:
                for terminal, chunk in chunks:
                    if encoder and terminal == "audio":
                        await encoder.add(chunk)
                    elif terminal == "tool_calls":
                        self._calls += chunk
                    elif terminal == "steps":
                        self._steps += chunk
                    else:
                        self._texts[terminal].append(chunk)
            text = "".join(self._texts["text"])
            message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
            if reasoning := "".join(self._texts["reasoning"]):
                message["reasoning_content"] = reasoning
            if self._calls:
                message |= {"content": text or None, "tool_calls": self._calls}
            if encoder:
                data = _base64(await encoder.finish())
                audio = {"id": audio_id(text), "data": data, "expires_at": _NEVER, "transcript": text}
                message |= {"content": None, "audio": audio}
        choice = {"index": 0, "message": message, "logprobs": None, **self._ending(run.response)}
        extras = await self._extras(run)
        yield dumps({**self._head, "choices": [choice], "usage": _usage(run.response), **extras})

    async def stream(self) -> Pieces:
        async with contextlib.AsyncExitStack() as stack:
            run, encoder = await self._start(stack)
            route = {"msr": run.route()} if self._body.msr_details else {}
            yield self._chunk({"role": "assistant", "content": None if encoder else ""}, None, **route)
            async for chunks in run:
                yield b"".join([await self._delta(terminal, chunk, encoder) for terminal, chunk in chunks])
            if encoder:
                yield self._sound(await encoder.finish())
                yield self._chunk({"audio": {"id": audio_id("".join(self._texts["text"]))}})
                yield self._chunk({"audio": {"expires_at": _NEVER}})
        end = self._chunk({}, self._ending(run.response), **await self._extras(run))
        if self._with_usage:
            end += event({**self._head, "choices": [], "usage": _usage(run.response)})
        yield end + b"data: [DONE]\n\n"

    async def _start(self, stack: contextlib.AsyncExitStack) -> tuple[Run, Encoder | None]:
        exchange, model, body = self._exchange, self._exchange.model, self._body
        fields = await conversation_fields(exchange, self._turns, "messages", body.language)
        terminals = reply_terminals(model, self._options) + (["audio"] if body.audio else [])
        if body.msr_details and "audio" in fields and "transcript" in model.terminals:
            terminals.append("transcript")
        if body.msr_details and "steps" in model.terminals:
            terminals.append("steps")
        run = await stack.enter_async_context(
            exchange.run(fields | self._options, terminals, outputs=body.msr_outputs, prompt_param="messages")
        )
        if body.audio is None:
            return run, None
        return run, stack.enter_context(Encoder(body.audio.format, streamed=body.stream))

    async def _delta(self, terminal: str, chunk: Any, encoder: Encoder | None) -> bytes:
        if encoder and terminal == "audio":
            return self._sound(await encoder.add(chunk))
        if terminal == "tool_calls":
            return b"".join(map(self._call, chunk))
        if terminal == "steps":
            self._steps += chunk
            return self._chunk({}, msr={"steps_delta": chunk})
        self._texts[terminal].append(chunk)
        if terminal == "reasoning":
            return self._chunk({"reasoning_content": chunk})
        if terminal == "transcript":
            return self._chunk({}, msr={"transcript_delta": chunk})
        return self._chunk({"audio": {"transcript": chunk}} if encoder else {"content": chunk})

    def _call(self, call: dict[str, Any]) -> bytes:
        """As OpenAI sends one, and as clients assemble it: first its name, then its arguments."""
        index, function = len(self._calls), call["function"]
        self._calls.append(call)
        named = {**call, "function": {**function, "arguments": ""}}
        filled = {"function": {"arguments": function["arguments"]}}
        return b"".join(self._chunk({"tool_calls": [{"index": index, **step}]}) for step in (named, filled))

    def _sound(self, data: bytes) -> bytes:
        return self._chunk({"audio": {"data": _base64(data)}}) if data else b""

    def _chunk(self, delta: dict[str, Any], ending: dict[str, str] | None = None, **extra: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **(ending or {})}
        if self._with_usage:
            extra["usage"] = None
        return event({**self._head, "choices": [choice], **extra})

    def _ending(self, response: msr.Response) -> dict[str, str]:
        reason = (response.usage_of("text") or msr.Usage()).stop_reason
        if reason == "loop":
            # Clients know only OpenAI's reasons, of which this one says that the reply was cut off.
            return {"finish_reason": "length", "stop_reason": "loop"}
        return {"finish_reason": "length" if reason == "length" else "tool_calls" if self._calls else "stop"}

    async def _extras(self, run: Run) -> dict[str, Any]:
        extras = await run.extras(self._body.msr_details)
        if self._body.msr_details:
            more = {"transcript": "".join(self._texts["transcript"]), "steps": self._steps}
            extras["msr"] |= {
                key: value for key, value in more.items() if key in run.response.terminal_reasons
            }
        return extras


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _usage(response: msr.Response) -> dict[str, Any] | None:
    if (usage := response.usage_of("text")) is None:
        return None
    read, written = usage.prompt_tokens, usage.completion_tokens
    counts: dict[str, Any] = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
    }
    if usage.cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return counts
