"""The conformance check passes a sound stage, and catches one that breaks each rule."""

import pytest
import torch
from toys import BLOCKED, DONE, MORE, STREAM, TEXT, shouter

import msr_framework as msr
from msr_framework import testing

EXAMPLES = [{"text": "one two"}, {"text": testing.Chunks("three", " four five")}]


class Number(msr.IStage):
    """Numbers the characters, one a step, with a counter for each slot as a model has a cache row."""

    def preallocate(self):
        self.counts = [0] * self.ctx.max_batch

    def prepare(self, seat):
        self.counts[seat.slot] = 0
        seat.state = []

    def step(self, seat):
        seat.state += "".join(seat.inputs["text"].read())
        if not seat.state:
            return DONE if seat.inputs["text"].ended else BLOCKED
        self.counts[self.row(seat)] += 1
        seat.emit("text", f"{self.counts[self.row(seat)]}{seat.state.pop(0)}")
        return MORE

    def row(self, seat):
        return seat.slot


class KeepsItsRow(Number):
    def prepare(self, seat):
        seat.state = []


class TidiesOnlyWhenDone(KeepsItsRow):
    def step(self, seat):
        if (answer := super().step(seat)) is DONE:
            self.counts[seat.slot] = 0
        return answer


class AssumesPrepare(Number):
    def finish(self, seat, reason):
        self.counts[seat.slot] = 0


class AssumesInput(Number):
    def finish(self, seat, reason):
        if reason == "completed":
            1 / self.counts[seat.slot]


class SpinsOnNothing(Number):
    def step(self, seat):
        answer = super().step(seat)
        return answer if self.counts[seat.slot] or not seat.inputs["text"].ended else MORE


class AdmitAssumesInput(Number):
    def admit(self, seat):
        if seat.inputs["text"].ended:
            seat.inputs["text"].value[0]


class SharesOneRow(Number):
    def row(self, seat):
        return 0


class StripsChunks(Number):
    def step(self, seat):
        seat.state += "".join(piece.strip() for piece in seat.inputs["text"].read())
        return super().step(seat)


class EmitsBytes(Number):
    def prepare(self, seat):
        seat.emit("text", b"bytes")


class KeepsSeats(Number):
    def finish(self, seat, reason):
        self.last = seat


class KeepsAHistory(Number):
    def prepare(self, seat):
        super().prepare(seat)
        vars(self).setdefault("history", {})[seat.request_id] = "seen"


def runner(stage):
    return msr.Runner("number", build=stage, inputs=STREAM, ports=TEXT, batches=True)


@pytest.mark.slow
def test_a_sound_stage_passes():
    assert testing.run(runner(Number), EXAMPLES[0]).values["text"] == "1o2n3e4 5t6w7o"
    testing.check_conformance(runner(Number), EXAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "rule"),
    [
        (KeepsItsRow, "slot reuse"),
        (TidiesOnlyWhenDone, "cancel at each step"),
        (AssumesPrepare, "finish without prepare"),
        (AssumesInput, "empty input"),
        (SpinsOnNothing, "empty input"),
        (AdmitAssumesInput, "empty input"),
        (SharesOneRow, "batched equals alone"),
        (StripsChunks, "any chunking"),
        (EmitsBytes, "declared kinds"),
        (KeepsSeats, "no state left behind"),
        (KeepsAHistory, "no state left behind"),
    ],
)
def test_a_stage_that_breaks_a_rule_is_caught_by_that_rule(stage, rule):
    with pytest.raises(testing.ConformanceError) as error:
        testing.check_conformance(runner(stage), EXAMPLES, timeout=2 if stage is SpinsOnNothing else 60)
    assert error.value.rule == rule


def test_a_reused_buffer_is_caught():
    class Reuses(msr.IStage):
        def step(self, seat):
            seat.state = torch.zeros(1) if seat.state is None else seat.state
            seat.emit("x", seat.state.add_(1))
            return MORE if seat.state < 3 else DONE

    with pytest.raises(testing.ConformanceError, match="clone a reused buffer"):
        testing.check_conformance(msr.Runner("reuses", build=Reuses, ports={"x": msr.Port("hidden")}), [{}])


def test_chunks_arrive_one_a_step_and_requests_beyond_the_slots_wait_their_turn():
    reads = []

    def step(seat):
        reads.append(seat.inputs["text"].read())
        return DONE if seat.inputs["text"].ended else BLOCKED

    with testing.Harness(shouter(step=step, diagnostics=lambda seat: {"slot": seat.slot})) as harness:
        outcomes = harness.run_many([{"text": testing.Chunks("a", "b")}, {"text": "c"}])
    assert reads == [["a"], ["b"], [], ["c"]]
    assert [outcome.diagnostics for outcome in outcomes] == [{"slot": 0}] * 2


def test_a_failure_comes_with_the_stages_own_exception():
    with pytest.raises(msr.RequestFailed) as failure:
        testing.run(shouter(step=lambda seat: {}["key"]), {"text": "a"})
    assert isinstance(failure.value.__cause__, KeyError)
