"""A guard. Its word list stands where a classifier or a moderation API would."""

import re

import msr_framework as msr


@msr.stage(pure=True)
def is_safe(
    typed: str = "",
    spoken: str = "",
    talk: msr.Messages = (),
    *,
    banned: tuple[str, ...] = ("password", "passwords", "explosive", "explosives"),
) -> bool:
    # Earlier turns count too, or "go on" would get the answer that was refused.
    said = [typed, spoken, *(text_of(message.get("content")) for message in talk)]
    return set(re.findall(r"\w+", " ".join(said).casefold())).isdisjoint(map(str.casefold, banned))


@msr.stage(pure=True)
def fixed(text: str) -> str:
    return text


def text_of(content: str | list[dict[str, str]] | None) -> str:
    """A message's content is a string or a list of parts."""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content or ())
