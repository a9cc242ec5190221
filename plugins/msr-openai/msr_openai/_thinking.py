"""A model's thinking, which a server sends in a field of its own or as a <think> section of the text."""

from msr_openai._stage import Chunk

_OPEN, _CLOSE = "<think>", "</think>"


class Inline:
    """Gives all as text, with the thinking in a <think> section."""

    def __init__(self) -> None:
        self._thinking = False

    def add(self, thought: str, text: str) -> list[Chunk]:
        joined = (_OPEN if thought and not self._thinking else "") + thought
        self._thinking |= bool(thought)
        if text and self._thinking:
            joined, self._thinking = joined + _CLOSE, False
        return _chunk("text", joined + text)

    def end(self) -> list[Chunk]:
        return _chunk("text", _CLOSE if self._thinking else "")


class Separate:
    """Gives the thinking to its own port. Only a section that opens the text counts."""

    def __init__(self) -> None:
        self._place = "start"
        #: Text that may turn out to be a tag.
        self._held = ""

    def add(self, thought: str, text: str) -> list[Chunk]:
        chunks = _chunk("reasoning", thought)
        text, self._held = self._held + text, ""
        if self._place == "start":
            if text.lstrip().startswith(_OPEN):
                text, self._place = text.lstrip().removeprefix(_OPEN), "inside"
            elif _OPEN.startswith(text.lstrip()):
                text, self._held = "", text
            else:
                self._place = "text"
        if self._place == "inside":
            inside, closed, text = text.partition(_CLOSE)
            if closed:
                self._place = "after"
            elif (start := inside.rfind("<")) >= 0 and _CLOSE.startswith(inside[start:]):
                inside, self._held = inside[:start], inside[start:]
            chunks += _chunk("reasoning", inside)
        if self._place == "after" and (text := text.lstrip()):
            self._place = "text"
        return chunks + _chunk("text", text)

    def end(self) -> list[Chunk]:
        return _chunk("reasoning" if self._place == "inside" else "text", self._held)


def _chunk(port: str, text: str) -> list[Chunk]:
    return [(port, text)] if text else []
