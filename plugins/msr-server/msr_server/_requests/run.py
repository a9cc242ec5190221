"""One request to an engine, seen from the event loop."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import attrs

import msr_framework as msr
from msr_server._errors import ApiError, our_fault, shutting_down
from msr_server._requests.admission import Ticket
from msr_server._requests.models import Model
from msr_server._requests.outputs import MEDIA, with_data_urls

T = TypeVar("T")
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
    #: By the wall clock, for spans.
    _submitted: float

    def __init__(
        self,
        model: Model,
        ticket: Ticket,
        fields: Mapping[str, Any],
        terminals: Iterable[str],
        outputs: Iterable[str],
        prompt_param: str | None,
    ) -> None:
        self._model, self._ticket, self._prompt_param = model, ticket, prompt_param
        self._payload = {f"request:{name}": value for name, value in fields.items()}
        self._streamed = list(terminals)
        self._kept: dict[str, list[Any]] = {name: [] for name in outputs}
        self._channels = {name: msr.StreamChannel() for name in [*self._streamed, *self._kept]}
        self._terminals = model.signature["terminals"]
        self._accepted, self._changed = asyncio.Event(), asyncio.Event()
        self._unread: Chunks = []
        self._ended = False
        #: Why the server itself ended the request, if it did.
        self._error: ApiError | None = None

    async def start(self) -> None:
        self._model.reserve(self._ticket)
        self._ticket.keep()
        self._ticket.record.keep()
        task = asyncio.create_task(self._follow())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        try:
            await self._accepted.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._error:
            raise self._error

    def cancel(self) -> None:
        # By way of the channels, which also reaches a request whose `submit` has yet to return.
        for channel in self._channels.values():
            channel.cancel()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    async def __aiter__(self) -> AsyncIterator[Chunks]:
        while self._unread or not self._ended:
            await self._changed.wait()
            self._changed.clear()
            chunks, self._unread = self._unread, []
            if chunks:
                yield _with_text_joined(chunks, self._terminals)
                self._count(-sum(_size(chunk) for name, chunk in chunks if name not in self._kept))
        if self._error:
            raise self._error
        if self.response.refused:
            raise self._refused(self.response.error, self.response.code)
        if not self.response.ok:
            raise ApiError(self.response.error, status=500, code="request_failed")
        if _was_cancelled(self.response):
            raise shutting_down()

    async def reply(self) -> msr.Reply:
        """Waits for the end, and gives the outputs that were kept, as `Engine.generate` does."""
        return msr.Reply(await self._whole(list(self._kept), lambda _, value: value), self.response)

    async def outputs(self, asked: Collection[str]) -> dict[str, Any]:
        """The same for `dumps`. An optional terminal that gave nothing is left out, unless it is `asked`."""
        return await self._whole(asked, with_data_urls)

    async def shown(self, terminal: str, chunk: Any) -> Any:
        """One chunk, for `dumps`."""
        return await self._convert(
            [terminal], lambda: with_data_urls(self._terminals[terminal]["kind"], chunk)
        )

    def route(self) -> dict[str, Any]:
        return {"route": attrs.asdict(self._request.route)}

    async def extras(self, details: bool) -> dict[str, Any]:
        """An answer's key `msr`, if it has one: for `msr_details`, and for the outputs that were kept."""
        extras: dict[str, Any] = {"outputs": await self.outputs(list(self._kept))} if self._kept else {}
        if details:
            timings = attrs.asdict(self.response.timings)
            extras |= {**self.route(), "skipped": self.response.skipped, "timings": timings}
        return {"msr": extras} if extras else {}

    async def _whole(self, asked: Collection[str], convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        async for _ in self:
            pass
        kept, self._kept = self._kept, {}

        def gather() -> dict[str, Any]:
            values = self._model.engine.outputs_of(self.response, kept, asked)
            return {name: convert(self._terminals[name]["kind"], value) for name, value in values.items()}

        values = await self._convert(kept, gather)
        self._count(-_size(list(kept.values())))
        return values

    async def _convert(self, terminals: Iterable[str], work: Callable[[], T]) -> T:
        has_media = any(self._terminals[name]["kind"] in MEDIA for name in terminals)
        try:
            return await asyncio.to_thread(work) if has_media else work()
        except (ValueError, RuntimeError) as error:
            # Such as chunks of two rates or widths, or a video that H.264 cannot hold.
            cause = error.__cause__ or error
            text = f"the output of the model '{self._model.name}' cannot be sent: {cause}"
            raise ApiError(text, status=500, code="request_failed") from None

    async def _follow(self) -> None:
        """A task that outlives the client, so that an abandoned request is counted until it has ended."""
        try:
            await self._submit()
            await self._see_out()
        except ApiError as error:
            self._error = error.bare()
        except Exception:
            _log.exception("the request %s failed in the server", self._ticket.record.id)
            self._error = our_fault()
        finally:
            # Whatever went wrong, the client must not be left waiting.
            self._ended = True
            self._changed.set()
            self._accepted.set()
            self._ticket.let_go()
            self._ticket.record.let_go()

    async def _submit(self) -> None:
        threads = _bulk_submitters if self._ticket.bulky else _submitters
        payload, self._payload = self._payload, {}

        def submit() -> msr.Request:
            self._submitted = time.time()
            return self._model.engine.submit(payload, msr.Sinks(**self._channels))

        try:
            self._request = await asyncio.get_running_loop().run_in_executor(threads, submit)
        except msr.Refused as refusal:
            raise self._refusal(refusal) from None
        finally:
            self._model.arriving.discard(self._ticket)
        self._accepted.set()

    async def _see_out(self) -> None:
        model, record, bulky = self._model, self._ticket.record, self._ticket.bulky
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
            _log.warning("the request %s to %s failed: %r", record.id, model.name, response.error)
        try:
            record.add(response, self._submitted)
            model.metrics.ended(outcome, response)
        except Exception:
            # That is no reason to take a finished answer from its client.
            _log.exception("a request to %s is missing from the metrics", model.name)

    async def _read(self, terminal: str, channel: msr.StreamChannel) -> None:
        loop, begun = asyncio.get_running_loop(), False
        kept, is_streamed = self._kept.get(terminal), terminal in self._streamed
        # The response tells of a failure too.
        with contextlib.suppress(msr.RequestFailed):
            async for chunk in channel:
                self._count(_size(chunk))
                if kept is not None:
                    kept.append(chunk)
                if not is_streamed:
                    continue
                if not (begun and isinstance(chunk, str)):
                    self._changed.set()
                elif not self._unread:
                    # All requests keep one beat, so that they share the event loop's waking.
                    loop.call_later(-loop.time() % _BEAT_SECONDS, self._changed.set)
                self._unread.append((terminal, chunk))
                begun = True

    def _count(self, size: int) -> None:
        """Media may come faster than they are encoded."""
        try:
            if size and not self._ticket.answered:
                self._ticket.admission.answers.add(self._ticket, size)
        except ApiError as error:
            self._error = error.bare()
            self.cancel()

    def _refusal(self, error: msr.Refused) -> ApiError:
        if error.code == "lane_down":
            return ApiError(str(error), status=503, code=error.code)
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
    """Of media and tensors."""
    match chunk:
        case msr.Audio(samples=tensor) | msr.Video(frames=tensor):
            return tensor.nbytes
        case list():
            return sum(map(_size, chunk))
    return int(getattr(chunk, "nbytes", 0))


def _with_text_joined(chunks: Chunks, terminals: Mapping[str, Mapping[str, Any]]) -> Chunks:
    joined: Chunks = []
    for name, pairs in itertools.groupby(chunks, key=lambda pair: pair[0]):
        values = [chunk for _, chunk in pairs]
        is_one_text = terminals[name]["kind"] == "text" and not terminals[name]["items"]
        joined += [(name, value) for value in (["".join(values)] if is_one_text else values)]
    return joined


def _was_cancelled(response: msr.Response) -> bool:
    return msr.FinishReason.CANCELLED in response.terminal_reasons.values()
