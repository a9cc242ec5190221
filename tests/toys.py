"""Small stages and topologies for the core's tests."""

import contextlib
import sys
import threading
import time

import msr_framework as msr
from msr_framework._topology.config import parse

MORE, BLOCKED, DONE = msr.Step.MORE, msr.Step.BLOCKED, msr.Step.DONE
#: Far longer than anything here takes: it only turns a hang into a failure.
PATIENCE = 60

WHOLE = {"text": msr.Input("text")}
STREAM = {"text": msr.Input("text", streaming=True)}
TEXT = {"text": msr.Port("text")}


def toy(name, *, inputs=WHOLE, ports=TEXT, batches=True, config=None, **methods):
    """A runner whose stage has the given functions as its methods, without `self`."""
    stage = type(name, (msr.IStage,), {key: staticmethod(method) for key, method in methods.items()})
    return msr.Runner(name, build=stage, inputs=inputs, ports=ports, batches=batches, config=config)


def spell(seat):
    """One character a step."""
    text, at = seat.inputs["text"].value, seat.state or 0
    seat.state = at + 1
    if text:
        seat.emit("text", text[at])
    return MORE if at + 1 < len(text) else DONE


def shout(seat):
    text = seat.inputs["text"]
    for piece in text.read():
        seat.emit("text", piece.upper())
    return DONE if text.ended else BLOCKED


def forever(seat):
    time.sleep(0.001)
    return MORE


def raising(error):
    def method(*_):
        raise error

    return method


def inject():
    raise OSError("injected")


@contextlib.contextmanager
def switching_often():
    """Threads then change places inside the executor's critical lines, where races would be."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def config_of(stages, terminals, lanes=None):
    raw = {"schema_version": 1, "stages": stages, "terminals": terminals}
    return parse(raw | {"lanes": lanes or {"main": {"device": "cpu"}}})


def load_here(config, runners):
    return msr.Engine.load(config, runners=runners)


def chain(*runners, lanes=1, width=4, taps=()):
    """Each runner feeds the next. The last is the terminal `text`; those in `taps` are terminals too."""
    stages, source = {}, "request:text"
    for index, runner in enumerate(runners):
        lane = f"lane{index % lanes}"
        stages[runner.name] = {
            "runner": runner.name,
            "lane": lane,
            "max_batch": width,
            "inputs": {"text": source},
        }
        source = f"{runner.name}:text"
    terminals = {"text": source} | {name: f"{name}:text" for name in taps}
    config = config_of(stages, terminals, {f"lane{index}": {"device": "cpu"} for index in range(lanes)})
    return config, None, msr.StageRegistry(runners)


def speller(**methods):
    return toy("spell", **{"step": spell, **methods})


def shouter(**methods):
    return toy("shout", inputs=STREAM, **{"step": shout, **methods})


class CountingChannel(msr.StreamChannel):
    """Counts the runtime's attempts to close it."""

    closes = 0

    def _end(self, reason, error=""):
        self.closes += self.reason is None
        super()._end(reason, error)


def ask(runtime, text, channel=None, **options):
    channel = CountingChannel() if channel is None else channel
    return runtime.submit({"request:text": text}, msr.Sinks(text=channel), **options), channel


class Gate:
    """Holds a stage inside one of its calls until the test has acted."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def hold(self):
        self._reached.set()
        assert self._open.wait(PATIENCE)

    def reached(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._open.set()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


#: The threads from before this test, such as the lane of a harness that a plugin's tests share.
older_threads = set()


def lane_threads():
    """An engine's threads. The server's pools belong to the process."""
    ours = (thread for thread in set(threading.enumerate()) - older_threads if thread.name.startswith("msr-"))
    return [
        thread for thread in ours if not thread.name.startswith(("msr-parse", "msr-decode", "msr-submit"))
    ]


def check_times_add_up(request):
    timings = request.result().timings
    parts = [timings.outside, *(part for own in timings.stages.values() for part in (own.wait, own.work))]
    assert abs(sum(parts) - timings.total) < 1e-6 and min(parts) > -1e-9, timings
    assert all(0 <= own.start <= own.end <= timings.total for own in timings.stages.values()), timings
    assert request._job.state.clock.working == 0
