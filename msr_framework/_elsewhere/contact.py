"""The near end of a link, from the far side's start to its answer; and its log, at any time."""

from __future__ import annotations

import importlib.metadata
import json
import logging
import shlex
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import attrs

from .._downloads import artifacts
from .._errors import LoadError, describe
from .._places import Link, LinkLost, Place
from .._plugins.catalogue import CORE
from .._topology.config import LaneConfig, MultiStageConfig
from .messages import Order, core_version, receive_notes, send_notes
from .values import pack, unpack


class RaisedElsewhere(Exception):
    """In a log record, it stands in for an exception of another process. Its message is that traceback."""


class Contact:
    """Its methods raise `LoadError`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._why_closed = ""

    @classmethod
    def open(cls, place: Place, lane: str) -> Contact:
        try:
            contact = cls(place.start(lane))
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(describe(error)) from error
        try:
            version, python = contact._answer()
            if version != core_version():
                raise LoadError(
                    f"{python} has {CORE} {version}, and this process has {core_version()}; "
                    f"install ours with: {how_to_install(python, [CORE])}"
                )
        except BaseException:
            contact.close()
            raise
        return contact

    def ask(self, order: Order) -> Any:
        buffers: list[memoryview] = []
        try:
            send_notes(self.link, [["order", pack(order, buffers)]], buffers)
        except TypeError as error:
            raise LoadError(f"the config of its stages has to reach another process, but {error}") from error
        except LinkLost as error:
            raise LoadError(str(error)) from error
        return self._answer()

    def close(self, why: str = "") -> None:
        self._why_closed = self._why_closed or why
        self.link.close()

    def _answer(self) -> Any:
        """It is the last note of its message."""
        while True:
            try:
                notes, buffers = receive_notes(self.link)
            except LinkLost as error:
                raise LoadError(self._why_closed or str(error)) from error
            for kind, *parts in notes:
                if kind == "log":
                    relay_log(*parts)
                elif kind == "failed":
                    raise LoadError(parts[0])
                elif kind == "answer":
                    return unpack(parts[0], buffers)


def order_for(
    task: str,
    config: MultiStageConfig,
    root: Path,
    stage_ids: list[str],
    *,
    found_at: Mapping[str, str] | None = None,
    threads: int | None = None,
    **details: Any,
) -> Order:
    """It has nothing of other lanes' stages, whose config may hold keys."""
    name, inherited = config.lane_of(stage_ids[0]), tuple(f"stages.{s}." for s in stage_ids)
    unwired: dict[str, Any] = {"lane": name, "inputs": {}, "when": None, "unless": None}
    stages = {s: attrs.evolve(config.stages[s], **unwired) for s in stage_ids}
    stages |= {s: attrs.evolve(stages[s], runner=at) for s, at in (found_at or {}).items() if s in stages}
    changes: dict[str, Any] = {
        "lanes": {name: LaneConfig(device=config.lanes[name].device, threads=threads)},
        "stages": stages,
        "terminals": {},
        "origins": {key: origin for key, origin in config._origins.items() if key.startswith(inherited)},
        "path": (config.path or Path("topology")).absolute(),
    }
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return Order(
        task=task,
        config=attrs.evolve(config, **changes),
        root=root,
        log_levels={n: it.level for n, it in loggers.items() if isinstance(it, logging.Logger) and it.level},
        logs_warnings=warnings.showwarning.__module__ == "logging",
        shows_progress=artifacts.show_progress,
        **details,
    )


def relay_log(fields: dict[str, Any]) -> None:
    logger = logging.getLogger(fields["name"])
    if logger.isEnabledFor(fields["levelno"]):
        record = logging.makeLogRecord(fields | {"msr_relayed": True})
        if record.exc_text:
            record.exc_info = (RaisedElsewhere, RaisedElsewhere(record.exc_text), None)
        logger.handle(record)


def how_to_install(python: str, distributions: Iterable[str]) -> str:
    return shlex.join([python, "-m", "pip", "install", *map(_source_of, distributions)])


def _source_of(distribution: str) -> str:
    """A name alone could bring a stranger's package, so it is the place that ours was installed from."""
    try:
        found = importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        beside = Path(_source_of(CORE), "plugins", distribution) if distribution != CORE else None
        return str(beside) if beside and beside.is_dir() else f"PATH/TO/{distribution}"
    if (recorded := found.read_text("direct_url.json")) is None:
        return f"{distribution}=={found.version}"
    url = urlsplit(json.loads(recorded)["url"])
    return unquote(url.path) if url.scheme == "file" else f"PATH/TO/{distribution}"
