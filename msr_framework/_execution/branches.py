"""Deciding, as conditions become known, which stages of one request run and which are skipped."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

import attrs

from .._errors import Refused
from .._kinds import kind_named
from .._outcomes import FinishReason
from .._seats.request import RequestState
from .._seats.run import UNLIMITED, Receiver, Run
from .._topology.routes import Condition, Plan, Wire, producer_of
from .._topology.shape import REQUEST


class Decision(NamedTuple):
    stage_id: str
    runs: bool
    why: str
    at: float


class ConditionReader:
    """Receives the value that a `when` or an `unless` tests."""

    def __init__(self, condition: Condition, *, supplied: bool) -> None:
        self.condition = condition
        self._supplied = supplied
        self._chunks: list[Any] = []
        self._complete = False

    def put(self, chunk: Any) -> None:
        self._chunks.append(chunk)

    def close(self, reason: FinishReason) -> None:
        self._complete = reason is FinishReason.COMPLETED

    def listens(self) -> bool:
        return True

    def room(self) -> int:
        return UNLIMITED

    def lets_run(self, runs: Mapping[str, bool]) -> bool | None:
        """None while it is not known. Raises ValueError for several flags."""
        if not self._supplied:
            return self.condition.lets_run(None)
        if runs.get(producer_of(self.condition.sources[0])) is False:
            return False
        if not self._complete:
            return None
        # No answer lets neither a `when` nor an `unless` run, so that a guard fails closed.
        return bool(self._chunks) and self.condition.lets_run(
            kind_named(self.condition.kind).join(self._chunks)
        )


class Candidate:
    """Stands between one source and the receiver: it holds chunks back, then passes them on or drops them."""

    __slots__ = ("_chosen", "_ended", "_held", "_lock", "_receiver")

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._chosen: bool | None = None
        self._held: list[Any] = []
        self._ended: FinishReason | None = None
        # The source's lane puts while another thread decides.
        self._lock = threading.RLock()

    def put(self, chunk: Any) -> None:
        with self._lock:
            if self._chosen:
                self._receiver.put(chunk)
            elif self._chosen is None:
                self._held.append(chunk)

    def close(self, reason: FinishReason) -> None:
        with self._lock:
            self._ended = reason
            if self._chosen:
                self._receiver.close(reason)

    def listens(self) -> bool:
        return self._chosen is not False and self._receiver.listens()

    def room(self) -> int:
        # The choice may hang on this very source's end, so it must not pause before the choice is made.
        return self._receiver.room() if self._chosen else UNLIMITED

    def decide(self, chosen: bool) -> None:
        with self._lock:
            held, self._held, self._chosen = self._held, [], chosen
            for chunk in held:
                self.put(chunk)
            if self._ended is not None:
                self.close(self._ended)


class Choice:
    """An input or a terminal whose source hangs on conditions. The first that is not skipped wins."""

    def __init__(self, receiver: Receiver) -> None:
        self.made = False
        #: Whether every source was skipped.
        self.missing = False
        self._receiver = receiver
        self._candidates: list[tuple[str, Candidate]] = []

    def add(self, producer: str) -> Candidate:
        self._candidates.append((producer, candidate := Candidate(self._receiver)))
        return candidate

    def update(self, runs: Mapping[str, bool]) -> None:
        """`runs` has the producers that are decided."""
        if self.made:
            return
        winner = None
        for producer, candidate in self._candidates:
            if producer not in runs:
                return
            if runs[producer]:
                winner = candidate
                break
        self.made, self.missing = True, winner is None
        for _, candidate in self._candidates:
            candidate.decide(candidate is winner)
        if self.missing:
            self._receiver.close(FinishReason.SKIPPED)


@attrs.define
class _Undecided:
    run: Run
    conditions: list[ConditionReader] = attrs.Factory(list)
    choices: list[tuple[Wire, Choice]] = attrs.Factory(list)
    #: What it said in `admit`, which counts only if it is chosen.
    refusal: Refused | None = None


class Branches:
    """Filled before the request starts. From then on, the job's lock guards it."""

    def __init__(self, plan: Plan, request: RequestState) -> None:
        self.decisions: list[Decision] = []
        self._order, self._request = plan.route.stages, request
        #: Whether a producer runs, once that is known.
        self._runs = {name: True for name in (REQUEST, *self._order) if name not in plan.may_skip}
        self._wires = plan.wires
        self._undecided: dict[str, _Undecided] = {}
        self._terminals: list[Choice] = []

    @property
    def skipped(self) -> tuple[str, ...]:
        return tuple(stage_id for stage_id in self._order if self._runs.get(stage_id) is False)

    def may_skip(self, producer: str) -> bool:
        return producer not in self._runs

    def add_condition(self, run: Run, reader: ConditionReader) -> None:
        self._entry(run).conditions.append(reader)

    def add_input(self, run: Run, wire: Wire, choice: Choice) -> None:
        self._entry(run).choices.append((wire, choice))

    def add_terminal(self, choice: Choice) -> None:
        self._terminals.append(choice)

    def hold_refusal(self, run: Run, refusal: Refused) -> None:
        # A copy, since a traceback would keep the payload.
        self._entry(run).refusal = Refused(str(refusal), code=refusal.code)

    def advance(self) -> None:
        """Decide all that now can be. Producers come first, so one pass does it."""
        for stage_id in self._order if self._undecided else ():
            if stage_id in self._undecided and not self._request.ending:
                self._decide(stage_id, self._undecided[stage_id])
        for choice in () if self._request.ending else self._terminals:
            choice.update(self._runs)

    def clear(self) -> None:
        self._undecided, self._terminals = {}, []

    def _entry(self, run: Run) -> _Undecided:
        run.held = True
        return self._undecided.setdefault(run.stage_id, _Undecided(run))

    def _decide(self, stage_id: str, entry: _Undecided) -> None:
        for _, choice in entry.choices:
            choice.update(self._runs)
        answers = [(reader.condition, self._test(reader)) for reader in entry.conditions]
        against = [str(condition) for condition, answer in answers if answer is False]
        against += [f"its input '{w.name}' is missing" for w, c in entry.choices if w.required and c.missing]
        if self._lacks_every_one_of(stage_id, entry):
            against.append("all the inputs of which it needs one are missing")
        if against:
            self._record(stage_id, False, against[0])
            entry.run.skipped = True
            entry.run.notify()
        elif all(answer for _, answer in answers) and all(choice.made for _, choice in entry.choices):
            self._record(stage_id, True, " and ".join(str(condition) for condition, _ in answers))
            if entry.refusal:
                self._request.refuse(entry.refusal, stage_id)
            entry.run.held = False
            entry.run.notify()

    def _lacks_every_one_of(self, stage_id: str, entry: _Undecided) -> bool:
        missing = sum(wire.one_of and choice.missing for wire, choice in entry.choices)
        return missing > 0 and missing == sum(w.one_of and w.consumer == stage_id for w in self._wires)

    def _test(self, reader: ConditionReader) -> bool | None:
        try:
            return reader.lets_run(self._runs)
        except ValueError as error:
            condition = reader.condition
            producer = producer_of(condition.sources[0])
            message = f"stage '{condition.consumer}' runs {condition}, but {error}"
            self._request.fail(message, None if producer == REQUEST else producer)
            return None

    def _record(self, stage_id: str, runs: bool, why: str) -> None:
        self._runs[stage_id] = runs
        del self._undecided[stage_id]
        if why:
            self.decisions.append(Decision(stage_id, runs, why, perf_counter()))
