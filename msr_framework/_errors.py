"""The exceptions that callers tell apart, and the wording that their messages share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class TopologyError(ValueError):
    """A topology is wrong. `problems` has one line for each fault found."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"{len(self.problems)} problems:", *self.problems])


class LoadError(RuntimeError):
    """A valid topology could not be built on this machine."""


class Refused(ValueError):
    """A request was not accepted. With `retryable`, the same request may be accepted later.

    `code` names the cause for programs, like `context_length_exceeded`. A stage may raise this with a code
    after `admit` too, to say that the request's input was at fault and not the stage.
    """

    def __init__(self, message: str, *, retryable: bool = False, code: str | None = None) -> None:
        super().__init__(message)
        self.retryable, self.code = retryable, code


class RequestFailed(RuntimeError):
    """A request was accepted and then failed. The message is its `Response.error`.

    From `generate` and from a called run, it also has the response's `refused` and `code`.
    """

    def __init__(self, message: str = "", *, refused: bool = False, code: str | None = None) -> None:
        super().__init__(message)
        self.refused, self.code = refused, code


class RunFailed(RequestFailed):
    """A called run's. If its caller lets it pass, the request's failure is still that stage's."""

    def __init__(
        self, message: str, stage_id: str | None = None, *, refused: bool = False, code: str | None = None
    ) -> None:
        super().__init__(message, refused=refused, code=code)
        self.stage_id = stage_id


class MediaError(ValueError):
    """A media file cannot be read or written."""


class FunctionError(Exception):
    """Carries what a function stage raised to its scheduler, which reports it under the function's name."""

    def __init__(self, name: str, raised: BaseException) -> None:
        super().__init__(name, raised)
        self.name, self.raised = name, raised


def forked(what: str) -> str:
    return (
        f"this {what} was made before the process forked, and its threads do not exist in the child; "
        "load the topology in the child after the fork, or start it with multiprocessing's 'spawn' method"
    )


def choices(wrong: object, legal: Iterable[object]) -> str:
    """The tail of a message about an unknown name: the nearest legal one, then all of them."""
    names = [str(name) for name in legal]
    if not names:
        return "there are none"
    nearest = difflib.get_close_matches(str(wrong), names, n=1)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}choices: {', '.join(names)}"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
