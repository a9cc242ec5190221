"""The talker: it turns the reply into frames of codes while the thinker still writes, a token a frame."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
from torch import Tensor

import msr_framework as msr
from msr_qwen_omni._checkpoint import Checkpoint
from msr_qwen_omni._config import TalkerConfig
from msr_qwen_omni._context import Context
from msr_qwen_omni._frames import Frames
from msr_qwen_omni._positions import positions_of
from msr_qwen_omni._voice import Voice

# The reply's header and the choice of voice, which follow the user's turns in the talker's prompt.
_OPENING = 8
_MOST_FRAMES = 4096


@attrs.define
class _Script:
    """What a seat has once the thinker's context has come."""

    prompt: Tensor
    positions: Tensor
    position: int
    filler: Tensor
    """What is fed once the text has run out: its end, and after that its absence."""
    absence: Tensor
    place: int = 0


@attrs.define
class _Speech:
    slot: int
    script: _Script | None = None
    text: deque[Tensor] = attrs.Factory(deque)
    text_ended: bool = False
    frames: int = 0
    stop_reason: Literal["stop", "length", "empty_input"] | None = None


class Talker(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._config: TalkerConfig = ctx.config
        checkpoint = Checkpoint(ctx)
        checkpoint.require_speech()
        self._model = checkpoint.config.talker_config
        self._speaker(None)
        self._voice = checkpoint.load(lambda weights: Voice.read(weights, self._model), "talker.")
        self._most_frames = self._config.max_frames or _MOST_FRAMES
        max_seq = self._config.max_prompt + _OPENING + self._most_frames + 1
        self._frames = Frames(self._voice, self._config, ctx.max_batch, max_seq)

    def preallocate(self) -> None:
        self._frames.capture()

    def admit(self, seat: msr.Seat) -> None:
        self._speaker(_options(seat))

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = None if seat.slot is None else _Speech(seat.slot)

    def step_cohort(self, seats: list[msr.Seat]) -> list[msr.Step]:
        steps = {seat: self._listen(seat) for seat in seats}
        ready = [seat for seat in seats if steps[seat] is msr.Step.MORE]
        if readers := [seat for seat in ready if _reading(seat.state.script)]:
            self._read_piece(min(readers, key=lambda seat: seat.request_id).state)
        if speakers := [seat for seat in ready if _can_speak(seat.state)]:
            self._speak(speakers)
        return [msr.Step.DONE if seat.state.stop_reason else steps[seat] for seat in seats]

    def diagnostics(self, seat: msr.Seat) -> dict[str, Any]:
        speech: _Speech | None = seat.state
        return {} if speech is None else {"frames": speech.frames, "stop_reason": speech.stop_reason}

    def _speaker(self, options: Mapping[str, Any] | None) -> int:
        given = {key: value for key, value in (options or {}).items() if value is not None}
        name, speed = given.pop("speaker", self._config.speaker), given.pop("speed", 1)
        if given:
            raise ValueError(f"unknown speech option {next(iter(given))!r}; the only option is speaker")
        if speed != 1:
            raise ValueError(f"this model speaks at its own pace, so speed must be 1, not {speed!r}")
        speakers: dict[str, int] = self._model.speaker_id
        if not isinstance(name, str) or name.lower() not in speakers:
            raise ValueError(f"there is no speaker {name!r}; the choices are {', '.join(sorted(speakers))}")
        return speakers[name.lower()]

    def _listen(self, seat: msr.Seat) -> msr.Step:
        """Takes what the thinker has sent, and says whether the seat has work."""
        speech: _Speech = seat.state
        contexts, embeds = seat.inputs["context"], seat.inputs["embeds"]
        try:
            for context in contexts.read():
                speech.script = self._script(context, _options(seat))
                self._frames.begin(speech.slot, context.seed)
        except ValueError as error:
            return seat.refuse(str(error))
        for chunk in embeds.read():
            speech.text.extend(chunk)
        speech.text_ended = embeds.ended
        if speech.text_ended and not speech.text and not speech.frames:
            speech.stop_reason = "empty_input"
            return msr.Step.DONE
        if speech.script is None:
            return seat.fail("the thinker sent no context") if contexts.ended else msr.Step.BLOCKED
        return msr.Step.MORE if _reading(speech.script) or _can_speak(speech) else msr.Step.BLOCKED

    def _script(self, context: Context, options: Mapping[str, Any] | None) -> _Script:
        if (heard := len(context.heard)) > (most := self._config.max_prompt):
            raise ValueError(f"the user's turns have {heard} tokens, but the talker's max_prompt is {most}")
        prompt = self._voice.prompt(context, self._speaker(options))
        positions = positions_of(len(prompt), context.image_at, context.grid)
        _, end, absence = self._voice.text(context.markers)
        return _Script(prompt, positions, int(positions[-1, 0]) + 1, end, absence)

    def _read_piece(self, speech: _Speech) -> None:
        if script := speech.script:
            piece = slice(script.place, script.place + self._frames.talker.max_read)
            self._frames.talker.read(
                speech.slot, script.place, script.prompt[piece, None], script.positions[piece]
            )
            script.place = min(piece.stop, len(script.prompt))

    def _speak(self, seats: Sequence[msr.Seat]) -> None:
        cursors = {}
        for seat in seats:
            speech, script = seat.state, seat.state.script
            if speech.text:
                text = self._voice.text(speech.text.popleft())
            else:
                text, script.filler = script.filler, script.absence
            self._frames.feed(speech.slot, text)
            cursors[speech.slot] = (script.place, script.position)
            script.place, script.position = script.place + 1, script.position + 1
        frames = self._frames.step(cursors)
        for seat in seats:
            self._take(seat, frames[seat.state.slot])

    def _take(self, seat: msr.Seat, frame: Tensor) -> None:
        speech: _Speech = seat.state
        if frame[0] == self._model.codec_eos_token_id:
            speech.stop_reason = "stop"
        elif speech.frames == self._config.max_frames:
            speech.stop_reason = "length"
        elif speech.frames == self._most_frames:
            seat.refuse(
                f"the speech is longer than {speech.frames} frames of 80 ms; "
                "ask for a shorter reply, or set the talker's max_frames"
            )
        else:
            speech.frames += 1
            seat.emit("codes", frame[None])


def _options(seat: msr.Seat) -> Mapping[str, Any] | None:
    return seat.inputs["speech"].value if "speech" in seat.inputs else None


def _reading(script: _Script) -> bool:
    return script.place < len(script.prompt)


def _can_speak(speech: _Speech) -> bool:
    return (
        speech.script is not None and not _reading(speech.script) and (bool(speech.text) or speech.text_ended)
    )
