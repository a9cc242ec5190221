"""The messages of a talk, in order, with an event for each change."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import msr_framework as msr
from msr_live._events import MessageAdded, MessageDeleted
from msr_live._messages import Message, invalid, size
from msr_live._outbox import Outbox
from msr_live._sound import Sound

# For a talk that no model's context keeps short, such as one that is only transcribed.
MAX_MESSAGES = 2000
MAX_SIZE = 4_000_000


def oldest_turns(
    messages: Sequence[Message], wanted: float, size_of: Callable[[Message], float] = size
) -> list[Message]:
    """The fewest whole turns that have the `wanted` size. System messages and the last turn always stay."""
    found: list[Message] = []
    turn: list[Message] = []
    for message in messages:
        if message.role == "user":
            found += turn
            wanted -= sum(map(size_of, turn))
            turn = []
            if wanted <= 0:
                break
        if message.role != "system":
            turn.append(message)
    return found


def call_rounds(messages: Iterable[Message]) -> Iterator[list[Message]]:
    """The tool calls that were made together."""
    runs = itertools.groupby(messages, lambda message: message.tool_call is not None)
    return (list(run) for are_calls, run in runs if are_calls)


class History:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.messages: list[Message] = []
        #: Of the replies that were spoken, by their message's id.
        self.sounds: dict[str, Sound] = {}
        #: The ids of the spoken turns whose words are still to come.
        self.untranscribed: set[str] = set()

    def __contains__(self, message_id: object) -> bool:
        return any(message.id == message_id for message in self.messages)

    def index(self, message_id: str) -> int:
        for index in reversed(range(len(self.messages))):
            if self.messages[index].id == message_id:
                return index
        raise msr.Refused(f"there is no message with the id {reprlib.repr(message_id)}", code="unknown_id")

    def get(self, message_id: str) -> Message:
        return self.messages[self.index(message_id)]

    def place(self, after: str | None, first: bool) -> int | None:
        """The index for a new message, or None for the end."""
        if first and after is not None:
            raise invalid("a message goes first or after another, not both")
        return 0 if first else None if after is None else self.index(after) + 1

    def has_call(self, call_id: str) -> bool:
        return any(message.tool_call and message.tool_call.id == call_id for message in self.messages)

    def has_all_results(self, call_id: str) -> bool:
        """Whether this call, and each that was made with it, has its result."""
        results = {message.tool_call_id for message in self.messages}
        for run in call_rounds(self.messages):
            if call_id in (calls := {message.tool_call.id for message in run if message.tool_call}):
                return calls <= results
        return False

    def check(self, message: Message) -> None:
        """Whether the application may add this."""
        if (call_id := message.tool_call_id) is not None:
            if not self.has_call(call_id):
                raise msr.Refused(f"no tool call has the id {reprlib.repr(call_id)}", code="unknown_id")
            if self._has_result(call_id):
                raise msr.Refused(f"the call {reprlib.repr(call_id)} has its result", code="duplicate_id")
        # System messages are never dropped, so they alone could fill the history.
        kept = [m for m in [*self.messages, message] if m.role == "system"]
        if len(kept) > MAX_MESSAGES // 2 or sum(map(size, kept)) > MAX_SIZE // 2:
            limit = f"{MAX_MESSAGES // 2:,} system messages, of {MAX_SIZE // 2:,} characters in all"
            raise msr.Refused(f"a talk holds at most {limit}", code="too_long")

    def _has_result(self, call_id: str) -> bool:
        return any(message.tool_call_id == call_id for message in self.messages)

    def add(self, message: Message, index: int | None = None, reply_id: str | None = None) -> None:
        index = len(self.messages) if index is None else index
        self.messages.insert(index, message)
        self._outbox.put(MessageAdded(message, self.messages[index - 1].id if index else None, reply_id))
        while len(self.messages) > MAX_MESSAGES or sum(map(size, self.messages)) > MAX_SIZE:
            others = [m for m in self.messages if m.role != "system"]
            self.drop(oldest_turns(others, 1) or others[:1])

    def add_spoken(self, message: Message, index: int | None) -> None:
        self.add(message, index)
        self.untranscribed.add(message.id)

    def fill_in(self, message: Message) -> None:
        """A spoken turn, now with its words."""
        self.untranscribed.discard(message.id)
        self.replace(message)

    def replace(self, message: Message) -> None:
        """Unless it has been deleted."""
        if message.id in self:
            self.messages[self.index(message.id)] = message

    def delete(self, message_id: str, *, requested: bool) -> None:
        del self.messages[self.index(message_id)]
        self.sounds.pop(message_id, None)
        self._outbox.put(MessageDeleted(message_id, requested))

    def drop(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.id in self:
                self.delete(message.id, requested=False)
