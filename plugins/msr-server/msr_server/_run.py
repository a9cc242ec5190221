"""One request to an engine, seen from the event loop."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import attrs

import msr_framework as msr
from msr_server._admission import Ticket
from msr_server._errors import ApiError, our_fault, shutting_down
from msr_server._models import Model

Chunks = list[tuple[str, Any]]

#: After its first piece, text leaves on this beat. A write for each token would take cores from the model.
_BEAT_SECONDS = 0.05

# Stages tokenise and compile in `admit`. No other request may wait behind a bulky one.
_submitters, _bulk_submitters = ThreadPoolExecutor(8, "msr-submit"), ThreadPoolExecutor(2, "msr-submit-bulk")

_log = logging.getLogger(__name__)
#: The event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


class Run:
    """Entering submits, iterating gives the (terminal, chunk) pairs that have come, and leaving cancels.

    The sinks have no capacity: a request never waits for its client, so a slow one holds no slot.
    """

    response: msr.Response
    _request: msr.Request

    def __init__(
        self,
        model: Model,
        ticket: Ticket,
        fields: Mapping[str, Any],
        terminals: Iterable[str],
        prompt_param: str | None = None,
    ) -> None:
        """`prompt_param` is the parameter that a client must shorten if the prompt does not fit."""
        self._model, self._ticket, self._prompt_param = model, ticket, prompt_param
        self._payload = {f"request:{name}": value for name, value in fields.items()}
        self._channels = {name: msr.StreamChannel() for name in terminals}
        self._accepted, self._changed = asyncio.Event(), asyncio.Event()
        self._unread: Chunks = []
        self._ended = False
        #: Why the server itself ended the request, if it did.
        self._error: ApiError | None = None

    async def __aenter__(self) -> Self:
        self._model.reserve(self._ticket)
        self._ticket.keep()
        task = asyncio.create_task(self._follow())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        try:
            await self._accepted.wait()
        except asyncio.CancelledError:
            self._cancel()
            raise
        if self._error:
            raise self._error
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
                self._ticket.admission.answers.add(self._ticket, -sum(_size(chunk) for _, chunk in chunks))
        if self._error:
            raise self._error
        if self.response.refused:
            raise self._refused(self.response.error, self.response.code)
        if not self.response.ok:
            raise ApiError(self.response.error, status=500, code="request_failed")
        if _was_cancelled(self.response):
            raise shutting_down()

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
        """A task that outlives the client, so that an abandoned request is counted until it has ended."""
        try:
            await self._submit()
            await self._see_out()
        except ApiError as error:
            self._error = error.bare()
        except Exception:
            _log.exception("a request to %s failed in the server", self._model.name)
            self._error = our_fault()
        finally:
            # Whatever went wrong, the client must not be left waiting.
            self._ended = True
            self._changed.set()
            self._accepted.set()
            self._ticket.let_go()

    async def _submit(self) -> None:
        threads = _bulk_submitters if self._ticket.bulky else _submitters
        payload, self._payload = self._payload, {}
        try:
            self._request = await asyncio.get_running_loop().run_in_executor(
                threads, self._model.engine.submit, payload, msr.Sinks(**self._channels)
            )
        except msr.Refused as refusal:
            raise self._refusal(refusal) from None
        finally:
            self._model.arriving.discard(self._ticket)
        self._accepted.set()

    async def _see_out(self) -> None:
        model, bulky = self._model, self._ticket.bulky
        model.bulky += bulky
        try:
            await asyncio.gather(*(self._read(name, channel) for name, channel in self._channels.items()))
            self.response = response = await self._request
        finally:
            model.bulky -= bulky
        outcome = "failed" if not response.ok else "cancelled" if _was_cancelled(response) else "completed"
        if response.refused:
            model.metrics.refused("refused")
            return
        if not response.ok:
            _log.warning("a request to %s failed: %r", model.name, response.error)
        try:
            model.metrics.ended(outcome, response)
        except Exception:
            # That is no reason to take a finished answer from its client.
            _log.exception("a request to %s is missing from the metrics", model.name)

    async def _read(self, terminal: str, channel: msr.StreamChannel) -> None:
        loop, begun = asyncio.get_running_loop(), False
        # The response tells of a failure too.
        with contextlib.suppress(msr.RequestFailed):
            async for chunk in channel:
                if size := _size(chunk):
                    self._count(size)
                if not (begun and isinstance(chunk, str)):
                    self._changed.set()
                elif not self._unread:
                    # All requests keep one beat, so that they share the event loop's waking.
                    loop.call_later(-loop.time() % _BEAT_SECONDS, self._changed.set)
                self._unread.append((terminal, chunk))
                begun = True

    def _count(self, size: int) -> None:
        """Sound may come faster than it is encoded."""
        try:
            if not self._ticket.answered:
                self._ticket.admission.answers.add(self._ticket, size)
        except ApiError as error:
            self._error = error.bare()
            self._cancel()

    def _refusal(self, error: msr.Refused) -> ApiError:
        if error.retryable:
            return self._model.full()
        self._model.metrics.refused("refused")
        if self._model.engine.status().error:
            return ApiError(str(error), status=503)
        return self._refused(str(error), error.code)

    def _refused(self, message: str, code: str | None) -> ApiError:
        if code != "context_length_exceeded":
            return ApiError(message, code=code)
        # LiteLLM knows this error by these words, and not by its code.
        text = f"the prompt is too long: {message}"
        return ApiError(text, param=self._prompt_param, code=code)


def _size(chunk: Any) -> int:
    return chunk.samples.nbytes if isinstance(chunk, msr.Audio) else 0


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
