"""/v1/run/MODEL: any topology, by its own fields and terminals."""

import io
import re
from collections.abc import Iterable
from typing import Any, BinaryIO
from urllib.parse import parse_qsl

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

import msr_framework as msr
import msr_server
from msr_server import _limits
from msr_server.routing import (
    EVENTS,
    Answer,
    ApiError,
    Body,
    Exchange,
    Items,
    Model,
    Pieces,
    check_characters,
    event,
    is_form,
    quoted,
    read_body,
    read_form,
)

RUN = "/v1/run"
_PICTURES = ("image", "images")
_MEDIA = ("audio", *_PICTURES)
_TENSORS = {"tokens": np.int64, "codec": np.int64, "embeds": np.float32, "hidden": np.float32}


class _Asked(Body):
    """What a request may have beside its fields, unless the topology has a field of that name."""

    outputs: Items[str] | None = None
    stream: bool = False


class AnyTopology(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        server.offer(RUN, lambda _: True, "nothing")

        @server.router.post(RUN + "/{model:path}")
        async def run(request: Request, model: str) -> Response:
            exchange = server.exchange(request, RUN, model)
            given, kinds = await _read(request, exchange.model), exchange.model.engine.fields
            for name in given:
                if name not in kinds and name not in _Asked.model_fields:
                    raise _no_such_field(exchange.model, name)
            asked = _Asked.from_values({name: given[name] for name in given if name not in kinds})
            if asked.outputs == []:
                raise _invalid("outputs", "must name a terminal, or be left out")
            exchange.model.need_terminals(asked.outputs or (), "outputs")
            fields = {name: value for name, value in given.items() if name in kinds and value is not None}
            engine = exchange.model.engine
            # With none in reach, asking for all of them gets the refusal that says why.
            terminals = asked.outputs or engine.reachable(fields) or list(engine.terminals)
            if asked.stream:
                return Answer(_stream(exchange, fields, terminals), EVENTS, streamed=True)
            return Answer.json(lambda: _whole(exchange, fields, terminals, asked))


async def _whole(exchange: Exchange, given: dict[str, Any], terminals: list[str], asked: _Asked) -> Any:
    async with exchange.run(await _decoded(exchange, given), outputs=terminals) as run:
        outputs = await run.outputs(asked.outputs or ())
    return msr.result_of(run.response, outputs)


async def _stream(exchange: Exchange, given: dict[str, Any], terminals: list[str]) -> Pieces:
    async with exchange.run(await _decoded(exchange, given), terminals) as run:
        async for chunks in run:
            yield b"".join(
                [event({"terminal": name, "chunk": await run.shown(name, chunk)}) for name, chunk in chunks]
            )
    yield event({key: value for key, value in msr.result_of(run.response, {}).items() if key != "outputs"})


async def _read(request: Request, model: Model) -> dict[str, Any]:
    """As JSON has it, but for a form's media, which are files."""
    if is_form(request.headers):
        return await _from_form(await read_form(request, _limits.RECORDINGS + _limits.IMAGES), model)
    data = await read_body(request)
    # `curl -d` calls whatever it sends a form.
    is_encoded = request.headers.get("content-type", "").lower().startswith("application/x-www-form-url")
    if is_encoded and not data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return await _from_form(_encoded_parts(data), model)
    if not isinstance(given := await msr_server.read_json(data), dict):
        raise ApiError('the body must be a JSON object of fields, like {"prompt": "Hello"}')
    return given


def _encoded_parts(data: bytes) -> list[tuple[str, str]]:
    if len(data) > _limits.CHARACTERS:
        raise ApiError(f"the form holds more than {_limits.CHARACTERS:,} bytes")
    try:
        return parse_qsl(
            data.decode(), strict_parsing=True, errors="strict", max_num_fields=_limits.FORM_FIELDS
        )
    except ValueError as error:
        raise ApiError(f"the body is neither a JSON object nor a form: {str(error)[:80]}") from None


async def _from_form(parts: Iterable[tuple[str, str | BinaryIO]], model: Model) -> dict[str, Any]:
    fields, texts = model.signature["fields"], _FormTexts()
    values: dict[str, list[Any]] = {}
    options: dict[str, dict[str, Any]] = {}
    for label, part in parts:
        name, _, key = label.removesuffix("[]").partition(".")
        if name not in fields and (key or name not in _Asked.model_fields):
            raise _no_such_field(model, label)
        kind = fields[name]["kind"] if name in fields else "flag" if name == "stream" else "text"
        if part == "":
            continue
        if key:
            if key in options.setdefault(name, {}):
                raise _invalid(label[:200], "is given twice")
            options[name][key] = await texts.value(label[:200], "data", part)
        else:
            values.setdefault(name, []).append(
                part if kind in _MEDIA else await texts.value(name, kind, part)
            )
    given: dict[str, Any] = dict(options)
    for name, own in values.items():
        field = fields.get(name, {"kind": "", "list": name == "outputs"})
        if name in given or (len(own) > 1 and not field["list"] and field["kind"] != "images"):
            raise _invalid(name, "is given twice, and takes one value")
        given[name] = own if len(own) > 1 else own[0]
        if name == "outputs" and name not in fields:
            given[name] = [terminal.strip() for text in own for terminal in text.split(",")]
    return given


class _FormTexts:
    """Reads a form's parts that are not media, within the limits that they have together."""

    def __init__(self) -> None:
        self._bytes, self._values = _limits.CHARACTERS, _limits.JSON_VALUES

    async def value(self, name: str, kind: str, part: str | BinaryIO) -> Any:
        # A browser sends each line break as two characters.
        text = re.sub(r"\r\n?", "\n", part if isinstance(part, str) else self._text_of(name, part))
        if kind == "text":
            return text
        try:
            value = await msr_server.read_json(text, max_values=max(0, self._values))
        except msr.Refused as refusal:
            if kind == "data" and refusal.code == "invalid_json":
                return text
            cause = str(refusal).removeprefix("the request is ").removeprefix("the request's ")
            raise ApiError(f"'{name}' takes JSON: {cause}", param=name, code=refusal.code) from None
        self._values -= sum(map(text.count, ",[{"))
        return value

    def _text_of(self, name: str, file: BinaryIO) -> str:
        self._bytes -= len(data := file.read(self._bytes + 1))
        if self._bytes < 0:
            raise _invalid(name, f"brings the form's files of text past {_limits.CHARACTERS:,} bytes")
        try:
            text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise _invalid(name, "takes text, and its file is not UTF-8")
        return text.rstrip("\r\n")


async def _decoded(exchange: Exchange, given: dict[str, Any]) -> dict[str, Any]:
    """Media and tensors as stages get them. The engine checks the other kinds."""
    signature, fields = exchange.model.signature["fields"], dict(given)
    media: dict[str, list[tuple[str | BinaryIO, str]]] = {}
    for name, value in given.items():
        kind, is_list = signature[name]["kind"], signature[name]["list"] and isinstance(value, list)
        if kind == "video":
            raise ApiError(f"'{name}' takes video, which the server cannot read", param=name)
        if kind in _MEDIA:
            media[name] = _files(name, value, several=signature[name]["list"] or kind == "images")
        elif kind in _TENSORS:
            fields[name] = (
                [_tensor(name, kind, it) for it in value] if is_list else _tensor(name, kind, value)
            )
    if texts := {name: value for name, value in fields.items() if name not in media}:
        check_characters(list(texts.values()), next(iter(texts)) if len(texts) == 1 else None)
    pictures = [file for name in media if signature[name]["kind"] in _PICTURES for file in media[name]]
    recordings = [file for name in media if signature[name]["kind"] == "audio" for file in media[name]]
    for what, files, most in (
        ("images", pictures, _limits.IMAGES),
        ("recordings", recordings, _limits.RECORDINGS),
    ):
        if len(files) > most:
            raise ApiError(f"a request can hold {most} {what}, not {len(files)}", param=files[most][1])
    exchange.reserve(media)
    images = iter(await exchange.read_images(pictures) if pictures else ())
    for name, files in media.items():
        kind = signature[name]["kind"]
        items = [next(images) if kind in _PICTURES else await exchange.read_audio(*file) for file in files]
        fields[name] = items if kind == "images" or isinstance(given[name], list) else items[0]
    return fields


def _files(name: str, value: Any, *, several: bool) -> list[tuple[str | BinaryIO, str]]:
    """Each with its parameter."""
    is_list = several and isinstance(value, list)
    files = [(item, f"{name}[{index}]") for index, item in enumerate(value)] if is_list else [(value, name)]
    for file, param in files:
        if not (file[:5].lower() == "data:" if isinstance(file, str) else isinstance(file, io.IOBase)):
            raise _invalid(param, "must be a base64 data URL, or a form's file: the server fetches nothing")
    return files


def _tensor(name: str, kind: str, value: Any) -> np.ndarray[Any, Any]:
    whole = _TENSORS[kind] is np.int64
    try:
        array = np.array(value)
        if array.ndim and (not array.size or array.dtype.kind in ("i" if whole else "if")):
            with np.errstate(over="raise"):
                return array.astype(_TENSORS[kind])
    except (ValueError, FloatingPointError):
        pass
    raise _invalid(name, f"must be a list of {'whole ' * whole}numbers, or of such lists of one length")


def _no_such_field(model: Model, name: str) -> ApiError:
    known = ", ".join(model.engine.fields) or "none"
    text = f"the model '{model.name}' has no field {quoted(name)}; it has {known}"
    return ApiError(text, param=name[:200], code="unsupported_parameter")


def _invalid(param: str, rule: str) -> ApiError:
    return ApiError(f"'{param}' {rule}", param=param, code="invalid_value")
