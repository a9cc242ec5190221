"""The executor's record of one run: its phase, how it is woken, its input queues and its ports."""

from __future__ import annotations

import itertools
import logging
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Final, Protocol

from .._errors import Refused, choices
from .._kinds import Input, KindRules, Port
from .._outcomes import FinishReason
from .devices import Placement, send
from .request import Failure, Fate, RequestState
from .timings import Timed

_log = logging.getLogger(__name__)
_numbers = itertools.count(1)

#: A producer pauses for a busy consumer that has this many unread chunks.
BACKLOG = 64
UNLIMITED = sys.maxsize
#: What a chunk goes through on its way to another stream or device.
Carry = Callable[[Any], Any]


class Phase:
    """Plain constants: looking up an enum's member costs as much as a call, and steps look up many."""

    ADMITTING: Final = "admitting"
    #: Its inputs do not let it prepare yet.
    EARLY: Final = "early"
    #: It was called, and its request already has as many called runs here as there are slots.
    BEHIND: Final = "behind"
    #: It waits for a slot.
    QUEUED: Final = "queued"
    READY: Final = "ready"
    #: It could step, but a sink or a consumer is full.
    PAUSED: Final = "paused"
    #: It returned BLOCKED.
    ASLEEP: Final = "asleep"
    #: It returned `seat.wait()`.
    WAITING: Final = "waiting"
    FINISHED: Final = "finished"

    #: A consumer in one of these can make its producer pause. Pausing for any other could deadlock.
    BUSY: Final = (READY, PAUSED, WAITING)
    #: It is not its own stage that keeps it from going on.
    IDLE: Final = (EARLY, PAUSED, ASLEEP)


class Receiver(Protocol):
    """Where a port's chunks go."""

    def put(self, chunk: Any) -> None: ...

    def close(self, reason: FinishReason) -> None:
        """`SKIPPED` means that no source of it runs."""

    def listens(self) -> bool: ...

    def room(self) -> int:
        """How many more chunks it takes before its producer pauses."""


class Use(Protocol):
    """What a run needs of its stage's `StageUse`."""

    def shift(self, runs: Sequence[Run], now: float, change: int) -> None: ...


class Host(Protocol):
    """What a run needs of the scheduler that steps it."""

    id: str
    inputs: Mapping[str, Input]
    one_of: tuple[str, ...]
    ports: Mapping[str, Port]
    port_kinds: Mapping[str, KindRules]
    placement: Placement
    #: The stages that its config lets it call.
    callees: Collection[str]

    @property
    def use(self) -> Use: ...

    def post(self, message: Callable[[], object], /) -> None:
        """Have the lane call it between steps."""

    def on_its_lane(self) -> bool: ...

    def admit(self, run: Run) -> None: ...

    def review(self, run: Run) -> None: ...

    def forget(self, run: Run) -> None:
        """It may have been admitted, and its request is over without it."""


class Owner(Protocol):
    """What a run needs of its request's job."""

    state: RequestState
    holding_back: list[InputQueue]

    def host_of(self, stage_id: str) -> Host: ...

    def start_called(self, run: Run, caller: Run) -> None: ...

    def run_ended(self, run: Run, report: Mapping[str, Any] | None) -> None: ...


