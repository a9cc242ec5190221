"""The remote server: what is sent to it, how its answers are read, and how its failures are put in words."""

import contextlib
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, TypeVar

import attrs
import openai

from msr_openai._config import RemoteConfig
from msr_openai._secret import Redactor, read_key

T = TypeVar("T")
Answer = openai.AsyncStream[object]

#: With these a server says that the request was at fault.
_REFUSALS = (400, 413, 422)
_LONGEST_MESSAGE = 600
_TOO_LONG = "context_length_exceeded"
#: vLLM has no code for a full context, and these words differ between its versions.
_TOO_LONG_WORDS = re.compile(
    r"maximum context length|maximum model length|context length is only|max_tokens must be at least 1, got -"
)


class BadAnswer(Exception):
    """The server gave no error, but no usable answer either. The message goes on from "the server"."""


class BadSchema(BadAnswer):
    """The answer cannot be checked, by the fault of the request's schema."""


@attrs.frozen
class Failure:
    """Only words: the exception, with the request and the key that it refers to, is not kept."""

    message: str
    #: Set if the request's input was at fault.
    code: str | None = None


class _Client(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        # The stock ones describe this machine, and add what OPENAI_* variables hold.
        return {"Accept": "*/*", "Content-Type": "application/json", "User-Agent": "msr-openai"}


class Server:
    def __init__(self, config: RemoteConfig) -> None:
        self._config, key = config, read_key(config.api_key_env)
        self._headers: dict[str, str | openai.Omit] = {
            "Authorization": f"Bearer {key}" if key else openai.omit,
            "X-Stainless-Retry-Count": openai.omit,
            "X-Stainless-Read-Timeout": openai.omit,
        }
        self._client = _Client(
            base_url=config.base_url,
            # The client insists on a key. Each call's header replaces it, and any from the environment.
            api_key="unused",
            # The stage keeps the time itself: the client's would start again at every keep-alive comment.
            timeout=None,
            max_retries=config.retries,
            # A redirect would send the user's words to a host that the user did not name.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self._redactor = Redactor(key)
        self._redactor.watch_logs()

    @contextlib.asynccontextmanager
    async def post(
        self, path: str, body: Mapping[str, Any], wav: bytes | None = None
    ) -> AsyncIterator[Answer]:
        """With `wav`, the body is a form. Leaving early closes the connection, which ends the call."""
        form = {} if wav is None else {"Content-Type": "multipart/form-data"}
        answer = await self._client.post(
            path,
            cast_to=object,
            body={**self._config.extra_body, "model": self._config.model, **body},
            files=None if wav is None else [("file", ("audio.wav", wav, "audio/wav"))],
            options={"headers": {**self._headers, **form}},
            stream=True,
            stream_cls=Answer,
        )
        async with answer:
            yield answer

    async def close(self) -> None:
        await self._client.close()
        self._redactor.leave_logs()

    def failure(self, error: Exception) -> Failure:
        # The key goes before the text is cut, or a part of it could stay.
        words = " ".join(self._redactor.clean(self._cause(error)).split())
        words = "".join(letter if letter.isprintable() else "?" for letter in words[:_LONGEST_MESSAGE]) + (
            "..." if len(words) > _LONGEST_MESSAGE else ""
        )
        message = f"the server at {self._config.base_url} {words}"
        if isinstance(error, openai.APIError) and _says_too_long(error):
            return Failure(message, _TOO_LONG)
        return Failure(
            message, "invalid_value" if is_refusal(error) or isinstance(error, BadSchema) else None
        )

    def _cause(self, error: Exception) -> str:
        if isinstance(error, BadAnswer):
            return str(error)
        if isinstance(error, TimeoutError):
            return f"gave nothing for {self._config.timeout:g} s (the stage's config.timeout)"
        if isinstance(error, openai.APIStatusError):
            return f"answered {error.status_code}: {self._status_cause(error)}"
        if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
            return f"sent text that is not JSON: {error}"
        if isinstance(error, openai.APIError) and not isinstance(error, openai.APIConnectionError):
            return f"failed in the middle of its answer: {_said(error.body)}"
        return f"could not be reached, or broke off: {_root_cause(error)}"

    def _status_cause(self, error: openai.APIStatusError) -> str:
        if error.response.has_redirect_location:
            return f"it redirects to {error.response.headers['location']}; put the right address in base_url"
        said = _said(error.body) or error.response.reason_phrase
        if error.status_code in (401, 403) and self._config.api_key_env is None:
            return f"{said} (no key was sent: set the stage's config.api_key_env)"
        if error.status_code == 404 and "/v1" not in self._config.base_url:
            return f"{said} (most servers need a base_url that ends in /v1)"
        return said


def is_refusal(error: Exception) -> bool:
    return isinstance(error, openai.APIStatusError) and error.status_code in _REFUSALS


def _says_too_long(error: openai.APIError) -> bool:
    """The code is OpenAI's, and the type is llama.cpp's."""
    if error.code == _TOO_LONG or error.type == "exceed_context_size_error":
        return True
    return (is_refusal(error) or str(error.code) == "400") and bool(_TOO_LONG_WORDS.search(_said(error.body)))


def _said(body: object) -> str:
    if isinstance(body, Mapping):
        body = body.get("message") or body.get("detail") or body
    return str(body or "")


def _root_cause(error: BaseException) -> str:
    """The outer errors say only "Connection error"."""
    text = type(error).__name__
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionError) and cause.errno:
            return os.strerror(cause.errno)
        if isinstance(cause, BaseExceptionGroup):
            return _root_cause(cause.exceptions[0])
        text, cause = str(cause) or text, cause.__cause__ or cause.__context__
    return text


def is_stream(answer: Answer) -> bool:
    return answer.response.headers.get("content-type", "").lower().startswith("text/event-stream")


async def events(answer: Answer) -> AsyncGenerator[object]:
    """A stream's events. A server that does not stream gives one: its whole answer."""
    if is_stream(answer):
        async for event in answer:
            yield event
    else:
        whole = json.loads(await answer.response.aread())
        if isinstance(whole, dict) and whole.get("error"):
            raise BadAnswer(f"answered with an error: {_said(whole['error'])}")
        yield whole


def member(table: object, name: str, kind: type[T]) -> T:
    """A member of a JSON object from the server. One that is absent or null is empty."""
    if not isinstance(table, dict):
        raise BadAnswer(f"sent {type(table).__name__} where OpenAI's API has an object")
    value = table.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise BadAnswer(f"sent {type(value).__name__} as {name!r}, where {kind.__name__} belongs")
    return value
