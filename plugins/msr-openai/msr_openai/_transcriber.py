"""The stage `openai.transcriber`."""

import asyncio
import contextlib
import io
import re
import reprlib
import wave
from typing import Any

import numpy as np

import msr_framework as msr
from msr_openai._rules import TRANSCRIPTION, checked
from msr_openai._segments import read_segments
from msr_openai._server import BadAnswer, events, is_stream, member
from msr_openai._stage import Parts, RemoteStage, Work, check_unicode, values_of

#: What speech models hear. A higher rate would only make the upload larger.
_RATE = 16_000


class Transcriber(RemoteStage):
    def admit(self, seat: msr.Seat) -> None:
        self._read_inputs(seat)

    def prepare(self, seat: msr.Seat) -> None:
        try:
            audio, language, options = self._read_inputs(seat)
        except ValueError as error:
            raise msr.Refused(str(error), code="invalid_value") from None
        report = {"language": language, "audio_seconds": round(audio.duration, 2)}
        seat.state = Work(report=lambda: report)
        if audio.duration:
            seat.state.waiting.append(self._transcribe(audio, language, options))

    def _read_inputs(self, seat: msr.Seat) -> tuple[msr.Audio, str | None, dict[str, Any]]:
        given, limit = values_of(seat), self.ctx.config.max_seconds
        audio = given["audio"] or msr.Audio(np.zeros(0, np.float32), _RATE)
        if audio.duration > limit:
            raise ValueError(
                f"the audio lasts {audio.duration:.1f} s, and the limit (max_seconds) is {limit} s"
            )
        if not audio.samples.isfinite().all():
            raise ValueError("the audio holds samples that are not finite")
        name = given.get("language", "").strip() or self.ctx.config.language
        options = checked(given.get("transcription"), TRANSCRIPTION, "transcription")
        check_unicode("".join([options.get("prompt", ""), *options.get("keywords", ())]))
        options["languages"] = list(map(_code, options.get("languages", ())))
        return audio, None if (language := _code(name)) == "auto" else language, options

    async def _transcribe(self, audio: msr.Audio, language: str | None, options: dict[str, Any]) -> Parts:
        timestamps, translates = options.get("timestamps"), options.get("task") == "translate"
        form: dict[str, Any] = {"response_format": "verbose_json" if timestamps else "json"}
        form |= {key: options[key] for key in ("prompt", "temperature") if options.get(key)}
        keywords = list(options.get("keywords", ()))
        if translates and keywords:
            form["prompt"] = f"{form.get('prompt', '')} {', '.join(keywords)}".lstrip()
        # The route for translations takes none of these.
        if not translates:
            # The API takes one language or several, not both.
            hints = {
                "keywords": keywords,
                "language": language,
                "languages": not language and options["languages"],
            }
            form |= {key: hint for key, hint in hints.items() if hint}
            form |= {"stream": True} if self.ctx.config.stream and not timestamps else {}
            form |= {"timestamp_granularities": ["segment", "word"]} if timestamps == "word" else {}
        wav = await asyncio.to_thread(_as_wav, audio)
        yield []
        has_words = complete = False
        async with (
            self._server.post(
                "/audio/translations" if translates else "/audio/transcriptions", form, wav
            ) as answer,
            contextlib.aclosing(events(answer)) as stream,
        ):
            async for event in stream:
                text, is_last = _streamed(event, has_words) if is_stream(answer) else (_whole(event), True)
                text = text if has_words else text.lstrip()
                has_words, complete = has_words or bool(text), complete or is_last
                yield [("text", text)] if text else []
                if timestamps and is_last:
                    segments = read_segments(event, audio.duration, words="timestamp_granularities" in form)
                    yield [("segments", segments)] if segments else []
        if not complete:
            raise BadAnswer("ended its answer before the transcript was complete")


def _code(language: str) -> str:
    """The API takes no region, as in pt-BR."""
    if not (tag := re.fullmatch(r"([a-z][a-z ]{1,30})([-_][\w-]{1,30})?", language.lower())):
        raise ValueError(f"the language must be a code such as 'de', not {reprlib.repr(language)}")
    return tag[1]


def _whole(answer: object) -> str:
    text = member(answer, "text", str)
    if not (isinstance(answer, dict) and "text" in answer):
        raise BadAnswer("sent an answer that has no 'text'")
    return text.strip()


def _streamed(event: object, has_words: bool) -> tuple[str, bool]:
    """An event's new text, and whether it completes the transcript."""
    kind = member(event, "type", str)
    if kind == "transcript.text.delta":
        return member(event, "delta", str), False
    if kind == "transcript.text.done":
        return "" if has_words else _whole(event), True
    # vLLM streams a transcript in the shape of a chat completion.
    choice: object = next(iter(member(event, "choices", list)), {})
    if (reason := member(choice, "finish_reason", str)) not in ("", "stop"):
        raise BadAnswer(f"cut the transcript short, with the finish_reason '{reason}'")
    return member(member(choice, "delta", dict), "content", str), bool(reason)


def _as_wav(audio: msr.Audio) -> bytes:
    samples = audio.mono(_RATE).samples.detach().numpy()
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, _RATE, len(samples), "NONE", ""))
        wav.writeframes((samples.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    return file.getvalue()
