"""Seeded requests for every route of the server: good ones, each with something spoiled."""

import base64
import collections
import contextlib
import http.client
import io
import json
import random
import struct
import tempfile
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image

import msr_framework as msr

NUMBERS = [-1, 0, 1, 0.5, -0.0, 1e-320, 1e308, 2**31, 2**63, -(2**63) - 1, 10**99]
TEXTS = [
    "",
    " ",
    "\0",
    "\ud800",
    "é" * 300,
    "{{ 1/0 }}",
    "<|im_end|>",
    "../x",
    "(",
    "data:;base64,",
    "😀\u202e",
]
SHAPES = [None, True, False, [], [[]], [None], [""], {}, {"type": []}, {"id": 1}, {"$ref": "#"}, {"": {}}]
HEADERS = [
    "Origin",
    "Host",
    "Authorization",
    "Content-Type",
    "Content-Encoding",
    "Accept",
    "Range",
    "Upgrade",
    "X-Request-Id",
    "Traceparent",
]
HEADER_VALUES = [
    "",
    "null",
    "[",
    "\xff",
    "http://[::1",
    "a" * 3000,
    "Bearer \xe9",
    "gzip",
    "multipart/form-data",
    "application/x-www-form-urlencoded",
]
HEADER_VALUES += [
    f"multipart/form-data; boundary=cut; charset={name}" for name in ("no", "idna", "utf-16", "hex")
]
PATHS = ["/", "/health", "/metrics", "/v1/models", "/v1/models/", "/page/", "/v1/realtime", "/v1/responses"]
PATHS += ["/openapi.json", "/v1/run/", "/v1/embeddings"]


def wav(samples, rate=8000, channels=1):
    """Of 32-bit floats, with a header that claims whatever it is told to."""
    data = np.asarray(samples, "<f4").tobytes()
    shape = struct.pack("<HHIIHH", 3, channels, rate, 4 * channels * rate % 2**32, 4 * channels % 2**16, 32)
    body = b"WAVEfmt \x10\0\0\0" + shape + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def form(fields, file):
    return form_of([*fields.items(), ("file", file)])


def form_of(parts):
    """A body, and its headers. A value in bytes is a file."""
    body = bytearray()
    for name, value in parts:
        is_file = isinstance(value, bytes)
        head = f'--cut\r\nContent-Disposition: form-data; name="{name}"' + '; filename="a"' * is_file
        text = f"{head}\r\n\r\n{'' if is_file else value}".encode(errors="surrogatepass")
        body += text + (value if is_file else b"") + b"\r\n"
    return bytes(body) + b"--cut--\r\n", {"Content-Type": "multipart/form-data; boundary=cut"}


def send(port, method, path, body=None, headers=()):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        # The server may answer before it has read the whole body.
        with contextlib.suppress(ConnectionError):
            connection.request(method, path, body, dict(headers))
        answer = connection.getresponse()
        try:
            return answer.status, answer.read()
        except http.client.IncompleteRead:
            return 500, b"the body broke off"


def try_all(port, count, *, chat, vision, speak, hear, embed, rerank, run):
    """The requests that made the server fail, and for each route the statuses that it gave."""
    signatures = {name: json.loads(send(port, "GET", f"/v1/models/{name}")[1])["msr"]["run"] for name in run}
    requests = _Requests((chat, vision, speak, hear, embed, rerank), signatures)
    failures, statuses = [], collections.defaultdict(collections.Counter)
    for _ in range(count):
        method, path, body, headers = request = requests.next()
        status, answer = send(port, *request)
        statuses[path][status] += 1
        if status >= 500 or b'"server_error"' in answer:
            failures.append((method, path, answer[-300:], headers, (body or b"")[:2000]))
    return failures, statuses


