"""Several requests in one call of a function."""

from __future__ import annotations

import logging
import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._errors import Refused, describe
from .._seats.run import Run
from .._seats.stopwatch import Stopwatch
from .call import Call

_log = logging.getLogger(__name__)

#: A call, and its inputs by name.
Member = tuple[Call, dict[str, Any]]


class Part:
    """The requests of one call."""

    def __init__(self, members: list[Member], stopwatch: Stopwatch) -> None:
        self.members, self.stopwatch = members, stopwatch
        self.inputs = {name: [inputs[name] for _, inputs in members] for name in members[0][1]}

    def end(self, results: Any) -> None:
        """Raises TypeError, having ended no call, unless there is a result for each."""
        if not isinstance(results, list | tuple) or len(results) != len(self.members):
            raise TypeError(f"expected a list with an item for each request, got {reprlib.repr(results)}")
        for (call, _), result in zip(self.members, results, strict=True):
            call.results.append(result)
            call.end()


class Batch:
    """Iterating gives all its requests as one part and, if that call fails, each of them again alone."""

    def __init__(self, calls: Sequence[Call], stopwatch: Callable[[list[Run]], Stopwatch]) -> None:
        self._groups = deque([[(call, call.inputs) for call in calls]])
        self._stopwatch = stopwatch

    def __iter__(self) -> Iterator[Part]:
        while self._groups:
            if members := [member for member in self._groups.popleft() if not member[0].abandoned]:
                yield Part(members, self._stopwatch([call.run for call, _ in members]))

    def failed(self, part: Part, error: BaseException) -> None:
        if len(part.members) == 1:
            part.members[0][0].end(error)
        else:
            # A refusal is for its client, and may quote the request.
            cause = "Refused" if isinstance(error, Refused) else describe(error)
            _log.info("a batch raised %s; calling again for each of its requests alone", cause)
            for call, _ in part.members:
                call.diagnostics.clear()
            self._groups += ([member] for member in part.members)
