"""A clock for the runtime that moves when a test's stage says so, and so is the same on a busy machine."""

import itertools
import sys
import time


class SteppedClock:
    def __init__(self, monkeypatch):
        self._readings, self._spent = itertools.count(1), []
        for name, module in list(sys.modules.items()):
            if name.startswith("msr_framework") and vars(module).get("perf_counter") is time.perf_counter:
                monkeypatch.setattr(module, "perf_counter", self)

    def __call__(self):
        # No two readings are the same, but thousands of them are far from a test's smallest step.
        return 1 + next(self._readings) * 1e-9 + sum(self._spent)

    def spend(self, seconds):
        self._spent.append(seconds)
