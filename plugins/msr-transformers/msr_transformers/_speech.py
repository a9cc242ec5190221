"""`hf.transcriber`: a recogniser of the CTC kind, or one with a decoder."""

import logging
import reprlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import msr_framework as msr
from msr_transformers import _checkpoint
from msr_transformers._batching import Batching, Budget, Piece, Work, padded_budget

_log = logging.getLogger("msr_transformers")
#: The longest window, and the stretch at its end in which a quiet moment is sought for the cut.
_WINDOW_SECONDS, _CUT_SECONDS = 20, 8
#: Less sound holds no word, and is too little for a model's convolutions.
_LEAST_SECONDS = 0.1
_FRAMES_A_SECOND = 100
#: Far more than anybody says. A decoder that gets there is repeating itself.
_TOKENS_A_SECOND = 12
#: The options of a transcription that change nothing at these values, and so can be honoured.
_NEUTRAL = {
    "task": "transcribe",
    "temperature": 0,
    "prompt": "",
    "keywords": [],
    "languages": [],
    "timestamps": None,
}


class Transcriber(Batching):
    task = _checkpoint.Task(
        "a recogniser of speech",
        ("ForCTC", "ForConditionalGeneration", "SpeechEncoderDecoder", "ForSpeechToText"),
        ("MODEL_FOR_CTC_MAPPING", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING"),
        (*_checkpoint.TOKENIZER, *_checkpoint.PROCESSOR, _checkpoint.GENERATION, "normalizer.json"),
        unused=("masked_spec_embed",),
    )

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        folder = self.fetch(ctx)
        self.model = _checkpoint.open_model(ctx, folder, self.task)
        self._extractor = _checkpoint.open_feature_extractor(folder)
        self._tokenizer = _checkpoint.open_tokenizer(folder)
        self._decodes = self.model.config.is_encoder_decoder
        # Without a mask, padding would change what is heard, so only windows of one length are batched.
        self._pads = (
            not self._decodes
            and self._extractor.return_attention_mask
            and hasattr(self.model, "_get_feat_extract_output_lengths")
        )
        budget = padded_budget(ctx, _WINDOW_SECONDS * 1000, 16 * _WINDOW_SECONDS * 1000)
        self.budget = budget if self._pads else Budget(budget.size)

    def admit(self, seat: msr.Seat) -> None:
        given, config = {name: source.value for name, source in seat.inputs.items()}, self.ctx.config
        if given["audio"] is not None and given["audio"].duration > config.max_seconds:
            raise msr.Refused(
                f"the audio lasts {given['audio'].duration:.1f} s, "
                f"and the limit (max_seconds) is {config.max_seconds} s"
            )
        language = given.get("language", "").strip().lower()
        if language not in ("", "auto", *map(str.lower, config.languages)):
            raise msr.Refused(
                f"this recogniser cannot be set to the language {reprlib.repr(language)}; "
                "if that is its own, add it to config.languages"
            )
        for key, value in (given.get("transcription") or {}).items():
            if key not in _NEUTRAL:
                raise msr.Refused(
                    f"unknown transcription key {reprlib.repr(key)}; choices: {', '.join(_NEUTRAL)}"
                )
            if value is not None and value != _NEUTRAL[key]:
                raise msr.Refused(
                    f"this recogniser cannot honour transcription.{key} = {reprlib.repr(value)}"
                )

    def prepare(self, seat: msr.Seat) -> None:
        self.admit(seat)
        audio = seat.inputs["audio"].value or msr.Audio(torch.zeros(0), 1)
        if audio.samples.numel() and not torch.stack(audio.samples.aminmax()).isfinite().all():
            raise msr.Refused("the audio has samples that are not finite")
        pieces = [
            Piece(window, round(1000 * window.duration), None if self._pads else window.duration)
            for window in _windows(audio)
            # Models make words of digital silence, once it is scaled to their level.
            if window.duration >= _LEAST_SECONDS and window.samples.any()
        ]
        seat.state = Work(pieces, {"audio_seconds": audio.duration, "words": 0})

    def run(self, batch: list[Piece]) -> list[tuple[str, bool]]:
        """Each window's words, and whether its decoder came to an end."""
        rate = self._extractor.sampling_rate
        sounds = [_resampled(piece.data, rate).numpy() for piece in batch]
        padding = {"padding": True} if self._pads else {}
        inputs = self._extractor(sounds, sampling_rate=rate, return_tensors="pt", **padding).to(
            self.ctx.device
        )
        if self._decodes:
            return self._written(inputs, batch[0].data.duration)
        rows = list(self.model(**inputs).logits.argmax(-1).cpu())
        if self._pads:
            frames = self.model._get_feat_extract_output_lengths(inputs["attention_mask"].sum(-1)).tolist()
            rows = [row[:count] for row, count in zip(rows, frames, strict=True)]
        return [(self._tokenizer.decode(row), True) for row in rows]

    def _written(self, inputs: Any, seconds: float) -> list[tuple[str, bool]]:
        most = round(_TOKENS_A_SECOND * (seconds + 1))
        rows = self.model.generate(**inputs, max_new_tokens=most, max_length=None).cpu()
        stated = self.model.generation_config
        ends = stated.pad_token_id, stated.eos_token_id
        return [
            (self._tokenizer.decode(row, skip_special_tokens=True), len(row) < most or int(row[-1]) in ends)
            for row in rows
        ]

    def advanced(self, seat: msr.Seat, piece: Piece) -> None:
        (text, ended), report = piece.result, seat.state.report
        if not ended:
            _log.warning(
                "stage '%s': a window's text was cut where it ran on for too long", self.ctx.stage_id
            )
            report["unreliable_seconds"] = report.get("unreliable_seconds", 0) + piece.data.duration
        if words := text.split():
            seat.emit("text", " " * bool(report["words"]) + " ".join(words))
            report["words"] += len(words)


def _resampled(window: msr.Audio, rate: int) -> Tensor:
    """To exactly its duration, which a resampler misses from some rates, so that a batch has one length."""
    samples = window.mono(rate).samples
    return F.pad(samples, (0, round(window.duration * rate) - len(samples)))


def _windows(audio: msr.Audio) -> Iterator[msr.Audio]:
    samples, rate = audio.samples, audio.sample_rate
    while samples.shape[-1] > _WINDOW_SECONDS * rate:
        first = (_WINDOW_SECONDS - _CUT_SECONDS) * rate
        cut = first + _quietest(samples[..., first : _WINDOW_SECONDS * rate], rate)
        yield msr.Audio(samples[..., :cut], rate)
        samples = samples[..., cut:]
    yield msr.Audio(samples, rate)


def _quietest(samples: Tensor, rate: int) -> int:
    """The middle of the quietest fifth of a second, which is longer than the silences inside a word."""
    frame, frames = max(rate // _FRAMES_A_SECOND, 1), min(_FRAMES_A_SECOND // 5, rate)
    power = torch.atleast_2d(samples).square().sum(0).unfold(0, frame, frame).sum(1)
    return (int(power.unfold(0, frames, 1).sum(1).argmin()) + frames // 2) * frame
