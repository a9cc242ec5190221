import contextlib
import logging
import os
import shlex
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import thread_place
import toy_plugin
import toys
from toys import chain

import msr_framework as msr
from msr_framework._cli import main
from msr_framework._downloads import artifacts
from msr_framework._elsewhere import replicas


@pytest.fixture(params=[1, 2], ids=["one lane", "two lanes"])
def lanes(request):
    return request.param


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def engine_of(closing):
    def load(*runners, max_pending=None, **shape):
        return closing(msr.Engine.load(*chain(*runners, **shape), max_pending=max_pending))

    return load


@pytest.fixture
def runtime_of(closing, lanes):
    return lambda *runners, **shape: closing(
        msr.MultiStageRuntime.load(*chain(*runners, lanes=lanes, **shape))
    )


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a plugin out as pip would, for this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def install(distribution, source):
        module = distribution.replace("-", "_")
        (site / f"{module}.py").write_text("import msr_framework as msr\n" + textwrap.dedent(source))
        info = site / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[msr]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(site)  # for the import caches that it clears
        return site

    yield install
    for file in site.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture
def command(install, tmp_path, monkeypatch, capsys):
    """Runs `msr` in an empty folder, with the topology `toy` installed. Gives status, stdout and stderr."""
    (install("msr-toy", Path(toy_plugin.__file__).read_text()) / "toy.toml").write_text(toy_plugin.TOPOLOGY)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    # The command sets these up for its process.
    monkeypatch.setattr(artifacts, "show_progress", False)
    yield lambda line: (main(shlex.split(line)), *capsys.readouterr())
    logging.getLogger("msr_framework").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _older_threads():
    toys.older_threads = set(threading.enumerate())


@pytest.fixture
def threaded(install, monkeypatch):
    """Installs the lane key `threaded`. On a busy machine, a far side must not seem silent."""
    monkeypatch.setattr(replicas, "SILENT_SECONDS", toys.PATIENCE)
    monkeypatch.setattr(replicas, "ANSWER_SECONDS", toys.PATIENCE)
    install("msr-threaded", "from thread_place import msr_places")
    yield thread_place
    thread_place.broken.clear()
    while thread_place.far_sides:
        (far := thread_place.far_sides.pop()).join(toys.PATIENCE)
        assert not far.is_alive()
