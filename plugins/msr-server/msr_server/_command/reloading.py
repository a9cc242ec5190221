"""The command's engines, from their first load through each SIGHUP to their closing."""

import contextlib
import gc
import logging
import queue
import signal
import threading
import time
from typing import Self

import msr_framework as msr
from msr_server._extensions import Launch
from msr_server._loading import check_topologies, engines_of
from msr_server._requests.media import return_free_memory
from msr_server._requests.models import Models
from msr_server._watching.metrics import Metrics

#: How often replaced engines are looked at, and how long a stopping server waits for a reload.
_LOOK_SECONDS, _PATIENCE_SECONDS = 0.1, 10.0

_log = logging.getLogger("msr_server.reload")


class Reloader:
    """New engines load beside the old, on a thread of its own. The old are closed once nobody uses them."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._shared = launch, msr.SharedResources()
        self._open: list[msr.Engine] = []
        #: True asks for a reload, and False for the end. A signal's handler may put into this kind of queue.
        self._asked = queue.SimpleQueue[bool]()
        self._thread: threading.Thread | None = None
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        # Before the first load, which the signal would otherwise end. Windows has none.
        if hasattr(signal, "SIGHUP"):
            previous = signal.signal(signal.SIGHUP, lambda *_: self._asked.put(True))
            self._undo.callback(signal.signal, signal.SIGHUP, previous)
        return self

    def __exit__(self, *exception: object) -> None:
        self._asked.put(False)
        if self._thread is not None:
            self._thread.join(_PATIENCE_SECONDS)
        for engine in list(self._open):
            engine.close()
        self._undo.close()

    def first_load(self) -> dict[str, msr.Engine]:
        engines = self._load(self._shared)
        self._open += engines.values()
        return engines

    def serve(self, models: Models, metrics: Metrics) -> None:
        self._thread = threading.Thread(
            target=self._work, args=(models, metrics), name="msr-reload", daemon=True
        )
        self._thread.start()

    def _load(self, shared: msr.SharedResources) -> dict[str, msr.Engine]:
        configs = check_topologies(self._launch.topologies, self._launch.overrides)
        return engines_of(configs, shared, self._launch.app_arguments["max_pending"])

    def _work(self, models: Models, metrics: Metrics) -> None:
        while True:
            try:
                asked = [
                    self._asked.get(timeout=_LOOK_SECONDS if len(self._open) > len(models.all) else None)
                ]
            except queue.Empty:
                asked = []
            # One reload answers all the signals that came before it.
            while not self._asked.empty():
                asked.append(self._asked.get())
            if not all(asked):
                return
            # First, so that their memory is free for the new ones.
            if self._close_unused(models):
                _free_memory()
            if asked:
                metrics.reloads.labels("completed" if self._reload(models) else "failed").inc()
                _free_memory()

    def _reload(self, models: Models) -> bool:
        began, engines = time.monotonic(), dict[str, msr.Engine]()
        try:
            with msr.reloading(self._shared) as shared:
                models.replace(engines := self._load(shared))
        except Exception as error:
            is_expected = isinstance(error, msr.TopologyError | msr.LoadError)
            _log.error("the reload failed, and the old models go on: %s", error, exc_info=not is_expected)
            for engine in engines.values():
                engine.close()
            return False
        self._shared = shared
        self._open += engines.values()
        _log.info("reloaded %s in %.1f s", ", ".join(engines), time.monotonic() - began)
        return True

    def _close_unused(self, models: Models) -> bool:
        for engine in (unused := models.retire()):
            engine.close()
            self._open.remove(engine)
        return bool(unused)


def _free_memory() -> None:
    """A closed engine's parts refer to each other, and a full collection may otherwise be hours away."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    return_free_memory()
