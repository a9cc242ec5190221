"""A far side: it finds a lane's runners, and checks them, downloads for them, or loads and serves them."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from .._building.pulling import pull_stages
from .._building.stages import load_stage, place_lanes
from .._downloads import artifacts
from .._errors import LoadError, describe
from .._execution.executor import Executor
from .._execution.lane import Lane
from .._functions.stage import BatchStage, FunctionStage
from .._places import Link, LinkLost
from .._plugins.registry import StageRegistry, not_installed
from .._stages.check import defines
from .._stages.interface import IStage
from .._stages.shared import SharedResources
from .._topology.routes import Graph
from .._topology.wiring import CheckedTopology, Resolved, resolve_stage
from .checking import finding_stages
from .messages import PULSE_SECONDS, Declaration, Loaded, Note, Order, core_version, receive_notes, send_notes
from .process import SocketLink
from .values import pack, unpack
from .visits import Visits

_log = logging.getLogger(__name__)
_RECORD_FIELDS = (
    "name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName", "created",
    "msecs", "process", "threadName", "stack_info",
)  # fmt: skip
_MOST_ITEMS = 10_000


def serve_lane(link: Link) -> None:
    """For a plugin's `Place`: be a lane's far side, until the near side closes it or the link is lost."""
    far = _FarSide(link)
    far.serve()
    far.say(["gone", "it has closed"])


def serve_parent(end: socket.socket) -> None:
    """A child says no last word, so that its parent waits for the interpreter's own end."""
    faulthandler.enable()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        # A supervisor may signal all of a service's processes, and the parent needs this one to finish its
        # requests. Programs that a stage starts would inherit SIG_IGN.
        usual = signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual))
    for stream in (sys.stdout, sys.stderr):
        # What a stage has printed must not be lost with its process.
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _FarSide(SocketLink(end)).serve()


class _FarSide:
    def __init__(self, link: Link) -> None:
        self._link = link
        # Re-entrant, since a finalizer may log at any point.
        self._sending = threading.RLock()
        self._limits: dict[str, object] = {}

    def say(self, *notes: Note, buffers: Sequence[memoryview] = ()) -> None:
        """On any thread. If the link is lost, the thread that receives deals with that."""
        with self._sending:
            try:  # noqa: SIM105 - this runs for every chunk
                send_notes(self._link, notes, buffers)
            except LinkLost:
                pass

    def serve(self) -> None:
        # Every version must begin in this way.
        self._answer([core_version(), sys.executable])
        with contextlib.suppress(LinkLost):
            ((_, packed),), buffers = receive_notes(self._link)
            order: Order = unpack(packed, buffers)
            with self._logging(order):
                try:
                    self._carry_out(order)
                except LinkLost:
                    raise
                except Exception as error:
                    _log.debug("a lane's far side failed", exc_info=True)
                    self.say(["failed", str(error) if isinstance(error, LoadError) else describe(error)])

    def _answer(self, value: object) -> None:
        buffers: list[memoryview] = []
        self.say(["answer", pack(value, buffers)], buffers=buffers)

    @contextlib.contextmanager
    def _logging(self, order: Order) -> Iterator[None]:
        for name, level in order.log_levels.items():
            logging.getLogger(name).setLevel(level)
        if order.logs_warnings:
            logging.captureWarnings(True)
        logging.root.addHandler(handler := _Forwarder(self))
        try:
            yield
        finally:
            logging.root.removeHandler(handler)

    def _carry_out(self, order: Order) -> None:
        artifacts.show_progress = order.shows_progress
        config, registry = order.config, StageRegistry.discover()
        token = finding_stages.set(True)
        try:
            found = {s: resolve_stage(config, s, registry, order.root) for s in config.stages}
        finally:
            finding_stages.reset(token)
        declared = {s: it.runner and Declaration.of(it.runner, it.settings) for s, it in found.items()}
        if order.task == "check":
            stages = {s: (declared[s], it.origin, it.problems) for s, it in found.items()}
            self._answer((sys.executable, not_installed(registry, config.requires), stages))
            return
        topology = _topology_of(order, found)
        if order.task == "pull":
            pull_stages(topology, topology.loaded)
            self._answer(None)
        elif changed := [s for s in found if declared[s] != order.declared[s]]:
            raise LoadError(
                f"in {sys.executable}, the runner of stage '{changed[0]}' declares other inputs, ports or "
                "config than the one that was checked; if its code has changed since, load the topology again"
            )
        else:
            self._load_and_serve(order, topology)

    def _load_and_serve(self, order: Order, topology: CheckedTopology) -> None:
        artifacts.check_artifacts(topology)
        ((name, placement),) = place_lanes(topology).items()
        executor, over = Executor(topology, static_cohorts=order.static_cohorts), threading.Event()
        admitting = ThreadPoolExecutor(8, "msr-admit")
        visits = None
        try:
            lane = executor.lanes[name] = Lane(name, placement, executor.live)
            lane.start_thread()
            shared = SharedResources()
            for stage_id in order.config.stages:
                load_stage(executor, stage_id, shared)
            loaded = {
                s: lane.call(functools.partial(_loaded, it.stage)) for s, it in executor.schedulers.items()
            }
            self._answer((loaded, executor.stated_limits))
            self._tell_state(executor, list(loaded))
            pulse = functools.partial(self._pulse, executor, over)
            threading.Thread(target=pulse, name="msr-pulse", daemon=True).start()
            visits = Visits(
                executor, order.declared, self.say, functools.partial(self._tell_state, executor), admitting
            )
            while visits.hear(*receive_notes(self._link)):
                pass
        finally:
            over.set()
            admitting.shutdown(wait=False, cancel_futures=True)
            if visits is not None:
                visits.end_all()
            executor.close()

    def _pulse(self, executor: Executor, over: threading.Event) -> None:
        while not over.wait(PULSE_SECONDS):
            self._tell_state(executor, list(executor.schedulers))

    def _tell_state(
        self, executor: Executor, stage_ids: list[str], *notes: Note, buffers: Sequence[memoryview] = ()
    ) -> None:
        """With each pulse and each run's end. It is read and sent in one piece, so that none is stale."""
        with self._sending:
            self.say(*self._state(executor, stage_ids), *notes, buffers=buffers)

    def _state(self, executor: Executor, stage_ids: list[str]) -> list[Note]:
        if executor.live.fault:
            # After a CUDA fault, only a new process can use the device.
            return [["gone", executor.live.fault.partition(" died: ")[2]]]
        notes, stages = [], {}
        for stage_id in stage_ids:
            scheduler, stated = executor.schedulers[stage_id], list(executor.stated_limits[stage_id])
            start, use = scheduler.use.oldest_start(), scheduler.use
            on_lane = 0.0 if isinstance(getattr(scheduler, "stage", None), FunctionStage) else use.on_lane
            stages[stage_id] = [start and perf_counter() - start, use.seconds(), on_lane]
            if stated != self._limits.get(stage_id):
                self._limits[stage_id] = stated
                notes.append(["limits", stage_id, pack(stated, [])])
        return [*notes, ["pulse", perf_counter(), stages]]


