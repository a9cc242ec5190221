"""Engines under their model names, and what each can be asked for."""

import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msr_framework as msr
from msr_server import _limits
from msr_server._admission import Ticket
from msr_server._errors import ApiError, no_room, quoted
from msr_server._loading import check_aliases
from msr_server._metrics import Metrics, ModelMetrics
from msr_server._voices import Voices

#: The names that the routes know, with the kind that each must have.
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
    "segments": "segments",
}

CHAT, SPEECH, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/speech", "/v1/audio/transcriptions"
RESPONSES, TRANSLATIONS = "/v1/responses", "/v1/audio/translations"
#: For each route: the fields of which a model needs one, and its terminal.
_NEEDS = {
    CHAT: (("messages", "prompt", "audio", "image", "images"), "text"),
    RESPONSES: (("messages", "prompt", "image", "images"), "text"),
    SPEECH: (("text",), "audio"),
    TRANSCRIPTIONS: (("audio",), "transcript"),
    TRANSLATIONS: (("transcription",), "transcript"),
}
#: By family, since clients build in dated and newer names too.
_OPENAI_NAME = re.compile(r"(chat)?gpt-(\d|realtime|audio|transcribe|live)|o\d(-|$)|(tts|whisper)-1(-|$)")


class Model:
    def __init__(self, name: str, engine: msr.Engine, metrics: ModelMetrics, max_pending: int) -> None:
        self.name, self.engine, self.metrics = name, engine, metrics
        self.fields, self.terminals = _known(engine.fields), _known(engine.terminals)
        self.routes = [
            route
            for route, (fields, terminal) in _NEEDS.items()
            if terminal in self.terminals and self.fields.intersection(fields)
        ]
        self.aliases: list[str] = []
        self.voices = Voices(engine)
        #: Requests that have a place in the queue, and are being decoded or submitted.
        self.arriving: set[Ticket] = set()
        #: How many of the engine's requests are bulky.
        self.bulky = 0
        # Counted here and not by `max_live`, since an application may hand the server engines of its own.
        loaded = [stage for stage in engine.config.stages.values() if stage.uses is None]
        self._max_live = max_pending + sum(stage.max_batch for stage in loaded)
        # Recordings and pictures are slow to serve, so part of the queue is kept for plain chats.
        self._max_pending_media = max_pending - max_pending // 4 * bool(self.fields & {"messages", "prompt"})
        self._created = int(time.time())

    def reserve(self, ticket: Ticket, media_fields: Collection[str] = ()) -> None:
        """Takes a place in the queue, or raises a 429. It comes before any work on the request's media."""
        if ticket in self.arriving:
            return
        status, arriving = self.engine.status(), len(self.arriving) + 1
        if status.live + arriving > self._max_live:
            raise self.full()
        if media_fields:
            config, wanted = self.engine.config, {f"request:{field}" for field in media_fields}
            hosts = [
                config.host_of(name)
                for name, stage in config.stages.items()
                if any(wanted.intersection(wire.sources) for wire in stage.inputs.values())
            ]
            free = [config.stages[host].max_batch - status.slots_held.get(host, 0) for host in hosts]
            # Behind others that wait, a free first stage only moves the wait along.
            seated = 0 if status.pending else min(free, default=0)
            if status.pending + arriving - seated > self._max_pending_media:
                raise self.full()
        self.arriving.add(ticket)
        ticket.input.callback(self.arriving.discard, ticket)

    def full(self) -> ApiError:
        self.metrics.refused("full")
        return no_room(f"the queue of the model '{self.name}' is full")

    def need_field(self, field: str, param: str) -> None:
        if field not in self.fields:
            text = f"the model '{self.name}' cannot take '{param}': it has no {field} input"
            raise ApiError(text, param=param, code="unsupported_parameter")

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


class Models:
    def __init__(
        self,
        engines: Mapping[str, msr.Engine],
        metrics: Metrics,
        max_pending: int,
        aliases: Mapping[str, str],
    ) -> None:
        check_aliases(aliases, list(engines))
        self.all = {
            name: Model(name, engine, metrics.of(name), max_pending) for name, engine in engines.items()
        }
        self._by_name = self.all | {alias: self.all[name] for alias, name in aliases.items()}
        for alias, name in aliases.items():
            self.all[name].aliases.append(alias)
        self._needs = {
            route: f"the field {' or '.join(fields)} and the terminal {terminal}"
            for route, (fields, terminal) in _NEEDS.items()
        }

    def at_usual_work(self) -> bool:
        """Whether any engine has a request that is not bulky."""
        return any(model.engine.status().live > model.bulky for model in self.all.values())

    def offer(self, route: str, fits: Callable[[Model], bool], needs: str) -> None:
        if route in self._needs:
            raise ValueError(f"the route {route} is taken")
        self._needs[route] = needs
        for model in filter(fits, self.all.values()):
            model.routes.append(route)

    def able(self, route: str) -> list[str]:
        return [model.name for model in self.all.values() if route in model.routes]

    def named(self, name: str, advice: str = "") -> Model:
        if name not in self._by_name:
            text = f"there is no model {quoted(name)}; the models are {', '.join(self.all)}{advice}"
            raise ApiError(text, status=404, param="model", code="model_not_found")
        return self._by_name[name]

    def serving(self, route: str, name: str, prefer: Callable[[msr.Engine], bool] | None = None) -> Model:
        able, advice = self.able(route), ""
        if name not in self._by_name and _OPENAI_NAME.match(name):
            able = [other for other in able if prefer and prefer(self.all[other].engine)] or able
            if len(able) == 1:
                return self.all[able[0]]
            advice = f", and none of them serves {route}"
            if able:
                advice = f". Since {' and '.join(able)} serve {route}, give one that name with --alias"
        model = self.named(name, advice)
        if route not in model.routes:
            raise ApiError(
                f"the model '{model.name}' cannot serve {route}, which needs {self._needs[route]}; "
                f"of this server's models, {', '.join(able) or 'none'} can",
                param="model",
            )
        return model


def _known(kinds: Mapping[str, str]) -> frozenset[str]:
    return frozenset(name for name, kind in kinds.items() if _KINDS.get(name) == kind)
