"""How a step answers, and how things end."""

import enum


class Step(enum.Enum):
    """A step's answer. `FAILED` is what `seat.fail` returns."""

    MORE = "more"
    BLOCKED = "blocked"
    DONE = "done"
    FAILED = "failed"


class FinishReason(enum.StrEnum):
    """How a seat, a channel or a terminal ended."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"
    SKIPPED = "skipped"
