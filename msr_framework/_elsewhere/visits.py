"""The runs at a far side. Each has a `Visit` in place of a job, which joins it to the link."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, cast

from .._errors import Refused, describe
from .._execution.executor import Executor
from .._execution.scheduler import Scheduler
from .._kinds import kind_named
from .._outcomes import FinishReason
from .._seats.devices import Placement, resolve_device
from .._seats.request import Failure, Fate, RequestState
from .._seats.run import BACKLOG, Host, InputQueue, Phase, Run, deliver
from .._seats.seat import Seat
from .._seats.timings import Clock
from .messages import Declaration, Note, Window
from .values import pack, unpack

#: Sends notes, with the keyword `buffers`.
Say = Callable[..., None]


class Visits:
    """All of a far side's runs. One thread calls `hear`."""

    def __init__(
        self,
        executor: Executor,
        declared: Mapping[str, Declaration],
        say: Say,
        say_with_state: Say,
        admitting: ThreadPoolExecutor,
    ) -> None:
        self.executor, self.admitting = executor, admitting
        self.say, self.say_with_state = say, say_with_state
        (self.lane,) = executor.lanes.values()
        host = Placement(resolve_device("", "cpu"), 1)
        self.callees = {stage_id: _Callee(stage_id, it, host) for stage_id, it in declared.items()}
        #: The chunks that wait here for another of this lane's stages.
        self.kept: dict[int, Any] = {}
        self.kept_numbers = itertools.count()
        self.starting: deque[Run] = deque()
        self._visits: dict[int, Visit] = {}

    def hear(self, notes: list[Note], buffers: Sequence[memoryview]) -> bool:
        """Gives whether to go on."""
        for note in notes:
            match note:
                case ["run", number, *rest]:
                    if (visit := self._visits.get(number)) is not None:
                        visit.hear(self._with_kept(rest) if self.kept else rest, buffers)
                case ["open", number, request_id, unconfirmed, *rest]:
                    self._open(number, request_id, unconfirmed, rest)
                case ["drop", number]:
                    del self.kept[number]
                case ["reset", stage_id]:
                    self.lane.inbox.put(functools.partial(self._reset, stage_id))
                case ["close"]:
                    return False
        self.start()
        return True

    def start(self) -> None:
        """In one message, so that runs which were seated together take their first step together."""
        if self.starting:
            self.lane.inbox.put(self._review_new)

    def remove(self, visit: Visit) -> None:
        live = self.executor.live
        with live.lock:
            self._visits.pop(visit.number, None)
            visit.request.visits.discard(visit)
            if not visit.request.visits:
                live.remove(visit.state)

    def end_all(self) -> None:
        for visit in list(self._visits.values()):
            visit.hear(["forget"], ())

    def _open(self, number: int, request_id: int, unconfirmed: bool, details: Note) -> None:
        live = self.executor.live
        with live.lock:
            if (request := cast(_Request | None, live.jobs.get(request_id))) is None:
                live.add(request := _Request(request_id, unconfirmed), details[0], None)
            elif not unconfirmed:
                request.state.confirm()
            self._visits[number] = visit = Visit(self, number, request, *details)
            request.visits.add(visit)

    def _with_kept(self, note: Note) -> Note:
        """Now, since a visit may put the note by until after they are dropped."""
        if note[0] == "put":
            note[2] = [{"chunk": self.kept[it["kept"]]} if type(it) is dict else it for it in note[2]]
        return note

    def _review_new(self) -> None:
        while self.starting:
            self.starting.popleft().review()

    def _reset(self, stage_id: str) -> None:
        try:
            self.executor.schedulers[stage_id].stage.reset()
        except Exception as error:
            self.say(["reset", describe(error)])
        else:
            self.say(["reset", ""])


class _Request:
    """What the runs of one request share here."""

    def __init__(self, request_id: int, unconfirmed: bool) -> None:
        self.state, self.visits = RequestState(request_id), set[Visit]()
        self.state.started = True
        self.state.progress = _Progress(self)
        self.state.on_cancel(self._end_runs)
        if unconfirmed:
            self.state.mark_as_guess()

    def conclude(self) -> None:
        """Nobody waits for it here."""

    def _end_runs(self) -> None:
        """This executor has failed all its requests, or is closing."""
        for visit in list(self.visits):
            if self.state.failure.error:
                visit.run.fate.end_with(self.state.failure)
            visit.run.fate.cancel()


class _Progress(dict[str, tuple[float, float]]):
    def __init__(self, request: _Request) -> None:
        super().__init__()
        self._visits = request.visits

    def __setitem__(self, stage_id: str, value: tuple[float, float]) -> None:
        if self.get(stage_id) != value:
            super().__setitem__(stage_id, value)
            for visit in [it for it in list(self._visits) if it.run.stage_id == stage_id][:1]:
                visit.say("progress", *(part if type(part) is int else float(part) for part in value))


