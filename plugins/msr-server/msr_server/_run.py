"""One request to an engine, seen from the event loop."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Self

import attrs

import msr_framework as msr
from msr_server._errors import ApiError
from msr_server._models import Model

Chunks = list[tuple[str, Any]]

#: After its first piece, text leaves on this beat. A write for each token would take cores from the model.
_BEAT_SECONDS = 0.05

_log = logging.getLogger(__name__)
#: The event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


class Run:
    """Entering submits, iterating gives the (terminal, chunk) pairs that have come, and leaving cancels.

    The sinks have no capacity: a request never waits for its client, so a slow one holds no slot.
    """

    response: msr.Response
    _request: msr.Request
    _accepted: asyncio.Future[None]

    def __init__(
        self,
        model: Model,
        fields: Mapping[str, Any],
        terminals: Iterable[str],
        prompt_param: str | None = None,
    ) -> None:
        """`prompt_param` is the parameter that a client must shorten if the prompt does not fit."""
        self._model, self._prompt_param = model, prompt_param
        self._payload = {f"request:{name}": value for name, value in fields.items()}
        self._channels = {name: msr.StreamChannel() for name in terminals}
        self._changed = asyncio.Event()
        self._unread: Chunks = []
        self._ended = False

    async def __aenter__(self) -> Self:
        if self._model.is_full():
            raise self._full()
        self._accepted = asyncio.get_running_loop().create_future()
        self._model.submitting += 1
        task = asyncio.create_task(self._follow())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        try:
            await self._accepted
        except asyncio.CancelledError:
            self._cancel()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._cancel()

    async def __aiter__(self) -> AsyncIterator[Chunks]:
        while self._unread or not self._ended:
            await self._changed.wait()
            self._changed.clear()
            chunks, self._unread = self._unread, []
            if chunks:
                yield _with_text_joined(chunks)
        if self.response.refused:
            raise self._refused(self.response.error, self.response.code)
        if not self.response.ok:
            raise ApiError(self.response.error, status=500, code="request_failed")
        if _was_cancelled(self.response):
            raise ApiError("the server is shutting down", status=503)

    def route(self) -> dict[str, Any]:
        return {"route": attrs.asdict(self._request.route)}

    def details(self) -> dict[str, Any]:
        """What `msr_details` adds to the end of an answer."""
        response = self.response
        return {**self.route(), "skipped": response.skipped, "timings": attrs.asdict(response.timings)}

    def _cancel(self) -> None:
        # By way of the channels, which also reaches a request whose `submit` has yet to return.
        for channel in self._channels.values():
            channel.cancel()

    async def _follow(self) -> None:
        """A task that outlives the client, so that an abandoned request is counted too."""
        engine, metrics = self._model.engine, self._model.metrics
        payload, self._payload = self._payload, {}
        try:
            # In a thread, since stages tokenise in `admit`.
            self._request = await asyncio.to_thread(engine.submit, payload, msr.Sinks(**self._channels))
        except Exception as error:
            if not self._accepted.cancelled():
                self._accepted.set_exception(self._refusal(error))
            return
        finally:
            self._model.submitting -= 1
        del payload
        if not self._accepted.cancelled():
            self._accepted.set_result(None)
        await asyncio.gather(*(self._read(name, channel) for name, channel in self._channels.items()))
        self.response = response = await self._request
        outcome = "failed" if not response.ok else "cancelled" if _was_cancelled(response) else "completed"
        if response.refused:
            metrics.refused("refused")
        else:
            metrics.ended(outcome, response)
        if not response.ok and not response.refused:
            _log.warning("a request to %s failed: %r", self._model.name, response.error)
        self._ended = True
        self._changed.set()

    async def _read(self, terminal: str, channel: msr.StreamChannel) -> None:
        loop, begun = asyncio.get_running_loop(), False
        # The response tells of a failure too.
        with contextlib.suppress(msr.RequestFailed):
            async for chunk in channel:
                if not (begun and isinstance(chunk, str)):
                    self._changed.set()
                elif not self._unread:
                    # All requests keep one beat, so that they share the event loop's waking.
                    loop.call_later(-loop.time() % _BEAT_SECONDS, self._changed.set)
                self._unread.append((terminal, chunk))
                begun = True

    def _refusal(self, error: Exception) -> Exception:
        if not isinstance(error, msr.Refused):
            return error
        if error.retryable:
            return self._full()
        self._model.metrics.refused("refused")
        return self._refused(str(error), error.code, 503 if self._model.engine.status().error else 400)

    def _refused(self, message: str, code: str | None, status: int = 400) -> ApiError:
        if code != "context_length_exceeded":
            return ApiError(message, status=status, code=code)
        # LiteLLM knows this error by these words, and not by its code.
        text = f"the prompt is too long: {message}"
        return ApiError(text, status=status, param=self._prompt_param, code=code)

    def _full(self) -> ApiError:
        self._model.metrics.refused("full")
        text = f"the queue of the model '{self._model.name}' is full"
        return ApiError(text, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})


def _with_text_joined(chunks: Chunks) -> Chunks:
    joined: Chunks = []
    for terminal, pairs in itertools.groupby(chunks, key=lambda pair: pair[0]):
        values = [chunk for _, chunk in pairs]
        joined += [
            (terminal, value) for value in (["".join(values)] if isinstance(values[0], str) else values)
        ]
    return joined


def _was_cancelled(response: msr.Response) -> bool:
    return msr.FinishReason.CANCELLED in response.terminal_reasons.values()
