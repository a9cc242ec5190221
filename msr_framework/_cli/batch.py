"""What the two kinds of batch share: a window of requests in flight, and a line of results for each."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import IO, Any, ClassVar

import attrs
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from .._errors import MediaError, Refused, describe
from .._execution.executor import Sinks
from .._media.audio import Audio
from .._runtimes.engine import Engine, Request
from .._runtimes.results import plain_value, result_of, unused
from .._seats.channels import StreamChannel
from .._topology.wiring import CheckedTopology
from .console import UsageError, about, complain, console, write
from .requests import MEDIA, TENSORS, check_outputs, default_outputs, drain
from .results import Results

#: No further request starts while those in flight hold this much decoded input.
MAX_INPUT_BYTES = 1 << 30


@attrs.define(eq=False)
class Entry:
    #: How messages name it.
    label: str
    #: The start of its line of results.
    result: dict[str, Any]
    #: Gives its payload, and the outputs that were named, if any were.
    #: None if the result is whole, and on record from an earlier run.
    read: Callable[[], tuple[dict[str, Any], Any]] | None
    request: Request | None = None
    channels: dict[str, StreamChannel] = attrs.Factory(dict)
    asked: list[str] | None = None
    input_bytes: int = 0


class Batch:
    #: Whether a result waits for those of earlier requests.
    in_order: ClassVar[bool]

    def __init__(self, checked: CheckedTopology, folder: Path, *, echo: bool) -> None:
        self.checked, self.folder, self._echo = checked, folder, echo
        self.results = Results(checked, folder)
        #: The names that a media file may not get. In one case, since many disks ignore it.
        self.taken: set[str] = set()

    def media_name(self, entry: Entry, terminal: str, suffix: str) -> str:
        raise NotImplementedError

    def free_name(self, stem: str, suffix: str) -> str:
        name, count = stem + suffix, 1
        while name.casefold() in self.taken:
            name = f"{stem}-{(count := count + 1)}{suffix}"
        return name

    def output(self, entry: Entry, terminal: str, value: Any) -> Any:
        """What stands for the value in the results. Media go to a file, which is named in their place."""
        kind = self.checked.terminals[terminal]
        if kind not in MEDIA or value is None:
            return value
        if not entry.result["ok"]:
            return None
        value.save(self.folder / (name := self.media_name(entry, terminal, MEDIA[kind])))
        return name

    def recorded(self, entry: Entry, count: int) -> None:
        """`count` includes this one."""

    def run_entries(self, engine: Engine | None, entries: Iterable[Entry], total: int) -> int:
        """Gives the number that failed. It needs no engine if an earlier run has finished them all."""
        # Enough to keep every slot busy behind one slow request, and all that is ever in memory.
        window = 4 * max(4, *map(self.checked.slots, self.checked.graph.order))
        waiting: list[Entry] = []
        done, failed, rest = 0, 0, iter(entries)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=console(stderr=True), redirect_stdout=sys.stdout.isatty())
        with self.results.path.open("a", encoding="utf-8", errors="backslashreplace") as results, bar:
            task = bar.add_task("", total=total)
            while True:
                ended = self._ended(waiting)
                has_room = len(waiting) < window and sum(e.input_bytes for e in waiting) < MAX_INPUT_BYTES
                if has_room and (self.in_order or not ended) and (entry := next(rest, None)):
                    waiting.append(self._start(engine, entry))
                elif ended:
                    waiting.remove(ended)
                    failed += not self._record(ended, results)
                    bar.advance(task)
                    self.recorded(ended, done := done + 1)
                elif waiting:
                    watched = waiting[:1] if self.in_order else waiting
                    wait([e.request._outcome for e in watched if e.request], return_when=FIRST_COMPLETED)
                else:
                    return failed

    def _ended(self, waiting: list[Entry]) -> Entry | None:
        watched = waiting[:1] if self.in_order else waiting
        return next((entry for entry in watched if entry.request is None or entry.request.done()), None)

    def _start(self, engine: Engine | None, entry: Entry) -> Entry:
        if entry.read is None:
            return entry
        assert engine is not None
        entry.result |= self.results.origin
        try:
            with about(entry.label):
                payload, outputs = entry.read()
            entry.asked = outputs
            names = outputs_for(self.checked, payload, outputs, without=TENSORS)
            entry.channels = {name: StreamChannel() for name in names}
            entry.request = engine.submit(payload, Sinks(**entry.channels))
            entry.input_bytes = bytes_of(payload)
        except Exception as error:  # whatever one file does to a decoder, the others go on
            expected = isinstance(error, UsageError | Refused | MediaError)
            entry.result |= {"ok": False, "error": str(error) if expected else describe(error), "outputs": {}}
        return entry

    def _record(self, entry: Entry, results: IO[str]) -> bool:
        result = entry.result
        if entry.request is not None:
            result |= result_of(entry.request.result(), {})
            try:
                for name, channel in entry.channels.items():
                    if name not in unused(self.checked, entry.request.result(), entry.asked):
                        value = self.checked.gather(name, drain(channel))
                        result["outputs"][name] = self.output(entry, name, value)
            except ValueError as error:
                result |= {"ok": False, "error": result["error"] or str(error)}
        if not result["ok"]:
            if not result["error"].startswith(f"cannot read {entry.label}:"):
                result["error"] = f"{entry.label}: {result['error']}"
            complain(result["error"])
        if entry.read is not None:
            results.write(json.dumps(result, default=plain_value, ensure_ascii=False) + "\n")
            results.flush()
        if self._echo:
            write(json.dumps(result, default=plain_value) + "\n", sys.stdout)
        return bool(result["ok"])


def outputs_for(
    checked: CheckedTopology, payload: Mapping[str, Any], named: Any, *, without: Iterable[str]
) -> list[str]:
    """Those that were named, or else all in reach but those of these kinds."""
    if named is None:
        named = default_outputs(checked, payload, without) or list(checked.terminals)
    if not isinstance(named, list) or not all(isinstance(name, str) for name in named):
        raise UsageError("'outputs' is a list of terminal names")
    check_outputs(checked, payload, named)
    return named


def bytes_of(payload: Mapping[str, Any]) -> int:
    import torch

    values = (value.samples if isinstance(value, Audio) else value for value in payload.values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