class Run(Timed):
    """One use of a stage for a request. The route makes one for each stage, and a run may call for more.

    Only its scheduler changes `phase` and `slot`. Any other thread records a fact and calls `notify`.
    """

    __slots__ = (
        "_away_since", "_future", "_posted", "_receivers", "call_failure", "called", "calls", "catches",
        "changed", "expected", "failure", "fate", "feeds", "held", "host",
        "inputs", "inputs_closed", "item", "job", "limiting", "number", "on_abandon", "on_end", "phase",
        "prepared", "queues", "rejected", "request", "seat", "skipped", "slot", "stage_id",
    )  # fmt: skip

    def __init__(
        self, job: Owner, host: Host, stage_id: str, caller: Run | None = None, item: int | None = None
    ) -> None:
        super().__init__(job.state.clock)
        self.number = next(_numbers)
        self.job, self.request, self.host = job, job.state, host
        #: Its place in the topology, which with `uses` is not its host's id.
        self.stage_id = stage_id
        #: Whether another run started it, and if that is an `each`, for which item.
        self.called, self.item = caller is not None, item
        self.fate: Fate = job.state if caller is None else Fate(caller.fate, item)
        #: The kinds of the request's terminals that its output may lead to.
        self.feeds: tuple[str, ...] = () if caller is None else caller.feeds
        #: The runs that it has started, until they end.
        self.calls: set[Run] = set()
        #: The first failure among them, and whether any was raised in its code, to be caught there.
        self.call_failure: Failure | None = None
        self.catches = False
        self.phase: str = Phase.ADMITTING
        self.slot: int | None = None
        #: The stage's handle and its view of `queues`, from `admit` to the end.
        self.seat: Any = None
        self.inputs: dict[str, Any] = {}
        self.queues: dict[str, InputQueue] = {}
        #: A condition keeps it from a slot, or has decided against it.
        self.held = self.skipped = False
        self.prepared = False
        #: Whether the lane has seen every input closed.
        self.inputs_closed = False
        #: Whether something that the stage may care about has happened since its last step began.
        self.changed = False
        #: Whether the last step said that a wake will come.
        self.expected = False
        self.failure = ""
        #: Whether the stage has emitted a chunk that its ports do not allow.
        self.rejected = False
        self._away_since = 0.0
        self.on_abandon: list[Callable[[], object]] = []
        #: Tells the caller, with the run's diagnostics.
        self.on_end: Callable[[Mapping[str, Any] | None], None] | None = None
        self._receivers: dict[str, list[tuple[Receiver, Carry | None]]] = {port: [] for port in host.ports}
        #: The receivers that can make it pause.
        self.limiting: list[Receiver] = []
        # Nothing is posted before its start, which brings the first review.
        self._posted = True
        self._future: Future[Any] | None = None

    # Waking

    def notify(self) -> None:
        """Have it reviewed. One that sleeps goes on sleeping."""
        if not self._posted:
            self._posted = True
            self.host.post(self.review)

    def wake(self) -> None:
        """Have it stepped again."""
        self.changed = True
        if not self._posted:  # as `notify`, without a further call for every chunk
            self._posted = True
            self.host.post(self.review)

    def expect(self, future: Future[Any] | None) -> None:
        self.expected = True
        if future is not None and (future is not self._future or future.done()):
            self._future = future
            future.add_done_callback(lambda _: self.come_back())

    def go_away(self) -> None:
        """On the lane. A stage that waits for no input and no callee is at work somewhere else."""
        if not self.has_stopwatch and not self.calls:
            self.host.use.shift([self], now := perf_counter(), 1)
            self._away_since = now

    def come_back(self) -> None:
        """That work has news. It ends now, and not when a lane that may be busy next looks."""
        self._end_absence()
        self.wake()

    def stop_waiting(self) -> None:
        """On the lane, after a pause or a wait."""
        if self.paused_at:
            self.held_for += perf_counter() - self.paused_at
            self.paused_at = 0.0
        elif self._away_since:
            self._end_absence()

    def _end_absence(self) -> None:
        since, self._away_since = self._away_since, 0.0
        if since:
            self.host.use.shift([self], now := perf_counter(), -1)
            self.away += now - since

    def is_idle(self) -> bool:
        """Whether it can go on only after another run, or the application, has."""
        return not self._posted and (
            self.phase in Phase.IDLE or (self.phase is Phase.WAITING and bool(self.calls))
        )

    def review(self) -> None:
        """On the lane."""
        self._posted = False
        self.host.review(self)

    # Inputs

    def add_input(self, name: str, kind: KindRules, streaming: bool, producers: Sequence[Run]) -> InputQueue:
        queue = self.queues[name] = InputQueue(self, kind, producers, streaming)
        return queue

    def all_inputs_closed(self) -> bool:
        for queue in self.queues.values():  # noqa: SIM110 - this runs for every chunk, and all() is slower
            if not queue.closed:
                return False
        return True

    def can_prepare(self) -> bool:
        if self.held:
            return False
        queues = [queue for queue in self.queues.values() if not queue.missing]
        begun = [queue.closed or bool(queue.chunks) for queue in queues if queue.streaming]
        return all(queue.closed for queue in queues if not queue.streaming) and (any(begun) or not begun)

    # Ports

    def connect(self, port: str, receiver: Receiver, carry: Carry | None, *, may_pause: bool) -> None:
        self._receivers[port].append((receiver, carry))
        if may_pause:
            self.limiting.append(receiver)

    def emit(self, port: str, chunk: Any) -> None:
        try:
            kind = self.host.port_kinds[port]
        except KeyError:
            return self._reject(f"on the undeclared port '{port}'; {choices(port, self.host.ports)}")
        try:
            chunk = kind.check(chunk)
        except (TypeError, ValueError) as error:
            return self._reject(f"a wrong value on port '{port}' of kind '{kind.name}': {error}")
        # After a rejected chunk, later ones would reach the reader with a hole before them.
        if not self.rejected:
            for receiver, carry in self._receivers[port]:
                receiver.put(chunk if carry is None else carry(chunk))
        return None

    def hand_on(self, port: str, chunk: Any) -> None:
        """As `emit`, for a chunk that another process has checked."""
        for receiver, carry in self._receivers[port]:
            receiver.put(chunk if carry is None else carry(chunk))

    def wants(self, port: str) -> bool:
        if port not in self.host.ports:
            raise ValueError(f"there is no port '{port}'; {choices(port, self.host.ports)}")
        return any(receiver.listens() for receiver, _ in self._receivers.get(port, ()))

    def room(self) -> int:
        """How many more chunks it may emit on each port before it pauses."""
        room = UNLIMITED
        for receiver in self.limiting:
            if (own := receiver.room()) < room:
                room = own
        return room

    def close_ports(self, reason: FinishReason | None) -> None:
        """With None, the receivers are only let go."""
        connected, self._receivers, self.limiting = self._receivers, {}, []
        if reason is not None:
            for receivers in connected.values():
                for receiver, _ in receivers:
                    receiver.close(reason)

    def _reject(self, what: str) -> None:
        """Not an exception, which inside `step_cohort` would fail its neighbours too."""
        self.rejected = True
        self.fail(f"it emitted {what}")

    # Ending

    def fail(self, why: str, call: str = "") -> None:
        if self.failure or (self.phase is Phase.FINISHED and not self.in_call):
            return
        self.failure = why
        # In `admit` it is a refusal, and the run has not begun.
        if self.phase is not Phase.ADMITTING:
            self.fate.fail(failure_message(self.stage_id, why, call), self.stage_id)

    def refuse(self, why: str, code: str | None) -> None:
        if self.phase is Phase.ADMITTING:
            raise Refused(why, code=code)
        if not self.failure and (self.phase is not Phase.FINISHED or self.in_call):
            self.failure = why
            self.fate.refuse(refusal_by(self.stage_id, why, code), self.stage_id)

    def cancelled(self) -> None:
        """On whichever thread has ended its fate."""
        if self.request.started:
            # Even if a review seems to be posted: a Ctrl-C may have struck between the flag and the post.
            self.host.post(self.review)
        self.cancel_calls()
        self.tell_of_abandon()

    def cancel_calls(self) -> None:
        for run in list(self.calls):
            run.fate.cancel()

    def tell_caller(self, report: Mapping[str, Any] | None) -> None:
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            self.fate.end()
            on_end(report)

    def tell_of_abandon(self) -> None:
        """Each callback runs at most once, whichever threads race to run them."""
        while True:
            try:
                callback = self.on_abandon.pop(0)
            except IndexError:
                return
            try:
                callback()
            except Exception:
                _log.exception("an abandon.on_request callback raised")

    def free(self) -> None:
        """Let go of what the seat holds. A function that is stuck may keep the run for any time."""
        if self.seat is not None:
            self.seat.state = None
        queues, self.queues, self.seat, self._future = self.queues, {}, None, None
        for queue in queues.values():
            queue.discard()
        self.inputs.clear()


