"""A cancel that comes between a lane's last look at a request and the step of its function."""

from collections.abc import Iterator

from toys import PATIENCE, config_of, eventually

import msr_framework as msr
from msr_framework._functions.stage import FunctionStage


def test_the_error_that_stops_a_cancelled_reader_does_not_fail_its_request(monkeypatch):
    def echo(text: Iterator[str]) -> Iterator[str]:
        yield from text

    feed, sink, step = msr.StreamChannel(), msr.StreamChannel(), FunctionStage.step

    def late_step(stage, seat):
        wait = seat.state.streams["text"].wait
        eventually(lambda: wait.begun)
        sink.cancel()
        wait.end()
        eventually(lambda: seat.state.done)
        return step(stage, seat)

    monkeypatch.setattr(FunctionStage, "step", late_step)
    stages = {"echo": {"runner": "echo", "lane": "main", "inputs": {"text": "request:text"}}}
    config = config_of(stages, {"text": "echo:text"}, {"main": {"device": "cpu"}})
    with msr.Engine.load(config, runners=msr.StageRegistry([msr.stage(echo, name="echo")])) as engine:
        feed.push("one")
        response = engine.submit({"request:text": feed}, msr.Sinks(text=sink)).result(PATIENCE)
    assert response.ok and response.terminal_reasons == {"text": "cancelled"}
