"""Files from the Hugging Face hub. What is cached is used without asking, and no download waits for ever."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import LoadError, describe
from .watched import Stalled, run_watched

_log = logging.getLogger(__name__)

#: How long a download may bring nothing, unless HF_HUB_DOWNLOAD_TIMEOUT is set.
_STALL_SECONDS = 30
#: How long the hub has to list a repository, if what the cache holds may well be enough.
_BRIEF_SECONDS = 2
#: The hub's library reports progress once a chunk. With its own 10 MiB, a slow line would look stalled.
_CHUNK_BYTES = 1 << 16
#: The snapshots that the hub did not list in time, so that it is not waited for again at each fetch.
_unlisted: set[Path] = set()


def download(repo: str, revision: str | None, patterns: list[str], *, refresh: bool, shown: bool) -> Path:
    """The snapshot's folder, with all files that match. Only `refresh` looks for a newer commit."""
    from huggingface_hub import constants

    with _asking():
        folder = _snapshot(repo, revision, patterns, refresh)
        sizes = _listing(repo, folder) or {}
        wanted = {
            name: sizes[name]
            for name in _matching(list(sizes), patterns)
            if not (folder / name).is_file() or (refresh and (folder / name).stat().st_size != sizes[name])
        }
        if wanted and constants.HF_HUB_OFFLINE:
            raise _offline(next(iter(wanted)))
        if wanted:
            _download_files(repo, folder, wanted, shown)
    return folder


def file_names(repo: str, revision: str | None, *, refresh: bool) -> list[str]:
    """Those of the commit that `download` uses or, if it cannot be listed, those that are cached."""
    with _asking():
        folder = _snapshot(repo, revision, ["*"], refresh)
        return list(_listing(repo, folder) or _held(folder))


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    from huggingface_hub import constants

    # The variable is for the hub's native downloader.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    try:
        yield
    except Stalled as stall:
        raise LoadError(f"nothing came from {constants.ENDPOINT} for {stall}; check the network") from None
    except LoadError:
        raise
    except Exception as error:  # Its versions raise the errors of different HTTP libraries.
        raise LoadError(describe(error)) from error


def _held(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _offline(what: str) -> LoadError:
    return LoadError(f"{what} is not in the cache, and HF_HUB_OFFLINE is set; run `msr pull` without it")


def _patience() -> float:
    from huggingface_hub import constants

    return constants.HF_HUB_DOWNLOAD_TIMEOUT if os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") else _STALL_SECONDS


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    return list(filter_repo_objects(names, allow_patterns=patterns))


def _listing(repo: str, folder: Path) -> dict[str, int] | None:
    """The size of each file in the snapshot's commit. A cache that other programs filled may not know."""
    from huggingface_hub import errors, get_cached_repo_tree

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path: file.size for file in get_cached_repo_tree(repo, revision=folder.name)}
    return None


def _snapshot(repo: str, revision: str | None, patterns: list[str], refresh: bool) -> Path:
    """The cached commit is kept, so that a model's files are of one version however late they are fetched."""
    from huggingface_hub import constants, errors, snapshot_download

    # With no pattern to match, the hub's library only finds the commit and caches its list of files.
    find: Any = functools.partial(
        snapshot_download, repo, revision=revision, allow_patterns=[], tqdm_class=_bar(shown=False)
    )
    try:
        cached = Path(find(local_files_only=True))
    except errors.LocalEntryNotFoundError:
        if constants.HF_HUB_OFFLINE:
            raise _offline("it") from None
        cached = None
    may_do = False
    if cached is not None and not refresh:
        if _listing(repo, cached) is not None:
            return cached
        may_do = bool(_matching(_held(cached), patterns))
        if may_do and cached in _unlisted:
            return cached
        find = functools.partial(find, revision=cached.name)

    def listed() -> Path:
        # Older versions of the hub's library do not wrap a failed listing.
        with contextlib.suppress(errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
            if _listing(repo, folder := Path(find())) is not None or constants.HF_HUB_OFFLINE:
                return folder
        return Path(find(revision=_commit_of_files(repo, revision)))

    try:
        with _no_warning_of_no_match():
            return run_watched([listed], _BRIEF_SECONDS if may_do else min(_patience(), _STALL_SECONDS))[0]
    except Exception:  # A stall, or an error of whichever HTTP library the hub's version has.
        if cached is None or not may_do:
            raise
        _log.warning("the hub does not answer, so the cached files of %s are used as they are", repo)
        _unlisted.add(cached)
        return cached


def _commit_of_files(repo: str, revision: str | None) -> str:
    """A mirror may name a newer commit than it can list. A file asked for by branch tells the one it has."""
    from huggingface_hub import HfApi, RepoFile, hf_hub_download

    entries = HfApi().list_repo_tree(repo, revision=revision)
    name = min((entry.size, entry.path) for entry in entries if isinstance(entry, RepoFile))[1]
    return Path(hf_hub_download(repo, name, revision=revision, tqdm_class=_bar(shown=False))).parent.name


@contextlib.contextmanager
def _no_warning_of_no_match() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    log = logging.getLogger("huggingface_hub._snapshot_download")
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def _bar(*, shown: bool) -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        # Or tqdm starts a thread that never ends, even for a bar that is not shown.
        monitor_interval = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            options.update({"delay": 0.5, "leave": False} if shown else {"disable": True})
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    return Bar


def _download_files(repo: str, folder: Path, sizes: dict[str, int], shown: bool) -> None:
    """Not by `snapshot_download`: Python cannot exit while one of its threads waits for the network."""
    from huggingface_hub import hf_hub_download

    counts, lock = {"written": 0.0, "received": 0.0}, threading.Lock()

    class Counter(_bar(shown=False)):  # type: ignore[misc]
        def update(self, n: float = 1) -> None:
            with lock:
                counts["written"] += n

        # The hub's native downloader writes in large blocks, and reports here what it has received.
        def update_transfer(self, n: float = 1) -> None:
            with lock:
                counts["received"] += n

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            pass

    def progress() -> object:
        total.update(counts["written"] - total.n)
        # Another process may be downloading the same file, while this one waits for its lock.
        unfinished = []
        for file in folder.parents[1].glob("blobs/*.incomplete"):
            with contextlib.suppress(OSError):
                unfinished.append(file.stat().st_size)
        return counts.copy(), sum(unfinished)

    get = functools.partial(hf_hub_download, repo, revision=folder.name, tqdm_class=Counter)
    calls = [functools.partial(get, name, force_download=(folder / name).is_file()) for name in sizes]
    with _bar(shown=shown)(desc=repo, total=sum(sizes.values()), unit="B", unit_scale=True) as total:
        run_watched(calls, _patience(), progress)
