"""A moved stage at the near side: its queue and slots, and each run's trip to a far side."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from time import perf_counter
from typing import Any, cast

from .._errors import Refused, describe
from .._execution.executor import Executor
from .._execution.job import Job
from .._execution.scheduler import Scheduler
from .._outcomes import FinishReason
from .._seats.request import Failure
from .._seats.run import BACKLOG, Phase, Run, refusal_by
from .._seats.seat import Seat
from .._stages.callee import CalledRun, Calling
from .._stages.interface import IStage
from .._topology.wiring import CheckedTopology
from .messages import Loaded, Note, Window
from .replicas import MovedLane, Side
from .values import pack, unpack

#: How often whoever waits for a far side's answer looks whether one can still come.
_LOOK_SECONDS = 0.02


def add_moved_stages(executor: Executor, moved: MovedLane) -> None:
    """Once its far sides have loaded. Raises `LoadError` if one does not."""
    stages = moved.wait_until_loaded()

    def add() -> None:
        for stage_id, loaded in stages.items():
            scheduler = MovedScheduler(executor.topology, stage_id, moved, loaded)
            moved.lane.add(scheduler)
            moved.schedulers.append(scheduler)
            executor.add(scheduler)
            executor.stated_limits[stage_id] = moved.limits[stage_id]

    moved.lane.call(add)


class MovedStage(IStage):
    """What `Engine.stage` gives for a stage that runs somewhere else: its plain attributes, as at load."""

    def __init__(self, moved: MovedLane, stage_id: str, attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes)
        self._moved, self._stage_id = moved, stage_id

    def reset(self) -> None:
        for side in self._moved.up:
            side.resets.append(answer := Future[str]())
            side.notes.append(["reset", self._stage_id])
            side.flush()
            while not answer.done() and not side.cause:
                wait([answer], _LOOK_SECONDS)
            # One that has gone will start afresh.
            if answer.done() and answer.result():
                raise RuntimeError(answer.result())

    def diagnostics(self, seat: Seat) -> Mapping[str, Any] | None:
        return cast(Trip, seat.state).report


class MovedScheduler(Scheduler):
    """It steps nothing. A run that has a slot is `WAITING` for its far side, or `PAUSED` for room."""

    def __init__(self, topology: CheckedTopology, stage_id: str, moved: MovedLane, loaded: Loaded) -> None:
        self.topology, self.moved, self.loaded = topology, moved, loaded
        self._width = topology.slots(stage_id)
        super().__init__(
            MovedStage(moved, stage_id, loaded.attributes),
            topology.runners[stage_id],
            moved.lane,
            moved.uses[stage_id],
            slots=self._width * moved.count,
            callees=topology.graph.callees[stage_id],
        )
        self.count_slots()

    # On any thread

    def admit(self, run: Run) -> None:
        """A far side is asked later if it is down or silent, and for a call, whose thread may be a lane."""
        run.seat, run.phase = Seat(run), Phase.EARLY
        trip = run.seat.state = Trip(self, run)
        if run.called:
            return
        if self.moved.refusal and run.stage_id not in cast(Job, run.job).plan.may_skip:
            raise Refused(self.moved.refusal, retryable=True, code="lane_down")
        if not self.loaded.may_refuse or self.on_its_lane():
            return
        answer = trip.admitted = Future[Refused | None]()
        self.post(functools.partial(self._ask_to_admit, trip))
        while not answer.done() and self._answers(trip):
            wait([answer], _LOOK_SECONDS)
        if answer.done() and (refusal := answer.result()) is not None:
            raise refusal

    def _answers(self, trip: Trip) -> bool:
        sides = self.moved.up if (side := trip.side) is None else [side]
        return not self._live.closed and not all(it.is_silent() for it in sides)

    def forget(self, run: Run) -> None:
        if run.seat is not None:
            self.post(run.seat.state.forget)

    def slots_held(self) -> int:
        return sum(side.seated[self.id] for side in self.moved.up)

    # On the lane

    def count_slots(self) -> None:
        self.free_slots = list(range(self._width * len(self.moved.up) - self.slots_held()))
        self._make_room()
        for run in list(self._queue.items.values()) if self.moved.refusal else ():
            run.fail(self.moved.refusal)

    def review(self, run: Run) -> None:
        if run.phase is Phase.FINISHED:
            return
        trip: Trip = run.seat.state
        if trip.is_over:
            trip.leave()
            self.finish_here(run)
        elif trip.is_seated:
            trip.exchange()
        else:
            super().review(run)

    def finish_here(self, run: Run) -> None:
        super()._finish(run, run.fate.reason)

    def _ask_to_admit(self, trip: Trip) -> None:
        if (side := self._choose(trip, [side for side in self.moved.up if not side.is_silent()])) is None:
            trip.answer(None)
            return
        trip.open(side)
        try:
            trip.ask_to_admit()
        except TypeError as error:
            trip.answer(refusal_by(trip.run.stage_id, str(error)))
        else:
            side.asked = side.asked or perf_counter()

    def _choose(self, trip: Trip, sides: list[Side]) -> Side | None:
        if len(sides) < 2:
            return next(iter(sides), None)
        request = trip.run.request.id
        return min(
            sides,
            # With the request's other runs, so that one death fails few requests. Else idle ones take turns.
            key=lambda it: (
                it.is_silent(),
                it is not trip.side,
                trip.run.called or not it.requests[request],
                len(it.travellers),
                (it.index - request) % self.moved.count,
            ),
        )

    def _enqueue(self, run: Run, since: float) -> None:
        super()._enqueue(run, since)
        if self.moved.refusal:
            run.fail(self.moved.refusal)

    def _prepare(self, run: Run) -> None:
        trip: Trip = run.seat.state
        run.phase = Phase.WAITING
        if run.fate.ending:
            self.review(run)
            return
        side = self._choose(trip, [side for side in self.moved.up if side.seated[self.id] < self._width])
        assert side is not None
        self._seat(run)
        trip.seat(side)

    def _finish(self, run: Run, reason: FinishReason) -> None:
        """For a run with no slot. An `IStage` hears of it too, and it keeps its phase until then."""
        trip: Trip = run.seat.state
        if trip.side is None and not self.loaded.is_function and (side := self._choose(trip, self.moved.up)):
            trip.open(side)
            # An input that cannot cross no longer matters.
            with contextlib.suppress(TypeError):
                trip.ask_to_admit()
        if trip.side is None:
            self.finish_here(run)
        else:
            trip.tell_of_the_end()

    def _call(self, run: Run, name: str, method: Callable[[Seat], Any]) -> Any:
        """The far side has timed and traced the real one."""
        return method(run.seat)


class Kept:
    """Stands in for a chunk that stays at its far side, since only that lane's stages read it."""

    __slots__ = ("number", "side")

    def __init__(self, side: Side, number: int) -> None:
        self.side, self.number = side, number

    def __del__(self) -> None:
        if not (side := self.side).cause:
            note = ["drop", self.number]
            side.lane.lane.inbox.put(lambda: side.notes.append(note))


