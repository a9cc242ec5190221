"""Engines under their model names, what each can be asked for, and their replacement by a reload."""

import contextlib
import contextvars
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs

import msr_framework as msr
from msr_server import _limits
from msr_server._errors import ApiError, no_room, quoted
from msr_server._loading import check_aliases
from msr_server._requests.admission import Ticket
from msr_server._requests.voices import Voices
from msr_server._watching.metrics import Metrics, ModelMetrics
from msr_server._watching.record import note_model

#: The names that OpenAI's routes know, with the kind that each must have.
_KINDS = {
    "messages": "messages",
    "prompt": "text",
    "text": "text",
    "transcript": "text",
    "language": "text",
    "audio": "audio",
    "image": "image",
    "images": "images",
    "tools": "tools",
    "tool_calls": "tool_calls",
    "reasoning": "text",
    "steps": "messages",
    "sampling": "options",
    "speech": "options",
    "transcription": "options",
    "options": "options",
    "segments": "segments",
    "speakers": "data",
}
#: The kinds whose chunks make one value.
_JOINED = ("text", "messages", "segments", "audio", "video", "tokens", "embeds", "hidden", "codec")
#: By family, since clients build in dated and newer names too.
_OPENAI_NAME = re.compile(
    r"(chat)?gpt-(\d|realtime|audio|transcribe|live)|o\d(-|$)|(tts|whisper)-1(-|$)|text-embedding-"
)


def usual_names(kinds: Mapping[str, str]) -> frozenset[str]:
    """Those of an engine's fields or terminals that OpenAI's routes know, and that have the right kind."""
    return frozenset(name for name, kind in kinds.items() if _KINDS.get(name) == kind)


class Model:
    def __init__(self, name: str, engine: msr.Engine, metrics: ModelMetrics, max_pending: int) -> None:
        self.name, self.engine, self.metrics = name, engine, metrics
        self.fields, self.terminals = usual_names(engine.fields), usual_names(engine.terminals)
        #: Every field and terminal, with its kind and whether it is a list.
        self.signature = _signature(engine)
        self.routes: list[str] = []
        self.aliases: list[str] = []
        self.voices = Voices(engine)
        #: Requests that have a place in the queue, and are being decoded or submitted.
        self.arriving: set[Ticket] = set()
        #: How many of the engine's requests are bulky.
        self.bulky = 0
        replicas = {name: lane.replicas for name, lane in engine.status().lanes.items()}
        self._widths = {
            name: stage.max_batch * replicas.get(engine.config.lane_of(name), 1)
            for name, stage in engine.config.stages.items()
            if stage.uses is None
        }
        self._slots = sum(self._widths.values())
        # Counted here and not by `max_live`, since an application may hand the server engines of its own.
        self._max_pending = max_pending
        # Recordings and pictures are slow to serve, so part of the queue is kept for plain chats.
        self._max_pending_media = max_pending - max_pending // 4 * bool(self.fields & {"messages", "prompt"})
        self._created = int(time.time())

    def reserve(self, ticket: Ticket, media_fields: Collection[str] = ()) -> None:
        """Takes a place in the queue, or raises a 429. It comes before any work on the request's media."""
        if ticket in self.arriving:
            return
        status, arriving = self.engine.status(), len(self.arriving) + 1
        if status.live + arriving > self._slots + self._max_pending:
            raise self.full()
        if media_fields:
            config, wanted = self.engine.config, {f"request:{field}" for field in media_fields}
            hosts = [
                config.host_of(name)
                for name, stage in config.stages.items()
                if any(wanted.intersection(wire.sources) for wire in stage.inputs.values())
            ]
            free = [self._widths[host] - status.slots_held.get(host, 0) for host in hosts]
            # Behind others that wait, a free first stage only moves the wait along.
            seated = 0 if status.pending else min(free, default=0)
            if status.pending + arriving - seated > self._max_pending_media:
                raise self.full()
        self.arriving.add(ticket)
        ticket.input.callback(self.arriving.discard, ticket)

    def has_room_beside(self, running: int) -> bool:
        """For one more of a client's many requests: up to two batches, while the queue is under half full."""
        waiting = self.engine.status().live + len(self.arriving) - self._slots
        return running < 2 * self._slots and waiting < self._max_pending // 2

    def full(self) -> ApiError:
        self.metrics.refused("full")
        return no_room(f"the queue of the model '{self.name}' is full")

    def need_field(self, field: str, param: str) -> None:
        if field not in self.fields:
            text = f"the model '{self.name}' cannot take '{param}': it has no {field} input"
            raise ApiError(text, param=param, code="unsupported_parameter")

    def need_terminals(self, names: Iterable[str], param: str) -> None:
        known = self.signature["terminals"]
        for name in names:
            if name not in known:
                text = f"the model '{self.name}' has no terminal {quoted(name)}; it has {', '.join(known)}"
                raise ApiError(text, param=param, code="invalid_value")

    def describe(self) -> dict[str, Any]:
        config, callees = self.engine.config, self.engine.callees
        stages = {
            stage_id: {
                "runner": config.stages[config.host_of(stage_id)].runner,
                "uses": stage.uses,
                "calls": callees[stage_id],
                "lane": config.lane_of(stage_id),
                "inputs": {name: wire.source or wire.sources or None for name, wire in stage.inputs.items()},
                "each": {name: wire.each for name, wire in stage.inputs.items() if wire.each},
                "templates": [name for name, wire in stage.inputs.items() if wire.template is not None],
                "conditions": {
                    key: {"from": test.source, "equals": test.equals}
                    for key, test in (("when", stage.when), ("unless", stage.unless))
                    if test is not None
                },
            }
            for stage_id, stage in config.stages.items()
        }
        topology = {
            "label": config.label,
            "routes": self.routes,
            "aliases": self.aliases,
            "fields": self.engine.fields,
            "terminals": dict(config.terminals),
            "run": self.signature,
            "stages": stages,
            "limits": {
                "body_bytes": _limits.BODY_BYTES,
                "upload_bytes": _limits.UPLOAD_BYTES,
                "context_tokens": self.engine.limits_of("text").context_tokens
                if "text" in self.terminals
                else None,
            },
        }
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "msr",
            "msr": topology,
        } | ({"voices": self.voices.listed} if "audio" in self.terminals else {})


