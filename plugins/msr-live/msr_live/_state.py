"""What the parts of one conversation share."""

import threading

import msr_framework as msr
from msr_live._history import History
from msr_live._outbox import Outbox
from msr_live._settings import Settings


class State:
    """Whoever reads or changes the conversation holds `lock`, and never waits for a model under it."""

    def __init__(self, engine: msr.Engine, settings: Settings) -> None:
        self.engine, self.settings = engine, settings
        self.lock = threading.RLock()
        #: Notified when a transcript is in, and when a reply ends.
        self.changed = threading.Condition(self.lock)
        self.outbox = Outbox()
        self.history = History(self.outbox)
        #: The ids of the spoken turns whose words are still to come.
        self.untranscribed: set[str] = set()
        self.speaking = False