class Trip:
    """One run's messages. `hear` records what a far side says, and `exchange` acts on it on the lane."""

    def __init__(self, scheduler: MovedScheduler, run: Run) -> None:
        self.run, self._scheduler = run, scheduler
        self.side: Side | None = None
        self.admitted: Future[Refused | None] | None = None
        self.is_seated = self.is_over = self._was_told = False
        self.report: Mapping[str, Any] | None = None
        #: What `admit` sees of each input: the chunks that were there at the start, and whether that was all.
        self._given = {name: (list(queue.chunks), queue.closed) for name, queue in run.queues.items()}
        #: For each input, the chunks that were sent; and while it is open, how many may be.
        self._sent = dict.fromkeys(run.queues, 0)
        self._granted = dict.fromkeys(run.queues, BACKLOG)
        self._open = dict(run.queues)
        self._window = Window(0)
        self._wanted: list[str] = []
        self._unconfirmed = False
        self._worked = 0.0
        #: What its stage has asked of others, and their runs by the far side's numbers.
        self._asked: deque[Note] = deque()
        self._calls: dict[int, CalledRun] = {}

    # On the lane

    def open(self, side: Side) -> None:
        run = self.run
        self.side, side.travellers[run.number] = side, self
        side.requests[run.request.id] += 1
        self._wanted = [port for port in run.host.ports if run.wants(port)]
        self._unconfirmed = run.request.unconfirmed
        identity = [run.request.id, self._unconfirmed, run.host.id, run.stage_id, run.called, run.item]
        wiring = [list(run.queues), self._wanted, run.feeds, bool(run.limiting)]
        side.notes.append(["open", run.number, *identity, *wiring])

    def ask_to_admit(self) -> None:
        if not self._scheduler.loaded.may_refuse:
            return
        for name, (chunks, closed) in self._given.items():
            self._put(name, chunks, closed)
        self._say("admit")

    def seat(self, side: Side) -> None:
        run, scheduler = self.run, self._scheduler
        if unasked := side is not self.side:
            self.forget()
            self.open(side)
        self.is_seated = True
        side.seated[run.host.id] += 1
        try:
            if unasked:
                self.ask_to_admit()
            self._given = {}
            for name, queue in run.queues.items():
                for _ in range(self._sent[name]):
                    queue.chunks.popleft()
                self._granted[name] = max(BACKLOG, self._sent[name] + 1)
            self._forward()
        except TypeError as error:
            run.fail(str(error))
        else:
            self._make_room()
            missing = [name for name, queue in run.queues.items() if queue.missing]
            self._say("seat", missing, self._kept_ports(), scheduler.use.trace is not None)
        self.exchange()

    def exchange(self) -> None:
        run = self.run
        # First: if its own end has ended a call, the far side must hear of the two in that order.
        returned = (
            [(number, call, call.done()) for number, call in self._calls.items()] if self._calls else ()
        )
        if run.fate.ending:
            self.tell_of_the_end()
            return
        if self._unconfirmed and not run.request.unconfirmed:
            self._unconfirmed = False
            self._say("confirm")
        if not all(map(run.wants, self._wanted)):
            self._wanted = [port for port in self._wanted if run.wants(port)]
            self._say("wanted", self._wanted)
        try:
            self._forward()
        except TypeError as error:
            run.fail(str(error))
        self._make_room()
        for number, call, done in returned:
            self._pass_back(number, call, done)
        while self._asked:
            self._do(*self._asked.popleft())

    def tell_of_the_end(self) -> None:
        if not self._was_told:
            self._was_told, fate = True, self.run.fate
            self._say("end", FinishReason.SKIPPED if self.run.skipped else fate.reason, fate.failure.error)

    def forget(self) -> None:
        """It will not get a slot at this far side."""
        if self.side is not None and not self.is_seated:
            self._say("forget")
            self.leave()

    def leave(self) -> None:
        side, self.side, run = self.side, None, self.run
        if side is not None:
            del side.travellers[run.number]
            side.seated[run.host.id] -= self.is_seated
            side.requests[run.request.id] -= 1
            if not side.requests[run.request.id]:
                del side.requests[run.request.id]
        self._sent = dict.fromkeys(self._sent, 0)
        self._calls.clear()

    def lose_side(self) -> None:
        """A run that only waited there goes on waiting. One that was being admitted may be the cause."""
        run, side = self.run, self.side
        assert side is not None
        was_inside = self.is_seated or (self.admitted is not None and not self.admitted.done())
        if was_inside and not self.is_over and not run.fate.ending:
            run.fail(side.error)
        self.leave()
        self.answer(None)
        self.is_over |= was_inside or self._was_told
        if self.is_seated or self._was_told:
            run.review()

    def stop_waiting(self) -> None:
        """A request that has timed out must not hang with a far side. Its slot there stays taken."""
        if self._was_told and not self.is_over and self.run.phase is not Phase.FINISHED:
            self.run.rejected = True
            self._scheduler.finish_here(self.run)
            self._scheduler.count_slots()

    def _end(self) -> None:
        if self.run.phase is not Phase.FINISHED:
            self.run.review()
        elif self.side is not None:
            self.leave()
            self._scheduler.count_slots()

    def answer(self, refusal: Refused | None) -> None:
        if self.admitted is not None and not self.admitted.done():
            self.admitted.set_result(refusal)

    def _say(self, *note: Any) -> None:
        assert self.side is not None
        self.side.notes.append(["run", self.run.number, *note])

    def _forward(self) -> None:
        for name, queue in list(self._open.items()):
            # Before the chunks: one may arrive between the two looks, but never after the close.
            closed = queue.closed
            chunks = queue.take() if queue.chunks and self._sent[name] < self._granted[name] else []
            if closed := closed and not queue.chunks:
                del self._open[name]
            if chunks or closed:
                self._put(name, chunks, closed)

    def _put(self, name: str, chunks: list[Any], closed: bool) -> None:
        side = self.side
        assert side is not None
        packed = []
        for chunk in self.run.host.placement.received(chunks):
            if type(chunk) is not Kept:
                try:
                    packed.append(pack(chunk, side.buffers))
                except TypeError as error:
                    raise TypeError(f"its input '{name}' comes from another process, but {error}") from error
            elif chunk.side is side:
                packed.append({"kept": chunk.number})
            else:
                raise TypeError(chunk.side.error)
        self._sent[name] += len(chunks)
        self._say("put", name, packed, closed)

    def _make_room(self) -> None:
        run, window = self.run, self._window
        if run.limiting and window.is_low():
            # A reader notifies only a paused run, so the pause is there before the look.
            run.phase = Phase.PAUSED
            if window.renew(run.room):
                self._say("room", window.granted)
            if not window.is_spent():
                run.phase = Phase.WAITING

    def _kept_ports(self) -> list[str]:
        """Those that may hold tensors or an author's objects, and that only this far side will read."""
        run, moved, topology = self.run, self._scheduler.moved, self._scheduler.topology
        ports = [port for port in self._wanted if run.host.port_kinds[port].travels]
        if not ports or run.called or moved.count > 1:
            return []
        plan = cast(Job, run.job).plan
        leaving = {source for sources in plan.terminals.values() for source in sources}
        for wire in plan.wires:
            if topology.config.lane_of(wire.consumer) != moved.name or wire.consumer in topology.graph.each:
                leaving.update(wire.sources)
        return [port for port in ports if f"{run.stage_id}:{port}" not in leaving]

    def _do(self, number: int, stage_id: str | None, inputs: Mapping[str, Sequence[Any]]) -> None:
        """Start a call, or with no stage cancel it."""
        if stage_id is not None:
            ports = self.run.job.host_of(stage_id).ports
            self._calls[number] = CalledRun(Calling(self.run), stage_id, inputs, ports)
        elif number in self._calls:
            self._calls[number].cancel()

    def _pass_back(self, number: int, call: CalledRun, done: bool) -> None:
        assert self.side is not None
        called, buffers = call._run, self.side.buffers
        failure = called.fate.failure
        for port in called.host.ports:
            try:
                if chunks := call.read(port):
                    self._say("returned", number, port, pack(chunks, buffers))
            except TypeError as error:
                why = f"stage '{called.stage_id}' gave another process a value on '{port}', but {error}"
                failure, done = Failure(why, called.stage_id), True
                call.cancel()
        if done:
            del self._calls[number]
            report = call._outcome.result()[0] if call.done() else None
            times = [called.used, called.others, perf_counter() - (called.seated_at or perf_counter())]
            self._say("called", number, called.fate.ending, failure, pack(report, buffers), *times)

    # On the replica's thread

    def hear(self, note: Note, buffers: Sequence[memoryview]) -> None:
        try:
            self._hear(note, buffers)
        except Exception as error:
            self.run.rejected = True
            self.run.fail(f"what it sent cannot be read in this process: {describe(error)}")

    def _hear(self, note: Note, buffers: Sequence[memoryview]) -> None:
        run = self.run
        match note:
            case ["chunk", worked, port, packed]:
                self._count(worked)
                assert self.side is not None
                chunk = Kept(self.side, packed["kept"]) if type(packed) is dict else unpack(packed, buffers)
                if not run.rejected:
                    run.hand_on(port, chunk)
                self._window.received += 1
                if (run.limiting and self._window.is_low()) or not run.wants(port):
                    run.notify()
            case ["room", name, granted]:
                self._granted[name] = granted
                run.notify()
            case ["progress", done, total]:
                run.request.progress[run.stage_id] = (done, total)
            case ["admitted", error, code]:
                self.answer(Refused(error, code=code) if error else None)
            case ["call", worked, number, stage_id, inputs]:
                self._count(worked)
                self._asked.append([number, stage_id, unpack(inputs, buffers)])
                run.notify()
            case ["cancel", number]:
                self._asked.append([number, None, {}])
                run.notify()
            case ["ended", worked, failure, report, times]:
                self._count(worked)
                run.busy, run.beside, run.away, run.others, run.overlap, run.held_for, run.has_stopwatch = (
                    times
                )
                if failure is not None:
                    run.fate.end_with(Failure(*failure))
                self.report, self.is_over = unpack(report, buffers), True
                self._scheduler.post(self._end)

    def _count(self, worked: float) -> None:
        """The request's clock learns of work when it is over, and takes it to have been in one piece."""
        if (seconds := worked - self._worked) > 0.0:
            self._worked, now = worked, perf_counter()
            self.run.begin(now - seconds)
            self.run.end(now)
