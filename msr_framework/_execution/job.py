"""One request inside the executor: connecting its runs to each other and to its caller, and its end."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any

import attrs

from .._errors import Refused
from .._kinds import KindRules, kind_named
from .._outcomes import FinishReason
from .._reports import Tally
from .._seats.channels import StreamChannel
from .._seats.devices import send, to_host
from .._seats.request import RequestState, Response, running_future
from .._seats.run import UNLIMITED, Carry, Host, InputQueue, Phase, Receiver, Run, deliver
from .._seats.timings import Account, timings_of
from .._topology.config import to_raw
from .._topology.routes import Condition, Graph, Plan, Wire, port_of, producer_of
from .._topology.shape import REQUEST
from .._topology.template import Filling
from .branches import Branches, Choice, ConditionReader
from .each import around
from .live import LiveRequests

#: One for all executors, since two of them could be handed the same channel.
_claiming = threading.Lock()
#: A field to those that read it; and a stage and its input to their template.
_Readers = dict[str, list[tuple[Receiver, Wire]]]
_Fillings = dict[tuple[str, str], Filling]


@attrs.frozen
class Stages:
    """A loaded topology, as its jobs see it."""

    graph: Graph
    #: `request:field` to its kind, and a terminal's name to its kind.
    fields: Mapping[str, KindRules]
    terminals: Mapping[str, str]
    live: LiveRequests
    #: Each stage id to the scheduler of the loaded stage that does its work.
    hosts: dict[str, Host] = attrs.Factory(dict)
    #: The stages with `each`, to the scheduler that starts their runs.
    mappers: dict[str, Host] = attrs.Factory(dict)


class Items(list[Any]):
    """The elements of a list that was given for a field which an `each` reads."""


class Job:
    def __init__(self, request_id: int, plan: Plan, stages: Stages) -> None:
        self.id, self.plan, self.route = request_id, plan, plan.route
        self.state = RequestState(request_id)
        self.outcome: Future[Response] = running_future()
        #: The route's own, one for each stage.
        self.runs = {s: Run(self, stages.mappers.get(s) or stages.hosts[s], s) for s in plan.route.stages}
        #: The streaming inputs of those that call other stages.
        self.holding_back: list[InputQueue] = []
        self._stages, self._live = stages, stages.live
        self._branches = Branches(plan, self.state)
        self._terminals: dict[str, Terminal] = {}
        self._feeds: list[Feed] = []
        #: The runs that have not ended, called ones too.
        self._open = set(self.runs.values())
        self._tallies: dict[str, Tally] = {}
        #: Each stage of the route, and each that was called, to the time of its runs.
        self._accounts = {stage_id: Account() for stage_id in self.runs}
        self._final: Response | None = None
        # Lanes that finish runs at once meet here. Re-entrant for a `close()` in a signal handler.
        self._lock = threading.RLock()
        for run in self.runs.values():
            self.state.on_cancel(run.cancelled)

    # Before it starts

    def connect(self, payload: Mapping[str, Any], channels: Mapping[str, StreamChannel]) -> None:
        """It changes no channel, so a request that is refused leaves them as they were."""
        readers: _Readers = {key: [] for key in payload}
        fillings: _Fillings = {}
        for wire in self.plan.wires:
            if isinstance(wire, Condition):
                (source,) = wire.sources
                supplied = producer_of(source) != REQUEST or source in payload
                reader = ConditionReader(wire, supplied=supplied)
                self._branches.add_condition(self.runs[wire.consumer], reader)
                if supplied:
                    self._attach(wire, source, reader, readers, None, may_pause=False)
            else:
                self._connect_input(wire, readers, fillings)
        for name, sources in self.plan.terminals.items():
            self._connect_terminal(name, sources, channels[name])
        for key, value in payload.items():
            kind = self._stages.fields[key]
            if isinstance(value, StreamChannel):
                self._feeds.append(Feed(key, kind, value, [reader for reader, _ in readers[key]], self))
                continue
            for receiver, wire in readers[key]:
                # To a reader of `data` without `each`, the list is the one value.
                itemised = isinstance(value, Items) and (wire.each or kind.name != "data")
                chunks = value if itemised else [list(value) if isinstance(value, Items) else value]
                deliver([receiver], kind, chunks, close=True)

    def _connect_input(self, wire: Wire, readers: _Readers, fillings: _Fillings) -> None:
        consumer, kind, graph = self.runs[wire.consumer], kind_named(wire.kind), self._stages.graph
        maps = wire.consumer in graph.each
        streaming = wire.each if maps else wire.streaming
        place = (wire.consumer, wire.name)
        if wire.template is not None and place not in fillings:
            name = around(wire.name) if wire.template.has_item else wire.name
            filled = consumer.add_input(name, kind, wire.streaming and not maps, ())
            fillings[place] = Filling(wire.template, filled)
        target: Receiver
        if wire.template is not None and not wire.each:
            target, streaming = fillings[place].part(wire.sources[0], graph.is_listed(wire.sources[0])), False
        else:
            target = queue = consumer.add_input(wire.name, kind, streaming, self._producers(wire.sources))
            if streaming and (maps or consumer.host.callees):
                self.holding_back.append(queue)
        choice = None
        if self._is_open(wire.sources):
            self._branches.add_input(consumer, wire, choice := Choice(target))
        for source in wire.sources:
            here = self.runs.get(producer_of(source), consumer).host.placement
            far = kind.travels and here.is_far_from(consumer.host.placement)
            receiver = choice.add(producer_of(source)) if choice else target
            self._attach(wire, source, receiver, readers, send if far else None, may_pause=streaming)
        if wire.constant is not None and (choice or not wire.sources):
            # A copy, so that what one request does to it does not reach the next.
            constant = kind.check(to_raw(wire.constant))
            deliver([choice.add(REQUEST) if choice else target], kind, [constant], close=True)

    def _attach(
        self,
        wire: Wire,
        source: str,
        receiver: Receiver,
        readers: _Readers,
        carry: Carry | None,
        *,
        may_pause: bool,
    ) -> None:
        if producer_of(source) == REQUEST:
            readers[source].append((receiver, wire))
        else:
            self.runs[producer_of(source)].connect(port_of(source), receiver, carry, may_pause=may_pause)

    def _connect_terminal(self, name: str, sources: Sequence[str], channel: StreamChannel) -> None:
        kind = self._stages.terminals[name]
        terminal = self._terminals[name] = Terminal(name, channel, self, self._producers(sources))
        choice = None
        if self._is_open(sources):
            self._branches.add_terminal(choice := Choice(terminal))
        for source in sources:
            producer = self.runs[producer_of(source)]
            carry = to_host if producer.host.placement.on_cuda and kind_named(kind).travels else None
            receiver = choice.add(producer.stage_id) if choice else terminal
            producer.connect(port_of(source), receiver, carry, may_pause=channel.capacity is not None)
        for stage_id in self.plan.writers(None)[name]:
            self.runs[stage_id].feeds += (kind,)

    def _is_open(self, sources: Sequence[str]) -> bool:
        """A first source that is sure to run is the only one that a plan keeps."""
        return bool(sources) and self._branches.may_skip(producer_of(sources[0]))

    def _producers(self, sources: Sequence[str]) -> list[Run]:
        return [self.runs[name] for name in map(producer_of, sources) if name != REQUEST]

    def admit(self) -> None:
        """Ask each stage on the route. One that may be skipped cannot refuse until it is chosen."""
        for stage_id, run in self.runs.items():
            try:
                run.host.admit(run)
            except Refused as refusal:
                if not self._branches.may_skip(stage_id):
                    raise
                self._branches.hold_refusal(run, refusal)

    def claim_channels(self) -> None:
        """The last thing that can refuse a request, and the first that changes its channels."""
        named = [(f"sink '{name}'", terminal.channel) for name, terminal in self._terminals.items()]
        named += [(feed.key, feed.channel) for feed in self._feeds]
        bounded = not self._live.static_cohorts
        with _claiming:
            for index, (name, channel) in enumerate(named):
                if channel._role or channel._cancelled or any(channel is other for _, other in named[:index]):
                    raise Refused(
                        f"the channel for {name} has been used; a channel serves one request, in one place"
                    )
            for feed in self._feeds:
                feed.channel._claim("payload", self.state.cancel, feed.forward)
            for terminal in self._terminals.values():
                terminal.channel._claim("sink", self.state.cancel, terminal.resume_producer, bounded=bounded)
        # A reader may have cancelled a moment ago, and found no request to cancel.
        if any(channel._cancelled for _, channel in named):
            self.state.cancel()

    def discard(self) -> None:
        """For one that was refused. Its channels stay as they are."""
        self.state.end()
        for run in self.runs.values():
            run.host.forget(run)
            run.free()
            run.close_ports(None)
        self._clear()

    # While it runs

    def restart_clock(self) -> None:
        """A static cohort's times count from `run`, which may be long after `admit`."""
        self.state.submitted = self.state.clock.at = perf_counter()
        for run in self.runs.values():
            run.wait = run.work = run.beside = 0.0

    def start(self) -> None:
        self.state.started = True
        for feed in self._feeds:
            feed.forward()
        self.advance()

    def advance(self) -> None:
        """Decide the branches that now can be, and end what no open terminal waits for."""
        with self._lock:
            self._branches.advance()
        if not self.state.ending and all(terminal.channel.reason for terminal in self._terminals.values()):
            self.state.cancel()

    def confirm(self) -> bool:
        """Make a guess real, so that other guesses now give way to it."""
        if self.state.confirm():
            for run in list(self._open):
                run.notify()
        return not self.state.unconfirmed

    def application_acted(self) -> None:
        """It pushed a chunk or made room. If the request waited for nothing else, no stage is to blame."""
        if not self.state.clock.working and all(run.is_idle() for run in list(self._open)):
            self.state.clock.skip(perf_counter())

    def host_of(self, stage_id: str) -> Host:
        return self._stages.hosts[stage_id]

    def start_called(self, run: Run, caller: Run) -> None:
        """On the caller's thread. A run that does not start has ended when this returns."""
        try:
            if not caller.fate.ending:
                run.host.admit(run)
        except Refused as refusal:
            run.fate.refuse(refusal, run.stage_id)
        with self._lock:
            if starts := caller in self._open and run.phase is Phase.EARLY and not run.fate.ending:
                run.fate.on_cancel(run.cancelled)
                self._open.add(run)
                caller.calls.add(run)
        # Looked at again, since a cancel takes no lock and may have missed the new run.
        if not starts or caller.fate.ending:
            run.fate.cancel()
        if starts:
            run.host.post(run.review)
        else:
            run.free()
            run.tell_caller(None)

    def run_ended(self, run: Run, report: Mapping[str, Any] | None) -> None:
        """Close the run's ports. After the last run, the request is over."""
        self._live.left_stage(self.state, self._next_stage(), had_slot=bool(run.seated_at))
        if self._live.trace is not None and run.queued_at and (run.called or run.stage_id != run.host.id):
            self._live.trace.run(run)
        with self._lock:
            account = self._accounts.get(run.stage_id) or self._accounts.setdefault(run.stage_id, Account())
            account.add(run, perf_counter())
            if report or run.called:
                tally = self._tallies.get(run.stage_id) or self._tallies.setdefault(run.stage_id, Tally())
                tally.add(run.stage_id, report, called=run.called, is_item=run.item is not None)
            elif run.prepared and run.stage_id in self._stages.mappers:
                # With no items, it still reports its count of runs.
                self._tallies.setdefault(run.stage_id, Tally()).called = True
            run.close_ports(run.fate.reason)
            self._open.discard(run)
            last = not self._open
            run.tell_caller(report)
        # Nobody is left to read what it called and did not wait for.
        run.cancel_calls()
        if last:
            self.conclude()
        elif not run.called:
            self.advance()

    def _next_stage(self) -> str | None:
        for stage_id, run in self.runs.items():
            if run.phase is not Phase.FINISHED:
                return self._stages.hosts[stage_id].id
        return None

    # Its end

    def conclude(self) -> None:
        """Close what is still open and give the response. If a Ctrl-C cuts this short, call it again."""
        with self._lock:
            if self.outcome.done():
                return
            self.state.end()
            # Only a stuck lane or a Ctrl-C leaves any. A function that waits for one must not hang.
            for run in list(self._open):
                run.host.forget(run)
                run.tell_caller(None)
            ends: list[Terminal | Feed] = [*self._terminals.values(), *self._feeds]
            for end in ends:
                end.channel._end(self.state.reason, self.state.failure.error)
                end.channel._release()
            response = self._final = self._final or self._response()
            if self._live.trace is not None:
                self._live.trace.request(self.state, response.timings, self._branches.decisions)
            self._live.remove(self.state)
            self._clear()
            self.outcome.set_result(response)

    def _clear(self) -> None:
        """Breaking the cycles frees payloads and tensors now, and not at the collector's next pass."""
        self.runs, self._open, self.holding_back, self._feeds, self._terminals = {}, set(), [], [], {}
        self._branches.clear()

    def _response(self) -> Response:
        now, state, skipped = perf_counter(), self.state, self._branches.skipped
        ran = self._accounts
        tallies = {s: self._tallies[s] for s in ran if s in self._tallies}
        writers = dict(self.plan.writers(skipped))
        if any(self.plan.callees.values()):
            writers = {name: tuple(s for s in stages if s in ran) for name, stages in writers.items()}
        timings = timings_of(ran, dict(state.first_chunk), state.submitted, state.first_slot or now, now)
        return Response(
            request_id=self.id,
            ok=not state.failure.error,
            error=state.failure.error,
            failed_stage=state.failure.stage_id,
            refused=state.failure.refused,
            code=state.failure.code,
            skipped=skipped,
            terminal_reasons={name: t.channel.reason or state.reason for name, t in self._terminals.items()},
            stage_diagnostics={stage_id: tally.report() for stage_id, tally in tallies.items()},
            usage={
                stage_id: tally.usage
                for stage_id, tally in tallies.items()
                if tally.usage is not None and (tally.called or stage_id not in skipped)
            },
            writers=writers,
            timings=timings,
        )


