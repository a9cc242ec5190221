"""Tools, and a model that does as its prompt says."""

import asyncio
import datetime
import json
import sys
import threading
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

import msr_framework as msr

ran, asked = [], []
#: The most messages that the model reads.
context = 100
meeting = threading.Barrier(3)
began, cancelled, release = threading.Event(), threading.Event(), threading.Event()


def add(a: int, b: int = 1) -> int:
    """Adds two numbers."""
    ran.append((a, b))
    return a + b


def book(
    day: datetime.date, json: Annotated[int, Field(ge=1, description="Seats.")], room: Literal["a", "b"]
):
    return {"weekday": day.isoweekday(), "day": day, "seats": json}


def meet() -> str:
    meeting.wait(20)
    return "met"


async def meet_too() -> str:
    return await asyncio.to_thread(meet)


def fail(how: str) -> None:
    raise {"value": ValueError("no stock"), "stop": StopIteration(), "timeout": TimeoutError("theirs")}[how]


async def leave() -> None:
    sys.exit(3)


def hang() -> None:
    release.wait(20)


async def sleep() -> None:
    began.set()
    try:
        await asyncio.sleep(60)
    finally:
        cancelled.set()


def flood() -> str:
    return "\udc80" + "x" * 10_000


def loose(*names: str) -> None: ...


def odd(lock: threading.Event) -> None: ...


class Written(NamedTuple):
    text: str | None = None
    tool_calls: Annotated[list | None, msr.Kind("tool_calls")] = None


@msr.stage(pure=True)
def model(
    messages: msr.Messages = (),
    prompt: str = "",
    sampling: dict | None = None,
    tools: Annotated[list | None, msr.Kind("tools")] = None,
) -> Iterator[Written]:
    """The user's last turn is JSON: a list of rounds, each a list of [name, arguments]. Then it tells all."""
    talk = [*messages, *([{"role": "user", "content": prompt}] if prompt else [])]
    asked.append({"talk": talk, "sampling": sampling or {}, "tools": tools})
    start = max(n for n, message in enumerate(talk) if message["role"] == "user")
    rounds, done = json.loads(talk[start]["content"]), sum("tool_calls" in it for it in talk[start:])
    if rounds == "too long" or len(talk) > context:
        raise msr.Refused("it does not fit", code="context_length_exceeded")
    if done < len(rounds) and (sampling or {}).get("tool_choice") != "none":
        yield Written("Wait.")
        calls = [
            {
                "id": f"c{done}{n}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            for n, (name, given) in enumerate(rounds[done])
        ]
        yield Written(tool_calls=calls)
    else:
        yield Written("Results:")
        yield from (Written(f" {it['content']}") for it in talk if it["role"] == "tool")