def _topology_of(order: Order, found: dict[str, Resolved]) -> CheckedTopology:
    """It has no wires: the near side does all the routing."""
    if problems := [f"{key}: {text}" for it in found.values() for key, text in it.problems]:
        raise LoadError(f"in {sys.executable}: {'; '.join(problems)}")
    callees = {stage_id: tuple(it.calls(stage_id).values()) for stage_id, it in found.items()}
    return CheckedTopology(
        order.config,
        order.root,
        Graph(callees, (), {}),
        {stage_id: it.runner for stage_id, it in found.items() if it.runner},
        {stage_id: it.origin for stage_id, it in found.items()},
        {stage_id: it.settings for stage_id, it in found.items()},
    )


def _loaded(stage: IStage) -> Loaded:
    cls, attributes = type(stage), {}
    properties = [name for name in dir(cls) if isinstance(getattr(cls, name, None), property)]
    for name in () if isinstance(stage, FunctionStage) else [*vars(stage), *properties]:
        # A property may not be meant for this moment.
        with contextlib.suppress(Exception):
            if not name.startswith("_") and _is_plain(value := getattr(stage, name)):
                attributes[name] = value
    return Loaded(
        may_refuse=stage.may_refuse if isinstance(stage, FunctionStage) else defines(stage, "admit"),
        is_function=isinstance(stage, FunctionStage),
        batches=isinstance(stage, BatchStage) or defines(stage, "step_cohort"),
        attributes=attributes,
    )


def _is_plain(value: Any) -> bool:
    items = value if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS else [value]
    return all(type(item) in (str, int, float, bool) for item in items)


class _Forwarder(logging.Handler):
    def __init__(self, far: _FarSide) -> None:
        super().__init__()
        self._far = far

    def handle(self, record: logging.LogRecord) -> bool:
        """Not `emit`, which has a lock: a thread that holds the link's may log."""
        # A plugin may have put the far side in the near side's process.
        if not hasattr(record, "msr_relayed"):
            try:
                fields = {name: getattr(record, name) for name in _RECORD_FIELDS} | {
                    "msg": record.getMessage()
                }
                if record.exc_info and record.exc_info[1] is not None:
                    fields["exc_text"] = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
                self._far.say(["log", fields])
            except Exception:
                self.handleError(record)
        return True
