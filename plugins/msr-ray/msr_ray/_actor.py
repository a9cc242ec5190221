"""A lane's actor, and the link to it.

Each way has one call under way at a time, which carries all that has queued since the last. That keeps
messages in order, and a burst of small ones pays for one trip.
"""

import contextlib
import logging
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from queue import SimpleQueue
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import In, NodeLabelSchedulingStrategy

import msr_framework as msr

_log = logging.getLogger(__name__)

#: Ray moves an array through its object store as it is, and would copy any other buffer into a pickle.
_Message = tuple[bytes, list[np.ndarray]]
#: A call takes no further message once it has this much, so that a backlog need not fit the store at once.
_CALL_BYTES = 32 << 20


class _Outbox:
    def __init__(self) -> None:
        self._queue: SimpleQueue[_Message | None] = SimpleQueue()

    def put(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        self._queue.put((head, [np.frombuffer(buffer, np.uint8) for buffer in buffers]))

    def end(self) -> None:
        self._queue.put(None)

    def take(self) -> list[_Message]:
        """Waits for a message, and gives what has queued. Once the end is reached, that is nothing."""
        batch, size = [], 0
        while (message := self._queue.get()) is not None:
            batch.append(message)
            size += len(message[0]) + sum(array.size for array in message[1])
            if self._queue.empty() or size >= _CALL_BYTES:
                return batch
        self.end()
        return batch


def _unpacked(message: _Message) -> tuple[bytes, list[memoryview]]:
    return message[0], [array.data for array in message[1]]


class Lane:
    """The actor, which is also the link's far end. Ray shows the class's name in its logs and listings."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._outbox = _Outbox()
        threading.Thread(target=self._serve, name="msr-far-side", daemon=True).start()

    def _serve(self) -> None:
        try:
            msr.serve_lane(self)
        finally:
            self.close()

    def deliver(self, batch: list[_Message]) -> None:
        for message in batch:
            self._inbox.put(message)

    def collect(self) -> list[_Message]:
        return self._outbox.take()

    def send(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        self._outbox.put(head, buffers)

    def receive(self) -> tuple[bytes, Sequence[memoryview]]:
        return _unpacked(self._inbox.get())

    def close(self) -> None:
        self._outbox.end()


_Remote = ray.remote(Lane)
#: A thread for `deliver` and one for `collect`. After a death the core asks for a new actor, with a back-off.
#: It reserves a little memory, since Ray places an actor that asks for nothing at random.
_OPTIONS: dict[str, Any] = {"max_concurrency": 2, "max_restarts": 0, "memory": 1 << 20}
#: Each actor that lives or is starting, to its lane and the node that it was meant for.
_meant: dict[Future[str], tuple[str, str]] = {}
_choosing = threading.Lock()


class _NearEnd:
    def __init__(self, lane: str, actor: Any, lost: Future[str]) -> None:
        self._lane, self._actor = lane, actor
        self._outbox = _Outbox()
        self._arrived: deque[_Message] = deque()
        #: Its result is the cause. Every wait is also for this, since a node that is cut off answers nothing.
        self._lost = lost
        self._losing = threading.Lock()
        self._coming = self._call("collect")
        threading.Thread(target=self._deliver, name=f"msr-ray-{lane}", daemon=True).start()

    def send(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        if not self._lost.done():
            self._outbox.put(head, buffers)

    def receive(self) -> tuple[bytes, Sequence[memoryview]]:
        if not self._arrived:
            self._arrived += self._result(self._coming)
            if not self._arrived:
                self._lose("its Ray actor stopped serving")
                raise msr.LinkLost(self._lost.result())
            self._coming = self._call("collect")
        return _unpacked(self._arrived.popleft())

    def close(self) -> None:
        self._lose("it was closed")
        if ray.is_initialized():
            ray.kill(self._actor)

    def _deliver(self) -> None:
        with contextlib.suppress(msr.LinkLost):
            while batch := self._outbox.take():
                self._result(self._call("deliver", batch))

    def _call(self, method: str, *arguments: Any) -> Future[Any]:
        # After `ray.shutdown`, a call would start a new Ray, with Ray's own defaults.
        if not ray.is_initialized():
            self._lose("Ray was shut down")
        if self._lost.done():
            return self._lost
        call: Future[Any] = Future()
        try:
            call = getattr(self._actor, method).remote(*arguments).future()
        except Exception as error:  # A full object store, for one.
            call.set_exception(error)
        return call

    def _result(self, call: Future[Any]) -> Any:
        wait([call, self._lost], return_when=FIRST_COMPLETED)
        if not self._lost.done() and (error := call.exception()):
            self._lose(_cause(self._lane, error))
        if self._lost.done():
            raise msr.LinkLost(self._lost.result())
        return call.result()

    def _lose(self, cause: str) -> None:
        with self._losing:
            if not self._lost.done():
                self._lost.set_result(cause)
        self._outbox.end()


def _cause(lane: str, error: BaseException) -> str:
    """Ray's own words go only to the log. They hold addresses, which are not for the server's clients."""
    _log.warning("Ray says of lane '%s': %s", lane, error)
    died = isinstance(error, ray.exceptions.RayActorError)
    return "its Ray actor died" if died else f"Ray failed with {type(error).__name__}"


def _strategy(lane: str, asked: Mapping[str, float], lost: Future[str]) -> Any:
    """The node with fewest of the lane's actors, if it has room. Ray's SPREAD knows no lanes."""
    fitting = [
        node["NodeID"]
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and all(node["Resources"].get(name, 0) >= amount for name, amount in asked.items())
    ]
    if not fitting:
        return "SPREAD"
    with _choosing:
        for gone in [it for it in _meant if it.done()]:
            del _meant[gone]
        own, any_lanes = Counter(_meant.values()), Counter(node for _, node in _meant.values())
        chosen = min(fitting, key=lambda node: (own[lane, node], any_lanes[node]))
        _meant[lost] = lane, chosen
    return NodeLabelSchedulingStrategy({}, soft={"ray.io/node-id": In(chosen)})  # type: ignore[no-untyped-call]


def start_actor(lane: str, asked: Mapping[str, float], patience: float) -> msr.Link:
    """`asked` are Ray's resources. Raises `TimeoutError` if it is not placed within that many seconds."""
    others, lost = dict(asked), Future[str]()
    options = {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU"), "resources": others}
    try:
        strategy = _strategy(lane, asked, lost)
        return _NearEnd(lane, _placed(lane, options | {"scheduling_strategy": strategy}, patience), lost)
    except BaseException:
        lost.cancel()
        raise


def _placed(lane: str, options: Mapping[str, Any], patience: float) -> Any:
    try:
        actor: Any = _Remote.options(**_OPTIONS, **options).remote()
    except ValueError as error:
        raise msr.LoadError(f"Ray refuses lanes.{lane}.ray: {error}") from error
    try:
        actor.deliver.remote([]).future().result(patience)
    except BaseException as error:
        ray.kill(actor)
        if isinstance(error, ray.exceptions.RayError):
            raise msr.LoadError(f"{_cause(lane, error)} as it started; the log has Ray's words") from error
        raise
    return actor