class InputQueue:
    """The chunks that wait on one input of one run. Its producer puts, and that run's lane takes."""

    __slots__ = ("_backlog", "_producers", "chunks", "closed", "consumer", "kind", "missing", "streaming")

    def __init__(self, consumer: Run, kind: KindRules, producers: Sequence[Run], streaming: bool) -> None:
        self.consumer, self.kind, self.streaming = consumer, kind, streaming
        self.chunks: deque[Any] = deque()
        self.closed = False
        #: Whether all its sources were skipped.
        self.missing = False
        self._producers, self._backlog = producers, BACKLOG

    def put(self, chunk: Any) -> None:
        consumer = self.consumer
        if consumer.phase is not Phase.FINISHED:
            self.chunks.append(chunk)
            if self.streaming:
                consumer.wake()

    def close(self, reason: FinishReason) -> None:
        # Only a producer that completed gives its consumer a clean end.
        if reason is FinishReason.COMPLETED:
            self.closed = True
            self.consumer.wake()
        elif reason is FinishReason.SKIPPED:
            self.missing = self.closed = True

    def listens(self) -> bool:
        return self.consumer.phase is not Phase.FINISHED

    def room(self) -> int:
        if self.streaming and self.consumer.phase in Phase.BUSY:
            return self._backlog - len(self.chunks)
        return UNLIMITED

    def take(self) -> list[Any]:
        chunks = self.chunks
        # Most often there is one, and then a loop would cost more than all the rest.
        taken = [chunks.popleft()] if len(chunks) == 1 else [chunks.popleft() for _ in range(len(chunks))]
        if self.closed:
            # The input has now ended, which a stage that looked before it read has yet to see.
            self.consumer.changed = True
        self.resume_producer()
        return taken

    def resume_producer(self) -> None:
        for producer in self._producers:
            if producer.phase is Phase.PAUSED:
                producer.notify()

    def stop_holding_back(self) -> None:
        self._backlog = UNLIMITED
        self.resume_producer()

    def discard(self) -> None:
        self.resume_producer()
        self.chunks.clear()


def deliver(receivers: Sequence[Receiver], kind: KindRules, chunks: Sequence[Any], *, close: bool) -> None:
    """Values that come from no port: a request's field, a constant or a call's input."""
    for chunk in chunks:
        item = send(chunk) if kind.travels else chunk
        for receiver in receivers:
            receiver.put(item)
    for receiver in receivers if close else ():
        receiver.close(FinishReason.COMPLETED)


def count_once(runs: Sequence[Run], seconds: float) -> None:
    """A call that they shared counts once for a request's stage, however many of its runs were in it."""
    counted = set()
    for run in runs:
        if (account := (run.request, run.stage_id)) in counted:
            run.overlap += seconds
        counted.add(account)


def refusal_by(stage_id: str, why: str, code: str | None = None) -> Refused:
    return Refused(f"stage '{stage_id}' refused the request: {why}", code=code)


def failure_message(stage_id: str, why: str, call: str) -> str:
    return f"stage '{stage_id}' failed{call and f' in {call}'}: {why}"
