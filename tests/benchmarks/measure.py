"""What the benchmarks share: timing contenders in turns, reporting, and cold starts."""

import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

RESULTS = Path(__file__).resolve().parents[2] / "build" / "bench"
THREADS = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def in_turns(contenders, rounds=5, warmups=1):
    """The median of each contender's figures, by name.

    A contender is a function that runs once and returns a number, or a dict of numbers. They take turns,
    so that a machine whose speed drifts treats them alike.
    """
    samples = {name: [] for name in contenders}
    for turn in range(warmups + rounds):
        for name, run in contenders.items():
            # Thread pools spin for a while after their work, which would slow the next contender.
            time.sleep(0.05)
            figure = run()
            if turn >= warmups:
                samples[name].append(figure)
    return {name: _median(figures) for name, figures in samples.items()}


def _median(figures):
    if isinstance(figures[0], dict):
        return {key: statistics.median(figure[key] for figure in figures) for key in figures[0]}
    return statistics.median(figures)


class Apart:
    """Keeps `make(*args)` in a process of its own, where `call(function)` runs `function(that)`.

    Contenders that use OpenMP must not share a process: once it has more threads than cores, even idle ones,
    OpenMP stops spinning, which slows llama.cpp badly. Functions must be defined at a module's top level.
    """

    def __init__(self, make, *args):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_keep, make, args).result()

    def call(self, function, *args):
        return self._process.submit(_use, function, args).result()


_kept = []


def _keep(make, args):
    _kept.append(make(*args))


def _use(function, args):
    return function(_kept[0], *args)


def seconds(run):
    """How long a call takes."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def cold_start(load, use=""):
    """Runs two pieces of Python source in a fresh process, in which this folder's modules can be imported.

    Gives the seconds that `load` took, imports included, and the peak resident memory once `use` has run.
    """
    program = "\n".join(
        [
            "import time as _time; _start = _time.perf_counter()",
            load,
            "_loaded = _time.perf_counter() - _start",
            use,
            "import measure as _measure; print(); print(_loaded, _measure.peak_memory_mb())",
        ]
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    loaded, peak = map(float, done.stdout.splitlines()[-1].split())
    return {"load_s": loaded, "peak_mb": peak}


def peak_memory_mb():
    if sys.platform == "linux":
        # getrusage would count the parent's memory at the time of the fork.
        return int(_proc_field("self/status", "VmHWM").split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _proc_field(file, name):
    lines = Path("/proc", file).read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def report(name, rows):
    """Prints rows (dicts) as a table, and writes them to build/bench/NAME.json."""
    processor = _proc_field("cpuinfo", "model name") if sys.platform == "linux" else platform.processor()
    machine = f"{processor or platform.machine()}, {THREADS} cores"
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=name, caption=machine)
    for row in rows:
        table.add_row(*(Text(_cell(row.get(column))) for column in columns))
    Console(width=None if sys.stdout.isatty() else 160).print(table)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=2) + "\n")


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def checkpoint_folder(repo):
    """The files of the commit that transformers loads."""
    from huggingface_hub import hf_hub_download, snapshot_download

    commit = Path(hf_hub_download(repo, "config.json")).parent.name
    patterns = ["*config.json", "tokenizer.json", "model*.safetensors"]
    return Path(snapshot_download(repo, revision=commit, allow_patterns=patterns))
