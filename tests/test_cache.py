import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from msr_framework._cli import main
from msr_framework._converted import store
from msr_framework.modeling import cached

DATA = np.random.default_rng(0).integers(256, size=300_000, dtype=np.uint8)


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("MSR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "weights").write_text("first")
    return tmp_path / "weights"


def converts(source, form="int8", version=1, meanwhile=lambda: None, data=DATA):
    """Asks the cache, checks what it gives, and tells whether that had to be made."""
    made = []

    def make():
        made.append(meanwhile())
        return {"form": form}, data

    notes, found = cached(source, [source], form, version, make)
    assert (notes, bytes(found)) == ({"form": form}, data.tobytes())
    return bool(made)


def test_an_entry_is_made_once_for_each_source_form_and_version(source, place):
    assert [converts(source), converts(source), converts(source, "int4")] == [True, False, True]
    assert [converts(source, version=2), converts(source, version=2)] == [True, False]
    source.write_text("other")
    os.utime(source, (1, 1))
    assert [converts(source, version=2), converts(source, version=2)] == [True, False]
    assert len(list(place.iterdir())) == 1


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], flipped(0), flipped(10), flipped(40), flipped(-99_999)],
)
def test_a_damaged_entry_is_made_again(source, place, damage, caplog):
    converts(source)
    [entry] = place.iterdir()
    written = entry.stat().st_mtime
    entry.chmod(0o644)
    entry.write_bytes(damage(entry.read_bytes()))
    os.utime(entry, (written, written))
    assert [converts(source), converts(source)] == [True, False]
    assert "is damaged" in caplog.text


def test_a_write_between_the_samples_of_a_large_entry_is_noticed(source, place):
    data = np.zeros(2**26, np.uint8)
    converts(source, data=data)
    [entry] = place.iterdir()
    entry.chmod(0o644)
    with entry.open("r+b") as file:
        file.seek(200_000)
        file.write(b"\1")
    assert converts(source, data=data)


def test_two_writers_at_once_leave_one_whole_entry(source, place):
    both_missed = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: converts(source, meanwhile=both_missed.wait), range(2)))
    assert (converts(source), len(list(place.iterdir()))) == (False, 1)


@pytest.mark.parametrize("fault", ["no folder", "nearly full", "full while writing"])
def test_a_disk_that_takes_nothing_costs_one_warning(source, place, monkeypatch, caplog, fault):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "no folder":
        place.write_text("in the way")
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=len(DATA)))
    else:
        monkeypatch.setattr(os, "fsync", fail)
    assert [converts(source), converts(source)] == [True, True]
    assert (caplog.text.count("cannot be kept"), list(place.glob("*"))) == (1, [])


def test_the_folder_follows_the_environment(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("MSR_CACHE", "off")
    assert [converts(source), converts(source), (tmp_path / "xdg").exists()] == [True, True, False]
    monkeypatch.delenv("MSR_CACHE")
    assert [converts(source), converts(source), (tmp_path / "xdg/msr").exists()] == [True, False, True]


def test_a_write_removes_what_is_of_no_more_use(source, place, tmp_path):
    converts(source)
    for name in ("old.msr-unfinished", "new.msr-unfinished"):
        (place / name).touch()
    os.utime(place / "old.msr-unfinished", (1, 1))
    converts(source.rename(tmp_path / "moved"))
    assert [header.source for header in store.entries(place).values()] == [str(tmp_path / "moved")]
    assert [path.name for path in place.glob("*-unfinished")] == ["new.msr-unfinished"]


def test_the_command_lists_and_clears_only_its_own_files(source, place, capsys):
    converts(source)
    (place / "notes.txt").touch()
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.split() == [
        "0.4",
        "MB",
        "int8",
        str(source),
        "0.4",
        "MB",
        "in",
        str(place),
    ]
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in place.iterdir()] == ["notes.txt"]
