"""A plugin's `Place` whose far sides are threads. They start at once, and share a test's objects."""

import itertools
import queue
import threading

import attrs

import msr_framework as msr
from msr_framework._topology.config import rechecked

#: The near ends of the links that are up, and the far sides' threads.
links, far_sides = [], []
#: While it has an item, no far side can be started.
broken = []
_numbers = itertools.count()


class QueueLink:
    def __init__(self, inbox, outbox):
        self.inbox, self.outbox = inbox, outbox

    def send(self, head, buffers):
        # Read-only, as a network's may be.
        self.outbox.put((head, [memoryview(bytes(buffer)) for buffer in buffers]))

    def receive(self):
        if isinstance(message := self.inbox.get(), str):
            raise msr.LinkLost(message)
        return message

    def close(self, why="it was closed"):
        self.inbox.put(why), self.outbox.put(why)
        if self in links:
            links.remove(self)


@attrs.frozen
class InThreads(msr.Place):
    replicas: int = 1
    asks: bool = False

    def start(self, lane):
        if broken:
            raise msr.LoadError("there is no room")
        there, back = queue.SimpleQueue(), queue.SimpleQueue()
        far_sides.append(
            far := threading.Thread(target=msr.serve_lane, args=[QueueLink(there, back)], daemon=True)
        )
        far.start()
        links.append(link := QueueLink(back, there))
        return link

    def replica_count(self):
        return self.replicas

    def has_own_plugins(self):
        return self.asks


@msr.hookimpl
def msr_places():
    return {"threaded": InThreads}


def load(config, runners, moved, runtime=msr.Engine, **options):
    """`moved` maps lanes to their tables. A far side can find only a runner that is a module's global."""
    globals().update({f"_runner{next(_numbers)}": runner for runner in runners})
    overrides = {f"lanes.{lane}.threaded": table for lane, table in moved.items()}
    return runtime.load(rechecked(config, overrides), runners=runners, **options)
