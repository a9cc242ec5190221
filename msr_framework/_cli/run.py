"""`msr run`: its options, and all that can be checked before any weights load."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from .._execution import artifacts
from .._media.audio import audio_encoding
from .._media.subtitles import subtitle_format
from .._media.video import video_container
from .._runtimes.engine import Engine
from .._topology.wiring import CheckedTopology
from . import batch, single
from .check import checked_topology
from .console import Settings, Topology, UsageError, note, show_log
from .requests import MEDIA, TENSORS, check_outputs, default_outputs, payload_of, typed_fields

#: For each kind that can go to a file: its flag, and what refuses a suffix that names no format.
_FILES: dict[str, tuple[str, Callable[[Path], object]]] = {
    "audio": ("--out-audio", audio_encoding),
    "video": ("--out-video", video_container),
    "segments": ("--out-subtitles", subtitle_format),
}


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def command(
    topology: Topology,
    prompt: Annotated[str | None, _option("--prompt", "TEXT", "The field `prompt`.")] = None,
    text: Annotated[str | None, _option("--text", "TEXT", "The field `text`.")] = None,
    audio: Annotated[str | None, _option("--audio", "FILE", "The field `audio`.")] = None,
    image: Annotated[str | None, _option("--image", "FILE", "The field `image`.")] = None,
    inputs: Annotated[
        list[str] | None, _option("--input", "FIELD=VALUE", "Any field, or one option: sampling.seed=1.")
    ] = None,
    outputs: Annotated[
        list[str] | None, _option("--output", "TERMINAL", "Ask for these terminals, not for all in reach.")
    ] = None,
    out_audio: Annotated[Path | None, _option("--out-audio", "FILE", "Write the audio here.")] = None,
    out_video: Annotated[Path | None, _option("--out-video", "FILE", "Write the video here.")] = None,
    out_subtitles: Annotated[
        Path | None, _option("--out-subtitles", "FILE", "Write subtitles here: .srt or .vtt.")
    ] = None,
    requests: Annotated[Path | None, _option("--requests", "FILE", "Run each line of a JSONL file.")] = None,
    out_dir: Annotated[
        Path | None, _option("--out-dir", "DIR", "Where the results of --requests go.")
    ] = None,
    settings: Settings = None,
    as_json: Annotated[
        bool, _option("--json", None, "Print the result as JSON, in place of the text.")
    ] = False,
    trace: Annotated[Path | None, _option("--trace", "FILE", "Write a timeline that Perfetto opens.")] = None,
    verbose: Annotated[bool, _option("--verbose", None, "Show a failing stage's traceback.")] = False,
) -> None:
    """Run one request, or a file of them."""
    show_log(verbose)
    checked = checked_topology(topology, settings)
    fields = typed_fields(checked, inputs or ())
    for name, value in {"prompt": prompt, "text": text, "audio": audio, "image": image}.items():
        if value is not None and fields.setdefault(name, value) is not value:
            raise UsageError(f"the field '{name}' is given twice")
    payload = payload_of(checked, fields, Path())
    if out_subtitles and checked.graph.fields.get("transcription") == "options":
        # The words' own times say where a long segment is best split into cues.
        options = payload.get("request:transcription", {})
        payload["request:transcription"] = {**options, "timestamps": options.get("timestamps") or "word"}
    if (requests is None) != (out_dir is None):
        raise UsageError("--requests and --out-dir go together")
    if requests is not None and out_dir is not None:
        if out_audio or out_video or out_subtitles:
            flags = "--out-audio, --out-video or --out-subtitles"
            raise UsageError(f"with --requests, media go to --out-dir, not to {flags}")
        check_outputs(
            checked, dict.fromkeys(f"request:{name}" for name in checked.graph.fields), outputs or ()
        )
        work = batch.Batch(checked, requests, out_dir, payload, outputs, echo=as_json)
        with _loaded(checked, trace) as engine:
            ok = work.run(engine)
    else:
        paths = {"audio": out_audio, "video": out_video, "segments": out_subtitles}
        files = _media_files(checked, outputs or [], paths)
        names = _outputs(checked, payload, outputs, files)
        with _loaded(checked, trace) as engine:
            ok = single.run(engine, payload, names, files, asked=outputs, as_json=as_json)
    raise typer.Exit(0 if ok else 1)


def _media_files(
    checked: CheckedTopology, asked: list[str], paths: dict[str, Path | None]
) -> dict[str, Path]:
    files = {}
    for kind, path in paths.items():
        if path is None:
            continue
        names = [name for name, its_kind in checked.terminals.items() if its_kind == kind]
        flag, check_suffix = _FILES[kind]
        if not names:
            raise UsageError(
                f"{flag}: this topology gives no {kind}; it gives {', '.join(checked.terminals)}"
            )
        check_suffix(path)
        _check_writable(path)
        files[next((name for name in [*asked, kind] if name in names), names[0])] = path
    return files


def _outputs(
    checked: CheckedTopology, payload: dict[str, Any], asked: list[str] | None, files: dict[str, Path]
) -> list[str]:
    names = list(dict.fromkeys([*(asked or default_outputs(checked, payload, [*MEDIA, *TENSORS])), *files]))
    # With nothing to give, a terminal is tried all the same, for the message that says what it lacks.
    names = names or default_outputs(checked, payload, ())[:1] or list(checked.terminals)[:1]
    check_outputs(checked, payload, names)
    for name in names:
        kind = checked.terminals[name]
        if kind in MEDIA and name not in files:
            raise UsageError(f"terminal '{name}' gives {kind}: say where it goes with --out-{kind} FILE")
    return names


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


@contextlib.contextmanager
def _loaded(checked: CheckedTopology, trace: Path | None) -> Iterator[Engine]:
    if trace is not None:
        _check_writable(trace)
    artifacts.show_progress = True
    with contextlib.ExitStack() as stack:
        # Ended like Ctrl-C, so that no half-written file stays.
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        start = perf_counter()
        try:
            engine = stack.enter_context(Engine.load(checked.config))
            note(f"loaded in {perf_counter() - start:.1f} s")
            if trace is not None:
                stack.enter_context(engine._executor.tracing(trace))
            yield engine
        except KeyboardInterrupt:
            note("\ncancelled")
            raise
