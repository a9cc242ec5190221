"""What the stages share: a run is cut into pieces, and a step gives the model one batch of them."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs

import msr_framework as msr
from msr_transformers import _checkpoint

#: The most of one run's pieces that are looked at for a batch.
_MOST_AT_ONCE = 256


@attrs.define(eq=False)
class Piece:
    """What the model reads at once: a text or a part of one, a picture, or a window of sound."""

    data: Any
    #: In the units of the budget.
    size: int
    #: Only pieces of the same shape can be in one batch.
    shape: Hashable = None
    result: Any = None


@attrs.frozen
class Budget:
    """What one batch may hold. It is small on a CPU, where more gains nothing and makes newcomers wait."""

    size: int
    #: The most padding, as a share of the pieces' own size. None if the model needs none.
    padding: float | None = None

    def batch_of(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The first piece, whatever its size, and those others that go best with it."""
        first, others = pieces[0], [piece for piece in pieces[1:] if piece.shape == pieces[0].shape]
        if self.padding is not None:
            others.sort(key=lambda piece: abs(piece.size - first.size))
        batch, total, longest = [first], first.size, first.size
        for piece in others:
            real = total + piece.size
            taken = real if self.padding is None else max(longest, piece.size) * (len(batch) + 1)
            if taken <= min(self.size, real * (1 + (self.padding or 0))):
                batch.append(piece)
                total, longest = real, max(longest, piece.size)
        return batch


def padded_budget(ctx: msr.StageContext, on_a_cpu: int, on_a_gpu: int) -> Budget:
    """A GPU's time goes into starting kernels, so it is better off with padding than with more batches."""
    return Budget(on_a_cpu, 0.1) if ctx.device.type == "cpu" else Budget(on_a_gpu, math.inf)


@attrs.define
class Work:
    """A seat's state."""

    pieces: list[Piece]
    report: dict[str, Any] = attrs.Factory(dict)
    #: How many pieces, from the first on, have their result.
    done: int = 0
    #: Its place in the queue. It goes to the end whenever it is served, so that a long one holds up nobody.
    ticket: int = 0


class Batching(msr.IStage):
    """A subclass gives each seat its `Work`, in `prepare` or at the start of the seat's first step."""

    task: ClassVar[_checkpoint.Task]
    budget: Budget

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._tickets = itertools.count(1)

    @classmethod
    def fetch(cls, ctx: msr.StageContext) -> Path:
        return _checkpoint.fetch(ctx, cls.task)

    def run(self, batch: list[Piece]) -> Sequence[Any]:
        """A result for each piece."""
        raise NotImplementedError

    def answer(self, seat: msr.Seat, work: Work) -> None:
        """Emits the run's result, once all of its pieces have theirs."""

    def advanced(self, seat: msr.Seat, piece: Piece) -> None:
        """For each piece in order, as soon as it has its result."""

    def step_cohort(self, seats: list[msr.Seat]) -> list[msr.Step]:
        works: list[Work] = [seat.state for seat in seats]
        for work in works:
            work.ticket = work.ticket or next(self._tickets)
        works.sort(key=lambda work: work.ticket)
        # Every run's first piece comes before any run's second.
        rounds = itertools.zip_longest(
            *(work.pieces[work.done : work.done + _MOST_AT_ONCE] for work in works)
        )
        if waiting := [piece for pieces in rounds for piece in pieces if piece and piece.result is None]:
            batch = self.budget.batch_of(waiting)
            for piece, result in zip(batch, self.run(batch), strict=True):
                piece.result = result
        return [self._settle(seat, seat.state) for seat in seats]

    def _settle(self, seat: msr.Seat, work: Work) -> msr.Step:
        while work.done < len(work.pieces) and work.pieces[work.done].result is not None:
            self.advanced(seat, work.pieces[work.done])
            work.done, work.ticket = work.done + 1, 0
            seat.progress(work.done, len(work.pieces))
        if work.done < len(work.pieces):
            return msr.Step.MORE
        self.answer(seat, work)
        return msr.Step.DONE

    def diagnostics(self, seat: msr.Seat) -> Mapping[str, Any] | None:
        return None if seat.state is None else seat.state.report

    def close(self) -> None:
        # The application may keep the closed engine, and so this stage, but must not keep the weights.
        vars(self).pop("model", None)
