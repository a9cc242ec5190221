"""Finds each reply its row of the cache, and room in it."""

from collections.abc import Collection

from msr_llm._engine.backend import Backend, Paged
from msr_llm._engine.prefix import PrefixCache
from msr_llm._engine.reply import Reply


class Rows:
    """When a paged cache is full, what ended requests left goes first, and then the newest replies.

    Such a reply keeps its row, and so its sampler, and reads its text again when there is room. The oldest
    reply never makes way for a newer one, and one reply alone always fits, so all of them end.
    """

    def __init__(self, backend: Backend, count: int, eos: frozenset[int]) -> None:
        self._backend, self._eos = backend, eos
        self._paged = backend if isinstance(backend, Paged) else None
        self._prefixes = PrefixCache(backend, count)
        self._replies: dict[Reply, int] = {}

    def make_room(self, reply: Reply, running: Collection[Reply] | None) -> bool:
        """For all of a reply's text so far, if it can. With `running`, all other replies make way."""
        if not reply.has_room:
            self._claim(reply)
        others = [] if running is None else [it for it in self._replies if it not in running]
        reply.has_room = self._reserve(reply, len(reply.keys), others)
        if not reply.has_room:
            self._empty(reply)
        return reply.has_room

    def grow(self, reply: Reply, running: Collection[Reply] | None) -> bool:
        """Makes room for the token drawn last, at the cost of newer replies and of any not in `running`."""
        if self._paged is None or self._paged.reserve(self._replies[reply], reply.position, len(reply.keys)):
            return True
        others = [it for it in self._replies if it.arrival > reply.arrival or (running and it not in running)]
        return self._reserve(reply, len(reply.keys), others)

    def spare(self, reply: Reply, count: int) -> bool:
        """Makes room for some more tokens, if that costs no other reply anything."""
        return self._reserve(reply, min(len(reply.keys) + count, reply.limit), [])

    def advance(self, reply: Reply, count: int) -> None:
        """Notes that the reply's row holds `count` more of its positions."""
        start, reply.position = reply.position, reply.position + count
        if start < len(reply.prompt) or self._backend.reuse_multiple == 1:
            self._prefixes.extend(self._replies[reply], reply.keys[start : reply.position])

    def release(self, reply: Reply) -> None:
        if (row := self._replies.pop(reply, None)) is not None:
            self._prefixes.release(row)
            if self._paged is not None:
                self._paged.keep(row, reply.position)

    def _claim(self, reply: Reply) -> None:
        # Only now, so that requests that arrive together share what the first of them read.
        if reply.row is None:
            reply.row, reply.position = self._prefixes.claim(reply.keys)
            self._replies[reply] = reply.row
            self._backend.begin(reply.row, reply.prompt, reply.sampling, self._eos, reply.reader.constrained)
        else:
            # Another's prompt may hold this reply's text, but then with other bits.
            reusable = None if self._backend.reuse_multiple == 1 else len(reply.prompt) + 1
            reply.position = self._prefixes.refill(reply.row, reply.keys[:reusable])
        if len(reply.keys) == len(reply.prompt):
            reply.cached = reply.position
        if self._paged is not None:
            self._paged.keep(reply.row, reply.position)

    def _reserve(self, reply: Reply, end: int, others: list[Reply]) -> bool:
        others = sorted((it for it in others if it.has_room), key=lambda it: it.arrival)
        while self._paged is not None and not self._paged.reserve(self._replies[reply], reply.position, end):
            if (row := self._prefixes.forget_oldest()) is not None:
                self._paged.keep(row, 0)
            elif others:
                self._empty(others.pop())
            else:
                return False
        return True

    def _empty(self, reply: Reply) -> None:
        reply.position, reply.has_room = 0, False
        self._prefixes.forget(self._replies[reply])
        if self._paged is not None:
            self._paged.keep(self._replies[reply], 0)
