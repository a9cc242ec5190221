"""A request's fields on their way to the stages that read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._kinds import KindRules
from .._outcomes import FinishReason
from .._seats.channels import StreamChannel
from .._seats.devices import send
from .._seats.receivers import Receiver
from .._seats.request_state import RequestState


def deliver(receivers: Sequence[Receiver], kind: KindRules, chunks: Sequence[Any], *, close: bool) -> None:
    for chunk in chunks:
        item = send(chunk) if kind.travels else chunk
        for receiver in receivers:
            receiver.put(item)
    for receiver in receivers if close else ():
        receiver.close(FinishReason.COMPLETED)


class Feed:
    """A field whose value is a channel that the application pushes to."""

    def __init__(
        self,
        key: str,
        kind: KindRules,
        channel: StreamChannel,
        receivers: Sequence[Receiver],
        request: RequestState,
        on_close: Callable[[], None],
    ) -> None:
        self.key, self.channel, self._on_close = key, channel, on_close
        self._kind, self._receivers, self._request = kind, receivers, request

    def forward(self) -> None:
        """On the pusher's thread. The channel's lock keeps several pushers' chunks in order."""
        channel, kind = self.channel, self._kind
        with channel._lock:
            if not self._request.started or self._request.ending:
                return
            try:
                chunks = [kind.check(chunk) for chunk in channel._take_all()]
            except (TypeError, ValueError) as error:
                self._request.fail(f"{self.key} takes kind '{kind.name}': {error}")
                return
            close = channel._closed_by_writer and not channel._cancelled
            deliver(self._receivers, kind, chunks, close=close)
        # Outside the channel's lock, which the job takes while it holds its own.
        if close:
            self._on_close()
