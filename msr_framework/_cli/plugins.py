"""`msr plugins`."""

from __future__ import annotations

import importlib.metadata
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from .._elsewhere.contact import Contact
from .._elsewhere.process import ChildProcess
from .._functions.decorator import FunctionRunner
from .._plugins.catalogue import CORE, core_topologies
from .._plugins.code import RunnerNotFound
from .._plugins.discovery import Plugin, installed_plugins
from .._plugins.registry import StageRegistry, find_runner, origin
from .._stages.runner import Runner
from .._topology.strict import file_keys
from .console import UsageError, write


def command(
    runner: Annotated[str | None, typer.Argument(metavar="[RUNNER]", help="Describe this runner.")] = None,
    python: Annotated[
        str | None, typer.Option("--python", metavar="PATH", help="Ask this interpreter, as a lane names it.")
    ] = None,
) -> None:
    """List the installed plugins, or describe one runner."""
    if python is None:
        write("\n".join(_listing() if runner is None else _description(runner)) + "\n", sys.stdout)
        return
    # For what is wrong with it, in the words that a topology's check would use.
    Contact.open(ChildProcess(python), "plugins").close()
    asked = [python, "-P", "-m", "msr_framework", "plugins", "--", *filter(None, [runner])]
    answer = subprocess.run(asked, capture_output=True, encoding="utf-8", errors="replace")
    if answer.returncode:
        raise UsageError(f"{python}: {answer.stderr.strip().removeprefix('error: ')}")
    write(answer.stdout, sys.stdout)


def _listing() -> Iterator[str]:
    core = Plugin(CORE, importlib.metadata.version(CORE), topologies=core_topologies())
    offers = [(plugin, _offers(plugin)) for plugin in [core, *installed_plugins()]]
    for plugin, offered in offers:
        yield f"{plugin.distribution} {plugin.version}"
        yield from (f"  {what:<11} {', '.join(names)}" for what, names in offered.items() if names)
        yield from (f"  {'failed':<11} {fault}" for fault in plugin.faults)
        for what, names in offered.items():
            for name in dict.fromkeys(names):
                claimants = [
                    other.distribution for other, theirs in offers for n in theirs[what] if n == name
                ]
                if len(claimants) > 1:
                    yield f"  {'conflict':<11} '{name}' is claimed by {' and '.join(claimants)}"


def _offers(plugin: Plugin) -> dict[str, list[str]]:
    return {
        "runners": [runner.name for runner in plugin.runners],
        "topologies": list(plugin.topologies),
        "commands": list(plugin.commands),
        "lane keys": list(plugin.places),
    }


def _description(name: str) -> Iterator[str]:
    registry = StageRegistry.discover()
    try:
        runner = find_runner(registry, name, Path())
    except RunnerNotFound as error:
        raise UsageError(str(error)) from error
    yield f"{origin(registry, name)}, {'several requests' if runner.batches else 'one request'} at a time"
    if runner.pure:
        yield "pure: it has no effect but its outputs"
    if isinstance(runner, FunctionRunner) and (text := inspect.cleandoc(runner.__doc__ or "")):
        yield text
    for title, rows in _sections(runner).items():
        yield f"{title}:" if rows else f"{title}: none"
        width = max((len(key) for key, _ in rows), default=0)
        yield from (f"  {key:<{width}}  {text}" for key, text in rows)


def _sections(runner: Runner) -> dict[str, list[tuple[str, str]]]:
    return {
        "inputs": [
            (name, f"{i.kind}, {'streaming' if i.streaming else 'whole'}{', optional' * i.optional}")
            for name, i in runner.inputs.items()
        ],
        "ports": [(name, f"{port.kind}, {port.transport}") for name, port in runner.ports.items()],
        "config": list(_config_keys(runner.config)) if runner.config else [],
    }


def _config_keys(cls: type, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, field in file_keys(attrs.resolve_types(cls)).items():
        if isinstance(field.type, type) and attrs.has(field.type):
            yield from _config_keys(field.type, f"{prefix}{key}.")
            continue
        hint = re.sub(r"\b(\w+\.)+(?=[A-Z])", "", inspect.formatannotation(field.type or Any))
        yield prefix + key, f"{hint}, {_default(field.default)}"
        if "help" in field.metadata:
            yield "", str(field.metadata["help"])


def _default(default: Any) -> str:
    if default is attrs.NOTHING:
        return "required"
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        if default.takes_self:
            return "default from the other keys"
        default = default.factory()
    return "unset by default" if default is None else f"default {json.dumps(default, default=str)}"
