"""Toy models. A test reads and sets their attributes through `engine.stage`."""

import re
import time
from collections import deque
from pathlib import Path

import attrs
import numpy as np

import msr_framework as msr

STORY = "First comes this one. Then there is a second sentence. The third is here too. And so it ends."
QUESTION = Path(__file__).parents[5] / "docs/examples/question.ogg"


def values(seat):
    return {name: given.value for name, given in seat.inputs.items()}


def later():
    time.sleep(0.002)
    return msr.Step.MORE


class Ears(msr.IStage):
    def preallocate(self):
        self.heard, self.held = deque(maxlen=8), False
        self.hear = lambda audio: f"{audio.duration:.0f} seconds"
        self.report = {}

    def prepare(self, seat):
        self.heard.append(values(seat))

    def step(self, seat):
        if self.held:
            return later()
        seat.emit("text", self.hear(seat.inputs["audio"].value))
        return msr.Step.DONE

    def diagnostics(self, seat):
        return self.report


def answer(chat):
    last = chat[-1]["content"]
    if last == "fail":
        raise RuntimeError("the toy broke")
    if last == "history":
        return " | ".join(f"{message['role']}: {message['content']}" for message in chat[:-1]) or "empty"
    return {"story": STORY, "endless": "On it goes. " * 600}.get(last, f"You said {last}")


@attrs.frozen
class Config:
    max_seq: int = 0
    cache_tokens: int = 0
    thought: str = ""
    #: Added to every answer.
    more: str = ""


class Writer(msr.IStage):
    """A word is a token. `answer` gives text, or a list of tool calls."""

    def preallocate(self):
        self.asked, self.answer, self.written = deque(maxlen=8), answer, 0
        self.max_seq, self.held_after, self.refuses_late = 2000, None, False
        self.thought = self.ctx.config.thought
        if stated := self.ctx.config.max_seq:
            self.max_seq = stated
            self.ctx.state_limits(
                msr.Limits(context_tokens=stated, cache_tokens=self.ctx.config.cache_tokens)
            )

    def _chat(self, seat):
        given = values(seat)
        chat = list(given.get("messages") or [])
        chat += [{"role": "user", "content": given["prompt"]}] if given.get("prompt") else []
        return chat, sum(len((message["content"] or "").split()) for message in chat)

    def _check(self, seat):
        if self._chat(seat)[1] >= self.max_seq:
            raise msr.Refused("the prompt is too long", code="context_length_exceeded")

    def admit(self, seat):
        if not self.refuses_late:
            self._check(seat)

    def prepare(self, seat):
        self._check(seat)
        chat, count = self._chat(seat)
        self.asked.append(chat)
        most = min((values(seat).get("sampling") or {}).get("max_tokens", 10**9), self.max_seq - count)
        reply, calls = self.answer(chat), []
        if isinstance(reply, list):
            reply, calls = "", reply
        words = re.findall(r"\S+\s*", reply + self.ctx.config.more)
        reason = "length" if len(words) > most else "stop"
        seat.state = {"words": words[:most], "calls": calls}
        seat.state["report"] = {"prompt_tokens": count, "completion_tokens": 0, "stop_reason": reason}

    def step(self, seat):
        words, report = seat.state["words"], seat.state["report"]
        done = report["completion_tokens"]
        if done == self.held_after:
            return later()
        if not done and self.thought:
            seat.emit("reasoning", self.thought)
        if done < len(words):
            seat.emit("text", words[done])
            self.written = report["completion_tokens"] = done + 1
            return later() if len(words) > 1000 else msr.Step.MORE
        if seat.state["calls"]:
            seat.emit("tool_calls", seat.state["calls"])
        return msr.Step.DONE

    def diagnostics(self, seat):
        return seat.state["report"] if seat.state else {}


class Voice(msr.IStage):
    """A second of real speech for each 20 characters, so that its echo would start a turn."""

    def preallocate(self):
        self.speech, self.said = msr.Audio.load(QUESTION).mono(16000).samples.numpy(), deque(maxlen=8)
        self.text_of = lambda piece: piece

    def step(self, seat):
        for piece in seat.inputs["text"].read():
            self.said.append(piece)
            seat.emit(
                "audio", msr.Audio(np.resize(self.speech, 800 * len(piece)), 16000, text=self.text_of(piece))
            )
        return msr.Step.DONE if seat.inputs["text"].ended else msr.Step.BLOCKED


def optional(**kinds):
    return {name: msr.Input(kind, optional=True) for name, kind in kinds.items()}


ears = msr.Runner(
    "ears",
    build=Ears,
    pure=True,
    inputs={"audio": msr.Input("audio"), **optional(language="text")},
    ports={"text": msr.Port("text")},
    batches=True,
)
writer = msr.Runner(
    "writer",
    build=Writer,
    pure=True,
    config=Config,
    inputs=optional(transcript="text", prompt="text", messages="messages", sampling="options", tools="tools"),
    ports={"text": msr.Port("text"), "reasoning": msr.Port("text"), "tool_calls": msr.Port("tool_calls")},
    batches=True,
)
voice = msr.Runner(
    "voice",
    build=Voice,
    pure=True,
    inputs={"text": msr.Input("text", streaming=True), **optional(speech="options")},
    ports={"audio": msr.Port("audio")},
    batches=True,
)
