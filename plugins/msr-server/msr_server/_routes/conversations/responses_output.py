"""A response's output items, and the events that tell a client of each as it grows."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

Event = dict[str, Any]


@attrs.frozen
class _Shape:
    """How the API writes a terminal's text."""

    id_prefix: str
    item: Mapping[str, Any]
    part: Mapping[str, Any]
    #: What the events of its text have besides.
    extra: Mapping[str, Any]


_SHAPES = {
    "text": _Shape(
        "msg",
        item={"type": "message", "role": "assistant"},
        part={"type": "output_text", "annotations": []},
        extra={"logprobs": []},
    ),
    "reasoning": _Shape(
        "rs", item={"type": "reasoning", "summary": []}, part={"type": "reasoning_text"}, extra={}
    ),
}


class Output:
    """One item is open at a time. Each method gives the events of what it changed."""

    def __init__(self) -> None:
        #: The items that are done.
        self.items: list[dict[str, Any]] = []
        self._shape: _Shape | None = None
        self._id = ""
        self._texts: list[str] = []

    def write(self, terminal: str, text: str) -> Iterator[Event]:
        if not text:
            return
        shape = _SHAPES[terminal]
        if shape is not self._shape:
            yield from self._open(shape)
        self._texts.append(text)
        yield self._of_part(f"{shape.part['type']}.delta", delta=text, **shape.extra)

    def finish(self, calls: Sequence[Mapping[str, Any]], status: str) -> Iterator[Event]:
        if not calls and not self.items and self._shape is None:
            # Clients look for a message, also in a reply that is empty.
            yield from self._open(_SHAPES["text"])
        yield from self.close("completed" if calls else status)
        for call in calls:
            yield from self._call(call)

    def close(self, status: str) -> Iterator[Event]:
        if (shape := self._shape) is None:
            return
        part = {**shape.part, "text": "".join(self._texts)}
        yield self._of_part(f"{part['type']}.done", text=part["text"], **shape.extra)
        yield self._of_part("content_part.done", part=part)
        self._shape = None
        yield self._done({"id": self._id, **shape.item, "content": [part], "status": status})

    def _open(self, shape: _Shape) -> Iterator[Event]:
        yield from self.close("completed")
        self._shape, self._id, self._texts = shape, f"{shape.id_prefix}_{uuid.uuid4().hex}", []
        item = {"id": self._id, **shape.item, "content": [], "status": "in_progress"}
        yield self._event("output_item.added", item=item)
        yield self._of_part("content_part.added", part={**shape.part, "text": ""})

    def _call(self, call: Mapping[str, Any]) -> Iterator[Event]:
        item_id, name, arguments = (
            f"fc_{uuid.uuid4().hex}",
            call["function"]["name"],
            call["function"]["arguments"],
        )
        item = {"id": item_id, "type": "function_call", "call_id": call["id"], "name": name}
        if "extra_content" in call:
            item["extra_content"] = call["extra_content"]
        yield self._event("output_item.added", item={**item, "arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", item_id=item_id, delta=arguments)
        yield self._event("function_call_arguments.done", item_id=item_id, name=name, arguments=arguments)
        yield self._done({**item, "arguments": arguments, "status": "completed"})

    def _done(self, item: dict[str, Any]) -> Event:
        done = self._event("output_item.done", item=item)
        self.items.append(item)
        return done

    def _of_part(self, name: str, **values: Any) -> Event:
        return self._event(name, item_id=self._id, content_index=0, **values)

    def _event(self, name: str, /, **values: Any) -> Event:
        return {"type": f"response.{name}", "output_index": len(self.items), **values}
