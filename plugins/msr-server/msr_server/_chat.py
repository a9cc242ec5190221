"""/v1/chat/completions."""

import base64
import contextlib
import time
import uuid
from typing import Any

from pydantic_core import to_json

import msr_framework as msr
from msr_server._answer import EVENTS, JSON, Answer, Pieces, event
from msr_server._conversation import audio_id, conversation_fields
from msr_server._encoder import Encoder
from msr_server._errors import ApiError
from msr_server._metrics import token_report
from msr_server._models import Model
from msr_server._run import Run
from msr_server._schema import ChatBody
from msr_server._speech import voice_options

_SAMPLING = {"max_completion_tokens", "max_tokens", "min_tokens", "temperature", "top_p", "top_k"}
_SAMPLING |= {"repetition_penalty", "seed", "stop"}
#: A spoken reply's id never expires. This is the latest time that fits every client's integer.
_NEVER = 2**31 - 1


def answer_chat(model: Model, body: ChatBody) -> Answer:
    if body.stream_options is not None and not body.stream:
        raise ApiError("'stream_options' needs 'stream' to be true", param="stream_options")
    if body.language is not None:
        model.need_field("language", "language")
    options = {"sampling": _sampling(model, body), "speech": _speech(model, body), "language": body.language}
    completion = _Completion(model, body, options)
    if body.stream:
        return Answer(completion.stream(), EVENTS, streamed=True)
    return Answer(completion.whole(), JSON, streamed=False)


def _sampling(model: Model, body: ChatBody) -> dict[str, Any] | None:
    options = body.model_dump(include=_SAMPLING, exclude_none=True)
    for param in options:
        model.need_field("sampling", param)
    limit = options.pop("max_completion_tokens", None)
    if limit and options.setdefault("max_tokens", limit) != limit:
        raise ApiError("'max_tokens' and 'max_completion_tokens' disagree", param="max_tokens")
    return options or None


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
    def __init__(self, model: Model, body: ChatBody, options: dict[str, Any]) -> None:
        self._model, self._body, self._options = model, body, options
        self._with_usage = body.stream_options is not None and body.stream_options.include_usage
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self._texts: dict[str, list[str]] = {"text": [], "transcript": []}

    async def whole(self) -> Pieces:
        async with contextlib.AsyncExitStack() as stack:
            run, encoder = await self._start(stack)
            async for chunks in run:
                for terminal, chunk in chunks:
                    if encoder and terminal == "audio":
                        await encoder.add(chunk)
                    else:
                        self._texts[terminal].append(chunk)
            text = "".join(self._texts["text"])
            message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
            if encoder:
                data = _base64(await encoder.finish())
                audio = {"id": audio_id(text), "data": data, "expires_at": _NEVER, "transcript": text}
                message |= {"content": None, "audio": audio}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _reason(run.response)}
        yield to_json(
            {**self._head, "choices": [choice], "usage": _usage(run.response), **self._details(run)}
        )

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
        end = self._chunk({}, _reason(run.response), **self._details(run))
        if self._with_usage:
            end += event({**self._head, "choices": [], "usage": _usage(run.response)})
        yield end + b"data: [DONE]\n\n"

    async def _start(self, stack: contextlib.AsyncExitStack) -> tuple[Run, Encoder | None]:
        model, body = self._model, self._body
        fields = await conversation_fields(model, body)
        terminals = ["text", "audio"] if body.audio else ["text"]
        if body.msr_details and "audio" in fields and "transcript" in model.terminals:
            terminals.append("transcript")
        run = await stack.enter_async_context(Run(model, fields | self._options, terminals))
        if body.audio is None:
            return run, None
        return run, stack.enter_context(Encoder(body.audio.format, streamed=body.stream))

    async def _delta(self, terminal: str, chunk: Any, encoder: Encoder | None) -> bytes:
        if encoder and terminal == "audio":
            return self._sound(await encoder.add(chunk))
        self._texts[terminal].append(chunk)
        if terminal == "transcript":
            return self._chunk({}, msr={"transcript_delta": chunk})
        return self._chunk({"audio": {"transcript": chunk}} if encoder else {"content": chunk})

    def _sound(self, data: bytes) -> bytes:
        return self._chunk({"audio": {"data": _base64(data)}}) if data else b""

    def _chunk(self, delta: dict[str, Any], reason: str | None = None, **extra: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        if self._with_usage:
            extra["usage"] = None
        return event({**self._head, "choices": [choice], **extra})

    def _details(self, run: Run) -> dict[str, Any]:
        if not self._body.msr_details:
            return {}
        heard = "transcript" in run.response.terminal_reasons
        return {"msr": run.details() | ({"transcript": "".join(self._texts["transcript"])} if heard else {})}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _reason(response: msr.Response) -> str:
    return "length" if token_report(response).get("stop_reason") == "length" else "stop"


def _usage(response: msr.Response) -> dict[str, int] | None:
    if not (report := token_report(response)):
        return None
    read, written = report.get("prompt_tokens", 0), report["completion_tokens"]
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
