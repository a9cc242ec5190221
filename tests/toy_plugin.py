"""A plugin for the command's tests: words in; text, a count, a beep a word and a film out."""

import time
from pathlib import Path

import torch

import msr_framework as msr

TOPOLOGY = """
schema_version = 1
terminals = { text = "words:text", count = "words:count", audio = "beep:audio", video = "beep:video" }
lanes = { read = { device = "cpu" }, play = { device = "cpu" } }

[stages.words]
runner = "toy.words"
max_batch = 4
inputs = { prompt = "request:prompt", options = "request:options", audio = "request:audio" }

[stages.beep]
runner = "toy.beep"
lane = "play"
max_batch = 4
inputs.text = "words:text"
"""


class Words(msr.IStage):
    def prepare(self, seat):
        options = seat.inputs["options"].value if "options" in seat.inputs else {}
        words = seat.inputs["prompt"].value.split() * options.get("times", 1)
        if "audio" in seat.inputs:
            words.append(f"{seat.inputs['audio'].value.duration:g}s")
        seat.state = [word + options.get("gap", " ") for word in words]
        seat.emit("count", {"words": len(words)})

    def step(self, seat):
        if not seat.state:
            return msr.Step.DONE
        if seat.state[0] == "hang ":
            time.sleep(0.01)
            return msr.Step.MORE
        if seat.state[0] == "fail ":
            raise OSError("told to [/fail]")
        seat.emit("text", seat.state.pop(0))
        return msr.Step.MORE


class Beep(msr.IStage):
    def step(self, seat):
        for _ in seat.inputs["text"].read():
            seat.emit("audio", msr.Audio(torch.zeros(800), 8000))
            seat.emit("video", msr.Video(torch.zeros(1, 16, 16, 3, dtype=torch.uint8), 8))
            seat.progress(1, 1)
        return msr.Step.DONE if seat.inputs["text"].ended else msr.Step.BLOCKED


@msr.hookimpl
def msr_runners():
    inputs = {name: msr.Input(name, optional=True) for name in ("options", "audio")} | {
        "prompt": msr.Input("text")
    }
    text, media = (
        {"text": msr.Input("text", streaming=True)},
        {name: msr.Port(name) for name in ("audio", "video")},
    )
    return [
        msr.Runner(
            "toy.words",
            build=Words,
            inputs=inputs,
            ports={"text": msr.Port("text"), "count": msr.Port("count")},
            batches=True,
        ),
        msr.Runner("toy.beep", build=Beep, inputs=text, ports=media, batches=True),
    ]


@msr.hookimpl
def msr_topologies():
    return {"toy": Path(__file__).with_name("toy.toml")}