def _signature(engine: msr.Engine) -> dict[str, dict[str, dict[str, Any]]]:
    fields = {
        name: {
            "kind": kind,
            "list": name in engine.listed_fields and kind not in ("images", "segments"),
            "required": not engine.reachable(engine.fields.keys() - {name}),
        }
        for name, kind in engine.fields.items()
    }
    terminals = {
        name: {
            "kind": kind,
            "list": name in engine.listed_terminals and kind not in _JOINED,
            "items": name in engine.listed_terminals,
            "joins": kind in _JOINED,
        }
        for name, kind in engine.terminals.items()
    }
    return {"fields": fields, "terminals": terminals}


@attrs.define(eq=False)
class _Generation:
    """The models of one load, and how many requests and sockets have begun with them and not ended."""

    models: dict[str, Model]
    users: int = 0


class Models:
    """A request sees the models that there were when it began, for as long as it lasts."""

    def __init__(
        self,
        engines: Mapping[str, msr.Engine],
        metrics: Metrics,
        max_pending: int,
        aliases: Mapping[str, str],
        stuck_after: float,
    ) -> None:
        self._metrics, self._max_pending, self._aliases = metrics, max_pending, dict(aliases)
        self._stuck_after = stuck_after
        #: For each route: which engines serve it, and that in words.
        self._offers: dict[str, tuple[Callable[[msr.Engine], bool], str]] = {}
        #: The newest is the last. The list is replaced and never changed, so reading it takes no lock.
        self._generations = [self._generation_of(engines)]
        self._lock = threading.Lock()
        self._own = contextvars.ContextVar[_Generation | None]("models", default=None)

    @property
    def all(self) -> Mapping[str, Model]:
        # A task that a route has left behind may outlast its request's models.
        return ((own := self._own.get()) and own.models) or self._generations[-1].models

    def open_models(self) -> list[Model]:
        """Also those that a reload has replaced, while they finish their requests."""
        return [model for generation in self._generations for model in generation.models.values()]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            generation = self._generations[-1]
            generation.users += 1
        token = self._own.set(generation)
        try:
            yield
        finally:
            self._own.reset(token)
            with self._lock:
                generation.users -= 1

    def replace(self, engines: Mapping[str, msr.Engine]) -> None:
        generation = self._generation_of(engines)
        with self._lock:
            self._generations = [*self._generations, generation]

    def retire(self) -> list[msr.Engine]:
        """Forgets the replaced engines that nobody uses any more, and gives them to be closed."""
        retired: list[msr.Engine] = []
        with self._lock:
            for old in self._generations[:-1]:
                if not old.users and not any(model.engine.status().live for model in old.models.values()):
                    retired += (model.engine for model in old.models.values())
                    self._generations = [other for other in self._generations if other is not old]
                    old.models = {}
        for engine in retired:
            self._metrics.forget(engine)
        return retired

    def _generation_of(self, engines: Mapping[str, msr.Engine]) -> _Generation:
        check_aliases(self._aliases, list(engines))
        models = {}
        for name, engine in engines.items():
            engine.stuck_after = self._stuck_after or None
            models[name] = model = Model(name, engine, self._metrics.of(name), self._max_pending)
            model.aliases = [alias for alias, meant in self._aliases.items() if meant == name]
            model.routes = [route for route, (fits, _) in self._offers.items() if fits(engine)]
        self._metrics.watch(engines)
        return _Generation(models)

    def at_usual_work(self) -> bool:
        """Whether any engine has a request that is not bulky."""
        return any(model.engine.status().live > model.bulky for model in self.open_models())

    def offer(self, route: str, fits: Callable[[msr.Engine], bool], needs: str) -> None:
        if route in self._offers:
            raise ValueError(f"the route {route} is taken")
        for model in [model for model in self.all.values() if fits(model.engine)]:
            model.routes.append(route)
        self._offers[route] = fits, needs

    def able(self, route: str) -> list[str]:
        return [model.name for model in self.all.values() if route in model.routes]

    def named(self, name: str, advice: str = "") -> Model:
        if (model := self.all.get(self._aliases.get(name, name))) is None:
            text = f"there is no model {quoted(name)}; the models are {', '.join(self.all)}{advice}"
            raise ApiError(text, status=404, param="model", code="model_not_found")
        return model

    def serving(self, route: str, name: str, prefer: Callable[[msr.Engine], bool] | None = None) -> Model:
        able, advice = self.able(route), ""
        if name not in self.all and name not in self._aliases and _OPENAI_NAME.match(name):
            able = [other for other in able if prefer and prefer(self.all[other].engine)] or able
            name = able[0] if len(able) == 1 else name
            advice = f", and none of them serves {route}"
            if able:
                advice = f". Since {' and '.join(able)} serve {route}, give one that name with --alias"
        model = self.named(name, advice)
        note_model(model.name)
        if route not in model.routes:
            raise ApiError(
                f"the model '{model.name}' cannot serve {route}, which needs {self._offers[route][1]}; "
                f"of this server's models, {', '.join(able) or 'none'} can",
                param="model",
            )
        return model
