"""`msr run --requests`: a JSONL file in, one result line each out, in order."""

from __future__ import annotations

import json
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import attrs
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from .._errors import MediaError, Refused, describe
from .._execution.sinks import Sinks
from .._kinds import kind_named
from .._runtimes.engine import Engine, Request
from .._seats.channels import StreamChannel
from .._topology.wiring import CheckedTopology
from .console import UsageError, complain, console, note, write
from .requests import (
    MEDIA,
    TENSORS,
    check_outputs,
    default_outputs,
    drain,
    payload_of,
    plain,
    result_of,
    unused,
)

_MAX_LINE_BYTES = 16 << 20


@attrs.define
class _Entry:
    #: The start of its result line: the line number, and the line's own `id` if it has one.
    result: dict[str, Any]
    request: Request | None = None
    channels: dict[str, StreamChannel] = attrs.Factory(dict)
    #: The outputs that were named, if any were.
    asked: list[str] | None = None


class Batch:
    def __init__(
        self,
        checked: CheckedTopology,
        source: Path,
        folder: Path,
        defaults: Mapping[str, Any],
        outputs: list[str] | None,
        *,
        echo: bool,
    ) -> None:
        self._checked, self._source, self._folder = checked, source, folder
        self._defaults, self._outputs, self._echo = defaults, outputs, echo
        self._results = folder / "results.jsonl"
        try:
            if source.exists() and not source.is_file():
                raise UsageError(f"{source} is not a regular file")
            self._count = sum(1 for _ in _lines(source))
            if not self._count:
                raise UsageError(f"{source} holds no requests")
            folder.mkdir(parents=True, exist_ok=True)
            if self._results.exists() and self._results.samefile(source):
                raise UsageError(f"the results would overwrite {source}; choose another --out-dir")
            self._results.touch()
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error

    def run(self, engine: Engine) -> bool:
        # Enough to keep every slot busy behind one slow request, and all that is ever in memory.
        window = 4 * max(4, *map(self._checked.slots, self._checked.graph.order))
        waiting: deque[_Entry] = deque()
        failed = 0
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=console(stderr=True), redirect_stdout=sys.stdout.isatty())
        with self._results.open("w", encoding="utf-8", errors="backslashreplace") as results, bar:
            task = bar.add_task("", total=self._count)
            lines = _lines(self._source)
            while True:
                while len(waiting) < window and (line := next(lines, None)):
                    waiting.append(self._start(engine, *line))
                if not waiting:
                    break
                failed += not self._record(waiting.popleft(), results)
                bar.advance(task)
        note(f"{self._count - failed} ok, {failed} failed: {self._results}")
        return not failed

    def _start(self, engine: Engine, number: int, line: bytes) -> _Entry:
        entry, checked = _Entry({"line": number}), self._checked
        try:
            fields = _parse(line)
            own = {key: fields.pop(key) for key in ("id", "outputs") if key in fields.keys() - engine.fields}
            if "id" in own:
                entry.result["id"] = own["id"]
            payload = dict(self._defaults)
            for key, value in payload_of(checked, fields, self._source.parent).items():
                both_options = isinstance(value, dict) and isinstance(payload.get(key), dict)
                payload[key] = payload[key] | value if both_options else value
            outputs = entry.asked = own.get("outputs", self._outputs)
            if outputs is None:
                outputs = default_outputs(checked, payload, TENSORS) or list(engine.terminals)
            if not isinstance(outputs, list) or not all(isinstance(name, str) for name in outputs):
                raise UsageError("'outputs' is a list of terminal names")
            check_outputs(checked, payload, outputs)
            entry.channels = {name: StreamChannel() for name in outputs}
            entry.request = engine.submit(payload, Sinks(**entry.channels))
        except Exception as error:  # whatever one line's file does to a decoder, the others go on
            expected = isinstance(error, UsageError | Refused | MediaError)
            entry.result |= {"ok": False, "error": str(error) if expected else describe(error), "outputs": {}}
        return entry

    def _record(self, entry: _Entry, results: TextIO) -> bool:
        result = entry.result
        if entry.request is not None:
            result |= result_of(entry.request.result(), {})
            try:
                for name, channel in entry.channels.items():
                    if name not in unused(self._checked, entry.request.result(), entry.asked):
                        result["outputs"][name] = self._output(result, name, channel)
            except ValueError as error:
                result |= {"ok": False, "error": result["error"] or str(error)}
        if not result["ok"]:
            result["error"] = f"line {result['line']}: {result['error']}"
            complain(result["error"])
        results.write(json.dumps(result, default=plain, ensure_ascii=False) + "\n")
        results.flush()
        if self._echo:
            write(json.dumps(result, default=plain) + "\n", sys.stdout)
        return bool(result["ok"])

    def _output(self, result: Mapping[str, Any], name: str, channel: StreamChannel) -> Any:
        kind = self._checked.terminals[name]
        value = kind_named(kind).gather(drain(channel))
        if kind not in MEDIA or value is None:
            return value
        if not result["ok"]:
            return None
        file = f"{result['line']:06d}-{name}{MEDIA[kind]}"
        value.save(self._folder / file)
        return file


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
