"""Stages with no weights, which behave as their input tells them to."""

import itertools
import time

import numpy as np

import msr_framework as msr

RATE = 22050
WORD_SECONDS = 0.2


def given(seat):
    return {name: source.value for name, source in seat.inputs.items()}


class Ears(msr.IStage):
    def step(self, seat):
        values = given(seat)
        seat.emit("text", f"{values['audio'].duration:.1f}")
        seat.emit("text", f" seconds of {values.get('language', 'sound')}")
        return msr.Step.DONE


class TimedEars(msr.IStage):
    """Hears two words in each whole second. `options` holds those of the latest request."""

    figures = (("avg_logprob", -0.25), ("no_speech_prob", 0.125), ("temperature", 0.2))

    def step(self, seat):
        values = given(seat)
        self.options = values.get("transcription", {})
        for at in range(int(values["audio"].duration)):
            words = [
                {"start": at, "end": at + 0.5, "word": "Second"},
                {"start": at + 0.5, "end": at + 1, "word": f"{at}."},
            ]
            segment = {"start": at, "end": at + 1, "text": f"Second {at}.", **dict(self.figures)}
            seat.emit("text", " " * bool(at) + segment["text"])
            if timestamps := self.options.get("timestamps"):
                seat.emit("segments", [segment | ({"words": words} if timestamps == "word" else {})])
        return msr.Step.DONE

    def diagnostics(self, seat):
        return {"language": "nl"}


class Labels(msr.IStage):
    """The speakers take turns, a segment each. There are two unless the request says otherwise."""

    def step(self, seat):
        values = given(seat)
        for at, segment in enumerate(values["segments"] or ()):
            seat.emit("segments", [segment | {"speaker": "ABC"[at % values.get("speakers", 2)]}])
        return msr.Step.DONE


class Eyes(msr.IStage):
    def step(self, seat):
        height, width, _ = seat.inputs["image"].value.shape
        seat.emit("text", f"{width} by {height}")
        return msr.Step.DONE


class Echo(msr.IStage):
    """Says the last turn again, a word a step. `seen` holds the inputs of the latest request."""

    def __init__(self, ctx):
        super().__init__(ctx)
        self.weights = ctx.shared.get("echo", object)

    def admit(self, seat):
        if given(seat).get("sampling", {}).get("top_k") == -1:
            raise ValueError("top_k must be 0 or more")

    def prepare(self, seat):
        self.seen = values = given(seat)
        parts = [values[name] for name in ("picture", "transcript", "prompt") if name in values]
        text = " ".join(parts) if parts else values["messages"][-1]["content"]
        endless = {"forever": "on", "flood": "x" * 200_000}
        words = itertools.repeat(endless[text]) if text in endless else iter(text.split(" "))
        limit = values.get("sampling", {}).get("max_tokens")
        seat.state = {"words": words, "limit": limit, "read": len(text.split()), "count": 0, "end": None}

    def step(self, seat):
        state = seat.state
        word = next(state["words"], None)
        if word is None or state["count"] == state["limit"]:
            state["end"] = "stop" if word is None else "length"
            return msr.Step.DONE
        if word == "crash":
            return seat.fail("it was told to")
        time.sleep({"pause": 0.2, "hang": 600}.get(word, 0.002))
        seat.emit("text", " " * bool(state["count"]) + word)
        state["count"] += 1
        return msr.Step.MORE

    def diagnostics(self, seat):
        state = seat.state
        return state and {
            "prompt_tokens": state["read"],
            "completion_tokens": state["count"],
            "stop_reason": state["end"],
        }


class Actor(msr.IStage):
    """Plays its `script` of (port, chunk) steps, whatever it is asked. `seen` holds the latest inputs.

    The step "end" sets the stop reason, "fail" fails, and "refuse" refuses with a code.
    """

    script = ()

    def admit(self, seat):
        if self.script[:1] == [("refuse", "context_length_exceeded")]:
            raise msr.Refused("there is no room", code="context_length_exceeded")

    def prepare(self, seat):
        self.seen = given(seat)
        seat.state = {"steps": iter(self.script), "end": "stop"}

    def step(self, seat):
        match next(seat.state["steps"], None):
            case None:
                return msr.Step.DONE
            case "end", reason:
                seat.state["end"] = reason
            case "fail", cause:
                return seat.fail(cause)
            case "refuse", code:
                raise msr.Refused("it was told to", code=code)
            case port, chunk:
                seat.emit(port, chunk)
        return msr.Step.MORE

    def diagnostics(self, seat):
        return seat.state and {"prompt_tokens": 7, "completion_tokens": 3, "stop_reason": seat.state["end"]}


class Tone(msr.IStage):
    """One unbroken 440 Hz tone, a chunk for each word."""

    def admit(self, seat):
        self.speech = seat.inputs["speech"].value if "speech" in seat.inputs else None
        if (speaker := (self.speech or {}).get("speaker", "ada")) not in ("ada", 0):
            raise ValueError(f"unknown speaker {speaker!r}")

    def prepare(self, seat):
        seat.state = {"words": [], "position": 0}

    def step(self, seat):
        state, text = seat.state, seat.inputs["text"]
        state["words"] += [word for piece in text.read() for word in piece.split() if word.strip(".")]
        if not state["words"]:
            return msr.Step.DONE if text.ended else msr.Step.BLOCKED
        word = state["words"].pop(0)
        if word == "cough":
            return seat.fail("it was told to")
        time.sleep(0.2 if word == "pause" else 0)
        samples = state["position"] + np.arange(round(RATE * WORD_SECONDS))
        state["position"] += len(samples)
        seat.emit("audio", msr.Audio(0.5 * np.sin(2 * np.pi * 440 * samples / RATE), RATE))
        return msr.Step.MORE


@msr.hookimpl
def msr_runners():
    def runner(name, build, gives, inputs):
        return msr.Runner(name, build=build, inputs=inputs, ports={gives: msr.Port(gives)}, batches=True)

    text, options = msr.Input("text", optional=True), msr.Input("options", optional=True)
    turn = {"picture": text, "transcript": text, "prompt": text, "sampling": options}
    lists = {kind: msr.Input(kind, optional=True) for kind in ("messages", "images", "tools")}
    ports = {"text": msr.Port("text"), "reasoning": msr.Port("text"), "tool_calls": msr.Port("tool_calls")}
    return [
        msr.Runner("toy.actor", build=Actor, inputs=turn | lists, ports=ports),
        runner("toy.ears", Ears, "text", {"audio": msr.Input("audio"), "language": text}),
        msr.Runner(
            "toy.timed_ears",
            build=TimedEars,
            inputs={"audio": msr.Input("audio"), "language": text, "transcription": options},
            ports={"text": msr.Port("text"), "segments": msr.Port("segments")},
        ),
        runner(
            "toy.labels",
            Labels,
            "segments",
            {"segments": msr.Input("segments"), "speakers": msr.Input("data", optional=True)},
        ),
        runner("toy.eyes", Eyes, "text", {"image": msr.Input("image")}),
        runner("toy.echo", Echo, "text", {"messages": msr.Input("messages", optional=True), **turn}),
        runner("toy.tone", Tone, "audio", {"text": msr.Input("text", streaming=True), "speech": options}),
    ]
