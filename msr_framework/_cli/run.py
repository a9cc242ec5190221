"""`msr run`: its options, and all that can be checked before any weights load."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from .._downloads import artifacts
from .._runtimes.engine import Engine
from .._topology.wiring import CheckedTopology
from . import single
from .check import checked_topology
from .console import Settings, Topology, UsageError, Verbose, note, show_log
from .file_batch import FileBatch
from .input_files import input_files
from .line_batch import LineBatch, request_file
from .outputs import check_writable, media_files, output_names, terminal_of
from .pipes import DASH, StandardInput
from .play import open_player
from .requests import check_outputs, kind_of, payload_of, typed_fields


def option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


Trace = Annotated[Path | None, option("--trace", "FILE", "Write a timeline that Perfetto opens.")]


def command(
    topology: Topology,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Further files, as from --audio *.wav.")
    ] = None,
    prompt: Annotated[str | None, option("--prompt", "TEXT", "The field `prompt`.")] = None,
    text: Annotated[str | None, option("--text", "TEXT", "The field `text`.")] = None,
    audio: Annotated[
        list[str] | None, option("--audio", "FILE", "The field `audio`. Several, or a folder, are a batch.")
    ] = None,
    image: Annotated[
        list[str] | None, option("--image", "FILE", "The field `image`. Several, or a folder, are a batch.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        option("--input", "FIELD=VALUE", "Any field, as JSON or TOML; or one option: sampling.seed=1."),
    ] = None,
    outputs: Annotated[
        list[str] | None, option("--output", "TERMINAL", "Ask for these terminals, not for all in reach.")
    ] = None,
    out_audio: Annotated[Path | None, option("--out-audio", "FILE", "Write the audio here.")] = None,
    out_video: Annotated[Path | None, option("--out-video", "FILE", "Write the video here.")] = None,
    out_image: Annotated[Path | None, option("--out-image", "FILE", "Write the picture here.")] = None,
    out_subtitles: Annotated[
        Path | None, option("--out-subtitles", "FILE", "Write subtitles here: .srt or .vtt.")
    ] = None,
    play: Annotated[bool, option("--play", None, "Play the audio as it comes.")] = False,
    speaker: Annotated[
        str | None, option("--speaker", "DEVICE", "For --play: a number, or part of a name.")
    ] = None,
    requests: Annotated[Path | None, option("--requests", "FILE", "Run each line of a JSONL file.")] = None,
    out_dir: Annotated[Path | None, option("--out-dir", "DIR", "Where a batch's results go.")] = None,
    settings: Settings = None,
    as_json: Annotated[
        bool, option("--json", None, "Print the result as JSON, in place of the text.")
    ] = False,
    trace: Trace = None,
    verbose: Verbose = False,
) -> None:
    """Run one request, or a batch of them. `-` stands for standard input or output."""
    show_log(verbose)
    checked = checked_topology(topology, settings)
    media = _named_media(checked, {"audio": audio, "image": image}, more)
    varied = _batched_field(media, requests, out_dir)
    paths = {"audio": out_audio, "video": out_video, "image": out_image, "segments": out_subtitles}
    if speaker is not None and not play:
        raise UsageError("--speaker goes with --play")
    if out_dir is not None and (play or out_audio or out_video or out_image or (requests and out_subtitles)):
        flags = "--play, --out-audio, --out-video, --out-image" + (", --out-subtitles" if requests else "")
        raise UsageError(f"a batch's media go to --out-dir, so it takes none of {flags}")
    flagged = {"prompt": prompt, "text": text} | {name: given[0] for name, given in media.items()}
    stdin = StandardInput()
    fields = typed_fields(checked, inputs or (), flagged, stdin)
    if out_subtitles and checked.graph.fields.get("transcription") == "options":
        _ask_for_word_times(fields)
    with contextlib.ExitStack() as stack:
        if varied is not None and out_dir is not None:
            del fields[varied]
            suffix = _subtitle_suffix(checked, out_subtitles)
            if outputs and suffix:
                outputs = [*outputs, terminal_of(checked, "segments", outputs, "--out-subtitles")]
            check_outputs(checked, [varied, *fields], outputs or ())
            files = input_files(varied, media[varied], out_dir)
            batch = FileBatch(
                checked, varied, files, out_dir, fields, outputs, subtitles=suffix, echo=as_json
            )
            ok = batch.run(stack.enter_context(loaded(checked, trace)) if batch.to_do else None)
        elif requests is not None and out_dir is not None:
            check_outputs(checked, checked.graph.fields, outputs or ())
            source, media_folder = stack.enter_context(request_file(requests, stdin))
            lines = LineBatch(checked, source, media_folder, out_dir, fields, outputs, echo=as_json)
            ok = lines.run(stack.enter_context(loaded(checked, trace)) if lines.to_do else None)
        else:
            payload = payload_of(checked, fields, Path())
            placed = media_files(checked, outputs, paths, as_json=as_json)
            played = [terminal_of(checked, "audio", outputs, "--play")] if play else []
            names = output_names(checked, payload, outputs, [*placed, *played])
            players = {name: stack.enter_context(contextlib.closing(open_player(speaker))) for name in played}
            engine = stack.enter_context(loaded(checked, trace))
            ok = single.run(engine, payload, names, placed, players, asked=outputs, as_json=as_json)
    raise typer.Exit(0 if ok else 1)


def _named_media(
    checked: CheckedTopology, flags: Mapping[str, list[str] | None], more: list[str] | None
) -> dict[str, list[str]]:
    media = {field: names for field, names in flags.items() if names}
    for field in media:
        kind_of(checked, field)
    if not more:
        return media
    if len(media) != 1:
        raise UsageError(
            f"unexpected argument '{more[0]}': put text that has spaces in quotes, "
            "and --audio or --image before each file"
        )
    return {field: [*names, *more] for field, names in media.items()}


def _batched_field(media: Mapping[str, list[str]], requests: Path | None, out_dir: Path | None) -> str | None:
    """The field that has another file in each request, if this is a batch of files."""
    several = [field for field, names in media.items() if len(names) > 1 or os.path.isdir(names[0])]
    if len(several) > 1 or (several and requests):
        raise UsageError("only one of --audio, --image and --requests can give a batch its requests")
    if out_dir is None and (several or requests):
        what = f"--{several[0]} with several files or a folder" if several else "--requests"
        raise UsageError(f"{what} and --out-dir go together")
    if out_dir is None or requests:
        return None
    if not media:
        raise UsageError("--out-dir and one of --audio, --image or --requests go together")
    field = (several or list(media))[0]
    if DASH in media[field]:
        raise UsageError(f"--{field} - is one request, and cannot be part of a batch")
    return field


def _ask_for_word_times(fields: dict[str, Any]) -> None:
    """The words' own times say where a long segment is best split into cues."""
    options = fields.get("transcription") or {}
    if isinstance(options, dict):
        fields["transcription"] = {**options, "timestamps": options.get("timestamps") or "word"}


def _subtitle_suffix(checked: CheckedTopology, given: Path | None) -> str | None:
    if given is None:
        return None
    terminal_of(checked, "segments", None, "--out-subtitles")
    if (suffix := "." + str(given).lower().removeprefix(".")) not in (".srt", ".vtt"):
        raise UsageError("in a batch, each file gets subtitles of its own: give --out-subtitles srt or vtt")
    return suffix


@contextlib.contextmanager
def loaded(checked: CheckedTopology, trace: Path | None) -> Iterator[Engine]:
    if trace is not None:
        check_writable(trace)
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
