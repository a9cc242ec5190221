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
        #: How much sound the microphone has given: the talk's own clock. Only the floor moves it.
        self.audio_seconds = 0.0
