"""Pictures in a chat's messages, in the form and the places that OpenAI's API has for them."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

Message = dict[str, Any]


def marks(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """The parts that stand for the items of `images`."""
    return (part for message in messages for part in _parts(message) if part["type"] == "image")


def fill_marks(messages: Sequence[Message], images: Sequence[Any]) -> None:
    for mark, image in zip(marks(messages), images, strict=True):
        # As PNG, a photograph would pass what servers take. These settings keep small print sharp.
        picture, file = Image.fromarray(image.numpy()), io.BytesIO()
        picture.save(file, "JPEG", quality=95, subsampling=0)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        mark.update(type="image_url", image_url={"url": url})


def with_pictures_after_results(messages: Sequence[Message]) -> list[Message]:
    """Only a user's message may hold pictures, and none may come between the results of one round."""
    result: list[Message] = []
    moved: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        pictures = [part for part in _parts(message) if part["type"] in ("image", "image_url")]
        if message["role"] == "tool" and pictures:
            rest = [part for part in _parts(message) if part not in pictures]
            message = message | {"content": [*rest, _text("The pictures of this result follow.")]}
            moved += [_text(f"The pictures of the result of the call {message['tool_call_id']}:"), *pictures]
        result.append(message)
        if moved and (index + 1 == len(messages) or messages[index + 1]["role"] != "tool"):
            result.append({"role": "user", "content": moved})
            moved = []
    return result


def _parts(message: Message) -> Sequence[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list | tuple) else ()


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
