"""Calling a plain function or a generator, on a stage's own threads."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from .._stages.context import StageContext
from .batch import Batch
from .call import Call
from .workers import Workers

T = TypeVar("T")
#: The user's function, given its inputs by name.
Function = Callable[[dict[str, Any]], Any]

_log = logging.getLogger(__name__)


class Caller(Protocol):
    """Where a stage's function runs. At most `limit` calls run at once, abandoned ones included."""

    def set_up(self, make: Callable[[], T]) -> T:
        """Run `make` where the calls will run, so that what it opens may be used by them."""

    def start(self, function: Function, call: Call, *, is_generator: bool) -> None: ...

    def start_batch(self, function: Function, take: Callable[[], Batch]) -> None: ...

    def wait_until_idle(self, timeout: float | None) -> bool: ...

    def close(self, last: Callable[[], Any]) -> None:
        """Run `last` once no call runs, and end. It does not wait for a call that is stuck."""


class PlainCaller:
    def __init__(self, ctx: StageContext, limit: int) -> None:
        self._stage_id = ctx.stage_id
        self._workers = Workers(ctx.stage_id, limit, ctx._placement)

    def set_up(self, make: Callable[[], T]) -> T:
        made = self._workers.submit(make).result()
        self._workers.wait_until_idle(None)
        return made

    def start(self, function: Function, call: Call, *, is_generator: bool) -> None:
        self._workers.start(functools.partial(_call, function, call, is_generator))

    def start_batch(self, function: Function, take: Callable[[], Batch]) -> None:
        self._workers.start(lambda: _call_batch(function, take()))

    def wait_until_idle(self, timeout: float | None) -> bool:
        return self._workers.wait_until_idle(timeout)

    def close(self, last: Callable[[], Any]) -> None:
        def logged() -> None:
            try:
                last()
            except BaseException:
                _log.exception("stage '%s' failed in close", self._stage_id)

        self._workers.close(logged)


def _call(function: Function, call: Call, is_generator: bool) -> None:
    try:
        inputs = call.inputs
        if not call.abandoned:
            with call:
                if is_generator:
                    _iterate(function(inputs), call)
                else:
                    call.results.append(function(inputs))
    except BaseException as error:
        call.end(error)
    else:
        call.end()


def _iterate(generator: Any, call: Call) -> None:
    stopped = call.stopwatch.stopped()
    with contextlib.closing(generator):
        for result in generator:
            with stopped:
                if pause := call.add(result):
                    pause.result()
            if call.abandoned:
                return


def _call_batch(function: Function, batch: Batch) -> None:
    for part in batch:
        try:
            with part.stopwatch:
                results = function(part.inputs)
            part.end(results)
        except BaseException as error:
            batch.failed(part, error)
