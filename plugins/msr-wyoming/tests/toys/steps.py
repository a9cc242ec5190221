"""Stages with no weights, whose output shows what they were given."""

import numpy as np

import msr_framework as msr


@msr.stage
def ears(audio: msr.Audio, language: str = "", transcription: dict | None = None) -> str:
    keywords = (transcription or {}).get("keywords", [])
    if language == "xx" or "unwelcome" in keywords:
        raise msr.Refused("these ears cannot do that", code="invalid_value")
    peaks = [round(float(peak), 2) for peak in np.atleast_2d(audio.samples.numpy()).max(1)]
    return " ".join([f" {audio.duration:g} s at {audio.sample_rate} Hz {peaks}", language, *keywords])


class Spelling(msr.IStage):
    """Says each character as a sample of its code. At `!` it fails, and at `~` it hums without end."""

    voices = ("plain", "loud")
    hums = 0

    def step(self, seat):
        self.speech = seat.inputs["speech"].value if "speech" in seat.inputs else None
        text = "".join(seat.inputs["text"].read())
        if "!" in text:
            return seat.fail("it was told to")
        if seat.state or "~" in text:
            seat.state, self.hums = True, self.hums + 1
            seat.emit("audio", msr.Audio(np.zeros(1 << 18, np.float32), 22050))
            return msr.Step.MORE
        if text:
            seat.emit("audio", msr.Audio(np.array([ord(letter) / 32767 for letter in text]), 22050))
        return msr.Step.DONE if seat.inputs["text"].ended else msr.Step.BLOCKED


voice = msr.Runner(
    "toy.spelling",
    build=Spelling,
    inputs={"text": msr.Input("text", streaming=True), "speech": msr.Input("options", optional=True)},
    ports={"audio": msr.Port("audio")},
    batches=True,
)
