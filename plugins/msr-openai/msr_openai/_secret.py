"""The API key: where it comes from, and how it is kept out of errors and logs."""

import json
import logging
import os
import re
from urllib.parse import quote

import msr_framework as msr

#: These libraries log a server's status line and headers, in which it may repeat the key.
_LIBRARIES = ("openai", "httpx", "httpcore")


def read_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    # A name in lower or mixed case may be the key itself, put there by mistake.
    name = variable if variable.isupper() else "that api_key_env names"
    key = os.environ.get(variable, "").strip()
    if not key:
        raise msr.LoadError(f"the environment variable {name} is not set, or is empty")
    if not re.fullmatch(r"[!-~]+", key):
        raise msr.LoadError(f"the environment variable {name} holds a space or a character that is not ASCII")
    return key


class Redactor(logging.Filter):
    def __init__(self, key: str | None) -> None:
        super().__init__()
        spellings = {key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key, safe="")} if key else ()
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._loggers: list[logging.Logger] = []

    def clean(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, "[key]")
        return text

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if (cleaned := self.clean(text)) != text:
            record.msg, record.args = cleaned, ()
        return True

    def watch_logs(self) -> None:
        """Call it once the client, and so its loggers, exist. A filter on their parent would see nothing."""
        names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_LIBRARIES)]
        self._loggers = [logging.getLogger(name) for name in names] if self._spellings else []
        for logger in self._loggers:
            logger.addFilter(self)

    def leave_logs(self) -> None:
        for logger in self._loggers:
            logger.removeFilter(self)
