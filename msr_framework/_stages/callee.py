"""One stage calling another: `msr.Callee`, and the run that a call starts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

from .._errors import RunFailed, choices
from .._kinds import NESTED, Input, Port, copied, kind_named
from .._outcomes import FinishReason
from .._reports import counted_usage
from .._seats.devices import send
from .._seats.request import Reply, Response, running_future
from .._seats.run import UNLIMITED, Host, Phase, Run, deliver
from .._seats.seat import Pending, Seat
from .._seats.stopwatch import Stopwatch
from .._seats.timings import Account, timings_of


class Calling(NamedTuple):
    """The run whose code is at work."""

    run: Run
    #: A function's, which stops while it waits. An `IStage` has none, and is woken instead of waiting.
    stopwatch: Stopwatch | None = None


calling: ContextVar[Calling | None] = ContextVar("msr_calling", default=None)


class Callee:
    """The type of a config key that names a stage. Calling it starts a run of that stage for the request."""

    __slots__ = ("_calling", "stage_id")

    def __init__(self, stage_id: str) -> None:
        self.stage_id = stage_id
        self._calling: Calling | None = None

    def __call__(self, /, **inputs: Any) -> CalledRun:
        """Start a run and return at once. An input that is None is left out."""
        caller = self._caller()
        declared = self.inputs
        chunks = {}
        for name, value in inputs.items():
            if value is None:
                continue
            if name not in declared:
                raise TypeError(f"stage '{self.stage_id}' has no input '{name}'; {choices(name, declared)}")
            kind = kind_named(declared[name].kind)
            try:
                chunk = kind.check(value)
            except (TypeError, ValueError) as error:
                where = f"the input '{name}' of stage '{self.stage_id}'"
                raise TypeError(f"{where} takes kind '{kind.name}': {error}") from error
            # The run reads it later, when the caller may have changed it for its next call.
            chunks[name] = [copied(chunk) if kind.name in NESTED else chunk]
        if lacking := [name for name, it in declared.items() if not it.optional and name not in chunks]:
            raise TypeError(f"stage '{self.stage_id}' requires the input '{lacking[0]}'")
        if (group := self._host().one_of) and not any(name in chunks for name in group):
            raise TypeError(f"stage '{self.stage_id}' requires one of the inputs {', '.join(group)}")
        return CalledRun(caller, self.stage_id, chunks, self.ports)

    def for_seat(self, seat: Seat) -> Callee:
        """One that calls for that seat. `step_cohort` needs it, since it works for several."""
        return self._bound(Calling(seat._run))

    @property
    def inputs(self) -> Mapping[str, Input]:
        """What the stage's runner declares. Like a call, this works only on a request's behalf."""
        return self._host().inputs

    @property
    def ports(self) -> Mapping[str, Port]:
        return self._host().ports

    def __repr__(self) -> str:
        return f"Callee({self.stage_id!r})"

    def _bound(self, caller: Calling | None) -> Callee:
        bound = Callee(self.stage_id)
        bound._calling = caller
        return bound

    def _host(self) -> Host:
        return self._caller().run.job.host_of(self.stage_id)

    def _caller(self) -> Calling:
        caller = self._calling or calling.get()
        if caller is None or caller.run.phase is Phase.ADMITTING:
            raise RuntimeError(
                f"stage '{self.stage_id}' can be called only for a running request: in a function, prepare "
                "or step. In step_cohort use callee.for_seat(seat), and hand a thread of your own the "
                "Callee that is the function's parameter"
            )
        if self.stage_id not in caller.run.host.callees:
            # Only the calls that the topology shows have been checked for deadlocks.
            raise RuntimeError(
                f"no config key of stage '{caller.run.host.id}' names '{self.stage_id}', so it cannot call it"
            )
        return caller


class CalledRun(Pending):
    """A run that a `Callee` has started. Await it, call `result`, or read a port as it is written."""

    def __init__(
        self,
        caller: Calling,
        stage_id: str,
        inputs: Mapping[str, Sequence[Any]],
        ports: Collection[str],
        item: int | None = None,
    ) -> None:
        parent = caller.run
        host = parent.job.host_of(stage_id)
        self._caller, self._began = caller, perf_counter()
        self._outcome = running_future()
        self._news = _News(parent if caller.stopwatch is None and item is None else None)
        self._ports = {port: _Written(self._news) for port in ports}
        run = self._run = Run(parent.job, host, stage_id, parent, item)
        for name, chunks in inputs.items():
            kind = kind_named(host.inputs[name].kind)
            deliver([run.add_input(name, kind, host.inputs[name].streaming, ())], kind, chunks, close=True)
        far = host.placement.is_far_from(parent.host.placement)
        for port, written in self._ports.items():
            # It never pauses for its caller, which may be waiting for another run that needs this slot.
            run.connect(
                port, written, send if far and host.port_kinds[port].travels else None, may_pause=False
            )
        run.on_end = self._end
        parent.job.start_called(run, parent)

    def done(self) -> bool:
        return self._outcome.done()

    def cancel(self) -> None:
        """End this run alone. Safe from any thread, at any time."""
        self._run.fate.cancel()

    def result(self, timeout: float | None = None) -> Reply:
        """Wait for a value for each port, or raise `RequestFailed`. A `TimeoutError` leaves it running."""
        self._wait(self._outcome, timeout)
        self._check_completed()
        kinds = self._run.host.port_kinds
        return Reply(
            {port: kinds[port].gather(self._since(port, 0)) for port in self._ports}, self._response()
        )

    def __await__(self) -> Generator[Any, None, Reply]:
        yield from self._wait_async(self._outcome).__await__()
        return self.result()

    def stream(self, port: str) -> _Stream:
        """A port's chunks from the first on, for `for` or `async for`. After a failure's last, it raises."""
        self._check_port(port)
        return _Stream(self, port)

    def read(self, port: str) -> list[Any]:
        """A port's chunks since the last read. It never waits, so an `IStage` may use it in a step."""
        self._check_port(port)
        written = self._ports[port]
        chunks = self._since(port, written.read)
        written.read += len(chunks)
        return chunks

    def _check_port(self, port: str) -> None:
        if port not in self._ports:
            raise ValueError(
                f"stage '{self._run.stage_id}' has no port '{port}'; {choices(port, self._ports)}"
            )

    def _since(self, port: str, start: int, stop: int | None = None) -> list[Any]:
        chunks = self._ports[port].chunks[start:stop]
        travels = self._run.host.port_kinds[port].travels
        return self._caller.run.host.placement.received(chunks) if travels else chunks

    def _wait(self, future: Future[Any], timeout: float | None = None) -> None:
        if future.done():
            return
        if self._caller.run.host.on_its_lane():
            raise RuntimeError(
                "waiting here would block the lane: return seat.wait() until done(), and stream with read()"
            )
        with self._stopped():
            future.result(timeout)

    async def _wait_async(self, future: Future[Any]) -> None:
        import asyncio

        if not future.done():
            try:
                with self._stopped():
                    await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                self.cancel()
                raise

    def _stopped(self) -> contextlib.AbstractContextManager[None]:
        stopwatch = self._caller.stopwatch
        return stopwatch.stopped() if stopwatch else contextlib.nullcontext()

    def _end(self, report: Mapping[str, Any] | None) -> None:
        caller, failure = self._caller.run, self._run.fate.failure
        if failure.error:
            caller.call_failure = caller.call_failure or failure
        self._outcome.set_result((report, perf_counter()))
        self._news.tell()
        if self._run.item is not None:
            caller.wake()
        caller.calls.discard(self._run)

    def _check_completed(self) -> None:
        fate = self._run.fate
        if fate.ending:
            error, stage_id, refused, code = fate.failure
            self._caller.run.catches |= bool(error)
            cancelled = f"the run of stage '{self._run.stage_id}' was cancelled"
            raise RunFailed(error or cancelled, stage_id, refused=refused, code=code)

    def _response(self) -> Response:
        run, (report, ended) = self._run, self._outcome.result()
        name, usage = run.stage_id, counted_usage(run.stage_id, report)
        account = Account()
        account.add(run, ended)
        # The request's clock also shares its time with the caller's other runs. These figures are its own.
        account.work = min(run.used + run.others, ended - self._began)
        account.start, account.wait = self._began, ended - self._began - account.work
        first_chunk = {port: it.first - self._began for port, it in self._ports.items() if it.chunks}
        return Response(
            request_id=run.request.id,
            ok=True,
            error="",
            failed_stage=None,
            refused=False,
            code=None,
            skipped=(),
            terminal_reasons=dict.fromkeys(self._ports, FinishReason.COMPLETED),
            stage_diagnostics={name: report} if report else {},
            usage={} if usage is None else {name: usage},
            writers=dict.fromkeys(self._ports, (name,)),
            timings=timings_of({name: account}, first_chunk, self._began, run.seated_at, ended),
        )


