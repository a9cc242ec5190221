"""/v1/models for OpenAI's clients and the playground, and /openapi.json for tools that generate clients."""

import importlib.metadata
from typing import Any
from urllib.parse import quote

from starlette.responses import JSONResponse, Response

import msr_server
from msr_server._routes.run import RUN
from msr_server.routing import EVENTS, JSON, Model

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_OBJECT: Schema = {"type": "object"}
_DATA_URL: Schema = {"type": "string", "pattern": "^data:", "description": "A base64 data URL."}
_FILE: Schema = {"type": "string", "contentMediaType": "application/octet-stream"}
_TENSOR: Schema = {"type": "array", "items": {"type": ["number", "array", "null"]}}
_OBJECTS: Schema = {"type": "array", "items": _OBJECT}
#: One chunk of each kind. Any other kind is any JSON value.
_KINDS: dict[str, Schema] = {
    "text": _TEXT,
    "flag": {"type": "boolean"},
    "options": _OBJECT,
    "images": {"type": "array", "items": _DATA_URL},
    **dict.fromkeys(("audio", "image", "video"), _DATA_URL),
    **dict.fromkeys(("messages", "tools", "tool_calls", "segments"), _OBJECTS),
    **dict.fromkeys(("tokens", "embeds", "hidden", "codec"), _TENSOR),
}
_TEXT_OR_NULL: Schema = {"type": ["string", "null"]}
_CAUSE = {"message": _TEXT, "type": _TEXT, "param": _TEXT_OR_NULL, "code": _TEXT_OR_NULL}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _CAUSE}}}


class Listing(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        @server.router.get("/v1/models")
        async def all_models() -> Response:
            described = [server.model(name).describe() for name in server.engines]
            return JSONResponse({"object": "list", "data": described})

        @server.router.get("/v1/models/{name:path}")
        async def one_model(name: str) -> Response:
            return JSONResponse(server.model(name).describe())

        @server.router.get("/openapi.json")
        async def openapi() -> Response:
            paths = {
                f"{RUN}/{quote(name)}": {"post": _operation(server.model(name))} for name in server.engines
            }
            return JSONResponse(
                {
                    "openapi": "3.1.0",
                    "info": {"title": "MSR", "version": importlib.metadata.version("msr-server")},
                    "paths": paths,
                    "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
                    "security": [{"key": []}, {}],
                }
            )


def _operation(model: Model) -> dict[str, Any]:
    fields, terminals = model.signature["fields"], model.signature["terminals"]
    own = {"outputs": _list_of({"enum": list(terminals)}), "stream": {"type": "boolean"}}
    required = [name for name, field in fields.items() if field["required"]]
    bodies = {
        media_type: {
            "type": "object",
            "properties": own | {name: schema_of(field) for name, field in fields.items()},
            "required": required,
            "additionalProperties": False,
        }
        for media_type, schema_of in ((JSON, _in_json), ("multipart/form-data", _in_a_form))
    }
    outputs = {name: _whole(terminal) for name, terminal in terminals.items()}
    answer = {
        "type": "object",
        "properties": {
            "ok": {"const": True},
            "outputs": {"type": "object", "properties": outputs, "additionalProperties": False},
            "skipped": _list_of(_TEXT),
            **dict.fromkeys(("terminal_reasons", "stage_diagnostics", "usage", "timings"), _OBJECT),
        },
        "required": ["ok", "outputs"],
    }
    return {
        "operationId": f"run_{model.name}",
        "summary": model.engine.config.label or model.name,
        "requestBody": {"required": True, "content": {key: {"schema": body} for key, body in bodies.items()}},
        "responses": {
            "200": {
                "description": "The outputs. A stream has `terminal` and `chunk`, and then the other keys.",
                "content": {JSON: {"schema": answer}, EVENTS: {"schema": _TEXT}},
            },
            "default": {"description": "An error.", "content": {JSON: {"schema": _ERROR}}},
        },
    }


def _list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _in_json(field: dict[str, Any]) -> Schema:
    one = _KINDS.get(field["kind"], {})
    return {"anyOf": [_list_of(one), one]} if field["list"] else one


def _in_a_form(field: dict[str, Any]) -> Schema:
    one = _FILE if field["kind"] in ("audio", "image", "images") else _KINDS.get(field["kind"], {})
    return _list_of(one) if field["list"] or field["kind"] == "images" else one


def _whole(terminal: dict[str, Any]) -> Schema:
    one = _KINDS.get(terminal["kind"], {})
    if terminal["list"]:
        return _list_of(one)
    several = [] if terminal["joins"] else [_list_of(one)]
    return one if terminal["kind"] == "text" else {"anyOf": [one, *several, {"type": "null"}]}
