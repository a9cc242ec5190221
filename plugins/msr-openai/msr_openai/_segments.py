"""From an answer in `verbose_json` to segments."""

import bisect
import math
from typing import Any

from msr_openai._server import BadAnswer, member

#: These give a place in the server's own list and windows, or are read apart.
_NOT_PASSED_ON = ("id", "seek", "words")


def read_segments(answer: object, duration: float, *, words: bool) -> list[dict[str, Any]]:
    """No time runs backwards or passes `duration`, whatever the server says."""
    listed = member(answer, "segments", list)
    segments = _in_order(listed, "text", duration)
    if member(answer, "text", str).strip() and not segments:
        raise BadAnswer("sent no 'segments', though timestamps were asked for")
    if words and segments:
        # OpenAI lists the words apart, and some servers inside their segments.
        timed = member(answer, "words", list) or [
            word for one in listed for word in member(one, "words", list)
        ]
        if not timed:
            raise BadAnswer("sent no 'words'; ask for transcription.timestamps = 'segment'")
        starts = [segment["start"] for segment in segments]
        for segment in segments:
            segment["words"] = []
        for word in _in_order(timed, "word", duration):
            middle = (word["start"] + word["end"]) / 2
            segments[max(0, bisect.bisect_right(starts, middle) - 1)]["words"].append(word)
    return segments


def _in_order(spans: list[Any], key: str, duration: float) -> list[dict[str, Any]]:
    found, end = [], 0.0
    for span in spans:
        text = member(span, key, str).strip()
        times = [span.get("start"), span.get("end")]
        if not all(isinstance(time, int | float) and math.isfinite(time) for time in times):
            raise BadAnswer("sent a segment or a word without a 'start' and an 'end' in seconds")
        start = min(max(times[0], end), duration)
        end = min(max(times[1], start), duration)
        # Python reads NaN and Infinity, which nobody could then write as JSON.
        own = {
            k: v
            for k, v in span.items()
            if k not in _NOT_PASSED_ON and (type(v) is not float or math.isfinite(v))
        }
        found += [own | {"start": start, "end": end, key: text}] if text else []
    return found
