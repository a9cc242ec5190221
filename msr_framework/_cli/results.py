"""A batch's `results.jsonl`: telling which results still hold, and losing none that is finished."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._downloads.artifacts import artifacts_of
from .._media.files import writing
from .._plugins.code import FunctionName, file_named_by
from .._topology.config import to_raw
from .._topology.origins import folder_of
from .._topology.settings import found_in, located
from .._topology.wiring import CheckedTopology
from .console import UsageError, note

RESULTS = "results.jsonl"
Result = dict[str, Any]


class Results:
    """Only one result at a time is in memory. Each is known by its offset in the file."""

    def __init__(self, checked: CheckedTopology, folder: Path) -> None:
        self.folder, self.path = folder, folder / RESULTS
        #: The keys that tie a result to the topology's own code and local models, if it has any.
        self.origin = {"sources": digest(files)} if (files := _local_files(checked)) else {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error

    def __iter__(self) -> Iterator[tuple[int, Result]]:
        with self.path.open("rb") as lines:
            for number, line in enumerate(iter(lines.readline, b""), 1):
                result = _parsed(line)
                # A run that was killed may have left the start of its last line.
                if result is None and not (line.strip() and line.endswith(b"\n")):
                    continue
                if not isinstance(result, dict) or not (is_of_a_file(result) or "line" in result):
                    raise self.foreign(f"line {number}", "a batch")
                yield lines.tell() - len(line), result

    def foreign(self, what: str, run: str) -> UsageError:
        return UsageError(
            f"{what} of {self.path} is not from {run}; remove that file, or choose another --out-dir"
        )

    def holds(self, result: Result) -> bool:
        """Whether a result with the right stamp needs no repeating."""
        same_sources = all(result.get(key, value) == value for key, value in self.origin.items())
        whole = all((self.folder / name).is_file() for name in media_of(result))
        return bool(result.get("ok")) and same_sources and whole

    def keep(self, kept: Mapping[int, Result]) -> None:
        """Leave these, in this order and with these keys changed. Other finished ones are moved aside."""
        others: dict[int, Result] = {at: {} for at, result in self if result.get("ok") and at not in kept}
        if others:
            names = (self.folder / f"earlier-{number}" for number in itertools.count(1))
            (aside := next(name for name in names if not os.path.lexists(name))).mkdir()
            self._copy(others, aside / RESULTS)
            for at, result in self:
                for name in media_of(result) if at in others else ():
                    if (self.folder / name).is_file():
                        (self.folder / name).rename(aside / name)
            note(f"{len(others)} results of other requests or settings were moved to {aside}")
        self._copy(kept, self.path)

    def sort(self, place: Callable[[Result], int]) -> None:
        self._copy({at: {} for _, at in sorted((place(result), at) for at, result in self)}, self.path)

    def _copy(self, chosen: Mapping[int, Result], target: Path) -> None:
        with writing(target) as file, self.path.open("rb") as lines:
            for at, changes in chosen.items():
                lines.seek(at)
                text = json.dumps(_parsed(lines.readline()) | changes, ensure_ascii=False)
                file.write(text.encode(errors="backslashreplace") + b"\n")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None


def is_of_a_file(result: Result) -> bool:
    return isinstance(result.get("file"), str) and isinstance(result.get("stamp"), str)


def media_of(result: Result) -> list[str]:
    """The files beside the results that belong to this one."""
    numbered = [
        value
        for terminal, value in (result.get("outputs") or {}).items()
        if isinstance(value, str)
        and re.fullmatch(rf"\d{{6,}}-{re.escape(terminal)}(-\d+)?\.(wav|mp4)", value)
    ]
    return [name for name in result.get("written", numbered) if Path(name).name == name]


def what_is_computed(checked: CheckedTopology) -> Any:
    """Lanes and batch sizes are left out, so that a run may be taken up on other hardware.

    Stored stamps are digests of this, so a new key of a stage may enter it only where it is set.
    """
    stages = {}
    for name, stage in checked.config.stages.items():
        stages[name] = to_raw(stage) | {"lane": None, "max_batch": None}
        stages[name].pop("pure", None)
    return [stages, to_raw(checked.config.terminals)]


def _local_files(checked: CheckedTopology) -> list[object]:
    """A function's file with the Python files beside it, and the files of a model that is not the hub's."""
    config, found = checked.config, list[object]()
    for stage_id, stage in config.stages.items():
        folder = folder_of(config._origins, f"stages.{stage_id}.runner", stage.runner, checked.root)
        functions = [name for _, name in found_in(checked.settings.get(stage_id), "", FunctionName)]
        for code in filter(None, (file_named_by(name, folder) for name in [stage.runner, *functions])):
            files = sorted(file for file in Path(code[0]).parent.glob("*.py") if file.is_file())
            found += (identity(file.read_bytes()) for file in files)
        for key, artifact in artifacts_of(checked, stage_id).items():
            if isinstance(path := located(config, key, artifact, checked.root), Path):
                found += (identity(file) for file in [path, *sorted(path.glob("*"))] if file.is_file())
    return found


def identity(file: str | Path | bytes) -> object:
    if isinstance(file, bytes):
        return hashlib.sha256(file).hexdigest()
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        return str(file)
    return [os.path.realpath(Path(file).parent), Path(file).name, status.st_size, status.st_mtime_ns]


def fields_identity(checked: CheckedTopology, fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Fields as they were typed, with each media file's identity in place of its name."""

    def of(kind: str | None, value: Any) -> Any:
        if kind in ("images", "audio") and isinstance(value, list):
            return [of("image" if kind == "images" else kind, item) for item in value]
        is_media = kind in ("audio", "image") and isinstance(value, str | bytes)
        return identity(folder / value if isinstance(value, str) else value) if is_media else value

    return {name: of(checked.graph.fields.get(name), value) for name, value in fields.items()}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
