"""A router: small talk goes to a small, quick model, and all else to a larger one."""

import re
from typing import Literal

import msr_framework as msr

NEEDS_THOUGHT = re.compile(r"\b(why|explain|compare|write|code)\b|\d", re.IGNORECASE)


@msr.stage(pure=True)
def difficulty(prompt: str = "", talk: msr.Messages = (), *, most_words: int = 12) -> Literal["easy", "hard"]:
    question = prompt or (talk[-1].get("content") if talk else "") or ""
    if not isinstance(question, str):
        question = " ".join(part.get("text", "") for part in question)
    return "hard" if len(question.split()) > most_words or NEEDS_THOUGHT.search(question) else "easy"