class Feed:
    """A field whose value is a channel that the application pushes to."""

    def __init__(
        self, key: str, kind: KindRules, channel: StreamChannel, receivers: Sequence[Receiver], job: Job
    ) -> None:
        self.key, self.channel = key, channel
        self._kind, self._receivers, self._job = kind, receivers, job

    def forward(self) -> None:
        """On the pusher's thread. The channel's lock keeps several pushers' chunks in order."""
        channel, kind, request = self.channel, self._kind, self._job.state
        with channel._lock:
            if not request.started or request.ending:
                return
            try:
                chunks = [kind.check(chunk) for chunk in channel._take_all()]
            except (TypeError, ValueError) as error:
                request.fail(f"{self.key} takes kind '{kind.name}': {error}")
                return
            close = channel._closed_by_writer and not channel._cancelled
            self._job.application_acted()
            deliver(self._receivers, kind, chunks, close=close)
        # Outside the channel's lock, which the job takes while it holds its own.
        if close:
            self._job.advance()


class Terminal:
    """One attached terminal, with the caller's channel."""

    __slots__ = ("_is_new", "_job", "_name", "_producers", "_request", "channel")

    def __init__(self, name: str, channel: StreamChannel, job: Job, producers: Sequence[Run]) -> None:
        self.channel = channel
        self._name, self._job, self._request, self._producers = name, job, job.state, producers
        self._is_new = True

    def put(self, chunk: Any) -> None:
        if self._is_new:
            self._is_new = False
            self._request.first_chunk[self._name] = perf_counter() - self._request.submitted
        self.channel._put(chunk)

    def close(self, reason: FinishReason) -> None:
        self.channel._end(reason, self._request.failure.error)

    def listens(self) -> bool:
        return not self.channel._cancelled

    def room(self) -> int:
        limit = self.channel._limit
        return UNLIMITED if limit is None else limit - len(self.channel._chunks)

    def resume_producer(self) -> None:
        self._job.application_acted()
        for producer in self._producers:
            producer.notify()
