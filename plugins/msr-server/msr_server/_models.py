"""Engines under their model names, and what each can be asked for."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import msr_framework as msr
from msr_server import _limits
from msr_server._errors import ApiError, quoted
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
        #: Requests on their way to the engine, in `submit`.
        self.submitting = 0
        # Counted here and not by `max_live`, since an application may hand the server engines of its own.
        self._max_live = max_pending + sum(stage.max_batch for stage in engine.config.stages.values())
        self._created = int(time.time())

    def is_full(self) -> bool:
        return self.engine.status().live + self.submitting >= self._max_live

    def need_field(self, field: str, param: str) -> None:
        if field not in self.fields:
            text = f"the model '{self.name}' cannot take '{param}': it has no {field} input"
            raise ApiError(text, param=param, code="unsupported_parameter")

    def describe(self) -> dict[str, Any]:
        config = self.engine.config
        stages = {
            stage_id: {
                "runner": stage.runner,
                "lane": config.lane_of(stage_id),
                "inputs": {name: wire.source for name, wire in stage.inputs.items()},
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
                "context_tokens": self._context_tokens(),
            },
        }
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "msr",
            "msr": topology,
        } | ({"voices": self.voices.listed} if "audio" in self.terminals else {})

    def _context_tokens(self) -> int | None:
        """That of the stage that writes the reply: the nearest to the terminal that states one."""
        config, limits = self.engine.config, self.engine.limits
        sources: list[str | tuple[str, ...] | None] = [config.terminals.get("text")]
        while stages := {
            stage
            for source in sources
            for port in ((source,) if isinstance(source, str) else source or ())
            if (stage := port.partition(":")[0]) in config.stages
        }:
            if stated := [n for stage in stages & limits.keys() if (n := limits[stage].context_tokens)]:
                return min(stated)
            sources = [wire.source for stage in stages for wire in config.stages[stage].inputs.values()]
        return None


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