class _Callee:
    """What a call needs to know of the stage that it is for. The near side starts its run."""

    def __init__(self, stage_id: str, declared: Declaration, placement: Placement) -> None:
        self.id, self.placement = stage_id, placement
        self.inputs, self.ports, self.one_of = declared.inputs, declared.ports, declared.one_of
        self.port_kinds = {name: kind_named(port.kind) for name, port in declared.ports.items()}


class Visit:
    def __init__(
        self,
        visits: Visits,
        number: int,
        request: _Request,
        host_id: str,
        stage_id: str,
        called: bool,
        item: int | None,
        inputs: list[str],
        wanted: list[str],
        feeds: list[str],
        limited: bool,
    ) -> None:
        self.number, self.request, self.state, self._visits = number, request, request.state, visits
        self.holding_back: list[InputQueue] = []
        self._scheduler: Scheduler = visits.executor.schedulers[host_id]
        run = self.run = Run(self, self._scheduler, stage_id)
        # It ends alone, and the near side shares out its request's time.
        run.fate, run.clock = Fate(), Clock(perf_counter())
        run.called, run.item, run.feeds = called, item, tuple(feeds)
        self._inlets = {name: _Inlet(self, name) for name in inputs}
        for port in wanted:
            run.connect(port, _Outlet(self, port), None, may_pause=limited and not run.limiting)
        self.wanted, self.kept_ports = wanted, list[str]()
        self.emitted = self.granted = 0
        self._has_started = self._has_ended = False
        self._refusal: Refused | None = None
        #: The failure that the near side has told of, which need not be told back.
        self._told: Failure | None = None
        #: What came while its stage was in `admit`.
        self._put_by: deque[tuple[Note, Sequence[memoryview]]] | None = None
        self._calls: dict[int, Run] = {}
        self._lock = threading.RLock()

    def say(self, *note: Any, buffers: Sequence[memoryview] = ()) -> None:
        self._visits.say(["run", self.number, *note], buffers=buffers)

    # From the near side

    def hear(self, note: Note, buffers: Sequence[memoryview]) -> None:
        if self._put_by is not None:
            with self._lock:
                if self._put_by is not None:
                    self._put_by.append((note, buffers))
                    return
        self._act(note, buffers)

    def _act(self, note: Note, buffers: Sequence[memoryview]) -> None:
        try:
            self._follow(note, buffers)
        except Exception as error:
            why = f"stage '{self.run.stage_id}' failed: its process cannot read a value: {describe(error)}"
            self.run.fate.fail(why, self.run.stage_id)

    def _follow(self, note: Note, buffers: Sequence[memoryview]) -> None:
        run = self.run
        match note:
            case ["put", name, chunks, closed]:
                self._inlets[name].put(chunks, buffers, closed)
            case ["room", granted]:
                self.granted = granted
                run.notify()
            case ["seat", missing, kept_ports, traced]:
                self.kept_ports = kept_ports
                for name in missing:
                    run.queues[name].close(FinishReason.SKIPPED)
                if traced:
                    self._scheduler.use.trace = functools.partial(_trace, self._visits.say, run.host.id)
                if self._refusal is not None:
                    run.fate.refuse(self._refusal, run.stage_id)
                self._start()
            case ["admit"]:
                # Any word tells the near side that the answer is worth waiting for.
                self._visits.say()
                self._put_by = deque()
                self._visits.admitting.submit(self._admit)
            case ["wanted", wanted]:
                self.wanted = wanted
            case ["confirm"]:
                self.state.confirm()
            case ["end", reason, error]:
                run.skipped = reason == FinishReason.SKIPPED
                if reason == FinishReason.FAILED:
                    self._told = Failure(error, None)
                    run.fate.end_with(self._told)
                elif not run.skipped:
                    run.fate.cancel()
                self._start()
            case ["forget"] if not self._has_started:
                run.fate.cancel()
                self._let_go()
            case ["returned", number, port, chunks] if (called := self._calls.get(number)) is not None:
                for chunk in unpack(chunks, buffers):
                    called.hand_on(port, chunk)
            case ["called", number, ending, failure, report, used, others, seated_for]:
                if (called := self._calls.pop(number, None)) is not None:
                    called.busy, called.others, called.seated_at = (
                        used + others,
                        others,
                        perf_counter() - seated_for,
                    )
                    if failure[0]:
                        called.fate.end_with(Failure(*failure))
                    elif ending:
                        called.fate.cancel()
                    called.tell_caller(unpack(report, buffers))

    def _admit(self) -> None:
        """On a thread of its own, since it may take long."""
        try:
            self._scheduler.admit(self.run)
        except BaseException as error:
            code = error.code if isinstance(error, Refused) else None
            self._refusal = Refused(str(error) if isinstance(error, Refused) else describe(error), code=code)
        self.say("admitted", str(self._refusal or ""), self._refusal and self._refusal.code)
        with self._lock:
            while self._put_by:
                self._act(*self._put_by.popleft())
            self._put_by = None
        self._visits.start()

    def _start(self) -> None:
        run = self.run
        if not self._has_started:
            self._has_started = True
            if run.seat is None:
                run.seat, run.phase = Seat(run), Phase.EARLY
            run.fate.on_cancel(run.cancelled)
            self._visits.starting.append(run)

    def _let_go(self) -> None:
        self._visits.remove(self)
        self.run.fate.end()
        self.run.close_ports(None)
        self.run.free()

    # From its stage

    def emit(self, port: str, chunk: Any) -> None:
        if port not in self.wanted:
            return
        buffers: list[memoryview] = []
        if port in self.kept_ports:
            self._visits.kept[number := next(self._visits.kept_numbers)] = chunk
            packed = {"kept": number}
        else:
            try:
                packed = pack(chunk, buffers)
            except TypeError as error:
                self.run._reject(f"a value on port '{port}' for another process, but {error}")
                return
        self.emitted += 1
        self.say("chunk", self._worked(), port, packed, buffers=buffers)

    def host_of(self, stage_id: str) -> Host:
        return cast(Host, self._visits.callees[stage_id])

    def start_called(self, run: Run, caller: Run) -> None:
        buffers: list[memoryview] = []
        given = {name: run.host.placement.received(list(queue.chunks)) for name, queue in run.queues.items()}
        try:
            inputs = pack(given, buffers)
        except TypeError as error:
            raise TypeError(
                f"a call of stage '{run.stage_id}' passes through another process, but {error}"
            ) from None
        run.free()
        with self._lock:
            if starts := not self._has_ended and not caller.fate.ending:
                self._calls[run.number] = run
                caller.calls.add(run)
                self.say("call", self._worked(), run.number, run.stage_id, inputs, buffers=buffers)
                run.fate.on_cancel(functools.partial(self.say, "cancel", run.number))
        if not starts:
            run.fate.cancel()
            run.tell_caller(None)

    def run_ended(self, run: Run, report: Mapping[str, Any] | None) -> None:
        with self._lock:
            self._has_ended, calls, self._calls = True, self._calls, {}
        failure = run.fate.failure if run.fate.failure.error and run.fate.failure is not self._told else None
        if failure is None and run.fate.ending and not self._told and self.state.ending:
            failure = Failure(f"stage '{run.stage_id}' failed: its lane has closed", run.stage_id)
        times = [run.busy, run.beside, run.away, run.others, run.overlap, run.held_for, run.has_stopwatch]
        buffers: list[memoryview] = []
        note = ["run", self.number, "ended", run.work, failure, pack(report, buffers), times]
        self._let_go()
        self._visits.say_with_state([run.host.id], note, buffers=buffers)
        for called in calls.values():
            called.fate.cancel()
            called.tell_caller(None)

    def _worked(self) -> float:
        """The time in which any of its calls was open, with those that still are."""
        now, clock = perf_counter(), self.run.clock
        if clock.at > now:
            return 0.0
        return self.run.work + clock.working * clock.level + (now - clock.at if clock.working else 0.0)


