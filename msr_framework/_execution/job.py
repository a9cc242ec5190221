"""One request inside the executor: its tasks and channels, and how it ends."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from .._errors import Refused
from .._reports import Usage, usage_in
from .._seats.receivers import Terminal
from .._seats.request_state import RequestState
from .._topology.routes import Plan
from .branches import Branches
from .feed import Feed
from .response import Response, Timings
from .task import Task

_log = logging.getLogger(__name__)

#: One for all executors, since two of them could be handed the same channel.
_claiming = threading.Lock()


class Job:
    def __init__(self, request_id: int, plan: Plan, on_end: Callable[[Job], None]) -> None:
        self.id = request_id
        self.plan, self.route = plan, plan.route
        self.state = RequestState(request_id)
        self.branches = Branches(plan, self.state)
        #: Filled before the request starts.
        self.tasks: dict[str, Task] = {}
        self.terminals: dict[str, Terminal] = {}
        self.feeds: list[Feed] = []
        self.outcome: Future[Response] = Future()
        self.outcome.set_running_or_notify_cancel()
        self._on_end = on_end
        self._diagnostics: dict[str, Any] = {}
        self._finished_tasks = 0
        self._final: Response | None = None
        # Lanes that finish tasks at once meet here. Re-entrant for a `close()` in a signal handler.
        self._lock = threading.RLock()

    def claim_channels(self, *, bounded: bool) -> None:
        """The last thing that can refuse a request, and the first that changes its channels."""
        named = [(f"sink '{name}'", terminal.channel) for name, terminal in self.terminals.items()]
        named += [(feed.key, feed.channel) for feed in self.feeds]
        with _claiming:
            for index, (name, channel) in enumerate(named):
                if channel._role or channel._cancelled or any(channel is other for _, other in named[:index]):
                    raise Refused(
                        f"the channel for {name} has been used; a channel serves one request, in one place"
                    )
            for feed in self.feeds:
                feed.channel._claim("payload", self.state.cancel, feed.forward)
            for terminal in self.terminals.values():
                terminal.channel._claim("sink", self.state.cancel, terminal.resume_producer, bounded=bounded)
        # A reader may have cancelled a moment ago, and found no request to cancel.
        if any(channel._cancelled for _, channel in named):
            self.state.cancel()

    def start(self) -> None:
        self.state.start()
        for feed in self.feeds:
            feed.forward()
        self.advance()

    def advance(self) -> None:
        """Decide the branches that now can be, and end what no open terminal waits for."""
        with self._lock:
            self.branches.advance()
        if not self.state.ending and all(terminal.channel.reason for terminal in self.terminals.values()):
            self.state.cancel()

    def task_finished(self, task: Task, diagnostics: Any) -> None:
        """Close the task's ports. After the last task, the request is over."""
        with self._lock:
            if diagnostics:
                self._diagnostics[task.status.stage_id] = diagnostics
            task.outputs.close(self.state.reason)
            self._finished_tasks += 1
            last = self._finished_tasks == len(self.tasks)
        if last:
            self.conclude()
        else:
            self.advance()

    def conclude(self) -> None:
        """Close what is still open and give the response. If a Ctrl-C cuts this short, call it again."""
        with self._lock:
            if self.outcome.done():
                return
            self.state.end()
            ends: list[Terminal | Feed] = [*self.terminals.values(), *self.feeds]
            for end in ends:
                end.channel._end(self.state.reason, self.state.failure.error)
                end.channel._release()
            response = self._final = self._final or self._response()
            self._on_end(self)
            self._clear()
            self.outcome.set_result(response)

    def discard(self) -> None:
        """For one that was refused. Its channels stay as they are."""
        self.state.end()
        for task in self.tasks.values():
            task.free()
            task.outputs.disconnect()
        self._clear()

    def _clear(self) -> None:
        """Breaking the cycles frees payloads and tensors now, and not at the collector's next pass."""
        self.tasks, self.feeds, self.terminals = {}, [], {}
        self.branches.clear()

    def _response(self) -> Response:
        now, state = perf_counter(), self.state
        timings = Timings(
            queued=(state.first_slot or now) - state.submitted,
            first_chunk=dict(state.first_chunk),
            total=now - state.submitted,
            busy={s: task.status.busy + state.busy.get(s, 0.0) for s, task in self.tasks.items()},
        )
        reports = {s: self._diagnostics[s] for s in self.route.stages if s in self._diagnostics}
        skipped = self.branches.skipped
        usages = {s: _usage(s, report) for s, report in reports.items() if s not in skipped}
        return Response(
            request_id=self.id,
            ok=not state.failure.error,
            error=state.failure.error,
            failed_stage=state.failure.stage_id,
            refused=state.failure.refused,
            code=state.failure.code,
            skipped=skipped,
            terminal_reasons={name: t.channel.reason or state.reason for name, t in self.terminals.items()},
            stage_diagnostics=reports,
            usage={stage_id: usage for stage_id, usage in usages.items() if usage is not None},
            writers=dict(self.plan.writers(skipped)),
            timings=timings,
        )


def _usage(stage_id: str, diagnostics: Any) -> Usage | None:
    """A wrong count is no reason to take a finished answer from its caller."""
    try:
        return usage_in(diagnostics)
    except TypeError as error:
        _log.warning("stage '%s' reported tokens that are not counted: %s", stage_id, error)
        return None