class _News:
    """Tells a caller of a chunk or of the end: its seat if it is an `IStage`, and whoever waits."""

    __slots__ = ("_lock", "_next", "_to_wake")

    def __init__(self, to_wake: Run | None) -> None:
        self._to_wake = to_wake
        self._next: Future[None] | None = None
        self._lock = threading.Lock()

    def next(self) -> Future[None]:
        with self._lock:
            future = self._next = self._next or running_future()
        return future

    def tell(self) -> None:
        if self._to_wake is not None:
            self._to_wake.wake()
        if self._next is not None:
            with self._lock:
                future, self._next = self._next, None
            if future is not None:
                future.set_result(None)


class _Written:
    """Receives one port. It keeps every chunk, so that `result` is whole after a `stream`."""

    __slots__ = ("_news", "chunks", "first", "read")

    def __init__(self, news: _News) -> None:
        self.chunks: list[Any] = []
        self.read, self.first, self._news = 0, 0.0, news

    def put(self, chunk: Any) -> None:
        self.first = self.first or perf_counter()
        self.chunks.append(chunk)
        self._news.tell()

    def close(self, reason: FinishReason) -> None:
        pass

    def listens(self) -> bool:
        return True

    def room(self) -> int:
        return UNLIMITED


class _Stream:
    def __init__(self, run: CalledRun, port: str) -> None:
        self._run, self._port, self._at = run, port, 0

    def __iter__(self) -> _Stream:
        return self

    def __next__(self) -> Any:
        while isinstance(found := self._poll(), Future):
            self._run._wait(found)
        if not found:
            raise StopIteration
        return found[0]

    def __aiter__(self) -> _Stream:
        return self

    async def __anext__(self) -> Any:
        while isinstance(found := self._poll(), Future):
            await self._run._wait_async(found)
        if not found:
            raise StopAsyncIteration
        return found[0]

    def _poll(self) -> list[Any] | Future[None]:
        """The next chunk in a list, an empty list at the end, or what to wait for."""
        # In this order, so that no news is missed: the future, then the end, then the chunks.
        run = self._run
        news, done = run._news.next(), run.done()
        if found := run._since(self._port, self._at, self._at + 1):
            self._at += 1
        elif done:
            run._check_completed()
        return found if found or done else news
