"""The stage: shares the cache rows and each step's work among requests."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import msr_framework as msr
from msr_vad.transcriber import RATE, mel_power, read_request, warm_up
from msr_whisper._checkpoint import fetch
from msr_whisper._decoder import Choice
from msr_whisper._encoder import thin_padding
from msr_whisper._inspection import language_scores
from msr_whisper._model import Model
from msr_whisper._options import Options, options_for
from msr_whisper._reading import Reading
from msr_whisper._rows import EagerRows, Feed, Rows, StaticRows
from msr_whisper._transcript import Transcript

#: The encoder's share of a step: one layer of a full window, or several of a short one.
_POSITIONS_PER_STEP = 1400
#: The phrases of a full window, each of which has its language checked.
_MOST_PHRASES = 12


class Transcriber(msr.IStage):
    """There is a row for every slot. A long recording borrows idle rows, and gives them up to newcomers."""

    _rows: Rows

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        folder, exact = fetch(ctx), ctx.config.precision == "fp32"
        key = ("msr-whisper", str(folder), str(ctx.device), exact)
        self._model: Model = ctx.shared.get(key, lambda: Model(folder, ctx.device, exact))
        # So that a default which the checkpoint does not know fails the load, and not every request.
        self._model.vocabulary.language(ctx.config.language or "")
        self._open: list[Transcript] = []

    def preallocate(self) -> None:
        if self.ctx.device.type == "cuda":
            self._rows = rows = StaticRows(self._model, self.ctx.max_batch)
            rows.capture()
        else:
            self._rows = EagerRows(self._model, self.ctx.max_batch)
        # Kernels are generated on first use, which the first request should not wait for.
        shape = self._model.shape
        thinned = thin_padding(50, shape.max_source_positions) if self.ctx.device.type != "cuda" else None
        for _ in self._rows.encode(0, mel_power(torch.zeros(RATE), shape.num_mel_bins), thinned):
            pass
        self._rows.decode([Feed(0, [self._model.vocabulary.start] * 3, 0, Choice.ALL)])
        language_scores(self._model, self._rows.heard(0), 100, [(0, 100)] * _MOST_PHRASES)
        if self.ctx.config.vad:
            warm_up()

    def close(self) -> None:
        # The application may keep the closed engine, and so this stage.
        vars(self).pop("_rows", None)
        del self._model

    def admit(self, seat: msr.Seat) -> None:
        self._read_inputs(seat)

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = Transcript(*self._read_inputs(seat), self._model.shape.num_mel_bins, self.ctx.config.vad)
        self._open.append(seat.state)

    def _read_inputs(self, seat: msr.Seat) -> tuple[msr.Audio, Options]:
        audio, asked = read_request(seat, self.ctx.config.max_seconds)
        return audio, options_for(asked, self.ctx.config.language or "", self._model.vocabulary)

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        failures = {}
        for seat in seats:
            try:
                seat.state.cut_one()
            except Exception as error:  # Whatever is wrong with one recording, the others go on.
                failures[seat.state] = seat.fail(str(error))
        transcripts = [seat.state for seat in seats if seat.state not in failures]
        self._encode_some(transcripts)
        self._decode_one_token(transcripts)
        return [failures[seat.state] if seat.state in failures else seat.state.send(seat) for seat in seats]

    def _encode_some(self, transcripts: list[Transcript]) -> None:
        budget = _POSITIONS_PER_STEP
        while budget > 0 and (reading := self._next_to_encode(transcripts)) and reading.encoding:
            cost = next(reading.encoding, None)
            if cost is None:
                reading.encoding = None
            budget -= cost or 0

    def _next_to_encode(self, transcripts: list[Transcript]) -> Reading | None:
        """Requests with no words yet come first; reading ahead waits until there is none."""
        may_read_ahead = all(transcript.has_words for transcript in transcripts)
        for transcript in sorted(transcripts, key=lambda t: (t.has_words, len(t.readings))):
            readings = transcript.readings if may_read_ahead else transcript.readings[:1]
            if unfinished := next((reading for reading in readings if reading.encoding), None):
                return unfinished
            if (may_read_ahead or not readings) and (started := self._start(transcript)):
                return started
        return None

    def _start(self, transcript: Transcript) -> Reading | None:
        window = transcript.waiting()
        if window is None:
            return None
        free = set(range(self.ctx.max_batch)) - {r.row for other in self._open for r in other.readings}
        if not free and transcript.readings:
            return None
        # With no row free, somebody holds more than one. The window that loses its row is read again later.
        row = min(free) if free else max((other.readings for other in self._open), key=len).pop().row
        in_full = window in transcript.in_full
        reading = Reading(
            self._model, self._rows, row, window, transcript.options, transcript.language, in_full
        )
        transcript.readings.append(reading)
        return reading

    def _decode_one_token(self, transcripts: list[Transcript]) -> None:
        ready = [(t, reading) for t in transcripts for reading in t.readings if reading.encoding is None]
        if ready:
            answers = self._rows.decode([reading.feed() for _, reading in ready])
            for (transcript, reading), answer in zip(ready, answers, strict=True):
                if reading.take(answer):
                    transcript.settle(reading)

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            self._open.remove(seat.state)

    def diagnostics(self, seat: msr.Seat) -> Mapping[str, Any]:
        return {} if seat.state is None else seat.state.diagnostics()
