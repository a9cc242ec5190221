"""Both sides of a talk as text. Nothing that a person or a model said is obeyed by the terminal."""

import re
import sys
from typing import TextIO

from msr_live import _events as events

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BRIEF = 120


class Screen:
    """The talk goes to stdout, and remarks about it to stderr."""

    def __init__(self, label: str = "") -> None:
        self._label = label
        self._mid_line = self._thinking = self._dropping = False

    def show(self, event: events.Event) -> None:
        match event:
            case events.Transcribed(message) if message.text:
                self._end_line()
                _write(f"You: {message.text}\n", sys.stdout)
            case events.ReplyReasoning(text=text):
                if not self._thinking:
                    self._end_line()
                _write(text if self._thinking else f"[thinking] {text.lstrip()}", sys.stderr)
                self._thinking = True
            case events.ReplyText(text=text):
                self._end_thought()
                _write(text if self._mid_line else self._label + text, sys.stdout)
                self._mid_line = True
            case events.ToolRan(call=call, result=result):
                self.note(f"[{call.name} {_brief(call.arguments)}: {_brief(result)}]")
            case events.ReplyEnded(status="length"):
                self.note("[the reply reached its limit of tokens, or began to repeat itself]")
            case events.ReplyEnded(error=error) | events.TranscriptionFailed(error=error) if error:
                self.note(f"error: {error}")
            case events.ReplyEnded():
                self._end_line()
            case events.MessageDeleted(requested=False) if not self._dropping:
                self.note("[the talk is too long for the model, so part of it is forgotten]")
            case events.Interrupted():
                self.note("[interrupted]")
            case events.Closed(error=error) if error:
                self.note(f"error: {error}")
        self._dropping = isinstance(event, events.MessageDeleted)

    def note(self, text: str) -> None:
        self._end_line()
        _write(text + "\n", sys.stderr)

    def _end_thought(self) -> None:
        if self._thinking:
            _write("\n", sys.stderr)
        self._thinking = False

    def _end_line(self) -> None:
        self._end_thought()
        if self._mid_line:
            _write("\n", sys.stdout)
        self._mid_line = False


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _BRIEF else f"{line[:_BRIEF]}..."


def _write(text: str, stream: TextIO) -> None:
    if stream.isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    stream.write(text)
    stream.flush()
