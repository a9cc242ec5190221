"""Stages with no weights, whose answers show what the page sent."""

from typing import Annotated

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
