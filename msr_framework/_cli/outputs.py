"""Which terminals one request asks for, and the files that their media go to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._media.audio import audio_encoding
from .._media.image import image_format, save_image
from .._media.subtitles import save_subtitles, subtitle_format
from .._media.video import video_container
from .._topology.wiring import CheckedTopology
from .console import UsageError, note
from .pipes import DASH, copy_to_stdout, scratch_file
from .requests import MEDIA, TENSORS, check_outputs, default_outputs

STDOUT = Path(DASH)


class _FileKind(NamedTuple):
    flag: str
    #: Refuses a suffix that names no format.
    check_suffix: Callable[[Path], object]
    #: The format on standard output.
    piped_suffix: str


_FILES = {
    "audio": _FileKind("--out-audio", audio_encoding, ".wav"),
    "video": _FileKind("--out-video", video_container, ".mp4"),
    "image": _FileKind("--out-image", image_format, ".png"),
    "segments": _FileKind("--out-subtitles", subtitle_format, ".srt"),
}


def _kinds(kind: str) -> tuple[str, ...]:
    return ("image", "images") if kind == "image" else (kind,)


def terminal_of(checked: CheckedTopology, kind: str, asked: list[str] | None, flag: str) -> str:
    names = [name for name, its_kind in checked.terminals.items() if its_kind in _kinds(kind)]
    if not names:
        raise UsageError(f"{flag}: this topology gives no {kind}; it gives {', '.join(checked.terminals)}")
    return next((name for name in [*(asked or ()), kind] if name in names), names[0])


def media_files(
    checked: CheckedTopology, asked: list[str] | None, paths: Mapping[str, Path | None], *, as_json: bool
) -> dict[str, Path]:
    """From a path for each kind to one for each terminal."""
    files, piped = {}, ["--json"] if as_json else []
    for kind, path in paths.items():
        if path is None:
            continue
        flag, check_suffix, _ = _FILES[kind]
        files[terminal_of(checked, kind, asked, flag)] = path
        if path != STDOUT:
            check_suffix(path)
            check_writable(path)
            continue
        if kind != "segments" and sys.stdout.isatty():
            raise UsageError(f"{flag} - would write {kind} to the terminal; send it to a pipe or a file")
        piped.append(f"{flag} -")
    if len(piped) > 1:
        raise UsageError(f"{' and '.join(piped)} cannot share standard output")
    return files


def output_names(
    checked: CheckedTopology, payload: Mapping[str, Any], asked: list[str] | None, placed: list[str]
) -> list[str]:
    """`placed` are the terminals that go to a file or to the loudspeaker."""
    names = list(dict.fromkeys([*(asked or default_outputs(checked, payload, [*MEDIA, *TENSORS])), *placed]))
    # With nothing to give, a terminal is tried all the same, for the message that says what it lacks.
    names = names or default_outputs(checked, payload, ())[:1] or list(checked.terminals)[:1]
    check_outputs(checked, payload, names)
    for name in names:
        kind = checked.terminals[name]
        if kind in MEDIA and name not in placed:
            play = ", or hear it with --play" if kind == "audio" else ""
            raise UsageError(
                f"terminal '{name}' gives {kind}: say where it goes with --out-{kind} FILE{play}"
            )
    return names


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def save(name: str, kind: str, media: Any, path: Path) -> str | list[str] | None:
    if kind not in _kinds("image"):
        return _save(name, kind, media, path)
    # Chunks that do not join come as a list, and each chunk of `images` is a list too.
    chunks = media if isinstance(media, list) else [] if media is None else [media]
    images = [image for chunk in chunks for image in (chunk if isinstance(chunk, list) else [chunk])]
    if len(images) < 2:
        return _save(name, "image", images[0] if images else None, path)
    if path == STDOUT:
        raise UsageError(f"terminal '{name}' gave {len(images)} pictures, and standard output takes one")
    paths = [path.with_stem(f"{path.stem}-{number}") for number in range(1, len(images) + 1)]
    for image, numbered in zip(images, paths, strict=True):
        _save(name, "image", image, numbered)
    return list(map(str, paths))


def _save(name: str, kind: str, media: Any, path: Path) -> str | None:
    if media is None:
        note(f"{name}: there is none, so {'nothing was' if path == STDOUT else f'{path} was not'} written")
        return None
    if path == STDOUT:
        with scratch_file(f"output{_FILES[kind].piped_suffix}") as file:
            _write(kind, media, file)
            copy_to_stdout(file)
    else:
        _write(kind, media, path)
        note(f"{name}: wrote {path}")
    return str(path)


def _write(kind: str, media: Any, path: Path) -> None:
    if kind == "segments":
        save_subtitles(media, path)
    elif kind == "image":
        save_image(media, path)
    else:
        media.save(path)
