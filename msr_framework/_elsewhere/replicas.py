"""A moved lane's far sides: starting them, hearing them, ending one that is stuck, and starting it again."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from time import monotonic, perf_counter
from typing import Any, Protocol

from .._errors import LoadError, describe
from .._execution.executor import Executor
from .._places import LaneStatus, LinkLost
from .._reports import Limits
from .._seats.stopwatch import StageUse
from .contact import Contact, order_for, relay_log
from .messages import PULSE_SECONDS, Declaration, Loaded, Note, Order, receive_notes, send_notes
from .values import unpack

_log = logging.getLogger(__name__)

#: The pause before a restart doubles from the first to the longest, until a far side has lasted.
FIRST_PAUSE, LONGEST_PAUSE, LASTED_SECONDS = 0.1, 30.0, 60.0
#: After this long without a word, a far side is taken to be in one call, as when a stage holds the GIL.
SILENT_SECONDS = 1.0
#: The same, after a question that someone's `submit` waits for. That may be on a server's event loop.
ANSWER_SECONDS = 0.1
#: A far side that starts again is not stuck until it has taken this many times as long as at first.
_LOADS = 5
#: How long its stages may take to close.
_CLOSE_SECONDS = 5.0


class Traveller(Protocol):
    """A run that a far side knows of."""

    def hear(self, note: Note, buffers: Sequence[memoryview]) -> None:
        """On the replica's thread."""

    def lose_side(self) -> None:
        """On the lane."""

    def stop_waiting(self) -> None:
        """On the lane, while its far side is silent."""


class Seating(Protocol):
    def count_slots(self) -> None:
        """On the lane, after a far side has come or gone, or has failed to come back."""


class Side:
    """One far side, while it lives. Only the lane writes to it, and only its replica's thread reads."""

    def __init__(self, lane: MovedLane, index: int, contact: Contact) -> None:
        self.lane, self.index, self._link = lane, index, contact.link
        self.travellers: dict[int, Traveller] = {}
        #: How many runs it has of each request, and how many slots of each stage they hold.
        self.requests, self.seated = Counter[int](), Counter[str]()
        #: What the lane sends at its next turn.
        self.notes: list[Note] = []
        self.buffers: list[memoryview] = []
        #: The errors of `reset`, each empty if there was none.
        self.resets: list[Future[str]] = []
        self.cause = ""
        self.heard = perf_counter()
        #: When it was first asked to admit a run since then, or 0.
        self.asked = 0.0
        #: The watch's ticks since then. Unlike a time, they do not grow while this process stands still.
        self.missed = 0
        #: Stage id to the age of its oldest call, and to its seconds in use and on the lane.
        self.ages: dict[str, float | None] = {}
        self._used: dict[str, tuple[float, float]] = {}
        #: What turns its clock into ours.
        self._offset = math.inf

    @property
    def error(self) -> str:
        return f"lane '{self.lane.name}' was lost: {self.cause}"

    def is_silent(self) -> bool:
        now, asked = perf_counter(), self.asked
        return now - self.heard > SILENT_SECONDS or 0.0 < asked < now - ANSWER_SECONDS

    def flush(self) -> None:
        notes, buffers, self.notes, self.buffers = self.notes, self.buffers, [], []
        try:
            send_notes(self._link, notes, buffers)
        except LinkLost:
            pass
        except Exception as error:
            self.end(f"its link failed: {describe(error)}")

    def stop_waiting(self) -> None:
        for traveller in list(self.travellers.values()):
            traveller.stop_waiting()

    def end(self, cause: str) -> None:
        self.cause = self.cause or cause
        self._link.close()

    def listen(self) -> None:
        """Until it is gone."""
        try:
            while True:
                self._hear(*receive_notes(self._link))
        except LinkLost as error:
            self.end(str(error))
        except Exception as error:
            _log.exception("the link of lane '%s' failed", self.lane.name)
            self.end(f"its link failed: {describe(error)}")

    def _hear(self, notes: list[Note], buffers: Sequence[memoryview]) -> None:
        self.heard, self.asked, self.missed = perf_counter(), 0.0, 0
        for note in notes:
            if note[0] != "run":
                self._hear_of_the_lane(note)
            elif (traveller := self.travellers.get(note[1])) is not None:
                traveller.hear(note[2:], buffers)

    def _hear_of_the_lane(self, note: Note) -> None:
        match note:
            case ["pulse", now, stages]:
                self._offset = min(self._offset, self.heard - now)
                for stage_id, (age, seconds, on_lane) in stages.items():
                    earlier, self._used[stage_id] = self._used.get(stage_id, (0.0, 0.0)), (seconds, on_lane)
                    self.lane.uses[stage_id].add(seconds - earlier[0], on_lane - earlier[1])
                    self.ages[stage_id] = age
            case ["limits", stage_id, limits]:
                self.lane.limits[stage_id][:] = unpack(limits, ())
            case ["trace", host, row, stage_id, call, requests, start, end]:
                if (trace := self.lane.uses[host].trace) is not None:
                    row += f" (replica {self.index + 1})" * (self.lane.count > 1)
                    trace(row, stage_id, call, requests, start + self._offset, end + self._offset)
            case ["log", fields]:
                relay_log(fields)
            case ["reset", error]:
                self.resets.pop(0).set_result(error)
            case ["gone", cause]:
                raise LinkLost(cause)


