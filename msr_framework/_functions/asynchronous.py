"""Calling a coroutine or an async generator, on an event loop of the stage's own."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from .._seats.threads import StageThread
from .._stages.context import StageContext
from .batch import Batch, Part
from .call import Call
from .plain import Function
from .workers import GRACE_SECONDS, Workers, warn_of_a_stuck_call

T = TypeVar("T")
_log = logging.getLogger(__name__)

_MOST_HELPER_THREADS = 32


class _Helpers(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose own threads would hold up the interpreter's exit if they were stuck."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return self._workers.submit(functools.partial(function, *arguments, **keywords))


class AsyncCaller:
    def __init__(self, ctx: StageContext, limit: int) -> None:
        self._stage_id, self._placement = ctx.stage_id, ctx._placement
        self._helpers = Workers(ctx.stage_id, max(limit, _MOST_HELPER_THREADS), ctx._placement)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Helpers(self._helpers))
        self._room = asyncio.Semaphore(limit)
        #: The loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._thread = StageThread(self._serve, f"msr-stage-{ctx.stage_id}")
        self._thread.start()

    def set_up(self, make: Callable[[], T]) -> T:
        async def on_the_loop() -> T:
            return make()

        return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result()

    def start(self, function: Function, call: Call, *, is_generator: bool) -> None:
        self._spawn(lambda: self._call(function, call, is_generator))

    def start_batch(self, function: Function, take: Callable[[], Batch]) -> None:
        self._spawn(lambda: self._call_batch(function, take))

    def wait_until_idle(self, timeout: float | None) -> bool:
        try:
            asyncio.run_coroutine_threadsafe(self._idle(), self._loop).result(timeout)
        except TimeoutError:
            return False
        return True

    def close(self, last: Callable[[], Any]) -> None:
        is_idle = self.wait_until_idle(GRACE_SECONDS)
        asyncio.run_coroutine_threadsafe(self._close(last), self._loop)
        if is_idle:
            self._thread.join()
        else:
            warn_of_a_stuck_call(self._stage_id)

    def _serve(self) -> None:
        with self._placement.entered():
            while not self._closed:
                # asyncio lets these out of any task, and the other calls must go on.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()
            self._loop.close()
        self._helpers.close()

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def spawn() -> None:
            self._tasks.add(task := self._loop.create_task(work()))
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(spawn)

    def _canceller(self) -> Callable[[], object]:
        """For any thread: cancels the current task."""
        task = asyncio.current_task()
        assert task is not None
        return functools.partial(self._loop.call_soon_threadsafe, task.cancel)

    async def _call(self, function: Function, call: Call, is_generator: bool) -> None:
        call.cancel, inputs = self._canceller(), call.inputs
        try:
            async with self._room:
                if not call.abandoned:
                    with call:
                        if is_generator:
                            await _iterate(function(inputs), call)
                        else:
                            call.results.append(await function(inputs))
        except BaseException as error:
            call.end(error)
        else:
            call.end()

    async def _call_batch(self, function: Function, take: Callable[[], Batch]) -> None:
        async with self._room:
            batch = take()
            for part in batch:
                # A task of its own, so that cancelling it spares the parts after it.
                await asyncio.wait([asyncio.create_task(self._call_part(function, batch, part))])

    async def _call_part(self, function: Function, batch: Batch, part: Part) -> None:
        cancel, calls = self._canceller(), [call for call, _ in part.members]

        def cancel_if_none_is_left() -> None:
            if all(call.abandoned for call in calls):
                cancel()

        for call in calls:
            call.cancel = cancel_if_none_is_left
        cancel_if_none_is_left()
        try:
            with part.stopwatch:
                results = await function(part.inputs)
            part.end(results)
        except BaseException as error:
            batch.failed(part, error)

    async def _idle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _close(self, last: Callable[[], Any]) -> None:
        await self._idle()
        try:
            if inspect.isawaitable(closing := last()):
                await closing
        except BaseException:
            _log.exception("stage '%s' failed in close", self._stage_id)
        # What the function left running in the background.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=GRACE_SECONDS)
        await self._loop.shutdown_asyncgens()
        self._closed = True
        self._loop.stop()


async def _iterate(generator: Any, call: Call) -> None:
    async with contextlib.aclosing(generator):
        async for result in generator:
            with call.stopwatch.stopped():
                pause = call.add(result)
                # A generator that never awaits must still let the other calls run.
                await (asyncio.wrap_future(pause) if pause else asyncio.sleep(0))
            if call.abandoned:
                return
