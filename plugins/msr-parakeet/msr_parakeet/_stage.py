"""The stage: checks requests, and puts their windows into batches."""

import reprlib
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import attrs
import torch

import msr_framework as msr
from msr_parakeet._checkpoint import fetch, read_languages, read_shape
from msr_parakeet._decoder import Token
from msr_parakeet._parts import read_parts
from msr_parakeet._readers import EagerReader, GraphReader, Reading, Sound
from msr_parakeet._segments import are_clear, fills, segments_of, text_of, words_of
from msr_parakeet._vocabulary import Alphabets, read_pieces
from msr_vad.transcriber import (
    HOP,
    RATE,
    WINDOW_FRAMES,
    Asked,
    Transcript,
    Window,
    language_code,
    read_request,
    warm_up,
)

#: While new requests wait, the later windows of others get one step in this many.
_TURNS = 5
_SHORT_SECONDS = 30
#: Hiss, since the model does worse with plain zeros. It is scaled to a window's peak.
_QUIET = torch.randn(RATE * 4 // 10, generator=torch.Generator().manual_seed(0)) / 500


@attrs.define(eq=False)
class _Job:
    transcript: Transcript
    timestamps: str | None
    forbidden: torch.Tensor
    error: str | None = None
    ended: bool = False
    #: Those to be read again, with some quiet after them.
    cut_short: WeakSet[Window] = attrs.Factory(WeakSet)

    def sound_of(self, window: Window) -> Sound:
        samples = window.samples
        if window in self.cut_short:
            samples = torch.cat([samples, samples.abs().max() * _QUIET[: WINDOW_FRAMES * HOP - len(samples)]])
        return Sound(samples, self.forbidden)

    @property
    def under_way(self) -> bool:
        """Whether it is a long recording whose start has been sent."""
        return self.transcript.seconds > _SHORT_SECONDS and self.transcript.seconds_done > 0

    def next_window(self, taken: Container[Window] = ()) -> Window | None:
        """The first that is neither read nor taken. If there is none, it cuts one."""
        try:
            if not self.error and all(window in taken for window in self.transcript.unread()):
                self.transcript.cut()
        except Exception as error:  # Whatever is wrong with one recording, the others go on.
            self.error = str(error)
        return next((window for window in self.transcript.unread() if window not in taken), None)

    def send(self, seat: msr.Seat) -> msr.Step:
        # Only an attempt to cut shows that the recording has ended.
        self.next_window()
        return seat.fail(self.error) if self.error else self.transcript.send(seat)


class _Batch(NamedTuple):
    windows: dict[Window, _Job]
    reading: Reading


class Transcriber(msr.IStage):
    """Requests' first windows and their later ones go in separate batches, so a newcomer waits little."""

    _reader: EagerReader | GraphReader

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        folder, device = fetch(ctx), ctx.device
        self._shape = shape = read_shape(folder)
        self._pieces = read_pieces(folder, shape.vocab_size)
        self._known = list(ctx.config.languages) or read_languages(folder)
        self._alphabets = Alphabets(self._pieces, self._known, device)
        # So that a default which the checkpoint does not know fails the load, and not every request.
        self._languages(Asked())
        fast = {"cpu": "int8", "cuda": "bf16"}.get(device.type, "fp32")
        precision = fast if ctx.config.precision == "auto" else "fp32"
        key = ("msr-parakeet", str(folder), str(device), precision)
        self._parts = ctx.shared.get(key, lambda: read_parts(folder, shape, device, precision))
        #: By whether their jobs are under way.
        self._batches: dict[bool, _Batch] = {}
        self._steps = 0

    def preallocate(self) -> None:
        if self.ctx.device.type == "cuda":
            self._reader = GraphReader(self._shape, self._parts, self.ctx.max_batch)
        else:
            self._reader = EagerReader(self._shape, self._parts)
        # On a GPU the detector takes several times as long as the model, so it hears only doubtful windows.
        self._detects_later = self.ctx.config.vad and self._reader.quicker_than_detector
        # This also brings mapped weights into memory, which the first request should not wait for.
        for _ in self._reader.read([Sound(torch.zeros(RATE // 4), self._alphabets.foreign_to(()))]):
            pass
        if self.ctx.config.vad:
            warm_up()

    def close(self) -> None:
        # The application may keep the closed engine, and so this stage.
        for name in ("_reader", "_parts", "_alphabets", "_batches"):
            vars(self).pop(name, None)

    def admit(self, seat: msr.Seat) -> None:
        self._read_inputs(seat)

    def prepare(self, seat: msr.Seat) -> None:
        audio, asked, languages = self._read_inputs(seat)
        possible = languages or self._known
        vad = self.ctx.config.vad and not self._detects_later
        transcript = Transcript(audio, possible[0] if len(possible) == 1 else None, vad=vad)
        seat.state = _Job(transcript, asked.timestamps, self._alphabets.foreign_to(languages))

    def _read_inputs(self, seat: msr.Seat) -> tuple[msr.Audio, Asked, list[str]]:
        audio, asked = read_request(seat, self.ctx.config.max_seconds)
        beyond = {
            "task": asked.task == "translate",
            "prompt": asked.prompt.strip(),
            "keywords": any(map(str.strip, asked.keywords)),
            "temperature": asked.temperature,
        }
        if key := next((key for key, given in beyond.items() if given), None):
            value = reprlib.repr(getattr(asked, key))
            raise msr.Refused(f"Parakeet cannot honour transcription.{key} = {value}; Whisper can")
        return audio, asked, self._languages(asked)

    def _languages(self, asked: Asked) -> list[str]:
        """Those that the recording may be in, or none if it may be in any."""
        name = asked.language or ("" if asked.languages else self.ctx.config.language or "").strip()
        named = name.lower() not in ("", "auto")
        if (named or asked.languages) and not self._known:
            raise msr.Refused(
                "this checkpoint has no model card that lists its languages: set config.languages"
            )
        choices = asked.choices(self._known)
        return [language_code(name, self._known)] if named else choices

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        jobs: list[_Job] = [seat.state for seat in seats]
        self._steps += 1
        for later in (False, True) if self._steps % _TURNS else (True, False):
            # Taken out meanwhile, so that one which raises is gone.
            batch = self._batches.pop(later, None)
            if batch := batch or self._begin([job for job in jobs if job.under_way == later]):
                if self._advance(batch):
                    self._batches[later] = batch
                break
        return [seat.state.send(seat) for seat in seats]

    def _begin(self, jobs: list[_Job]) -> _Batch | None:
        """Takes a window of each job in turn. Those that have had the least come first."""
        windows: dict[Window, _Job] = {}
        room, queue = self._reader.most_positions, sorted(jobs, key=lambda job: job.transcript.seconds_done)
        sounds: list[Sound] = []
        while queue and len(windows) < self.ctx.max_batch:
            job = queue.pop(0)
            if window := job.next_window(windows):
                sound = job.sound_of(window)
                if (room := room - sound.positions) < 0:
                    break
                windows[window] = job
                sounds.append(sound)
                queue += [job] if job.under_way else []
        return _Batch(windows, self._reader.read(sounds)) if windows else None

    def _advance(self, batch: _Batch) -> bool:
        """Whether there is more to do."""
        done = 0.0
        try:
            while done < 1:
                done += next(batch.reading)
        except StopIteration as end:
            for (window, job), tokens in zip(batch.windows.items(), end.value, strict=True):
                self._settle(job, window, tokens)
            return False
        return True

    def _settle(self, job: _Job, window: Window, tokens: list[Token]) -> None:
        transcript, words = job.transcript, words_of(tokens, self._pieces)
        if self.ctx.config.vad and not window.not_speech and window not in job.cut_short:
            # For speech that ends with its recording, the model may write a comma last, or nothing at all.
            is_last = window.start + window.seconds > transcript.seconds - 0.05
            if is_last and (not words or words[-1].text.endswith(",")):
                job.cut_short.add(window)
                return
        unheard = self._detects_later and window.speech is None and not window.not_speech
        if unheard and not fills(words, window):
            transcript.replace(window, parts := window.without_pauses())
            if len(parts) > 1:
                return
            (window,) = parts
        if window.not_speech and not are_clear(words):
            words = []
        if (
            words
            and max(Counter(token.start for token in tokens).values()) >= self._shape.max_symbols_per_step
        ):
            transcript.doubt(window, "the model was stuck")
        window.text, window.language = text_of(words), transcript.language
        if job.timestamps:
            window.segments = segments_of(words, window, transcript.seconds, job.timestamps == "word")

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            seat.state.ended = True
            for later, batch in list(self._batches.items()):
                if all(job.ended for job in batch.windows.values()):
                    del self._batches[later]

    def diagnostics(self, seat: msr.Seat) -> Mapping[str, Any]:
        return {} if seat.state is None else seat.state.transcript.diagnostics()
