"""One request at one stage, as the stage sees it."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from .._errors import choices
from .._kinds import Kind
from .._runner import Step
from .abandon import Abandon
from .devices import pack, to_host
from .inputs import SeatInput
from .phase import Phase

if TYPE_CHECKING:
    from .channels import StreamChannel
    from .job import Job
    from .station import Station


class Outlet:
    """Everything that listens to one port of one seat."""

    __slots__ = ("far", "kind", "near", "sinks", "unheard")

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        #: Consumers that take a chunk as it is, and those across a stream or a device.
        self.near: list[SeatInput] = []
        self.far: list[SeatInput] = []
        self.sinks: dict[str, StreamChannel] = {}
        self.unheard = True


class Seat:
    """One request at one stage. `state` is the stage's own; it is None at first and dropped afterwards."""

    # With slots, `seat.stat = ...` is an error and not a silent second state.
    __slots__ = (
        "__weakref__", "_abandon", "_brakes", "_busy", "_changed", "_failure", "_future", "_in_call",
        "_inputs", "_job", "_lane", "_muted", "_outlets", "_phase", "_poked", "_prepared", "_sealed", "_slot",
        "_station", "_waits", "inputs", "state",
    )  # fmt: skip

    def __init__(self, job: Job, station: Station) -> None:
        self.state: Any = None
        self._inputs: dict[str, SeatInput] = {}
        #: By name. An optional input that was skipped is absent.
        self.inputs: Mapping[str, SeatInput] = MappingProxyType(self._inputs)
        self._job = job
        self._abandon = Abandon(job)
        self._station = station
        self._lane = station.lane
        self._outlets = {name: Outlet(kind) for name, kind in station.ports.items()}
        #: The sinks and consumers that can make this seat pause.
        self._brakes: list[SeatInput | StreamChannel] = []
        self._phase: str = Phase.ADMITTING
        self._slot: int | None = None
        self._prepared = False
        self._in_call = False
        #: Whether the lane's inbox holds this seat, and whether an input changed since its last step began.
        self._poked = self._changed = False
        #: Whether the lane has seen every input closed.
        self._sealed = False
        self._future: Future[Any] | None = None
        self._waits = False
        self._failure = ""
        self._muted = False
        self._busy = 0.0

    @property
    def request_id(self) -> int:
        return self._job.id

    @property
    def slot(self) -> int | None:
        """The seat's row, below `ctx.max_batch`, from `prepare` to `diagnostics`."""
        return self._slot

    @property
    def prepared(self) -> bool:
        """Whether `prepare` has succeeded."""
        return self._prepared

    @property
    def abandon(self) -> Abandon:
        return self._abandon

    def emit(self, port: str, chunk: Any) -> None:
        """Send a chunk on. It never blocks. Nobody may write to the chunk afterwards."""
        if not self._in_call:
            raise RuntimeError(
                "emit is allowed only inside the runtime's call for this seat, and not in admit"
            )
        outlet = self._outlets.get(port)
        if outlet is None:
            return self._reject(f"on the undeclared port '{port}'; {choices(port, self._outlets)}")
        try:
            chunk = outlet.kind.check(chunk)
        except (TypeError, ValueError) as error:
            return self._reject(f"a wrong value on port '{port}' of kind '{outlet.kind.name}': {error}")
        if self._muted:
            return None
        for consumer in outlet.near:
            consumer._put(chunk)
        if outlet.far:
            parcel = pack(chunk)
            for consumer in outlet.far:
                consumer._put(parcel)
        if outlet.sinks:
            self._to_sinks(outlet, chunk)
        return None

    def wants(self, port: str) -> bool:
        """Whether anyone still listens to a port."""
        if port not in self._station.ports:
            raise ValueError(f"there is no port '{port}'; {choices(port, self._station.ports)}")
        outlet = self._outlets.get(port)
        return outlet is not None and (
            any(not sink._cancelled for sink in outlet.sinks.values())
            or any(consumer._seat._phase is not Phase.FINISHED for consumer in outlet.near + outlet.far)
        )

    def fail(self, why: str) -> Step:
        """Fail this request alone: `return seat.fail("why")`."""
        if not self._failure and (self._in_call or self._phase is not Phase.FINISHED):
            self._failure = str(why) or "no reason given"
            self._job.fail(f"stage '{self._station.id}' failed: {self._failure}", self._station.id)
        return Step.FAILED

    def wait(self, future: Future[Any]) -> Step:
        """Sleep until the future is done, an input changes or the request ends: `return seat.wait(f)`."""
        if not isinstance(future, Future):
            raise TypeError(f"wait takes a concurrent.futures.Future, not {type(future).__name__}")
        self._waits = True
        if future is not self._future or future.done():
            self._future = future
            future.add_done_callback(lambda _: self._wake())
        return Step.BLOCKED

    def progress(self, done: float, total: float) -> None:
        """Say how far long work has come, for `Request.progress` and the command's progress bar."""
        self._job.progress[self._station.id] = (done, total)

    def _reject(self, what: str) -> None:
        """Not an exception, which inside `step_cohort` would fail the seat's neighbours too."""
        # Later chunks would reach the reader with a hole before them.
        self._muted = True
        self.fail(f"it emitted {what}")

    def _to_sinks(self, outlet: Outlet, chunk: Any) -> None:
        if self._lane.on_cuda and outlet.kind.travels:
            chunk = to_host(chunk)
        if outlet.unheard:
            outlet.unheard = False
            self._job.first_chunk.update(dict.fromkeys(outlet.sinks, perf_counter() - self._job.submitted))
        for sink in outlet.sinks.values():
            sink._put(chunk)

    def _wake(self) -> None:
        self._changed = True
        self._poke()

    def _poke(self) -> None:
        if not self._poked and self._job.started:
            self._poked = True
            self._lane.inbox.put(self)
