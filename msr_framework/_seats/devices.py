"""A lane's device, stream and CPU threads, and carrying tensors from one lane to another."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import LoadError, describe

if TYPE_CHECKING:
    import torch

_changing_threads = threading.Lock()


def resolve_device(lane: str, name: str) -> torch.device:
    import torch

    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if problem := missing_device(lane, name, count):
        raise LoadError(problem)
    return torch.device("cuda", _index(name))


def missing_device(lane: str, name: str, count: int) -> str:
    """What is wrong, if a computer with `count` CUDA devices lacks the one of this name."""
    if _index(name) < count:
        return ""
    return f"lane '{lane}' asks for device '{name}', but torch sees {count or 'no'} CUDA devices"


def _index(name: str) -> int:
    return int(name.partition(":")[2] or 0)


class Transfer(NamedTuple):
    """A chunk on its way to another lane, with the events after which its tensors are written."""

    chunk: Any
    written: list[torch.cuda.Event]


def send(chunk: Any) -> Transfer:
    """On the producer's thread, whose current stream is the one that wrote the chunk."""
    import torch

    devices = set()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        devices.add(tensor.device)
        return tensor

    _map_tensors(chunk, note)
    return Transfer(chunk, [torch.cuda.current_stream(d).record_event() for d in devices if d.type == "cuda"])


def to_host(chunk: Any) -> Any:
    """A sink's reader has no stream that the runtime could order, so it gets CPU tensors."""
    return _map_tensors(chunk, lambda tensor: tensor.cpu())


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` itself where no tensor in it changes, so that payloads are borrowed and not copied."""
    import torch

    if isinstance(value, torch.Tensor):
        return change(value)
    if not isinstance(value, Mapping | list | tuple):
        return value
    old = list(value.values() if isinstance(value, Mapping) else value)
    new = [_map_tensors(item, change) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, Mapping):
        return dict(zip(value, new, strict=True))
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


class Placement:
    """Where a lane computes."""

    def __init__(self, device: torch.device, threads: int) -> None:
        import torch

        self.device = device
        self.threads = threads
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.on_cuda = self.stream is not None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        import torch

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            stack.callback(_set_own_threads, torch.get_num_threads())
            _set_own_threads(self.threads)
            if self.stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self.stream))
            yield

    def is_far_from(self, other: Placement) -> bool:
        """Whether tensors that pass between the two have to be sent."""
        return self is not other and (self.on_cuda or other.on_cuda)

    def received(self, chunks: list[Any]) -> list[Any]:
        return [self.receive(chunk) if type(chunk) is Transfer else chunk for chunk in chunks]

    def receive(self, transfer: Transfer) -> Any:
        """On the consumer's thread: the chunk on this lane's device, safe to use on its stream."""
        import torch

        if self.stream is None:
            for event in transfer.written:
                event.synchronize()
            return to_host(transfer.chunk)

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                reader = torch.cuda.current_stream(tensor.device)
                for event in transfer.written:
                    reader.wait_event(event)
                # Or the allocator would hand the memory back to the producer while we still read it.
                tensor.record_stream(reader)
            return tensor.to(self.device)

        return _map_tensors(transfer.chunk, fetch)

    def synchronize(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def fault(self) -> str:
        """Why the device is lost, if it is. A CUDA fault is sticky: every later call repeats it."""
        try:
            self.synchronize()
        except RuntimeError as error:
            return describe(error)
        return ""


def _set_own_threads(count: int) -> None:
    """torch also makes the count the default of threads started later, so that default is put back."""
    import torch

    # Asking first is what gives this thread a count of its own.
    if torch.get_num_threads() == count:
        return
    with _changing_threads, ThreadPoolExecutor(1) as fresh_thread:
        try:
            default = fresh_thread.submit(torch.get_num_threads).result()
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            return
        torch.set_num_threads(count)
        fresh_thread.submit(torch.set_num_threads, default).result()
