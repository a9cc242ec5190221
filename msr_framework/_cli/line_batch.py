"""`msr run --requests`: a JSONL file in, one result line each out, in order. A later run repeats none."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._runtimes.engine import Engine
from .._topology.wiring import CheckedTopology
from .batch import Batch, Entry
from .console import UsageError, note
from .pipes import DASH, StandardInput, scratch_file
from .requests import payload_of
from .results import RESULTS, digest, fields_identity, media_of, what_is_computed

_MAX_LINE_BYTES = 16 << 20


class LineBatch(Batch):
    in_order = True

    def __init__(
        self,
        checked: CheckedTopology,
        source: Path,
        media_folder: Path,
        folder: Path,
        defaults: Mapping[str, Any],
        outputs: list[str] | None,
        *,
        echo: bool,
    ) -> None:
        """`defaults` are fields as they were typed."""
        self._source, self._outputs = source, outputs
        self._defaults = payload_of(checked, defaults, Path())
        self._media_folder = media_folder
        settings = digest([what_is_computed(checked), fields_identity(checked, defaults, Path()), outputs])
        try:
            self._stamps = {n: digest([settings, self._identity(checked, it)]) for n, it in lines_of(source)}
            if (folder / RESULTS).exists() and source.samefile(folder / RESULTS):
                raise UsageError(f"the results would overwrite {source}; choose another --out-dir")
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error
        super().__init__(checked, folder, echo=echo)
        self._kept = self._still_valid()
        self.to_do = len(self._stamps) - len(self._kept)
        if self._kept:
            note(f"{len(self._kept)} of {len(self._stamps)} were finished by an earlier run")

    def run(self, engine: Engine | None) -> bool:
        self.results.keep({self._kept[number]: {"line": number} for number in sorted(self._kept)})
        failed = self.run_entries(engine, self._entries(), len(self._stamps))
        if self._kept and self.to_do:
            self.results.sort(lambda result: result["line"])
        note(f"{len(self._stamps) - failed} ok, {failed} failed: {self.results.path}")
        return not failed

    def media_name(self, entry: Entry, terminal: str, suffix: str) -> str:
        # A result whose line has moved keeps its files' names.
        return self.free_name(f"{entry.result['line']:06d}-{terminal}", suffix)

    def _identity(self, checked: CheckedTopology, line: bytes) -> object:
        try:
            # As text, since a digest sorts keys, and the order of a schema's or a tool's can matter.
            return json.dumps(fields_identity(checked, _parse(line), self._media_folder))
        except (UsageError, RecursionError):
            return None

    def _still_valid(self) -> dict[int, int]:
        """Each line that needs no repeating, to where its result is. Equal lines have one each."""
        numbers: dict[str, list[int]] = {}
        for number, stamp in reversed(self._stamps.items()):
            numbers.setdefault(stamp, []).append(number)
        kept = {}
        for at, result in self.results:
            if (left := numbers.get(str(result.get("stamp")))) and self.results.holds(result):
                kept[left.pop()] = at
                self.taken.update(map(str.casefold, media_of(result)))
        return kept

    def _entries(self) -> Iterator[Entry]:
        earlier = (result for _, result in self.results)
        for number, line in lines_of(self._source):
            if number in self._kept:
                yield Entry(f"line {number}", next(earlier), None)
            else:
                result = {"line": number, "stamp": self._stamps.get(number)}
                yield Entry(f"line {number}", result, functools.partial(self._read, line, result))

    def _read(self, line: bytes, result: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        fields, own = read_line(self.checked, line)
        if "id" in own:
            result["id"] = own["id"]
        payload = dict(self._defaults)
        for key, value in payload_of(self.checked, fields, self._media_folder).items():
            both_options = isinstance(value, dict) and isinstance(payload.get(key), dict)
            payload[key] = payload[key] | value if both_options else value
        return payload, own.get("outputs", self._outputs)


@contextlib.contextmanager
def request_file(named: Path, stdin: StandardInput) -> Iterator[tuple[Path, Path]]:
    """A file that holds requests, which for `-` is a copy; and the folder where their paths start."""
    with contextlib.ExitStack() as stack:
        source = named
        if piped := named == Path(DASH):
            source = stack.enter_context(scratch_file("requests.jsonl"))
            source.write_bytes(stdin.read("--requests"))
        try:
            if source.exists() and not source.is_file():
                raise UsageError(f"{source} is not a regular file")
            if next(lines_of(source), None) is None:
                raise UsageError(f"{'standard input' if piped else source} holds no requests")
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error
        yield source, Path() if piped else source.parent


def read_line(checked: CheckedTopology, line: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its fields; and its `id` and `outputs`, unless the topology has fields of those names."""
    fields = _parse(line)
    extra = fields.keys() - checked.graph.fields
    own: dict[str, Any] = {key: fields.pop(key) for key in ("id", "outputs") if key in extra}
    return fields, own


def lines_of(source: Path) -> Iterator[tuple[int, bytes]]:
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
    except (RecursionError, ValueError) as error:
        raise UsageError("its JSON is nested too deeply, or has too long a number") from error
    if not isinstance(fields, dict):
        raise UsageError('expected an object of fields, like {"prompt": "Hello"}')
    return fields
