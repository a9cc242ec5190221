"""The stage `openai.voice`: a call, and an audio chunk, for each piece of text."""

import asyncio
import unicodedata
from typing import Any

import attrs

import msr_framework as msr
from msr_openai._rules import SPEECH, checked
from msr_openai._server import BadAnswer
from msr_openai._stage import Parts, RemoteStage, Work, check_unicode

#: The API's own limit.
_LONGEST_PIECE = 4096


class Voice(RemoteStage):
    @property
    def voices(self) -> list[str]:
        """For the server to list, the default first. A request may name any other that the remote has."""
        return [self.ctx.config.voice, *self.ctx.config.voices]

    def admit(self, seat: msr.Seat) -> None:
        self._read_inputs(seat)

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = Work()

    def _when_idle(self, seat: msr.Seat) -> msr.Step:
        # Reading only when idle lets the runtime pause a producer that is far ahead.
        try:
            bodies = self._read_inputs(seat)
        except ValueError as error:
            raise msr.Refused(str(error), code="invalid_value") from None
        seat.state.waiting += map(self._say, bodies)
        if bodies:
            return msr.Step.MORE
        return msr.Step.DONE if seat.inputs["text"].ended else msr.Step.BLOCKED

    def _read_inputs(self, seat: msr.Seat) -> list[dict[str, Any]]:
        """The body of a call for each new piece."""
        speech = checked(seat.inputs["speech"].value if "speech" in seat.inputs else None, SPEECH, "speech")
        if "voice" in speech and "speaker" in speech:
            raise ValueError("give a voice or a speaker, not both: for a remote model, each names its voice")
        voice = speech.get("voice", speech.get("speaker", self.ctx.config.voice))
        speed = speech.get("speed", self.ctx.config.speed)
        # WAV, since raw samples do not state their rate, and servers differ in it.
        options: dict[str, Any] = {"response_format": "wav"}
        options |= {"voice": voice if isinstance(voice, str) else int(voice)}
        options |= {} if speed is None else {"speed": float(speed)}
        if instructions := speech.get("instructions"):
            check_unicode(instructions)
            options["instructions"] = instructions
        pieces = seat.inputs["text"].read()
        for piece in pieces:
            _check_piece(piece)
        return [{"input": piece, **options} for piece in pieces if not _is_silent(piece)]

    async def _say(self, body: dict[str, Any]) -> Parts:
        async with self._server.post("/audio/speech", body) as answer:
            blocks = []
            async for block in answer.response.aiter_bytes():
                blocks.append(block)
                yield []
        try:
            audio = await asyncio.to_thread(msr.Audio.load, b"".join(blocks))
        except msr.MediaError as error:
            raise BadAnswer(f"sent no usable sound: {error}") from None
        yield [("audio", attrs.evolve(audio.mono(), text=body["input"]))]


def _check_piece(piece: str) -> None:
    if len(piece) > _LONGEST_PIECE:
        raise ValueError(
            f"a piece of {len(piece):,} characters is over the limit of {_LONGEST_PIECE:,}; "
            "put a text.sentences stage before this one"
        )
    check_unicode(piece)


def _is_silent(piece: str) -> bool:
    """Whether it has no letter, digit or symbol."""
    return not any(unicodedata.category(character)[0] in "LNS" for character in piece)
