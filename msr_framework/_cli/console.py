"""Talking to the terminal. Nothing that a user or a model wrote is ever taken for markup."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Annotated, TextIO

import typer
from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_subject = ContextVar("subject", default="")

Topology = Annotated[
    str, typer.Argument(metavar="TOPOLOGY", help="A shipped topology's name, a .toml file or its folder.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change the topology: stages.llm.max_batch=4."),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show a failing stage's traceback.")]


class UsageError(Exception):
    """The command was used wrongly. It exits with status 2."""


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def write(text: str, stream: TextIO) -> None:
    if stream.isatty():
        # A terminal would obey escape sequences. A pipe gets the exact text.
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    stream.write(text)
    stream.flush()


def note(text: str) -> None:
    write(text + "\n", sys.stderr)


def complain(text: str) -> None:
    note(f"error: {text}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(_subject.get() + self.format(record))


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """What this thread logs meanwhile is said to be about `subject`, such as one file of many."""
    token = _subject.set(f"{subject}: ")
    try:
        yield
    finally:
        _subject.reset(token)


def show_log(verbose: bool) -> None:
    """Loading and warnings. A stage's traceback needs --verbose: its message is in the request's error."""
    handler = _Notes()
    handler.addFilter(lambda record: verbose or not record.exc_info or record.levelno > logging.WARNING)
    logging.basicConfig(handlers=[handler], format="%(message)s")
    logging.getLogger("msr_framework").setLevel(logging.DEBUG if verbose else logging.INFO)
