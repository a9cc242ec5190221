"""A seat's ports, and who listens to each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._errors import choices
from .._kinds import KindRules
from .._outcomes import FinishReason
from .receivers import UNLIMITED, Receiver
from .status import SeatStatus

#: What a chunk goes through on its way to another stream or device.
Carry = Callable[[Any], Any]


class Outputs:
    """Connected before the request starts, and from then on used by the seat's lane."""

    __slots__ = ("_kinds", "_limiting", "_receivers", "_status", "rejected")

    def __init__(self, kinds: Mapping[str, KindRules], status: SeatStatus) -> None:
        #: Whether the stage has emitted a chunk that its ports do not allow.
        self.rejected = False
        self._kinds, self._status = kinds, status
        self._receivers: dict[str, list[tuple[Receiver, Carry | None]]] = {port: [] for port in kinds}
        self._limiting: list[Receiver] = []

    def connect(self, port: str, receiver: Receiver, carry: Carry | None, *, may_pause: bool) -> None:
        self._receivers[port].append((receiver, carry))
        if may_pause:
            self._limiting.append(receiver)

    def emit(self, port: str, chunk: Any) -> None:
        kind = self._kinds.get(port)
        if kind is None:
            return self._reject(f"on the undeclared port '{port}'; {choices(port, self._kinds)}")
        try:
            chunk = kind.check(chunk)
        except (TypeError, ValueError) as error:
            return self._reject(f"a wrong value on port '{port}' of kind '{kind.name}': {error}")
        # After a rejected chunk, later ones would reach the reader with a hole before them.
        if not self.rejected:
            for receiver, carry in self._receivers[port]:
                receiver.put(chunk if carry is None else carry(chunk))
        return None

    def wants(self, port: str) -> bool:
        if port not in self._kinds:
            raise ValueError(f"there is no port '{port}'; {choices(port, self._kinds)}")
        return any(receiver.listens() for receiver, _ in self._receivers.get(port, ()))

    def room(self) -> int:
        """How many more chunks the seat may emit on each port before it pauses."""
        room = UNLIMITED
        for receiver in self._limiting:
            if (own := receiver.room()) < room:
                room = own
        return room

    def close(self, reason: FinishReason) -> None:
        connected = self._receivers
        self.disconnect()
        for receivers in connected.values():
            for receiver, _ in receivers:
                receiver.close(reason)

    def disconnect(self) -> None:
        self._receivers, self._limiting = {}, []

    def _reject(self, what: str) -> None:
        """Not an exception, which inside `step_cohort` would fail the seat's neighbours too."""
        self.rejected = True
        self._status.fail(f"it emitted {what}")
