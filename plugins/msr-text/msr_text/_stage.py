"""The stage: a splitter for each seat, fed a bounded amount a step."""

from collections import deque
from dataclasses import dataclass, field

import msr_framework as msr
from msr_text._splitter import Splitter

# A whole book may arrive as one chunk; its first piece, a cancel and other requests do not wait for the rest.
_STEP_CHARS = 1024


@dataclass
class _Reading:
    splitter: Splitter = field(default_factory=Splitter)
    unread: deque[str] = field(default_factory=deque)


class Sentences(msr.IStage):
    def prepare(self, seat: msr.Seat) -> None:
        seat.state = _Reading()

    def step(self, seat: msr.Seat) -> msr.Step:
        reading: _Reading = seat.state
        source = seat.inputs["text"]
        if not reading.unread:
            text = "".join(source.read())
            reading.unread.extend(text[at : at + _STEP_CHARS] for at in range(0, len(text), _STEP_CHARS))
        if reading.unread:
            for piece in reading.splitter.feed(reading.unread.popleft()):
                seat.emit("text", piece)
            # Chunks that came while a backlog was worked off will not wake the seat again.
            return msr.Step.MORE
        if not source.ended:
            return msr.Step.BLOCKED
        for piece in reading.splitter.end():
            seat.emit("text", piece)
        return msr.Step.DONE
