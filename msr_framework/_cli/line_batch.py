"""`msr run --requests`: a JSONL file in, one result line each out, in order."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._runtimes.engine import Engine
from .._topology.wiring import CheckedTopology
from .batch import Batch, Entry
from .console import UsageError, note
from .requests import payload_of

_MAX_LINE_BYTES = 16 << 20


class LineBatch(Batch):
    in_order = True

    def __init__(
        self,
        checked: CheckedTopology,
        source: Path,
        folder: Path,
        defaults: Mapping[str, Any],
        outputs: list[str] | None,
        *,
        echo: bool,
        piped: bool,
    ) -> None:
        """With `piped`, `source` is a copy of standard input."""
        super().__init__(checked, folder, echo=echo)
        self._source, self._defaults, self._outputs = source, defaults, outputs
        self._media_folder = Path() if piped else source.parent
        try:
            if source.exists() and not source.is_file():
                raise UsageError(f"{source} is not a regular file")
            self._count = sum(1 for _ in _lines(source))
            if not self._count:
                raise UsageError(f"{'standard input' if piped else source} holds no requests")
            folder.mkdir(parents=True, exist_ok=True)
            if self.results.exists() and self.results.samefile(source):
                raise UsageError(f"the results would overwrite {source}; choose another --out-dir")
            self.results.touch()
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error

    def run(self, engine: Engine) -> bool:
        failed = self.run_entries(engine, self._entries(), self._count, "w")
        note(f"{self._count - failed} ok, {failed} failed: {self.results}")
        return not failed

    def media_name(self, entry: Entry, terminal: str, suffix: str) -> str:
        return f"{entry.result['line']:06d}-{terminal}{suffix}"

    def _entries(self) -> Iterator[Entry]:
        for number, line in _lines(self._source):
            result = {"line": number}
            yield Entry(f"line {number}", result, functools.partial(self._read, line, result))

    def _read(self, line: bytes, result: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        fields = _parse(line)
        extra = fields.keys() - self.checked.graph.fields
        own = {key: fields.pop(key) for key in ("id", "outputs") if key in extra}
        if "id" in own:
            result["id"] = own["id"]
        payload = dict(self._defaults)
        for key, value in payload_of(self.checked, fields, self._media_folder).items():
            both_options = isinstance(value, dict) and isinstance(payload.get(key), dict)
            payload[key] = payload[key] | value if both_options else value
        return payload, own.get("outputs", self._outputs)


def _lines(source: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank. Of one past the limit, only enough is kept to see that it is."""
    with source.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES + 1), b""), 1):
            rest = line
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(_MAX_LINE_BYTES)
            if len(line) > _MAX_LINE_BYTES or line.decode("utf-8-sig", "replace").strip():
                yield number, line


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) > _MAX_LINE_BYTES:
        raise UsageError(f"it is longer than the limit of {_MAX_LINE_BYTES >> 20} MiB")
    try:
        fields = json.loads(line.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError as error:
        raise UsageError("not UTF-8 text; save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        raise UsageError(f"not valid JSON at column {error.colno}: {error.msg}") from error
    except RecursionError as error:
        raise UsageError("its JSON is nested too deeply") from error
    if not isinstance(fields, dict):
        raise UsageError('expected an object of fields, like {"prompt": "Hello"}')
    return fields
