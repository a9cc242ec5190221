"""Stand-ins for the models of docs/examples."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch

import msr_framework as msr

#: Bytes of a prompt.
CONTEXT = 4500


class Heard(NamedTuple):
    text: str
    segments: Annotated[list | None, msr.Kind("segments")]


@msr.stage(pure=True)
def ears(audio: msr.Audio, language: str = "", transcription: dict | None = None) -> Iterator[Heard]:
    """A segment of one second for each second that begins with a sample that is not 0.

    Like Whisper, it gives segments only when it is asked for timestamps.
    """
    is_timed = (transcription or {}).get("timestamps")
    for second, sample in enumerate(audio.samples[:: audio.sample_rate].tolist()):
        if sample:
            text = "..." if sample < 0 else f" Point #{second}# " + "word " * round(20 * sample)
            yield Heard(
                text, [{"start": float(second), "end": second + 1.0, "text": text}] if is_timed else None
            )


@msr.stage(pure=True)
def voice(text: Iterator[str], speech: dict | None = None) -> Iterator[msr.Audio]:
    """A tenth of a second for each word."""
    for piece in text:
        if words := len(re.findall(r"\w+", piece)):
            yield msr.Audio(torch.full([round(2205 * words / (speech or {}).get("speed", 1))], 0.5), 22050)


@msr.stage(pure=True)
def secretary(prompt: str, sampling: dict) -> str:
    """Its notes give the first and the last point that it read, and so does its list of tasks."""
    if len(prompt.encode()) > CONTEXT:
        raise msr.Refused("the prompt is too long")
    first, *_, last = re.findall(r"#\d+#", prompt) * 2
    if "json_schema" in sampling:
        return json.dumps([{"who": "Ann", "what": first}, {"who": "Ann", "what": last}])
    return f"{first} to {last}".ljust(400, ".")


@msr.stage(pure=True)
def writer(prompt: str) -> str:
    if "Critique:" in prompt:
        return " / ".join(re.findall(r"(?:Task|Draft|Critique): (.*)", prompt))
    if "Draft:" in prompt:
        return "No faults." if "Draft: FINE" in prompt else "Too loud."
    return prompt.upper()


class Detected(NamedTuple):
    objects: list[dict]
    crops: list[msr.Image]


@msr.stage(pure=True)
def stripes(image: msr.Image) -> Detected:
    """Each row of pixels that is not black."""
    rows = [n for n, row in enumerate(image) if row.any()]
    objects = [{"label": "stripe", "box": [0, n, image.shape[1], n + 1]} for n in rows]
    return Detected(objects, [image[n : n + 1] for n in rows])


class Classified(NamedTuple):
    scores: list[dict]


@msr.stage(pure=True)
def shade(image: msr.Image) -> Classified:
    return Classified([{"label": "light" if image.max() > 127 else "dark", "score": int(image.max())}])


class Written(NamedTuple):
    text: str | None = None
    tool_calls: Annotated[list | None, msr.Kind("tool_calls")] = None


@msr.stage(pure=True)
def clerk(
    tools: Annotated[list, msr.Kind("tools")],
    messages: msr.Messages = (),
    transcript: str = "",
    sampling: dict | None = None,
) -> Written:
    """Looks up the order whose number it hears, and then the stock of that order's item."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if len(results) == 2:
        return Written(f"We have {results[1]}.")
    given = {"item": json.loads(results[0])["item"]} if results else {"number": int(transcript.split("#")[1])}
    function = {"name": tools[len(results)]["function"]["name"], "arguments": json.dumps(given)}
    return Written(tool_calls=[{"id": str(len(results)), "type": "function", "function": function}])
