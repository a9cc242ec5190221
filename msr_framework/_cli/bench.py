"""`msr bench`: keep so many requests in flight, and report what the engine's own clocks say."""

from __future__ import annotations

import itertools
import json
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from time import perf_counter
from typing import Annotated, Any, NamedTuple

import attrs
import typer

from .._errors import MediaError, Refused
from .._execution.executor import Sinks
from .._functions.decorator import FunctionRunner
from .._runtimes.engine import Engine
from .._seats.channels import StreamChannel
from .._seats.request import Response
from .._seats.stopwatch import StageUse
from .._seats.timings import Timings
from .._topology.wiring import CheckedTopology
from .batch import MAX_INPUT_BYTES, bytes_of, outputs_for
from .bottleneck import Load, find_bottleneck
from .check import checked_topology
from .console import Settings, Topology, UsageError, Verbose, about, complain, note, show_log, write
from .line_batch import lines_of, read_line, request_file
from .pipes import StandardInput
from .requests import payload_of
from .run import Trace, loaded, option

_MOST_AT_ONCE = 4096
#: By default each request in flight is followed by enough others that the start and the end weigh little.
_ROUNDS = 4
_PERCENTILES = (50, 95, 99)


class _Line(NamedTuple):
    number: int
    payload: dict[str, Any]
    outputs: list[str]


def command(
    topology: Topology,
    requests: Annotated[Path, option("--requests", "FILE", "A JSONL file, as for `msr run`.")],
    concurrency: Annotated[
        str, typer.Option("--concurrency", metavar="N,...", help="How many requests to keep in flight.")
    ] = "1,4,16",
    count: Annotated[
        int | None, option("--count", "N", "Requests for each concurrency, in place of the whole file.")
    ] = None,
    outputs: Annotated[
        list[str] | None, option("--output", "TERMINAL", "Ask for these terminals, not for all in reach.")
    ] = None,
    settings: Settings = None,
    as_json: Annotated[bool, option("--json", None, "Print the figures as JSON.")] = False,
    trace: Trace = None,
    verbose: Verbose = False,
) -> None:
    """Put a topology under load, and name the stage that limits it."""
    show_log(verbose)
    widths = _widths(concurrency)
    if count is not None and count < widths[-1]:
        raise UsageError(f"--count {count} is too few to keep {widths[-1]} requests in flight")
    checked = checked_topology(topology, settings)
    lines = _read(checked, requests, outputs, count)
    levels = []
    with loaded(checked, trace) as engine:
        # A stage's first call may compile or allocate.
        _drive(engine, lines, 1, 1)
        for width in widths:
            total = count or max(len(lines), _ROUNDS * width)
            note(f"running {total} requests, {width} at a time")
            levels.append(_measure(engine, checked, lines, width, total))
            if not as_json:
                write(_describe(levels[-1]), sys.stdout)
    if sum(level["requests"] for level in levels) >= len(lines):
        note("lines were sent more than once, so a stage with a cache may look quicker than it is")
    if as_json:
        finding = {key: levels[-1][key] for key in ("bottleneck", "advice", "settings")}
        write(json.dumps(finding | {"levels": levels}) + "\n", sys.stdout)
    raise typer.Exit(1 if any(level["failed"] for level in levels) else 0)


def _widths(text: str) -> list[int]:
    try:
        widths = sorted({int(word) for word in text.split(",")})
    except ValueError:
        widths = [0]
    if widths[0] < 1 or widths[-1] > _MOST_AT_ONCE:
        raise UsageError(f"--concurrency takes numbers from 1 to {_MOST_AT_ONCE}, like 1,4,16; not '{text}'")
    return widths


def _read(checked: CheckedTopology, source: Path, outputs: list[str] | None, most: int | None) -> list[_Line]:
    """All before any weights load, and so that decoding is no part of what is measured."""
    lines: list[_Line] = []
    size = 0
    with request_file(source, StandardInput()) as (file, folder):
        for number, text in itertools.islice(lines_of(file), most):
            try:
                fields, own = read_line(checked, text)
                with about(f"line {number}"):
                    payload = payload_of(checked, fields, folder)
                names = outputs_for(checked, payload, own.get("outputs", outputs), without=())
            except (UsageError, Refused, MediaError) as error:
                raise UsageError(f"line {number}: {error}") from error
            if (size := size + bytes_of(payload)) > MAX_INPUT_BYTES and lines:
                limit = f"{MAX_INPUT_BYTES >> 30} GiB"
                raise UsageError(f"the requests' media take over {limit}; give --count {len(lines)} or less")
            lines.append(_Line(number, payload, names))
    return lines


