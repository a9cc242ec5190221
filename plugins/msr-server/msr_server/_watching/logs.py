"""The process's log, as text or as JSON: one line for each entry."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")

#: Below a warning, these tell of every connection, and some of what it carries.
_CHATTY = {"uvicorn", "websockets", "python_multipart", "asyncio", "PIL", "filelock", "urllib3"}
_CHATTY |= {"httpx", "httpx2", "httpcore", "httpcore2", "openai", "mcp"}
_BARE = re.compile(r"[\w./:{}-]+", re.ASCII)
#: With these, a client's text could forge a line or command a terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def start_logging(level: str, form: str) -> None:
    """For every logger in the process, so that a stage's is seen whatever its name."""
    if level not in LEVELS or form not in FORMATS:
        raise ValueError(f"the log's level is one of {LEVELS} and its format one of {FORMATS}")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if form == "json" else _TextLines())
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))


def log_fields(log: logging.Logger, level: int, message: str, fields: Mapping[str, Any]) -> None:
    """In JSON each field is a key. In text, and for an application's own handlers, it is `key=value`."""
    pairs = " ".join(f"{key}={_word(value)}" for key, value in fields.items() if value is not None)
    log.log(level, "%s %s", message, pairs, extra={"msr_fields": {"message": message, **fields}})


def _word(value: Any) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value)


def _head(record: logging.LogRecord) -> dict[str, str]:
    moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    # The module of a file of stages is named by a digest.
    source = record.module if record.name.startswith("_") else record.name
    return {"time": moment.replace("+00:00", "Z"), "level": record.levelname.lower(), "logger": source}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = _head(record) | (vars(record).get("msr_fields") or {"message": record.getMessage()})
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that none can pass for an entry.
        lines = (
            _CONTROLS.sub(lambda it: ascii(it[0])[1:-1], line) for line in super().format(record).split("\n")
        )
        return "{time} {level} {logger}: ".format_map(_head(record)) + "\n  ".join(lines)
