"""A lane in a process beside one in a thread: `chunks`, `tensors`, `python`, `mishaps`, `voice`, or all."""

import contextlib
import ctypes
import http.client
import itertools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

from measure import Apart, in_turns, report, seconds

import msr_framework as msr
from msr_framework._topology.config import parse

PLACES = {"thread": False, "process": True}


class Relay(msr.IStage):
    """Gives back text as it is, and of a tensor its sum, so that all of it is read."""

    def step(self, seat):
        for chunk in (source := seat.inputs["x"]).read():
            seat.emit("x", chunk if isinstance(chunk, str) else str(chunk.sum().item()))
        return msr.Step.DONE if source.ended else msr.Step.BLOCKED


relay = msr.Runner("relay", build=Relay, inputs={"x": msr.Input("any", True)}, ports={"x": msr.Port("text")})


@msr.stage
def count(x: str) -> Annotated[str, msr.Kind("text")]:
    return str(sum(number * number % 7 for number in range(int(x))))


@msr.stage
def ticks(x: str) -> Iterator[str]:
    for _ in range(int(x)):
        time.sleep(0.02)
        yield "."


@msr.stage
def mishap(x: str) -> str:
    if x == "segfault":
        ctypes.string_at(0)
    # A library that is opened in this way keeps the GIL during a call.
    return str(ctypes.PyDLL(None).sleep(5))


def load(runner, port, moved, lanes="a"):
    stages = {
        it: {"runner": f"{__file__}:{runner}", "lane": it, "inputs": {"x": "request:x"}} for it in lanes
    }
    placed = {it: {"device": "cpu", "threads": 1, "process": moved} for it in lanes}
    terminals = {it: f"{it}:{port}" for it in lanes}
    return msr.Engine.load(
        parse({"schema_version": 1, "stages": stages, "terminals": terminals, "lanes": placed})
    )


def median_trip(send, receive, chunk, trips):
    return statistics.median(seconds(lambda: (send(chunk), receive())) for _ in range(trips))


def through(engine, chunk, trips):
    """Seconds from a push to its answer at the sink, with one chunk under way at a time."""
    feed, sink = msr.StreamChannel(), msr.StreamChannel()
    request = engine.submit({"request:x": feed}, msr.Sinks(a=sink))
    trip = median_trip(feed.push, sink.__next__, chunk, trips)
    feed.close()
    assert request.result().ok
    return trip


def answer(pipe):
    import torch

    torch.set_num_threads(1)
    while (chunk := pipe.recv()) is not None:
        pipe.send(chunk if isinstance(chunk, str) else str(chunk.sum().item()))


@contextlib.contextmanager
def relays():
    """Each takes a chunk and a count of trips. The pipe has no runtime at either end."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=answer, args=[theirs], daemon=True).start()
    with load("relay", "x", False) as thread, load("relay", "x", True) as process:
        yield {
            "thread": partial(through, thread),
            "process": partial(through, process),
            "multiprocessing.Pipe": partial(median_trip, ours.send, ours.recv),
        }
    ours.send(None)


def chunks():
    with relays() as ways:
        trips = in_turns({name: partial(way, "word", 2000) for name, way in ways.items()})
    rows = [
        {
            "lane": name,
            "there and back us": trip * 1e6,
            "added to a crossing us": (trip - trips["thread"]) * 5e5,
        }
        for name, trip in trips.items()
    ]
    for name, moved in PLACES.items():
        with load("relay", "x", moved) as engine:
            ask = partial(engine.generate, x="word")
            request = statistics.median(seconds(ask) for _ in range(1000))
        rows[list(trips).index(name)]["a whole request us"] = request * 1e6
    report("lanes_chunks", rows)


def tensors():
    import torch

    rows = []
    with relays() as ways:
        for megabytes in (0.125, 1, 16, 128):
            block = torch.rand(int(megabytes * 250_000))
            # torch's pickling would move the tensor itself to shared memory, and so copy it only once.
            given = {"process": block, "multiprocessing.Pipe": block.numpy()}
            trips = max(3, int(100 / max(1, megabytes)))
            took = in_turns({name: partial(ways[name], chunk, trips) for name, chunk in given.items()})
            rows.append(
                {"MB": megabytes} | {f"{name} GB/s": block.nbytes / it / 1e9 for name, it in took.items()}
            )
    report("lanes_tensors", rows)


def python():
    with load("count", "text", False, "ab") as threads, load("count", "text", True, "ab") as processes:
        engines = {"threads": threads, "processes": processes}
        took = in_turns(
            {name: partial(seconds, partial(it.generate, x="10000000")) for name, it in engines.items()}
        )
    report(
        "lanes_python", [{"lanes": name, "s": it, "speed": took["threads"] / it} for name, it in took.items()]
    )


def mishaps():
    """The longest gap in one model's stream over HTTP, while another model of that server misbehaves."""
    sys.path.append(str(Path(__file__).parents[1]))
    from served import serve

    rows = []
    for place, what in [
        ("process", None),
        ("process", "segfault"),
        ("process", "GIL for 5 s"),
        ("thread", "GIL for 5 s"),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            for name, moved in (("ticks", False), ("mishap", PLACES[place])):
                Path(folder, f"{name}.toml").write_text(
                    f'schema_version = 1\nterminals.text = "a:text"\nlanes.a.process = {json.dumps(moved)}\n'
                    f'stages.a = {{ runner = "{__file__}:{name}", inputs.x = "request:x" }}\n'
                )
            with serve(Path(folder), *Path(folder).glob("*.toml"), may_grow=1 << 40) as server:
                answer = ThreadPoolExecutor(1).submit(upset, server, what)
                stream = post(server, "ticks", x="400", stream=True)
                times, status = [time.perf_counter() for line in stream if b"chunk" in line], answer.result()
        gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        rows.append({"its lane": place, "mishap": what, "its status": status, "longest gap s": gap})
    report("lanes_mishaps", rows)


def upset(server, what):
    time.sleep(1)
    return what and post(server, "mishap", x=what).status


def post(server, model, **fields):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", f"/v1/run/{model}", json.dumps(fields), {"Content-Type": "application/json"})
    return connection.getresponse()


def voice():
    import clips
    from voice_chat import QUESTIONS, converse
    from voice_stacks import Msr

    questions = [clips.speak(text) for text in QUESTIONS]

    def contender(moved):
        process, asked = Apart(Msr, {"lanes.speak.process": moved}), iter(questions)
        return lambda: process.call(converse, [next(asked)], {"first_only": True})[0][0][0]

    waits = in_turns({name: contender(moved) for name, moved in PLACES.items()}, rounds=len(questions) - 1)
    report(
        "lanes_voice",
        [{"voice": n, "first audio s": it, "ratio": it / waits["thread"]} for n, it in waits.items()],
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("chunks", "tensors", "python", "mishaps", "voice"):
        globals()[part]()
