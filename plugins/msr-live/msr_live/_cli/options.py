"""What both verbs take, and how they load it."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import msr_framework as msr
from msr_live._conversation import Conversation
from msr_live._settings import check_can_reply

_FIELDS = {"sampling": dict, "speech": dict, "transcription": dict, "language": str}


def parser(verb: str, about: str | None, topology: str, system: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"msr {verb}", description=about, allow_abbrev=False)
    add = made.add_argument
    add("topology", nargs="?", default=topology, metavar="TOPOLOGY", help="a name or a path (%(default)s)")
    add("--system", default=system, metavar="TEXT", help="the model's instructions")
    add(
        "--input",
        action="append",
        default=[],
        metavar="FIELD.KEY=VALUE",
        help="an option of sampling, speech or transcription, like sampling.temperature=0.7; or language=de",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change the topology, like stages.llm.config.max_seq=8192",
    )
    return made


@contextlib.contextmanager
def conversation(options: argparse.Namespace, **settings: Any) -> Iterator[Conversation]:
    fields = _fields(options.input)
    with _loading_shown():
        engine = msr.Engine.load(options.topology, overrides=msr.parse_overrides(options.set))
    with engine:
        check_can_reply(engine)
        # The person at the terminal may take as long as they like.
        with Conversation(
            engine, instructions=options.system, idle_seconds=None, **fields, **settings
        ) as talk:
            yield talk


def _fields(inputs: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in msr.parse_overrides(inputs).items():
        field, dot, key = name.partition(".")
        if _FIELDS.get(field) is not (dict if dot else str):
            raise msr.Refused(
                f"--input takes sampling.KEY, speech.KEY, transcription.KEY or language, not {name}"
            )
        if dot:
            fields.setdefault(field, {})[key] = value
        else:
            fields[field] = value
    return fields


@contextlib.contextmanager
def _loading_shown() -> Iterator[None]:
    """Later, a stage's failure is shown as its reply's error, and a log would break into the text."""
    log, handler = logging.getLogger("msr_framework"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
