"""What a socket needs of its conversation beyond what an application has."""

import contextlib

import msr_framework as msr
from msr_live._conversation import Conversation
from msr_live._outbox import Verbatim


class Talk(Conversation):
    @property
    def at_rest(self) -> bool:
        """Whether no turn waits for its words, no reply is being written, and every event has been read."""
        state = self._state
        with state.lock:
            return not (self._floor.awaits_words or self._replies.running or state.outbox.bytes)

    def queue(self, text: str) -> None:
        """Behind the events that wait, and within their limits. After `Closed`, nothing is sent."""
        with contextlib.suppress(msr.Refused), self._open() as state:
            state.outbox.put(Verbatim(text))

    def hang_up(self) -> None:
        """Close, with no sound left to send before the last events."""
        with self._state.lock:
            if not self.closed:
                self._floor.close()
                self._replies.drop_unread_sound()
                self.close()