class MovedUse(StageUse):
    """What the far sides have told. With several, it is their mean."""

    def __init__(self, stage_id: str, lane: MovedLane) -> None:
        super().__init__(stage_id)
        self._lane = lane

    def add(self, seconds: float, on_lane: float) -> None:
        self._reported += seconds / self._lane.count
        self.on_lane += on_lane / self._lane.count

    def seconds(self) -> float:
        return self._reported

    def oldest_start(self) -> float | None:
        starts = [
            side.heard - (age or 0.0)
            for side in self._lane.up
            if (age := side.ages.get(self.stage_id)) is not None
            or (side.seated[self.stage_id] and side.is_silent())
        ]
        return min(starts, default=None)


class MovedLane:
    """It has a thread for each replica, and takes turns on the near lane to send what has gathered."""

    def __init__(self, executor: Executor, name: str) -> None:
        topology = executor.topology
        self.name, self.lane, self._executor = name, executor.lanes[name], executor
        self._place = topology.places[name]
        self.count = self._place.replica_count()
        self.uses = {stage_id: MovedUse(stage_id, self) for stage_id in topology.loaded_on(name)}
        self.limits: dict[str, list[Limits]] = {stage_id: [] for stage_id in self.uses}
        self.schedulers: list[Seating] = []
        #: The far sides that take runs. The lane replaces the list, so any thread may read it.
        self.up: list[Side] = []
        #: Why no run can wait for it: no far side is up, and one has failed to come back.
        self.refusal = ""
        self._errors: dict[int, str] = {}
        self._restarts = 0
        self._order = self._load_order()
        self._closing = threading.Event()
        #: Each replica's far side, even while that loads.
        self._contacts: dict[int, Contact] = {}
        #: When those that are being loaded again began that, and how long the first load took.
        self._loading: dict[int, float] = {}
        self._load_seconds = 0.0
        self._loads: list[Future[dict[str, Loaded]]] = [Future() for _ in range(self.count)]
        work: list[Any] = [self._watch, *(functools.partial(self._keep, i) for i in range(self.count))]
        self._threads = [threading.Thread(target=it, name=f"msr-link-{name}", daemon=True) for it in work]
        executor.moved[name] = self
        self.lane.add(self)
        for thread in self._threads:
            thread.start()

    def _load_order(self) -> Order:
        topology, own = self._executor.topology, list(self.uses)
        config, lane = topology.config, topology.config.lanes[self.name]
        known = [*own, *(callee for stage_id in own for callee in topology.graph.callees[stage_id])]
        declared = {
            s: Declaration.of(topology.runners[s], topology.settings.get(s) if s in own else None)
            for s in known
        }
        return order_for(
            "load",
            config,
            topology.root,
            own,
            found_at=topology.found_at,
            # On this machine it shares the cores with the other lanes.
            threads=lane.threads if lane.tables else self.lane.placement.threads,
            declared=declared,
            static_cohorts=self._executor.live.static_cohorts,
        )

    def wait_until_loaded(self) -> dict[str, Loaded]:
        try:
            return [load.result() for load in self._loads][-1]
        except LoadError as error:
            raise LoadError(f"lane '{self.name}' did not load: {error}") from error

    def status(self) -> LaneStatus:
        up, errors = len(self.up), list(self._errors.values())
        error = "; ".join(dict.fromkeys(errors)) if up < self.count else ""
        return LaneStatus(replicas=self.count, up=up, restarts=self._restarts, error=error)

    # On each replica's thread

    def _keep(self, index: int) -> None:
        pause, post, first = FIRST_PAUSE, self.lane.inbox.put, self._loads[index]
        while True:
            try:
                side, loaded = self._start(index)
            except Exception as error:
                if not first.done():
                    first.set_exception(error)
                    return
                cause = f"lane '{self.name}' could not be started again: {error}"
                post(functools.partial(self._stayed_down, index, cause))
            else:
                post(functools.partial(self._came, side, again=first.done()))
                if not first.done():
                    first.set_result(loaded)
                began = monotonic()
                side.listen()
                post(functools.partial(self._went, side))
                cause, pause = side.error, FIRST_PAUSE if monotonic() - began > LASTED_SECONDS else pause
            if not self._closing.is_set():
                _log.error("%s; starting it again in %g s", cause, pause)
            if self._closing.wait(pause):
                return
            pause = min(2 * pause, LONGEST_PAUSE)

    def _start(self, index: int) -> tuple[Side, dict[str, Loaded]]:
        contact = self._contacts[index] = Contact.open(self._place, self.name)
        began, again = monotonic(), self._loads[index].done()
        try:
            if self._closing.is_set():
                raise LoadError("the runtime is closed")
            if again:
                self._loading[index] = began
            loaded, limits = contact.ask(self._order)
        except BaseException:
            contact.close()
            raise
        finally:
            self._loading.pop(index, None)
        if not again:
            self._load_seconds = max(self._load_seconds, monotonic() - began)
        for stage_id, stated in limits.items():
            self.limits[stage_id][:] = stated
        return Side(self, index, contact), loaded

    def _watch(self) -> None:
        while not self._closing.wait(PULSE_SECONDS):
            limit = self._executor.stuck_after or math.inf
            for index, began in list(self._loading.items()):
                # Nothing tells a hang from a slow load, but the first load has shown what is usual.
                if monotonic() - began > (longest := max(limit, _LOADS * self._load_seconds)):
                    self._contacts[index].close(f"it was ended, since it had not loaded in {longest:.0f} s")
            for side in self.up:
                side.missed += 1
                if side.missed * PULSE_SECONDS > SILENT_SECONDS:
                    self.lane.inbox.put(side.stop_waiting)
                silence = (side.missed - 2) * PULSE_SECONDS
                stuck = [f"'{s}'" for s, age in list(side.ages.items()) if (age or 0.0) > limit]
                if stuck:
                    side.end(
                        f"it was ended, since stage {stuck[0]} had been in one call for over {limit:g} s"
                    )
                elif silence > limit:
                    side.end(f"it was ended, since it had not answered for over {limit:g} s")

    # On the lane

    def _came(self, side: Side, *, again: bool) -> None:
        self._restarts += again
        self.up, self.refusal = [*self.up, side], ""
        self._errors.pop(side.index, None)
        self._count_slots()

    def _went(self, side: Side) -> None:
        self._errors[side.index] = side.error
        self.up = [other for other in self.up if other is not side]
        side.notes, side.buffers = [], []
        for traveller in list(side.travellers.values()):
            traveller.lose_side()
        self._count_slots()

    def _stayed_down(self, index: int, cause: str) -> None:
        self._errors[index] = cause
        self.refusal = "" if self.up else cause
        self._count_slots()

    def _count_slots(self) -> None:
        for scheduler in self.schedulers:
            scheduler.count_slots()

    def has_work(self) -> bool:
        for side in self.up:  # noqa: SIM110 - this runs several times for every chunk
            if side.notes:
                return True
        return False

    def rests_until(self) -> float:
        return 0.0

    def turn(self) -> None:
        for side in self.up:
            if side.notes:
                side.flush()

    def close(self) -> None:
        """Far sides get time to close their stages. One that is still loading does not."""
        self._closing.set()
        deadline = monotonic() + _CLOSE_SECONDS
        for side in self.up:
            side.notes.append(["close"])
            side.flush()
        for side in self.up:
            self._threads[1 + side.index].join(max(0.0, deadline - monotonic()))
        self.end()

    def end(self) -> None:
        self._closing.set()
        for side in self.up:
            side.cause = side.cause or "the runtime is closed"
        for contact in list(self._contacts.values()):
            contact.close()
        deadline = monotonic() + 1.0
        for thread in self._threads:
            # A thread cannot wait for itself, as it would if a log's handler closed the runtime.
            with contextlib.suppress(RuntimeError):
                thread.join(max(0.0, deadline - monotonic()))
