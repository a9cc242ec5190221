"""Stages with no weights, whose answers show what the page sent."""

import json
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

import msr_framework as msr


@msr.stage
def recount(
    messages: msr.Messages, images: Annotated[list, msr.Kind("images")] = (), *, max_words: int = 1000
) -> str:
    """Says all that the user has said, with the size of each picture at its place."""
    sizes = (f"[{image.shape[1]} by {image.shape[0]}]" for image in images)

    def words(content):
        if isinstance(content, str):
            return content
        return " ".join(part["text"] if part["type"] == "text" else next(sizes) for part in content)

    said = [words(message["content"]) for message in messages if message["role"] == "user"]
    if len(" ".join(said).split()) > max_words:
        raise msr.Refused("there is no room", code="context_length_exceeded")
    return " / ".join(said)


@msr.stage
def hear(audio: msr.Audio, *, gate: str | None = None) -> str:
    """The recording's question takes under 2 s, so any other sound means that its samples were garbled.

    It waits for as long as the file `gate` exists.
    """
    while gate and Path(gate).exists():
        time.sleep(0.01)
    return "a question" if 1 < audio.duration < 4 and audio.samples.abs().max() > 0.05 else "something else"


@msr.stage
def count(messages: msr.Messages, *, length: int = 0, max_turns: int = 1000) -> str:
    """Gives the number of words in each message that it was shown, and then `length` words more."""
    if messages[-1]["content"].endswith("crash"):
        raise ValueError("it was told to")
    if len(messages) > max_turns:
        raise msr.Refused("there is no room", code="context_length_exceeded")
    counts = ",".join(str(len(message["content"].split())) for message in messages)
    return " ".join([f"Saw:{counts}", *["word"] * length])


@msr.stage
class Cramped:
    """A token is a word. It answers with the first word of each question and then dots, while they fit."""

    def __init__(self, ctx: msr.StageContext, *, context: int = 40, stated: bool = True, most: int = 99):
        self.context, self.most = context, most
        ctx.state_limits(msr.Limits(context_tokens=context if stated else None))

    def __call__(self, messages: msr.Messages, report: msr.Diagnostics) -> str:
        read = sum(len(message["content"].split()) for message in messages)
        if read >= self.context:
            raise msr.Refused("there is no room", code="context_length_exceeded")
        firsts = [message["content"].split()[0] for message in messages if message["role"] == "user"]
        words = ["".join(firsts), ".", ".", "."][: min(self.most, self.context - read)]
        reason = "stop" if len(words) == 4 else "length"
        report.update(msr.Usage(prompt_tokens=read, completion_tokens=len(words), stop_reason=reason))
        return " ".join(words)


@msr.stage
def hum(text: str, speech: dict | None = None, *, voices: dict[str, float] | None = None) -> msr.Audio:
    """Each word takes the seconds that `voices` gives for the chosen voice."""
    seconds = voices[(speech or {}).get("voice", next(iter(voices)))] * len(text.split())
    samples = 0.1 * np.sin(2 * np.pi * 220 * np.arange(round(24000 * seconds)) / 24000)
    return msr.Audio(samples, 24000, text=text)


def look_up(word: str) -> str:
    return f"<b>{word}</b>"


class Written(NamedTuple):
    text: str | None = None
    tool_calls: Annotated[list | None, msr.Kind("tool_calls")] = None


@msr.stage
def clerk(
    messages: msr.Messages, tools: Annotated[list, msr.Kind("tools")], sampling: dict | None = None
) -> Written:
    """Looks up what the user said, and then gives every result that it was shown."""
    if messages[-1]["role"] == "tool":
        return Written("".join(message["content"] for message in messages if message["role"] == "tool"))
    function = {"name": "look_up", "arguments": json.dumps({"word": messages[-1]["content"]})}
    return Written(tool_calls=[{"id": str(len(messages)), "type": "function", "function": function}])