def _drive(engine: Engine, lines: Sequence[_Line], width: int, total: int) -> tuple[list[Timings], list[str]]:
    """Start a request whenever one ends. Gives the timings of those that succeed, and the others' errors."""
    timings: list[Timings] = []
    errors = []
    to_start = itertools.islice(itertools.cycle(lines), total)
    in_flight: dict[Future[Response], _Line] = {}
    ended: SimpleQueue[Future[Response]] = SimpleQueue()
    while True:
        while len(in_flight) < width and (line := next(to_start, None)):
            sinks = Sinks(**{name: StreamChannel() for name in line.outputs})
            try:
                outcome = engine.submit(line.payload, sinks)._outcome
            except Refused as refusal:
                errors.append(f"line {line.number}: {refusal}")
            else:
                in_flight[outcome] = line
                outcome.add_done_callback(ended.put)
        if not in_flight:
            return timings, errors
        number, response = in_flight.pop(outcome := ended.get()).number, outcome.result()
        if response.ok:
            timings.append(response.timings)
        else:
            errors.append(f"line {number}: {response.error}")


def _measure(
    engine: Engine, checked: CheckedTopology, lines: Sequence[_Line], width: int, total: int
) -> dict[str, Any]:
    uses = {stage_id: scheduler.use for stage_id, scheduler in engine._executor.schedulers.items()}
    start = perf_counter()
    before = {stage_id: _readings(use) for stage_id, use in uses.items()}
    timings, errors = _drive(engine, lines, width, total)
    spent = {s: list(map(operator.sub, _readings(use), before[s])) for s, use in uses.items()}
    seconds = perf_counter() - start
    if errors:
        complain(f"{len(errors)} of {total} requests failed; the first was {errors[0]}")
    loads = {s: _load(checked, s, timings, spent[s], seconds) for s in uses} if timings else {}
    finding = find_bottleneck(engine._executor, loads, width) if loads else None
    firsts = {n: [it.first_chunk[n] for it in timings if n in it.first_chunk] for n in checked.terminals}
    return {
        "concurrency": width,
        "requests": total,
        "failed": len(errors),
        "seconds": seconds,
        "throughput": len(timings) / seconds,
        "total": _percentiles([it.total for it in timings]),
        "first_chunk": {name: _percentiles(times) for name, times in firsts.items() if times},
        "stages": {stage_id: attrs.asdict(load) for stage_id, load in loads.items()},
        "bottleneck": finding.stage_id if finding else None,
        "advice": finding.advice if finding else "",
        "settings": finding.settings if finding else (),
    }


def _readings(use: StageUse) -> tuple[float, float, float]:
    return use.seconds(), use.on_lane, use.served


def _load(
    checked: CheckedTopology,
    stage_id: str,
    timings: Sequence[Timings],
    spent: Sequence[float],
    seconds: float,
) -> Load:
    in_use, on_lane, served = spent
    places = [it for it in checked.config.stages if checked.config.host_of(it) == stage_id]
    own = [it.stages[place] for it in timings for place in places if place in it.stages]
    return Load(
        use=in_use / seconds,
        # A function's steps are brief, and seem long only when another thread takes the GIL from one.
        on_lane=0.0 if isinstance(checked.runners[stage_id], FunctionRunner) else on_lane / seconds,
        at_once=max(1.0, served / in_use) if in_use else 1.0,
        work=sum(it.work for it in own) / len(timings),
        wait=sum(it.wait for it in own) / len(timings),
        queued=sum(it.queued for it in own) / len(timings),
        held=sum(it.held for it in own) / len(timings),
    )


def _percentiles(times: Sequence[float]) -> dict[str, float]:
    """By nearest rank, so that each is a time that a request really took."""
    ordered = sorted(times)
    return {f"p{rank}": ordered[math.ceil(rank * len(times) / 100) - 1] for rank in _PERCENTILES if times}


def _describe(level: Mapping[str, Any]) -> str:
    failed = f", {level['failed']} failed" if level["failed"] else ""
    counts = f"{level['requests']} requests in {_duration(level['seconds'])}{failed}"
    heading = f"{level['concurrency']} at a time: {level['throughput']:,.2f} requests/s ({counts})\n"
    if level["bottleneck"] is None:
        return heading + "\n"
    spreads = {f"first {name}": it for name, it in level["first_chunk"].items()} | {"total": level["total"]}
    times = [[name, *map(_duration, spread.values())] for name, spread in spreads.items()]
    columns = ("work", "wait", "queued", "held")
    stages = [
        [stage_id, f"{load['use']:.0%}", f"{load['at_once']:.1f}", *(_duration(load[key]) for key in columns)]
        for stage_id, load in level["stages"].items()
    ]
    flags = "".join(f" --set {setting}" for setting in level["settings"])
    return (
        heading
        + _table([["", *level["total"]], *times])
        + _table([["stage", "in use", "at once", *columns], *stages])
        + f"  bottleneck: {level['bottleneck']}. {level['advice']}\n"
        + (f"  try{flags}\n\n" if flags else "\n")
    )


def _table(rows: Sequence[Sequence[str]]) -> str:
    first = max(len(row[0]) for row in rows)
    return "".join(f"  {name:<{first}}{''.join(cell.rjust(10) for cell in rest)}\n" for name, *rest in rows)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
