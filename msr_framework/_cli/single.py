"""`msr run` for one request: text to stdout as it comes, all else to stderr."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .._errors import RequestFailed
from .._execution.response import Response
from .._execution.sinks import Sinks
from .._kinds import kind_named
from .._media.subtitles import save_subtitles
from .._runtimes.engine import Engine, Request
from .._seats.channels import StreamChannel
from .console import complain, console, note, write
from .requests import drain, plain, result_of, unused


def run(
    engine: Engine,
    payload: Mapping[str, Any],
    outputs: list[str],
    files: Mapping[str, Path],
    *,
    asked: list[str] | None,
    as_json: bool,
) -> bool:
    kinds = engine.terminals
    channels = {name: StreamChannel() for name in outputs}
    streamed = None if as_json else next((name for name in outputs if kinds[name] == "text"), None)
    request = engine.submit(payload, Sinks(**channels))
    if streamed is not None:
        _stream(request, channels.pop(streamed))
    else:
        with _progress_bars(request):
            request.result()
    response = request.result()
    values = {name: kind_named(kinds[name]).gather(drain(channel)) for name, channel in channels.items()}
    for name in unused(engine._executor.topology, response, asked):
        values.pop(name, None)
    for name, path in files.items():
        values[name] = _save(name, values[name], path) if response.ok else None
    if as_json:
        write(json.dumps(result_of(response, values), default=plain) + "\n", sys.stdout)
    else:
        for name, value in values.items():
            if name not in files:
                shown = (
                    value if isinstance(value, str) else json.dumps(value, default=plain, ensure_ascii=False)
                )
                write(f"{name}: {shown}\n", sys.stderr if streamed else sys.stdout)
    _report(response)
    return response.ok


def _stream(request: Request, channel: StreamChannel) -> None:
    last = "\n"
    with contextlib.ExitStack() as bars:
        bars.enter_context(_progress_bars(request))
        with contextlib.suppress(RequestFailed):
            for chunk in channel:
                # On one screen, bars and text would overwrite each other.
                if sys.stdout.isatty():
                    bars.close()
                write(chunk, sys.stdout)
                last = chunk or last
        if not last.endswith("\n"):
            write("\n", sys.stdout)
        request.result()


def _save(name: str, media: Any, path: Path) -> str | None:
    if media is None:
        note(f"{name}: there is none, so {path} was not written")
        return None
    if isinstance(media, list):
        save_subtitles(media, path)
    else:
        media.save(path)
    note(f"{name}: wrote {path}")
    return str(path)


def _report(response: Response) -> None:
    for stage_id, report in response.stage_diagnostics.items():
        note(f"{stage_id}: {', '.join(f'{key} {value}' for key, value in report.items())}")
    if response.skipped:
        note(f"skipped: {', '.join(response.skipped)}")
    firsts = [f"first {name} {seconds:.2f} s" for name, seconds in response.timings.first_chunk.items()]
    note(", ".join([*firsts, f"total {response.timings.total:.2f} s"]))
    if not response.ok:
        complain(response.error)


@contextlib.contextmanager
def _progress_bars(request: Request) -> Iterator[None]:
    screen = console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    bars = Progress(
        *columns, console=screen, auto_refresh=False, transient=screen.is_terminal, redirect_stdout=False
    )
    tasks: dict[str, TaskID] = {}
    stop = threading.Event()

    def follow() -> None:
        stopping = False
        while not stopping:
            stopping = stop.wait(0.2)
            for stage_id, (done, total) in request.progress.items():
                if stage_id not in tasks:
                    bars.start()
                    tasks[stage_id] = bars.add_task(stage_id)
                bars.update(tasks[stage_id], completed=done, total=total, refresh=True)

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        stop.set()
        follower.join()
        if tasks:
            bars.stop()
