"""`msr run` for several files or a folder: a request for each, which a later run does not repeat."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._media.subtitles import save_subtitles
from .._runtimes.engine import Engine
from .._topology.wiring import CheckedTopology
from .batch import Batch, Entry
from .console import console, note
from .requests import payload_of
from .results import digest, fields_identity, identity, is_of_a_file, media_of, what_is_computed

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
        typed = fields_identity(checked, others, Path())
        settings = digest([what_is_computed(checked), field, typed, outputs, subtitles])
        self._stamps = {str(file): digest([settings, identity(file)]) for file in files}
        self.taken |= {file.name.casefold() for file in files if file.parent.resolve() == folder.resolve()}
        self._kept, changed = self._still_valid()
        #: The files that have no result yet.
        self.to_do = [name for name in self._stamps if name not in self._kept]
        if done := len(files) - len(self.to_do):
            note(f"{done} of {len(files)} were finished by an earlier run")
        if changed := changed.intersection(self.to_do):
            note(f"{len(changed)} will be done again, since a file or the settings have changed")

    def run(self, engine: Engine | None) -> bool:
        self.results.keep({at: {"file": name} for name, at in self._kept.items()})
        total = len(self._stamps)
        failed = self.run_entries(engine, self._entries(), total)
        places = {name: place for place, name in enumerate(self._stamps)}
        self.results.sort(lambda result: places.get(result["file"], -1))
        note(f"{total - failed} ok, {failed} failed: {self.results.path}")
        return not failed

    def media_name(self, entry: Entry, terminal: str, suffix: str) -> str:
        stem = os.fsencode(Path(entry.label).stem)[:_STEM_BYTES].decode(errors="ignore")
        # Players find subtitles that have the name of the film.
        name = self.free_name(stem if suffix == self._subtitles else f"{stem}-{terminal}", suffix)
        self.taken.add(name.casefold())
        entry.result.setdefault("written", []).append(name)
        return name

    def output(self, entry: Entry, terminal: str, value: Any) -> Any:
        is_wanted = self._subtitles and self.checked.terminals[terminal] == "segments"
        if self._subtitles and is_wanted and value is not None and entry.result["ok"]:
            save_subtitles(value, self.folder / self.media_name(entry, terminal, self._subtitles))
        return super().output(entry, terminal, value)

    def recorded(self, entry: Entry, count: int) -> None:
        # Only a terminal shows the bar while it moves.
        if entry.read is not None and not console(stderr=True).is_terminal:
            note(f"[{count}/{len(self._stamps)}] {entry.label}")

    def _entries(self) -> Iterator[Entry]:
        for _, result in itertools.islice(self.results, len(self._kept)):
            if result["file"] in self._stamps:
                yield Entry(result["file"], result, None)
        for name in self.to_do:
            yield Entry(
                name, {"file": name, "stamp": self._stamps[name]}, functools.partial(self._read, name)
            )

    def _read(self, name: str) -> tuple[dict[str, Any], Any]:
        return self._shared | payload_of(self.checked, {self._field: name}, Path()), self._outputs

    def _still_valid(self) -> tuple[dict[str, int], set[str]]:
        """Where the results are that need no repeating or are of other files, and all finished files."""
        names = {stamp: name for name, stamp in self._stamps.items()}
        kept, finished = {}, set()
        for at, result in self.results:
            if not is_of_a_file(result):
                raise self.results.foreign("a line", "a run over files")
            # The same file may be named from another folder this time.
            name: str = names.get(result["stamp"]) or result["file"]
            if name not in self._stamps or (result["stamp"] in names and self.results.holds(result)):
                kept[name] = at
                self.taken.update(map(str.casefold, media_of(result)))
            if result.get("ok"):
                finished.add(name)
        return kept, finished
