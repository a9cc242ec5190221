"""How any thread gets a seat's lane to look at that seat again."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Message = Callable[[], object]


def _nothing() -> None:
    pass


class Waker:
    """Changed only through its methods."""

    __slots__ = ("_future", "_post", "_posted", "_review", "changed", "expected")

    def __init__(self, post: Callable[[Message], None]) -> None:
        #: Whether something that the stage may care about has happened since its last step began.
        self.changed = False
        #: Whether the last step said that a wake will come.
        self.expected = False
        self._post = post
        self._review: Message = _nothing
        # Nothing is posted before the request's start, which brings the first review.
        self._posted = True
        self._future: Future[Any] | None = None

    def connect(self, review: Message) -> None:
        self._review = review

    def disconnect(self) -> None:
        self._review, self._future = _nothing, None

    def notify(self) -> None:
        """Have the seat reviewed. One that sleeps goes on sleeping."""
        if not self._posted:
            self._posted = True
            self._post(self.review)

    def notify_again(self) -> None:
        """Even if a review seems to be posted: a Ctrl-C may have struck between the flag and the post."""
        self._post(self.review)

    def wake(self) -> None:
        """Have the seat stepped again."""
        self.changed = True
        self.notify()

    def note_change(self) -> None:
        """On the lane, which will look at the seat anyway."""
        self.changed = True

    def expect(self, future: Future[Any] | None) -> None:
        self.expected = True
        if future is not None and (future is not self._future or future.done()):
            self._future = future
            future.add_done_callback(lambda _: self.wake())

    def begin_step(self) -> None:
        self.changed = self.expected = False

    def review(self) -> None:
        """On the lane."""
        self._posted = False
        self._review()
