"""`msr run` for one request: text to stdout as it comes, all else to stderr."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .._errors import RequestFailed
from .._execution.executor import Sinks
from .._runtimes.engine import Engine, Request
from .._runtimes.results import plain_value, result_of
from .._seats.channels import StreamChannel
from .._seats.request import Response
from .console import complain, console, note, write
from .outputs import STDOUT, save
from .play import Player, playing
from .requests import drain


def run(
    engine: Engine,
    payload: Mapping[str, Any],
    outputs: list[str],
    files: Mapping[str, Path],
    players: Mapping[str, Player],
    *,
    asked: list[str] | None,
    as_json: bool,
) -> bool:
    kinds = engine.terminals
    channels = {name: StreamChannel() for name in outputs}
    streamed = None if as_json else next((name for name in outputs if kinds[name] == "text"), None)
    request = engine.submit(payload, Sinks(**channels))
    # Text makes way for media that go to standard output.
    out = sys.stderr if STDOUT in files.values() else sys.stdout
    with contextlib.ExitStack() as stack:
        heard = {
            name: stack.enter_context(playing(player, request, channels.pop(name)))
            for name, player in players.items()
        }
        if streamed is not None:
            _stream(request, channels.pop(streamed), out)
        else:
            with _progress_bars(request):
                request.result()
    response = request.result()
    chunks = {name: drain(channel) for name, channel in channels.items()}
    for name, listener in heard.items():
        sound = listener.result()
        if name in files:
            chunks[name] = sound
        elif response.ok and not sound:
            note(f"{name}: there is none, so nothing was played")
    values = engine.outputs_of(response, chunks, asked)
    for name, path in files.items():
        values[name] = save(name, kinds[name], values.get(name), path) if response.ok else None
    if as_json:
        write(json.dumps(result_of(response, values), default=plain_value) + "\n", sys.stdout)
    else:
        for name, value in values.items():
            if name not in files:
                shown = (
                    value
                    if isinstance(value, str)
                    else json.dumps(value, default=plain_value, ensure_ascii=False)
                )
                write(f"{name}: {shown}\n", sys.stderr if streamed else out)
    _report(response)
    for player in players.values():
        player.finish()
    return response.ok


def _stream(request: Request, channel: StreamChannel, out: TextIO) -> None:
    last = "\n"
    with contextlib.ExitStack() as bars:
        bars.enter_context(_progress_bars(request))
        with contextlib.suppress(RequestFailed):
            for chunk in channel:
                # On one screen, bars and text would overwrite each other.
                if out.isatty():
                    bars.close()
                write(chunk, out)
                last = chunk or last
        if not last.endswith("\n"):
            write("\n", out)
        request.result()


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
