"""Memory and threads over many requests, a third cancelled or failing: `toys`, `branches`, `voice`."""

import collections
import contextlib
import logging
import random
import sys
import threading
from collections.abc import AsyncIterator, Iterator

import clips
import psutil
from measure import report
from voice_stacks import SMALL

import msr_framework as msr
from msr_framework._topology.config import parse


class Toy(msr.IStage):
    def prepare(self, seat):
        seat.state = bytearray(10_000)

    def step(self, seat):
        text = seat.inputs["text"]
        for piece in text.read():
            for word in piece.split():
                if word == self.ctx.stage_id:
                    raise OSError("asked to fail")
                seat.emit("text", word)
        return msr.Step.DONE if text.ended else msr.Step.BLOCKED


def soak(name, engine, count, at_once, submit):
    live, outcomes, rows = collections.deque(), collections.Counter(), []
    for number in range(1, count + 1):
        live.append(submit())
        checkpoint = number % (count // 10) == 0
        while live and (checkpoint or len(live) >= at_once):
            outcomes.update(set(live.popleft()().terminal_reasons.values()) - {"completed"} or ["completed"])
        if checkpoint:
            memory = psutil.Process().memory_info().rss / 2**20
            held = sum(engine.status().slots_held.values())
            rows.append(
                {
                    "requests": number,
                    "resident MiB": memory,
                    "threads": threading.active_count(),
                    "slots held": held,
                    **outcomes,
                }
            )
    report(f"soak_{name}", rows)


@msr.stage(batch=True)
def guard(text: list[str]) -> list[bool | None]:
    return [None if "neither" in item else "other" not in item for item in text]


def checked(words, fails_at):
    for word in words.split():
        if word == fails_at:
            raise OSError("asked to fail")
        yield word + " "


@msr.stage
def chosen(text: Iterator[str]) -> Iterator[str]:
    for piece in text:
        yield from checked(piece, "first")


@msr.stage
def fixed(text: str) -> str:
    return text


@msr.stage
async def last(text: AsyncIterator[str]) -> AsyncIterator[str]:
    async for piece in text:
        for word in checked(piece, "second"):
            yield word


def toys():
    inputs, ports = {"text": msr.Input("text", streaming=True)}, {"text": msr.Port("text")}
    stages = {
        name: {"runner": "toy", "lane": name, "inputs": {"text": source}}
        for name, source in {"first": "request:text", "second": "first:text"}.items()
    }
    runner = msr.Runner("toy", build=Toy, inputs=inputs, ports=ports, batches=True)
    soak_without_models("toys", [runner], stages, ["fine"] * 8)


def branches():
    stages = {
        "guard": {"runner": "guard", "inputs": {"text": "request:text"}},
        "first": {"runner": "chosen", "when": "guard:flag", "inputs": {"text": "request:text"}},
        "other": {"runner": "fixed", "unless": "guard:flag", "inputs": {"text": {"value": "no"}}},
        "second": {"runner": "last", "lane": "second", "inputs": {"text": ["first:text", "other:text"]}},
    }
    fates = ["fine"] * 4 + ["other"] * 3 + ["neither"]
    soak_without_models("branches", [guard, chosen, fixed, last], stages, fates)


def soak_without_models(name, runners, stages, good_fates):
    logging.disable(logging.WARNING)
    topology = {
        "terminals": {"text": "second:text"},
        "lanes": {lane: {"device": "cpu"} for lane in ("first", "second")},
        "stages": {stage_id: stage | {"max_batch": 8} for stage_id, stage in stages.items()},
    }
    chance = random.Random(0)

    def submit():
        fate, feed = chance.choice([*good_fates, "first", "second", "cancel", "cancel"]), msr.StreamChannel()
        request = engine.submit({"request:text": feed}, msr.Sinks(text=msr.StreamChannel()), timeout=3600)
        feed.push(f"a few words and then {fate}")
        if fate != "cancel":
            feed.close()

        def conclude():
            if fate == "cancel":
                request.cancel()
            return request.result()

        return conclude

    with msr.Engine.load(
        parse({"schema_version": 1, **topology}), runners=msr.StageRegistry(runners)
    ) as engine:
        soak(name, engine, 100_000, 6, submit)


def voice():
    chance = random.Random(0)
    questions = [msr.Audio(clips.speak(text), clips.RATE) for text in clips.SENTENCES[:12]]

    def submit():
        sinks = msr.Sinks(transcript=msr.StreamChannel(), text=msr.StreamChannel(), audio=msr.StreamChannel())
        sampling = {"max_tokens": 16, "temperature": 0.7, "seed": chance.randrange(1000)}
        request = engine.submit(
            {"request:audio": chance.choice(questions), "request:sampling": sampling}, sinks
        )
        watched = chance.choice([None] * 6 + [sinks.transcript, sinks.text, sinks.audio])
        if watched is not None:
            with contextlib.suppress(StopIteration):
                next(watched)
            request.cancel()
        return request.result

    with msr.Engine.load("voice-chat", overrides=SMALL) as engine:
        soak("voice", engine, 300, 4, submit)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["toys", "branches", "voice"]:
        {"toys": toys, "branches": branches, "voice": voice}[part]()
