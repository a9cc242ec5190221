"""The kinds of value that the core knows: how a chunk is checked, and how chunks are joined.

Any other kind belongs to a plugin: its chunks pass unchecked, and a whole input takes one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, Literal

import attrs
from attrs import validators

from ._media.audio import Audio, join_audio
from ._media.image import as_image
from ._media.subtitles import as_segments, join_segments
from ._media.tensors import as_tensor
from ._media.video import Video, join_video

#: The kinds whose one chunk holds several items for an `each`.
ITEMISED = ("images", "segments")
#: Those made of lists and dicts, which code is apt to change in place.
NESTED = ("data", "messages", "options", "tools", "tool_calls")


@attrs.frozen
class Input:
    """An input of a runner. A streaming one is read while its producer still writes."""

    kind: str = attrs.field(validator=validators.instance_of(str))
    streaming: bool = False
    optional: bool = False


@attrs.frozen
class Port:
    """An output of a runner. A `device_tensor` port hands over the very tensor, so only within a lane."""

    kind: str = attrs.field(validator=validators.instance_of(str))
    transport: Literal["chunk_stream", "device_tensor"] = attrs.field(
        default="chunk_stream", validator=validators.in_(("chunk_stream", "device_tensor"))
    )


@attrs.frozen
class KindRules:
    name: str
    #: Gives the chunk as consumers get it, or raises TypeError or ValueError.
    check: Callable[[Any], Any] = lambda chunk: chunk
    concatenate: Callable[[Sequence[Any]], Any] | None = None
    #: Whether chunks may hold tensors that follow their consumer to its device.
    travels: bool = True

    def join(self, chunks: Sequence[Any]) -> Any:
        if len(chunks) == 1:
            return chunks[0]
        if not chunks:
            return "" if self.name == "text" else None
        if self.concatenate is None:
            raise ValueError(f"{len(chunks)} chunks of kind '{self.name}' cannot be joined into one value")
        return self.concatenate(chunks)

    def gather(self, chunks: list[Any]) -> Any:
        """For a caller, who would rather have a list than an error: several chunks that do not join."""
        if self.concatenate is None or not chunks:
            return chunks if len(chunks) > 1 else self.join(chunks)
        # Even one chunk is copied: a stage's tensor was made in inference mode, and cannot be changed.
        return self.concatenate(chunks)


def _instance_of(cls: type | UnionType, wanted: str) -> Callable[[Any], Any]:
    def check(chunk: Any) -> Any:
        if not isinstance(chunk, cls):
            raise TypeError(f"expected {wanted}, got {type(chunk).__name__}")
        return chunk

    return check


def _check_flag(chunk: Any) -> bool:
    # A comparison of arrays or tensors gives a boolean of their own type.
    flag = chunk.item() if getattr(chunk, "shape", None) == () else chunk
    if not isinstance(flag, bool):
        raise TypeError(f"expected a bool, got {type(chunk).__name__}")
    return flag


def _check_messages(chunk: Any) -> Any:
    if not isinstance(chunk, list | tuple):
        raise TypeError(f"expected a list of messages, got {type(chunk).__name__}")
    for index, message in enumerate(chunk):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TypeError(f"message {index} is not a mapping with a 'role'")
    return chunk


def _check_images(chunk: Any) -> list[Any]:
    if not isinstance(chunk, list | tuple):
        raise TypeError(f"expected a list of images, got {type(chunk).__name__}")
    return [as_image(image) for image in chunk]


def _check_data(chunk: Any) -> Any:
    try:
        return _as_json(chunk)
    except RecursionError:
        raise ValueError("it is nested too deeply, or contains itself") from None


def _as_json(value: Any) -> Any:
    """A copy in plain lists and dicts."""
    # A sum of an array or a tensor is a number of their own type.
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a JSON value, got {type(value).__name__}")
    for key in value:
        if not isinstance(key, str):
            raise TypeError(f"a key in JSON is a str, not {type(key).__name__}")
    return {key: _as_json(item) for key, item in value.items()}


def _join_lists(chunks: Sequence[Any]) -> list[Any]:
    return [item for chunk in chunks for item in chunk]


def _join_tensors(chunks: Sequence[Any]) -> Any:
    import torch

    return torch.cat([torch.atleast_1d(chunk) for chunk in chunks])


_KINDS = {
    kind.name: kind
    for kind in (
        KindRules("text", _instance_of(str, "a str"), "".join, travels=False),
        KindRules("flag", _check_flag, travels=False),
        KindRules("messages", _check_messages, _join_lists, travels=False),
        KindRules("data", _check_data, travels=False),
        KindRules("options", _instance_of(Mapping, "a mapping")),
        *(KindRules(name, as_tensor, _join_tensors) for name in ("tokens", "embeds", "hidden", "codec")),
        KindRules("audio", _instance_of(Audio, "an msr.Audio"), join_audio, travels=False),
        KindRules("image", as_image, travels=False),
        KindRules("images", _check_images, travels=False),
        KindRules("segments", as_segments, join_segments, travels=False),
        KindRules("tools", _instance_of(list | tuple, "a list of tools"), travels=False),
        KindRules("tool_calls", _instance_of(list, "a list of calls"), travels=False),
        KindRules("video", _instance_of(Video, "an msr.Video"), join_video, travels=False),
    )
}


def kind_named(name: str) -> KindRules:
    return _KINDS.get(name) or KindRules(name)


def copied(value: Any) -> Any:
    """Not `deepcopy`, which would copy tensors and fail on whatever else an application puts in options."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value


def field_kind(name: str, *, listed: bool) -> KindRules:
    """A field of images that an `each` reads also takes them one by one, as a channel would bring them."""
    if not listed or name != "images":
        return kind_named(name)
    return KindRules(
        name,
        lambda chunk: _check_images(chunk if isinstance(chunk, list | tuple) else [chunk]),
        travels=False,
    )