def _trace(say: Say, host_id: str, *call: Any) -> None:
    say(["trace", host_id, *call])


class _Inlet:
    """To an input's queue, it is the producer, which pauses by granting the near side no more room."""

    def __init__(self, visit: Visit, name: str) -> None:
        self.phase: str = Phase.READY
        self._visit, self._name, self._window = visit, name, Window(BACKLOG)
        declared = visit.run.host.inputs[name]
        self._queue = visit.run.add_input(
            name, kind_named(declared.kind), declared.streaming, [cast(Run, self)]
        )
        self._lock = threading.Lock()

    def put(self, chunks: list[Any], buffers: Sequence[memoryview], closed: bool) -> None:
        queue = self._queue
        for packed in chunks:
            if type(packed) is dict:
                queue.put(packed["chunk"])
            else:
                deliver([queue], queue.kind, [unpack(packed, buffers)], close=False)
        self._window.received += len(chunks)
        if closed:
            queue.close(FinishReason.COMPLETED)
        elif self._window.is_low():
            self.notify()

    def notify(self) -> None:
        with self._lock:
            self.phase = Phase.PAUSED
            if not self._queue.closed and self._window.renew(self._queue.room):
                self._visit.say("room", self._name, self._window.granted)
            if not self._window.is_spent():
                self.phase = Phase.READY


class _Outlet:
    __slots__ = ("_port", "_visit")

    def __init__(self, visit: Visit, port: str) -> None:
        self._visit, self._port = visit, port

    def put(self, chunk: Any) -> None:
        self._visit.emit(self._port, chunk)

    def close(self, reason: FinishReason) -> None:
        """The run's end says it for all ports."""

    def listens(self) -> bool:
        return self._port in self._visit.wanted

    def room(self) -> int:
        return self._visit.granted - self._visit.emitted
