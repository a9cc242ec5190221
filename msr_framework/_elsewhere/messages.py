"""What both sides of a link know: the core's version, what is said before any run, and the count of room.

A message is a list of notes. A note is a list of JSON values, of which the first says what it is. Those about
a run have its number next.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import attrs

from .._artifact import Artifact
from .._kinds import Input, Port
from .._places import Link
from .._plugins.catalogue import CORE
from .._plugins.code import FunctionName
from .._seats.run import BACKLOG
from .._stages.callee import Callee
from .._stages.runner import Runner
from .._topology.config import MultiStageConfig
from .._topology.settings import found_in
from .._topology.strict import Problem
from .._topology.wiring import Resolved

Note = list[Any]
#: A far side tells of its stages this often, so that its silence means something.
PULSE_SECONDS = 0.25

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_NAMES: dict[str, Any] = {cls.__name__: cls for cls in (Artifact, Callee, FunctionName)}


def send_notes(link: Link, notes: Sequence[Note], buffers: Sequence[memoryview] = ()) -> None:
    link.send(_encode(notes).encode(), buffers)


def receive_notes(link: Link) -> tuple[list[Note], Sequence[memoryview]]:
    head, buffers = link.receive()
    return json.loads(head.decode()), buffers


@functools.cache
def core_version() -> str:
    """With a digest of this folder, since two checkouts have one number and may still differ."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return f"{importlib.metadata.version(CORE)} ({hashlib.sha256(sources).hexdigest()[:8]})"


@attrs.frozen(kw_only=True)
class Declaration:
    """All that a check needs of a stage's runner and its config."""

    inputs: Mapping[str, Input]
    ports: Mapping[str, Port]
    one_of: tuple[str, ...]
    batches: bool
    pure: bool
    #: The config keys that name files, functions and stages: to the name of that type, and the text.
    names: Mapping[str, tuple[str, str]]

    @classmethod
    def of(cls, runner: Runner, settings: Any) -> Declaration:
        names = {
            key[1:]: (name, value.stage_id if isinstance(value, Callee) else str(value))
            for name, kind in _NAMES.items()
            for key, value in found_in(settings, "", kind)
        }
        declared = {key: getattr(runner, key) for key in ("one_of", "batches", "pure")}
        return cls(inputs=dict(runner.inputs), ports=dict(runner.ports), names=names, **declared)

    def resolved(self, name: str, origin: str, problems: list[Problem]) -> Resolved:
        declared = {key: getattr(self, key) for key in ("inputs", "ports", "one_of", "batches", "pure")}
        settings = {key: _NAMES[kind](text) for key, (kind, text) in self.names.items()}
        return Resolved(Runner(name, build=_built_elsewhere, **declared), origin, settings, problems)


def _built_elsewhere(context: object) -> NoReturn:
    raise AssertionError("only its lane's interpreter has this runner")


@attrs.frozen(kw_only=True)
class Order:
    """The near side's first message."""

    #: "check", "pull" or "load".
    task: str
    #: The one lane, and its stages with no wiring, in the order in which they load.
    config: MultiStageConfig
    root: Path
    #: For a load: its stages and those that they call, as they were checked.
    declared: Mapping[str, Declaration] = attrs.Factory(dict)
    static_cohorts: bool = False
    #: The loggers that have a level.
    log_levels: Mapping[str, int] = attrs.Factory(dict)
    logs_warnings: bool = False
    shows_progress: bool = False


@attrs.frozen(kw_only=True)
class Loaded:
    """What is known of a stage only once it is built."""

    may_refuse: bool
    is_function: bool
    #: Whether one call serves several runs.
    batches: bool
    #: Those that are plain values, for `Engine.stage`.
    attributes: Mapping[str, Any]


class Window:
    """At the side that takes a stream: how many chunks, counted from its start, the other may send."""

    __slots__ = ("_mark", "granted", "received")

    def __init__(self, granted: int) -> None:
        self.received, self.granted, self._mark = 0, granted, granted // 2

    def is_low(self) -> bool:
        return self.received >= self._mark

    def is_spent(self) -> bool:
        return self.received >= self.granted

    def renew(self, room: Callable[[], int]) -> bool:
        """Gives whether more is granted. Room without limit may end at any time, so it goes in parts."""
        # Before the room, so that a chunk which comes in between counts against it.
        received = self.received
        if (size := min(room(), BACKLOG)) <= 0 or received + size <= self.granted:
            self._mark = self.granted
            return False
        self.granted = received + size
        self._mark = self.granted - size // 2
        return True
