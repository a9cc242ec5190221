"""`msr run --play`. The loudspeaker comes from a plugin, through the entry point group `msr.play`."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from .._errors import RequestFailed
from .._media.audio import Audio
from .._runtimes.engine import Request
from .._seats.channels import StreamChannel
from .console import UsageError


class Player(Protocol):
    """Its errors are `MediaError`s."""

    def play(self, audio: Audio) -> None:
        """Returns at once."""

    def finish(self) -> None:
        """Returns when all has been heard."""

    def close(self) -> None: ...


def open_player(speaker: str | None) -> Player:
    for entry in importlib.metadata.entry_points(group="msr.play"):
        player: Player = entry.load()(speaker)
        return player
    raise UsageError("--play needs the plugin msr-live. Or pipe the sound to a player, with --out-audio -")


@contextlib.contextmanager
def playing(player: Player, request: Request, channel: StreamChannel) -> Iterator[Future[list[Audio]]]:
    """Plays the channel's chunks as they come, while the caller shows the text. Gives all of them."""

    def listen() -> list[Audio]:
        chunks = []
        with contextlib.suppress(RequestFailed):
            for chunk in channel:
                chunks.append(chunk)
                player.play(chunk)
        return chunks

    with ThreadPoolExecutor(1, "msr-play") as thread:
        try:
            yield thread.submit(listen)
        finally:
            # After Ctrl-C, this is what ends the channel and so the thread.
            request.cancel()
