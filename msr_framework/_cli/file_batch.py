"""`msr run` for several files or a folder: a request for each, which a later run does not repeat."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._media.files import writing
from .._media.subtitles import save_subtitles
from .._runtimes.engine import Engine
from .._topology.config import to_raw
from .._topology.wiring import CheckedTopology
from .batch import Batch, Entry
from .console import UsageError, console, note
from .requests import payload_of

#: Leaves room for a terminal's name in the 255 bytes of a file's name.
_STEM_BYTES = 180


class FileBatch(Batch):
    # So that a file which is done is on record, even if an earlier one never ends.
    in_order = False

    def __init__(
        self,
        checked: CheckedTopology,
        field: str,
        files: list[Path],
        folder: Path,
        others: Mapping[str, Any],
        outputs: list[str] | None,
        *,
        subtitles: str | None,
        echo: bool,
    ) -> None:
        """`others` are the fields that all files share, as they were typed. `subtitles` is a suffix."""
        super().__init__(checked, folder, echo=echo)
        self._field, self._outputs, self._subtitles = field, outputs, subtitles
        self._shared = payload_of(checked, others, Path())
        media = {name for name in others if checked.graph.fields[name] in ("audio", "image")}
        typed = {name: _identity(value) if name in media else value for name, value in others.items()}
        settings = _digest([_what_is_computed(checked), field, typed, outputs, subtitles])
        self._stamps = {str(file): _digest([settings, _identity(file)]) for file in files}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            earlier = self._read_results()
            self.results.touch()
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error
        self._kept = self._still_valid(earlier)
        done = {result["file"] for result in self._kept}
        #: The files that have no result yet.
        self.to_do = [name for name in self._stamps if name not in done]
        self._done = len(files) - len(self.to_do)
        # By case too, since many disks ignore it.
        self._taken = {name.casefold() for result in self._kept for name in result.get("written", ())}
        self._taken |= {file.name.casefold() for file in files if file.parent.resolve() == folder.resolve()}
        if self._done:
            note(f"{self._done} of {len(files)} were finished by an earlier run")
        if changed := {result["file"] for result in earlier if result.get("ok")}.intersection(self.to_do):
            note(f"{len(changed)} will be done again, since a file or the settings have changed")

    def run(self, engine: Engine | None) -> bool:
        """It needs no engine if there is nothing to do."""
        self._write_results(self._kept)
        for result in self._kept:
            if result["file"] in self._stamps:
                self.echo(result)
        failed, total = 0, len(self._stamps)
        if engine is not None:
            failed = self.run_entries(engine, map(self._entry, self.to_do), total, "a", self._done)
        places = {name: place for place, name in enumerate(self._stamps)}
        self._write_results(sorted(self._read_results(), key=lambda result: places.get(result["file"], -1)))
        note(f"{total - failed} ok, {failed} failed: {self.results}")
        return not failed

    def media_name(self, entry: Entry, terminal: str, suffix: str) -> str:
        stem = os.fsencode(Path(entry.label).stem)[:_STEM_BYTES].decode(errors="ignore")
        # Players find subtitles that have the name of the film.
        stem += "" if suffix == self._subtitles else f"-{terminal}"
        name, count = stem + suffix, 1
        while name.casefold() in self._taken:
            name = f"{stem}-{(count := count + 1)}{suffix}"
        self._taken.add(name.casefold())
        entry.result.setdefault("written", []).append(name)
        return name

    def output(self, entry: Entry, terminal: str, value: Any) -> Any:
        is_wanted = self._subtitles and self.checked.terminals[terminal] == "segments"
        if self._subtitles and is_wanted and value is not None and entry.result["ok"]:
            save_subtitles(value, self.folder / self.media_name(entry, terminal, self._subtitles))
        return super().output(entry, terminal, value)

    def recorded(self, entry: Entry, count: int) -> None:
        # Only a terminal shows the bar while it moves.
        if not console(stderr=True).is_terminal:
            note(f"[{count}/{len(self._stamps)}] {entry.label}")

    def _entry(self, name: str) -> Entry:
        return Entry(name, {"file": name, "stamp": self._stamps[name]}, functools.partial(self._read, name))

    def _read(self, name: str) -> tuple[dict[str, Any], Any]:
        return self._shared | payload_of(self.checked, {self._field: name}, Path()), self._outputs

    def _still_valid(self, earlier: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The results that need no repeating, and those of files that are not part of this run."""
        names = {stamp: name for name, stamp in self._stamps.items()}
        kept = {}
        for result in earlier:
            # The same file may be named from another folder this time.
            name = names.get(result["stamp"], result["file"])
            whole = all((self.folder / file).is_file() for file in result.get("written", ()))
            if name not in self._stamps or (result["stamp"] in names and result.get("ok") and whole):
                kept[name] = result | {"file": name}
        return list(kept.values())

    def _read_results(self) -> list[dict[str, Any]]:
        if not self.results.exists():
            return []
        results = []
        with self.results.open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    result = json.loads(line)
                except (ValueError, RecursionError):
                    # A run that was killed may have left the start of its last line.
                    if not line.strip() or not line.endswith("\n"):
                        continue
                    result = None
                if not isinstance(result, dict) or not all(
                    isinstance(result.get(key), str) for key in ("file", "stamp")
                ):
                    raise UsageError(
                        f"line {number} of {self.results} is not from a run over files; "
                        "remove that file, or choose another --out-dir"
                    )
                results.append(result)
        return results

    def _write_results(self, results: Iterable[Mapping[str, Any]]) -> None:
        with writing(self.results) as file:
            for result in results:
                file.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def _what_is_computed(checked: CheckedTopology) -> Any:
    """Lanes and batch sizes are left out, so that a run may be taken up on other hardware."""
    stages = {
        name: to_raw(stage) | {"lane": None, "max_batch": None}
        for name, stage in checked.config.stages.items()
    }
    return [stages, to_raw(checked.config.terminals)]


def _identity(file: str | Path | bytes) -> object:
    if isinstance(file, bytes):
        return hashlib.sha256(file).hexdigest()
    try:
        status = Path(file).stat()
    except OSError:
        return str(file)
    return [os.path.realpath(Path(file).parent), Path(file).name, status.st_size, status.st_mtime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
