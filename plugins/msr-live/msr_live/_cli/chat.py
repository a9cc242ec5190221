"""The verb `msr chat`."""

import contextlib
import importlib
import sys

import msr_framework as msr
from msr_live._cli import options
from msr_live._cli.screen import Screen
from msr_live._conversation import Conversation
from msr_live._events import ReplyEnded, ToolRan

_HELP = (
    "/undo forgets the last turn, /clear forgets all, and /exit or Ctrl-D leaves. Ctrl-C stops a reply.\n"
    "A line that ends in \\ goes on in the next."
)


def chat(arguments: list[str]) -> int:
    """Hold a typed conversation in the terminal."""
    given = options.parser("chat", chat.__doc__, "chat", system="").parse_args(arguments)
    screen, typed, failed = Screen(), sys.stdin.isatty(), False
    with options.conversation(given, speak=False) as talk:
        if typed:
            # Importing it gives `input` line editing and the arrow keys' history. Windows has its own.
            with contextlib.suppress(ImportError):
                importlib.import_module("readline")
            screen.note(_HELP)
        while (line := _read(typed)) is not None and line.strip() != "/exit":
            if line.strip() in ("/undo", "/clear"):
                _forget(talk, everything=line.strip() == "/clear")
            elif line.strip() == "/help":
                screen.note(_HELP)
            elif line.strip():
                failed |= not _answer(talk, line, screen, typed)
    # A person saw the error, and went on. A script needs the status.
    return int(failed and not typed)


def _read(typed: bool) -> str | None:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "> ") if typed else "")
        except EOFError:
            if typed:
                print()
            return "\n".join(lines) if lines else None
        except KeyboardInterrupt:
            if not typed:
                raise
            print()
            return ""
        except UnicodeDecodeError as error:
            raise msr.Refused(f"the input is not valid text: {error}") from error
        # A file from Windows, through a pipe.
        line = line.removeprefix("\ufeff").removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)


def _forget(talk: Conversation, everything: bool) -> None:
    for message in reversed(talk.messages):
        talk.delete(message.id)
        if message.role == "user" and not everything:
            break


def _answer(talk: Conversation, line: str, screen: Screen, typed: bool) -> bool:
    try:
        message_id, ran_tools = talk.send_text(line), False
        for event in talk:
            screen.show(event)
            ran_tools |= isinstance(event, ToolRan)
            if isinstance(event, ReplyEnded):
                if event.status == "failed" and not (event.messages or ran_tools):
                    # Left in, it would be asked again with the next line.
                    with contextlib.suppress(msr.Refused):
                        talk.delete(message_id)
                return event.status != "failed"
    except msr.Refused as refusal:
        if talk.closed:
            raise
        screen.note(f"error: {refusal}")
    except KeyboardInterrupt:
        if not typed:
            raise
        talk.interrupt()
        while unread := talk.next_event(0):
            screen.show(unread)
    return False
