"""The channels that a caller attaches to a request."""

from __future__ import annotations

from typing import Any

from .._errors import Refused, choices
from .._seats.channels import StreamChannel
from .._topology.config import MultiStageConfig
from .._topology.shape import as_tuple


class Sinks:
    """Channels by terminal name, also readable as attributes. None means not attached."""

    def __init__(self, /, **channels: StreamChannel | None) -> None:
        for name, channel in channels.items():
            if channel is not None and not isinstance(channel, StreamChannel):
                raise TypeError(f"sink '{name}' must be a StreamChannel or None, not {channel!r}")
        self.__dict__.update(channels)

    def __getattr__(self, name: str) -> Any:
        if name in ("text", "audio", "video"):
            return None
        raise AttributeError(f"there is no sink named '{name}'")

    def __repr__(self) -> str:
        return f"Sinks({', '.join(attached(self))})"

    def attached_terminals(self, config: MultiStageConfig) -> list[str]:
        """The `stage:port` ids of the terminals that have a channel."""
        channels = attached(self)
        return [
            s for name, sources in config.terminals.items() if name in channels for s in as_tuple(sources)
        ]


def attached(sinks: Sinks) -> dict[str, StreamChannel]:
    return {name: channel for name, channel in vars(sinks).items() if channel is not None}


def checked_sinks(sinks: Sinks, terminals: dict[str, str]) -> dict[str, StreamChannel]:
    if not isinstance(sinks, Sinks):
        raise Refused(f"sinks must be an msr.Sinks, not {type(sinks).__name__}")
    channels = attached(sinks)
    if not channels:
        raise Refused(f"no sink is attached; this topology's terminals are {', '.join(terminals)}")
    for name, channel in channels.items():
        if name not in terminals:
            raise Refused(f"sink '{name}' has no terminal in this topology; {choices(name, terminals)}")
        if channel._kind not in (None, terminals[name]):
            raise Refused(f"terminal '{name}' gives {terminals[name]}, but its sink is for {channel._kind}")
        if channel.reason is not None or channel._chunks:
            raise Refused(f"the channel for sink '{name}' has been used; a channel serves one request")
    return channels
