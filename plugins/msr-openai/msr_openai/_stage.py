"""What the three stages share: calls run on an event loop beside the lane, and steps only hand on results."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import attrs

import msr_framework as msr
from msr_openai._server import Failure, Server

#: A port and a chunk for it.
Chunk = tuple[str, Any]
#: A remote call. It yields for each part of the answer, with or without chunks, which restarts the timeout.
Parts = AsyncGenerator[list[Chunk]]

#: With this many chunks that the lane has not taken, a call stops reading from the server.
_MOST_AHEAD = 64
_CLOSING_SECONDS = 1.0


class Call:
    """One remote call. The loop adds chunks and ends it; the lane takes them, and may cancel it."""

    def __init__(
        self,
        parts: Parts,
        server: Server,
        timeout: float,
        loop: asyncio.AbstractEventLoop,
        wake: Callable[[], None],
    ) -> None:
        self.done = False
        self.failure: Failure | None = None
        self._chunks: deque[Chunk] = deque()
        self._taken = asyncio.Event()
        self._loop, self._wake = loop, wake
        self._running = asyncio.run_coroutine_threadsafe(self._run(parts, server, timeout), loop)

    def take(self) -> list[Chunk]:
        chunks = [self._chunks.popleft() for _ in range(len(self._chunks))]
        if chunks:
            self._loop.call_soon_threadsafe(self._taken.set)
        return chunks

    def cancel(self) -> None:
        # The call may outlive its seat by a moment, and must not keep it.
        self._wake = lambda: None
        self._running.cancel()

    async def _run(self, parts: Parts, server: Server, timeout: float) -> None:
        try:
            async with contextlib.aclosing(parts):
                while True:
                    async with asyncio.timeout(timeout):
                        chunks = await anext(parts, None)
                    if chunks is None:
                        break
                    await self._add(chunks)
        except Exception as error:
            self.failure = server.failure(error)
        self.done = True
        self._wake()

    async def _add(self, chunks: list[Chunk]) -> None:
        if chunks:
            self._chunks += chunks
            self._wake()
        while len(self._chunks) >= _MOST_AHEAD:
            self._taken.clear()
            await self._taken.wait()


@attrs.define
class Work:
    """One request's state."""

    #: Calls that have yet to start, in order. One runs at a time.
    waiting: deque[Parts] = attrs.Factory(deque)
    call: Call | None = None
    report: Callable[[], Mapping[str, Any]] = dict


class RemoteStage(msr.IStage):
    """`prepare` sets `seat.state` to a `Work`."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._server = Server(ctx.config)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name=f"msr-openai-{ctx.stage_id}", daemon=True)
        self._thread.start()

    def step(self, seat: msr.Seat) -> msr.Step:
        work: Work = seat.state
        if call := work.call:
            # Read first: all the chunks that came before the end are then there to be taken.
            done = call.done
            for port, chunk in call.take():
                seat.emit(port, chunk)
            if not done:
                return seat.wait()
            if call.failure and call.failure.code:
                raise msr.Refused(call.failure.message, code=call.failure.code)
            if call.failure:
                return seat.fail(call.failure.message)
            work.call = None
            # The next step comes only when there is room for what another call would bring.
            return msr.Step.MORE
        if not work.waiting:
            return self._when_idle(seat)
        work.call = Call(work.waiting.popleft(), self._server, self.ctx.config.timeout, self._loop, seat.wake)
        return seat.wait()

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None and seat.state.call is not None:
            seat.state.call.cancel()

    def diagnostics(self, seat: msr.Seat) -> Mapping[str, Any] | None:
        return None if seat.state is None else seat.state.report() or None

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSING_SECONDS)

    def _when_idle(self, seat: msr.Seat) -> msr.Step:
        """The step of a seat that has no call left."""
        return msr.Step.DONE

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self._server.close())


def values_of(seat: msr.Seat) -> dict[str, Any]:
    return {name: source.value for name, source in seat.inputs.items()}


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!a}"
        ) from None
