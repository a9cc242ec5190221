"""Where a seat is in its life."""

from typing import Final


class Phase:
    """Plain constants: looking up an enum's member costs as much as a call, and steps look up many."""

    ADMITTING: Final = "admitting"
    #: Its inputs do not let it prepare yet.
    EARLY: Final = "early"
    #: It waits for a slot.
    QUEUED: Final = "queued"
    READY: Final = "ready"
    #: It could step, but a sink or a consumer is full.
    PAUSED: Final = "paused"
    #: It returned BLOCKED.
    ASLEEP: Final = "asleep"
    #: It returned `seat.wait(future)`.
    WAITING: Final = "waiting"
    FINISHED: Final = "finished"

    #: A consumer in one of these can make its producer pause. Pausing for any other could deadlock.
    BUSY: Final = (READY, PAUSED, WAITING)
