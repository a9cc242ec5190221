"""The stage contract as a check that any runner can be put through."""

from __future__ import annotations

import gc
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._errors import Refused
from .._kinds import kind_named
from .._stages.runner import Runner
from ._harness import Harness
from ._trial import Chunks, Trial
from ._values import cut, difference, length, references_from

Inputs = Mapping[str, Any]

#: Cancels are tried after each of this many steps, and from there on at every doubling.
_EVERY_STEP_UP_TO = 32
_MOST_PIECES = 256


class ConformanceError(AssertionError):
    """A runner broke the rule that `rule` names."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def check_conformance(
    runner: Runner,
    examples: Sequence[Inputs],
    *,
    tolerance: float = 0.0,
    rechunk: bool = True,
    **options: Any,
) -> None:
    """Raise `ConformanceError` at the first rule that the runner breaks.

    `examples` are requests as `Harness.run` takes them: short, repeatable, and two or more that differ.
    Numbers in the outputs may differ by `tolerance`. With `rechunk=False` the chunks of a streaming input are
    its units, and only their timing varies. The other options are `Harness`'s.
    """
    if not examples:
        raise ValueError("the conformance check needs at least one example request")
    with Harness(runner, **{"max_batch": 2, "timeout": 120.0, **options}) as harness:
        check = _Check(harness, runner, examples, tolerance)
        check.slot_reuse()
        check.finish_without_prepare()
        check.cancel_at_each_step()
        check.empty_input()
        check.any_chunking(rechunk)
        if runner.batches:
            check.batched_equals_alone()
        check.no_state_left_behind()


class _Check:
    def __init__(
        self, harness: Harness, runner: Runner, examples: Sequence[Inputs], tolerance: float
    ) -> None:
        self._harness, self._runner, self._examples, self._tolerance = harness, runner, examples, tolerance
        self._alone = [self._first_run(index) for index in range(len(examples))]

    def slot_reuse(self) -> None:
        for index in reversed(range(len(self._examples))):
            self._repeat("slot reuse", index, "in a slot that another request had used")

    def finish_without_prepare(self) -> None:
        rule = "finish without prepare"
        self._expect_ok(rule, self._play(self._examples[0], cancel_after=0), "cancelled while it was queued")
        self._repeat(rule, 0, "after a request that was never prepared")

    def cancel_at_each_step(self) -> None:
        rule = "cancel at each step"
        index = max(range(len(self._examples)), key=lambda i: self._alone[i].steps)
        last = self._alone[index].steps
        for steps in range(1, last + 1):
            if steps <= _EVERY_STEP_UP_TO or steps.bit_count() == 1 or steps == last:
                trial = self._play(self._examples[index], cancel_after=steps)
                self._expect_ok(rule, trial, f"example {index}, cancelled in step {steps}")
                self._repeat(rule, steps % len(self._examples), f"after a cancel in step {steps}")

    def empty_input(self) -> None:
        rule, tried = "empty input", set[str]()
        for index, example in enumerate(self._examples):
            for name in example.keys() - tried:
                tried.add(name)
                for empty in (Chunks(), "") if self._runner.inputs[name].kind == "text" else (Chunks(),):
                    trial = self._play_unless_refused(rule, {**example, name: empty})
                    if trial and not trial.response.ok and not trial.chose_to_fail:
                        advice = "end cleanly, or return seat.fail(why); a function may raise ValueError"
                        detail = f"with '{name}' empty, {trial.response.error}; {advice}"
                        raise ConformanceError(rule, detail) from trial.raised
                self._repeat(rule, index, f"after a request whose '{name}' was empty")

    def any_chunking(self, rechunk: bool) -> None:
        rule = "any chunking"
        for index, example in enumerate(self._examples):
            streamed = {
                k: v if isinstance(v, Chunks) else Chunks(v) for k, v in example.items() if v is not None
            }
            for burst in (True, False):
                if trial := self._play_unless_refused(rule, streamed, burst=burst):
                    pace = "all at once" if burst else "a chunk a step"
                    self._expect_same(rule, index, trial, f"with its inputs from upstream, {pace}")
            for name, pieces in self._cuttings(streamed) if rechunk else ():
                trial = self._play({**example, name: Chunks(*pieces)})
                self._expect_same(rule, index, trial, f"with '{name}' in {len(pieces)} chunks")

    def batched_equals_alone(self) -> None:
        rule, count = "batched equals alone", len(self._examples)
        # With the first one cancelled, the rest join at different steps and lose a neighbour midway.
        for order, cancel_after in (([*range(count), 0], None), ([0, *reversed(range(count)), 0], 1)):
            first = Trial(self._runner, self._examples[order[0]], cancel_after=cancel_after)
            trials = [first, *(Trial(self._runner, self._examples[index]) for index in order[1:])]
            self._harness._play(trials)
            for index, trial in list(zip(order, trials, strict=True))[bool(cancel_after) :]:
                self._expect_same(rule, index, trial, "beside other requests")

    def no_state_left_behind(self) -> None:
        rule, sizes = "no state left behind", []
        for _ in range(3):
            trials = [self._play(self._examples[0], cancel_after=steps) for steps in (0, 1, None)]
            gc.collect()
            if any(trial.seat and trial.seat() for trial in trials):
                raise ConformanceError(rule, "the stage still refers to a seat after its finish")
            sizes.append(references_from(self._harness.stage))
        if sizes[0] < sizes[1] < sizes[2]:
            growth = f"{sizes[2] - sizes[1]} more references after every 3 requests"
            raise ConformanceError(rule, f"the stage holds {growth}; use seat.state, or free them in finish")

    def _first_run(self, index: int) -> Trial:
        trial = self._play(self._examples[index], keep_copies=True)
        self._expect_ok("declared kinds" if trial.wrong_emit else "examples run", trial, f"example {index}")
        at_the_end = {port: chunks[: len(trial.copies[port])] for port, chunks in trial.emitted().items()}
        if changed := difference(at_the_end, trial.copies, 0.0):
            raise ConformanceError("emitted chunks stay as they are", f"{changed}; clone a reused buffer")
        return trial

    def _cuttings(self, streamed: Mapping[str, Chunks]) -> Iterator[tuple[str, list[Any]]]:
        chance = random.Random(0)
        for name, given in streamed.items():
            declared = self._runner.inputs[name]
            kind = kind_named(declared.kind)
            if declared.streaming and kind.concatenate and given.chunks:
                whole = kind.join([kind.check(chunk) for chunk in given.chunks])
                inside = range(1, length(whole))
                for count in sorted({0, min(3, len(inside)), min(_MOST_PIECES, len(inside))}):
                    yield name, cut(whole, chance.sample(inside, count))

    def _play(self, inputs: Inputs, **script: Any) -> Trial:
        trial = Trial(self._runner, inputs, **script)
        self._harness._play([trial])
        return trial

    def _play_unless_refused(self, rule: str, inputs: Inputs, **script: Any) -> Trial | None:
        try:
            return self._play(inputs, **script)
        except Refused as refusal:
            if refusal.__cause__ is None or isinstance(refusal.__cause__, ValueError):
                return None
            raise ConformanceError(rule, f"admit must allow for an empty input, but {refusal}") from refusal

    def _repeat(self, rule: str, index: int, when: str) -> None:
        self._expect_same(rule, index, self._play(self._examples[index]), when)

    def _expect_ok(self, rule: str, trial: Trial, what: str) -> None:
        if not trial.response.ok:
            raise ConformanceError(rule, f"{what}: {trial.response.error}") from trial.raised

    def _expect_same(self, rule: str, index: int, trial: Trial, when: str) -> None:
        self._expect_ok(rule, trial, f"example {index} {when}")
        got, expected = (self._harness._outcome(t).values for t in (trial, self._alone[index]))
        if found := difference(got, expected, self._tolerance):
            raise ConformanceError(rule, f"example {index} gave another result {when}: {found}")
