"""The `msr` command."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.metadata
import inspect
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from .._downloads import artifacts
from .._errors import LoadError, MediaError, Refused, TopologyError
from .._plugins.discovery import Command, installed_plugins
from .._plugins.registry import broken_plugins
from . import bench, cache, check, graph, new_plugin, plugins, pull, run, show
from .console import UsageError, complain, write

_BUILT_IN: dict[str, Callable[..., None]] = {
    "run": run.command,
    "bench": bench.command,
    "pull": pull.command,
    "cache": cache.command,
    "check": check.command,
    "show": show.command,
    "graph": graph.command,
    "plugins": plugins.command,
    "new-plugin": new_plugin.command,
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does, for a pipe whose encoding lacks a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A crash in native code would otherwise end the process without a word. The stream may have no file.
    with contextlib.suppress(RuntimeError, ValueError, OSError):
        faulthandler.enable(sys.stderr)
    try:
        return _dispatch(arguments)
    except (TopologyError, LoadError, Refused, MediaError, UsageError) as error:
        complain(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    verb = arguments[0] if arguments else ""
    app = typer.Typer(
        help="Run, check and extend topologies of models.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        # A plugin's docstring is text, not markup.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, function in _BUILT_IN.items():
        app.command(name)(function)
    if verb not in (*_BUILT_IN, "--version"):
        verbs = _plugin_verbs(verb)
        if verb in verbs:
            # Only in a terminal, since a server's log may be read by a program.
            artifacts.show_progress = sys.stderr.isatty()
            return verbs[verb](arguments[1:]) or 0
        for name, plugin_function in verbs.items():
            # Listed for --help alone: the plugin parses its own arguments, above.
            app.command(name, help=(inspect.getdoc(plugin_function) or "").partition("\n")[0])(lambda: None)
    try:
        app(arguments, prog_name="msr")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def _show_version(asked: bool) -> None:
    if asked:
        write(f"msr {importlib.metadata.version('msr-framework')}\n", sys.stdout)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Those that come before a verb."""


def _plugin_verbs(wanted: str) -> dict[str, Command]:
    found = installed_plugins()
    claimants = [plugin.distribution for plugin in found if wanted in plugin.commands]
    if len(claimants) > 1:
        raise UsageError(f"the command '{wanted}' is claimed by {' and '.join(claimants)}; uninstall one")
    if wanted == "serve" and not claimants:
        raise UsageError("; ".join(["`msr serve` needs the plugin msr-server", *broken_plugins(found)]))
    return {
        verb: command
        for plugin in found
        for verb, command in plugin.commands.items()
        if verb not in _BUILT_IN
    }