class _Requests:
    def __init__(self, names, signatures):
        self.rng, self.names, self.signatures = random.Random(0), names, signatures
        tone = 0.3 * np.sin(np.arange(2400) / 3)
        self.sounds, self.pictures = [], []
        with tempfile.TemporaryDirectory() as folder:
            for suffix in ("wav", "flac", "mp3", "m4a", "ogg", "webm"):
                msr.Audio(tone, 8000).save(file := Path(folder, f"a.{suffix}"))
                self.sounds.append(file.read_bytes())
        for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"):
            Image.new("RGB", (9, 7), "teal").save(file := io.BytesIO(), kind)
            self.pictures.append(file.getvalue())

    def next(self):
        rng = self.rng
        openai = [self.chat, self.chat, self.responses, self.speech, self.upload]
        path, body = rng.choice([*openai, self.texts, self.run, self.run, self.other])()
        method, headers = "POST", {}
        if body is None:
            method = rng.choice(["GET", "GET", "HEAD", "POST", "OPTIONS", "DELETE"])
        elif isinstance(body, tuple):
            body, headers = body
        else:
            body = json.dumps(self.spoiled(body) if rng.random() < 0.8 else body).encode()
        if body and rng.random() < 0.1:
            body = self.damaged(body)
        if rng.random() < 0.1:
            headers[rng.choice(HEADERS)] = rng.choice(HEADER_VALUES)
        return method, path, body, headers

    def spoiled(self, value):
        """One value, at any depth, is dropped or replaced: mostly by its own type, which gets further."""
        rng = self.rng
        if isinstance(value, dict | list) and value and rng.random() < 0.9:
            copy, key = (
                value.copy(),
                rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
            )
            copy[key] = self.spoiled(value[key])
            if rng.random() < 0.05:
                del copy[key]
            return copy
        own = TEXTS if isinstance(value, str) else NUMBERS if type(value) in (int, float) else SHAPES
        return rng.choice(own if rng.random() < 0.7 else NUMBERS + TEXTS + SHAPES)

    def damaged(self, data):
        rng, data = self.rng, bytearray(data)
        for _ in range(rng.choice([1, 1, 3, 20])):
            # Headers, which come first, hold the values that readers trust.
            at = rng.randrange(min(len(data), rng.choice([64, 400, len(data)])))
            data[at] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
        return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)

    def some(self, **values):
        return {key: value for key, value in values.items() if self.rng.random() < 0.3}

    def sound(self):
        rng = self.rng
        if rng.random() < 0.3:
            samples = np.full(rng.choice([0, 1, 2400]), rng.choice([0, 0.5, 4e9, 3e38, np.nan, np.inf]))
            rate = rng.choice([0, 1, 1000, 8000, 8000, 999_983, 2**31 - 1, 2**32 - 1])
            return wav(samples, rate, rng.choice([0, 1, 1, 2, 3, 64, 65, 65535]))
        return rng.choice([bytes, self.damaged, self.damaged])(rng.choice(self.sounds))

    def picture(self):
        data = self.rng.choice([bytes, self.damaged, self.damaged])(self.rng.choice(self.pictures))
        return f"data:image/png;base64,{base64.b64encode(data).decode()}"

    def reply(self):
        return self.some(
            stream=True,
            temperature=0.5,
            top_p=0.9,
            top_k=5,
            seed=1,
            stop=["x"],
            min_tokens=1,
            msr_details=True,
            msr_outputs=["text"],
        ) | self.some(repetition_penalty=1.1, frequency_penalty=0.5, chat_template_kwargs={"documents": "b"})

    def chat(self):
        rng, function = self.rng, {"name": "f", "description": "Does it.", "parameters": _schema()}
        model, content, more = self.names[0], [{"type": "text", "text": "Hello."}], {}
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
        earlier = [{"role": "system", "content": "Be brief."}]
        match rng.randrange(6):
            case 0:
                data = base64.b64encode(self.sound()).decode()
                content.append({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}})
                more = self.some(language="en")
            case 1:
                model = self.names[1]
                content.append({"type": "image_url", "image_url": {"url": self.picture()}})
            case 2:
                earlier += [{"role": "assistant", "tool_calls": [call]}]
                earlier += [{"role": "tool", "tool_call_id": "c", "content": "Done."}]
                more = {
                    "tools": [{"type": "function", "function": function}],
                    **self.some(tool_choice="required"),
                }
            case 3:
                more = {"response_format": {"type": "json_schema", "json_schema": {"schema": _schema()}}}
            case 4:
                more = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
        messages = [*earlier, {"role": "user", "content": content}]
        body = {"model": model, "messages": messages, "max_tokens": 2}
        return "/v1/chat/completions", body | self.reply() | more

    def responses(self):
        items = [{"role": "user", "content": [{"type": "input_text", "text": "Hello."}]}]
        model = self.rng.choice([0, 0, 1])
        if model:
            items[0]["content"].append({"type": "input_image", "image_url": self.picture()})
        elif self.rng.random() < 0.5:
            items += [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
            items += [{"type": "function_call_output", "call_id": "c", "output": "Done."}]
        more = self.some(
            instructions="Be brief.",
            tools=[{"type": "function", "name": "f", "parameters": _schema()}],
            text={"format": {"type": "json_schema", "schema": _schema()}},
            metadata={"a": "b"},
        )
        body = {"model": self.names[model], "input": items, "max_output_tokens": 2}
        return "/v1/responses", body | self.reply() | more

    def speech(self):
        kind = self.rng.choice(["mp3", "opus", "aac", "flac", "wav", "pcm"])
        more = self.some(voice=self.rng.choice(["alloy", 0]), speed=2, stream=False, stream_format="sse")
        return "/v1/audio/speech", {"model": self.names[2], "input": "Hi.", "response_format": kind} | more

    def upload(self):
        rng, kind = self.rng, self.rng.choice(["json", "text", "verbose_json", "srt", "vtt"])
        fields = {"model": self.names[3], "response_format": kind}
        fields |= self.some(language="en", prompt="Hello.", temperature=0.2, stream="false")
        fields |= self.some(msr_outputs="transcript") if kind == "json" else {}
        if rng.random() < 0.4:
            fields[rng.choice([*fields, "file", "timestamp_granularities[]"])] = rng.choice(NUMBERS + TEXTS)
        return rng.choice(["/v1/audio/transcriptions", "/v1/audio/translations"]), form(fields, self.sound())

    def texts(self):
        texts, more = ["A dog barks.", "Rates fell."], self.some(truncate=True)
        if self.rng.random() < 0.5:
            more |= self.some(encoding_format="base64", dimensions=2)
            return "/v1/embeddings", {"model": self.names[4], "input": self.rng.choice([texts, "Hi."])} | more
        more |= self.some(top_n=1, return_documents=False)
        documents = [*texts, {"text": "Hello."}]
        return "/v1/rerank", {"model": self.names[5], "query": "A dog?", "documents": documents} | more

    def run(self):
        rng, body = self.rng, self.some(stream=True)
        model = rng.choice(list(self.signatures))
        fields, terminals = self.signatures[model]["fields"], list(self.signatures[model]["terminals"])
        for name, field in fields.items():
            if field["required"] or rng.random() < 0.25:
                body[name] = [self.value(field["kind"])] * 2 if field["list"] else self.value(field["kind"])
        body |= self.some(outputs=[rng.choice(terminals)])
        if rng.random() < 0.6:
            return f"/v1/run/{model}", body
        parts = [(name, _in_a_form(value)) for name, value in body.items() if name != "outputs"]
        if rng.random() < 0.5:
            name = rng.choice([*fields, "outputs", "stream"]) + rng.choice(["", "", "[]", ".key", "."])
            parts.append((name, rng.choice([*NUMBERS, *TEXTS, b"", b"\xff\xfe\0", *map(json.dumps, SHAPES)])))
        return f"/v1/run/{model}", form_of(parts)

    def value(self, kind):
        match kind:
            case "audio":
                return f"data:audio/wav;base64,{base64.b64encode(self.sound()).decode()}"
            case "image" | "images":
                return self.picture() if kind == "image" else [self.picture()]
            case "tools":
                return [{"type": "function", "function": {"name": "f", "parameters": _schema()}}]
        return {
            "text": "Hello.",
            "flag": True,
            "options": {},
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello."}]}],
            "segments": [{"start": 0, "end": 1.5, "text": "Hello."}],
            "tokens": [1, 2],
        }.get(kind, [[0.5, 1]])

    def other(self):
        tail = self.rng.choice(["", "", "%ff", "?a=%", quote(self.rng.choice(TEXTS), errors="surrogatepass")])
        return self.rng.choice(PATHS) + tail, None


def _in_a_form(value):
    if not isinstance(value, str):
        return json.dumps(value)
    return base64.b64decode(value.partition(",")[2]) if value.startswith("data:") else value


def _schema():
    properties = {
        "a": {"type": "integer", "minimum": 0},
        "b": {"type": "string", "pattern": "x+", "maxLength": 3},
    }
    return {"type": "object", "properties": properties, "required": ["a"]}
