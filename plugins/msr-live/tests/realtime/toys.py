"""Stages with no weights. Each keeps the inputs of its latest request in `seen`."""

import itertools
import time

import attrs
import numpy as np

import msr_framework as msr

RATE = 22050
CONTEXT_WORDS = 100


class Toy(msr.IStage):
    def look(self, seat):
        self.seen = {name: source.value for name, source in seat.inputs.items() if name != "text"}
        return self.seen


class Ears(Toy):
    """Hears `words`, or else the recording's length."""

    words = None

    def step(self, seat):
        given = self.look(seat)
        if given.get("language") == "xx":
            return seat.fail("unknown language 'xx'")
        seat.emit("text", self.words or f"{given['audio'].duration:.0f} seconds.")
        return msr.Step.DONE


class Model(Toy):
    """Says the last message again, unless that is "Forever." or "Crash.", or it has tools to call."""

    held = False

    def talk(self, seat):
        given = self.look(seat)
        return given.get("messages", []) + [
            {"role": "user", "content": given["prompt"]} for _ in given.keys() & {"prompt"}
        ]

    def admit(self, seat):
        if sum(len((turn["content"] or "").split()) for turn in self.talk(seat)) > CONTEXT_WORDS:
            raise msr.Refused("the prompt is too long", code="context_length_exceeded")

    def prepare(self, seat):
        self.chat = self.talk(seat)
        last, sampling = self.chat[-1], self.seen.get("sampling", {})
        words = itertools.repeat("Onwards.") if last["content"] == "Forever." else last["content"].split()
        calls = last["role"] == "user" and sampling.get("tool_choice") != "none"
        seat.state = {
            "words": iter(words),
            "tools": self.seen.get("tools", []) if calls else [],
            "limit": sampling.get("max_tokens"),
            "report": {"prompt_tokens": len(self.chat), "completion_tokens": 0, "stop_reason": "stop"},
        }

    def step(self, seat):
        if self.held:
            time.sleep(0.002)
            return msr.Step.MORE
        report, word = seat.state["report"], next(seat.state["words"], None)
        if word is None:
            for number, tool in enumerate(seat.state["tools"]):
                function = {"name": tool["function"]["name"], "arguments": '{"city": "Köln"}'}
                seat.emit("tool_calls", [{"id": f"call_{number}", "type": "function", "function": function}])
            return msr.Step.DONE
        if report["completion_tokens"] == seat.state["limit"]:
            report["stop_reason"] = "length"
            return msr.Step.DONE
        if self.chat[-1]["content"] == "Crash.":
            return seat.fail("it was told to")
        time.sleep(0.002)
        seat.emit("text", " " * bool(report["completion_tokens"]) + word)
        report["completion_tokens"] += 1
        return msr.Step.MORE

    def diagnostics(self, seat):
        return seat.state and seat.state["report"]


@attrs.frozen
class Voices:
    voices: dict[str, str]


class Tone(Toy):
    """One unbroken 440 Hz tone, half a second for each word."""

    def prepare(self, seat):
        self.look(seat)
        seat.state = 0

    def step(self, seat):
        text = seat.inputs["text"]
        for piece in text.read():
            samples = seat.state + np.arange(len(piece.split()) * RATE // 2)
            seat.state += len(samples)
            seat.emit("audio", msr.Audio(0.5 * np.sin(2 * np.pi * 440 * samples / RATE), RATE, text=piece))
        return msr.Step.DONE if text.ended else msr.Step.BLOCKED


def _optional(**kinds):
    return {name: msr.Input(kind, optional=True) for name, kind in kinds.items()}


RUNNERS = [
    msr.Runner(
        "toy.ears",
        build=Ears,
        pure=True,
        inputs={"audio": msr.Input("audio"), **_optional(language="text", transcription="options")},
        ports={"text": msr.Port("text")},
    ),
    msr.Runner(
        "toy.model",
        build=Model,
        pure=True,
        inputs=_optional(prompt="text", messages="messages", sampling="options", tools="tools"),
        ports={"text": msr.Port("text"), "tool_calls": msr.Port("tool_calls")},
        batches=True,
    ),
    msr.Runner(
        "toy.tone",
        build=Tone,
        pure=True,
        config=Voices,
        inputs={"text": msr.Input("text", streaming=True), **_optional(speech="options")},
        ports={"audio": msr.Port("audio")},
        batches=True,
    ),
]
