"""The stage: listens to the windows of a recording, finds its voices, and labels its segments."""

import numbers
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch

import msr_framework as msr
from msr_speakers._embedder import Embedder
from msr_speakers._turns import dialogue, labelled
from msr_speakers._voices import MOST_SPEAKERS, find_voices
from msr_speakers._windows import Window, windows


@attrs.define
class _Job:
    #: Each item is one short step's work.
    work: Iterator[None]
    seconds: Counter[str]


class Labeller(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        path = ctx.fetch("*.onnx")
        key = ("msr-speakers", str(path), ctx.threads)
        self._embedder: Embedder = ctx.shared.get(key, lambda: Embedder(path, ctx.threads))

    def close(self) -> None:
        del self._embedder

    def admit(self, seat: msr.Seat) -> None:
        _count(seat)

    def prepare(self, seat: msr.Seat) -> None:
        audio, segments = seat.inputs["audio"].value, seat.inputs["segments"].value
        if segments and (audio is None or min(segment["start"] for segment in segments) > audio.duration):
            seat.refuse("the segments begin after the audio has ended", code="invalid_value")
            return
        seconds = Counter[str]()
        seat.state = _Job(self._label(seat, _count(seat), seconds), seconds)

    def step(self, seat: msr.Seat) -> msr.Step:
        for _ in seat.state.work:
            return msr.Step.MORE
        return msr.Step.DONE

    def _label(self, seat: msr.Seat, count: int | None, seconds: Counter[str]) -> Iterator[None]:
        audio, segments = seat.inputs["audio"].value, seat.inputs["segments"].value
        if not segments:
            return
        heard: list[Window] = []
        # One growing block: thousands of small ones, between the model's large ones, would fragment the heap.
        vectors = bytearray()
        for window, samples in windows(audio, segments) if count != 1 else ():
            heard.append(window)
            vectors += self._embedder.embed(samples).tobytes()
            seat.progress(window.end, audio.duration)
            yield
        likeness = np.zeros((0, 1), np.float32)
        if heard:
            table = torch.frombuffer(vectors, dtype=torch.float32).view(len(heard), -1)
            voices = yield from find_voices(heard, table, count, self.ctx.config.threshold)
            likeness = (table @ voices.T).numpy()
        found = labelled(segments, heard, likeness)
        for segment in found:
            seconds[segment["speaker"]] += segment["end"] - segment["start"]
        seat.progress(audio.duration, audio.duration)
        seat.emit("segments", found)
        seat.emit("text", dialogue(found))

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            # It holds the seat, which holds it, and so would keep the recording until the next collection.
            seat.state.work = iter(())

    def diagnostics(self, seat: msr.Seat) -> Mapping[str, Any]:
        if seat.state is None:
            return {}
        seconds = {speaker: round(float(time), 2) for speaker, time in seat.state.seconds.items()}
        return {"speakers": len(seconds), "seconds": seconds}


def _count(seat: msr.Seat) -> int | None:
    count = seat.inputs["speakers"].value if "speakers" in seat.inputs else None
    if count is None:
        return None
    if (
        isinstance(count, bool)
        or not isinstance(count, numbers.Integral)
        or not 1 <= int(count) <= MOST_SPEAKERS
    ):
        text = f"speakers must be a whole number from 1 to {MOST_SPEAKERS}, not {reprlib.repr(count)}"
        raise msr.Refused(text, code="invalid_value")
    return int(count)
