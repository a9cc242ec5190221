"""Seeded schemas of every shape, as replies and as tools. The model writes any token that it is allowed."""

import json
import random

import jsonschema
import numpy as np
import pytest
from starlette.testclient import TestClient
from tokenizers import Tokenizer

import msr_framework as msr
import msr_server
from msr_llm._engine.portable.backend import PortableBackend

KEYS = ["a", "ab", "b", "kind", "x-1", "", 'q"', "é", "$ref", "type"]
CONSTANTS = [None, True, 0, 1, 1.0, -2.5, 10**20, "", "a", 'é"\n', [], [1, "a"], {}, {"a": 1, "b": [None]}]
PATTERNS = ["^a", "b$", "^[a-c]{2}$", "^x-|^y$", r"^\d+$", "^(?!-)a", "(", r"\bz"]
JUNK = [None, -1, 1.5, "text", [], [[]], {}, {"a": 5}, True, 1e308]
KEYWORDS = [
    "type", "properties", "required", "items", "prefixItems", "enum", "$ref", "$id", "$anchor", "allOf",
    "pattern", "format", "minimum", "multipleOf", "maxLength", "minItems", "maxProperties", "propertyNames",
    "patternProperties", "additionalProperties", "not", "if", "contains", "x-guidance", "dependentRequired",
    "oneOf",
]  # fmt: skip


class Schemas:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.has_junk = self.rng.random() < 0.15

    def root(self):
        definitions = {name: self.object(2) for name in "AB"}
        return (self.object(3) if self.rng.random() < 0.6 else self.schema(3)) | {"$defs": definitions}

    def schema(self, depth):
        rng = self.rng
        makers = [self.string, self.number, self.constant, self.reference]
        makers += [self.object, self.object, self.array, self.combined, self.combined] * (depth > 0)
        schema = rng.choice(makers)(depth)
        if self.has_junk and rng.random() < 0.2:
            schema[rng.choice(KEYWORDS)] = rng.choice(JUNK)
        return schema

    def some(self, chance, **makers):
        return {keyword: make() for keyword, make in makers.items() if self.rng.random() < chance}

    def count(self):
        return self.rng.randint(0, 3)

    def pattern(self):
        return self.rng.choice(PATTERNS if self.has_junk else PATTERNS[:5])

    def string(self, _=0):
        limits = self.some(0.25, minLength=self.count, maxLength=self.count, pattern=self.pattern)
        return {"type": self.rng.choice(["string", ["string", "null"]]), **limits}

    def number(self, _):
        def bound():
            return self.rng.choice([-3, 0, 0.5, 7, 100, 2**63 - 1, -1.7e308, 1.7e308])

        limits = self.some(0.2, minimum=bound, maximum=bound, exclusiveMaximum=bound)
        return {"type": self.rng.choice(["integer", "number", ["integer", "boolean"]]), **limits}

    def constant(self, _):
        rng = self.rng
        return {"const": rng.choice(CONSTANTS)} if rng.random() < 0.4 else {"enum": rng.sample(CONSTANTS, 4)}

    def reference(self, _):
        return {"$ref": self.rng.choice(["#/$defs/A", "#/$defs/B", "#"])}

    def array(self, depth):
        limits = self.some(
            0.35,
            minItems=self.count,
            maxItems=self.count,
            prefixItems=lambda: [self.schema(depth - 1) for _ in range(1 + self.count())],
        )
        limits |= self.some(0.05, uniqueItems=lambda: True)
        return {"type": "array", "items": self.rng.random() < 0.9 and self.schema(depth - 1), **limits}

    def object(self, depth):
        rng, keys = self.rng, self.rng.sample(KEYS, self.count() + 1)
        schema = {"type": "object", "required": [key for key in keys if rng.random() < 0.3]}
        schema |= self.some(0.85, properties=lambda: {key: self.schema(depth - 1) for key in keys[1:]})
        schema |= self.some(0.3, additionalProperties=lambda: rng.choice([True, False, self.number(0)]))
        return schema | self.some(
            0.08,
            minProperties=self.count,
            maxProperties=self.count,
            propertyNames=lambda: rng.choice([self.string(), {"enum": keys}]),
            patternProperties=lambda: {self.pattern(): self.schema(0) for _ in "12"},
        )

    def combined(self, depth):
        keyword = self.rng.choice(["anyOf", "anyOf", "allOf", "oneOf"])
        make = self.object if keyword == "allOf" else self.schema
        branches = [make(depth - 1) for _ in "12"]
        if keyword == "oneOf" and self.rng.random() < 0.6:
            tags = ({"properties": {"kind": {"const": n}}, "required": ["kind"]} for n in range(2))
            branches = [{"allOf": [self.object(depth - 1), tag]} for tag in tags]
        return {keyword: branches} | (self.object(0) if self.rng.random() < 0.15 else {})


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return holding({"$ref": "#/$defs/d0"}) | {"$defs": definitions | {f"d{length}": {"type": "null"}}}


def nested(depth, link):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = link(schema)
    return holding(schema)


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def wide(count, **more):
    keys = {f"k{n}": {"type": "null"} for n in range(count)}
    return {"type": "object", "properties": keys, "required": list(keys)[:: count // 3], **more}


#: Each schema, and what a request with it as a strict tool is refused for, if it is.
EXTREMES = {
    "a chain of objects": (chain(1200, holding), "nested more than"),
    "a chain of arrays": (chain(1500, lambda it: {"items": it}), "nested more than"),
    "a chain of references": (chain(1500, lambda it: it), "nested more than"),
    "a chain at the limit": (chain(95, lambda it: {"type": "object", "properties": {"v": it}}), None),
    "a chain that doubles": (chain(40, lambda it: {"allOf": [it, dict(it)]}), None),
    "deep arrays": (nested(150, lambda it: {"type": "array", "items": it}), "nested"),
    "a deep constant": (holding({"const": json.loads("[" * 150 + "]" * 150)}), "nested"),
    "a long tuple": (holding({"prefixItems": [{}] * 5000}), "nested more than"),
    "itself": ({"type": "object", "$ref": "#"}, "leads back to itself"),
    "itself for ever": (holding({"$ref": "#"}), "no value fits"),
    "many keys": (wide(200), None),
    "many keys and others": (wide(130, additionalProperties={"type": "null"}), None),
    "a full rule of keys": (wide(64), None),
    "too many keys, found late": (wide(2500, required=["k2499"]), "too hard to follow"),
    "many keys to count": (wide(200, maxProperties=9), "number of keys"),
    "many constants": (holding({"oneOf": [{"const": f"c{n}"} for n in range(1200)]}), None),
    "choices that multiply": (
        holding({"allOf": [{"anyOf": [{"required": [f"{side}{n}"]} for side in "ab"]} for n in range(40)]}),
        "choices multiply",
    ),
    "a long pattern": (holding({"type": "string", "pattern": "a?" * 9000}), "limit is 2000"),
    "a caseless pattern": (holding({"type": "string", "pattern": "(?i)" + r"[\s\S]" * 99}), "limit is 200"),
    "a pattern that repeats": (holding({"type": "string", "pattern": "^((a{999}){999}){999}$"}), None),
    "huge counts": (holding({"type": "array", "minItems": 10**30, "items": {"maxLength": 10**30}}), None),
    "huge bounds": (holding({"type": "number", "minimum": -1e300, "maximum": 10**90}), None),
    "bounds beyond any float": (holding({"type": "number", "minimum": 10**400}), "minimum|digits"),
}


@pytest.fixture(scope="module")
def engine(make_checkpoint):
    folder = make_checkpoint(max_position_embeddings=2**17)
    tokenizer, rng = Tokenizer.from_file(str(folder / "tokenizer.json")), np.random.default_rng(0)
    # Signs are likelier than letters, so that most replies end.
    odds = {'"': 60, "}": 25, "]": 25, ",": 30, "{": 15, "[": 10, "a": 8, "b": 8, "e": 0.01, "E": 0.01}
    weights = np.array([odds.get(tokenizer.decode([token]), 1) for token in range(259)], float)

    def step(_, feeds):
        masks = (feed.allowed for feed in feeds if feed.sample)
        chances = (
            weights
            if it is None
            else weights * np.unpackbits(it.view(np.uint8), count=259, bitorder="little")
            for it in masks
        )
        return [int(rng.choice(259, p=it / it.sum())) for it in chances]

    config = {"precision": "fp32", "max_seq": 2**17, "max_tokens": 300, "parallel_tool_calls": False}
    overrides = {f"stages.llm.config.{key}": value for key, value in config.items()}
    overrides |= {"stages.llm.artifact": str(folder), "stages.llm.max_batch": 1, "lanes.main.device": "cpu"}
    with pytest.MonkeyPatch.context() as patch, msr.Engine.load("chat", overrides=overrides) as engine:
        patch.setattr(PortableBackend, "step", step)
        yield engine


def as_tools(schema, strict):
    return [{"type": "function", "function": {"name": "act", "parameters": schema, "strict": strict}}]


def from_the_stage(engine, schema, way):
    """The JSON, or None if it was cut off. Raises Refused."""
    if way == "reply":
        reply = engine.generate(prompt="Hi", sampling={"json_schema": schema})
        return reply.text if reply.response.usage["llm"].stop_reason == "stop" else None
    reply = engine.generate(
        prompt="Hi", tools=as_tools(schema, way == "strict"), sampling={"tool_choice": "act"}
    )
    return reply.tool_calls[0]["function"]["arguments"] if reply.tool_calls else None


def from_the_server(client, schema, way):
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}
    if way == "reply":
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    else:
        body |= {"tools": as_tools(schema, way == "strict"), "tool_choice": "required"}
    response = client.post("/v1/chat/completions", json=body)
    if response.status_code == 400:
        raise msr.Refused(response.json()["error"]["message"])
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    if choice["finish_reason"] == "length":
        return None
    message = choice["message"]
    return message["content"] if way == "reply" else message["tool_calls"][0]["function"]["arguments"]


@pytest.fixture(scope="module", params=["stage", "server"])
def ask(request, engine):
    if request.param == "stage":
        yield lambda *given: from_the_stage(engine, *given)
    else:
        with TestClient(msr_server.create_app({"chat": engine}), "http://127.0.0.1") as client:
            yield lambda *given: from_the_server(client, *given)


def check(schema, text):
    jsonschema.Draft202012Validator(schema).validate(json.loads(text))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["reply", "strict"])
def test_a_generated_schema_is_refused_or_what_completes_fits_it(ask, way):
    completed = 0
    for seed in range(60):
        schema = Schemas(f"{way} {seed}").root()
        try:
            text = ask(schema, way)
        except msr.Refused as refusal:
            assert "cannot be used" in str(refusal) or "schema of an object" in str(refusal)
            continue
        if text is not None:
            check(schema, text)
            completed += 1
    assert completed >= 20


@pytest.mark.slow
def test_a_generated_tool_that_is_not_strict_is_never_refused(ask):
    texts = [ask(Schemas(seed).root() | {"type": "object"}, "loose") for seed in range(40)]
    assert sum(isinstance(json.loads(text), dict) for text in texts if text) >= 20


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTREMES)
def test_an_extreme_schema_is_followed_or_refused_with_the_reason(ask, name):
    schema, cause = EXTREMES[name]
    for way in ("reply", "strict"):
        if cause is not None:
            with pytest.raises((msr.Refused, msr.RequestFailed), match=cause) as caught:
                ask(schema, way)
            # `generate` raises the second for a request that was accepted, and refused later.
            assert caught.type is msr.Refused or "refused the request" in str(caught.value)
        # A validator follows each of that chain's 2**40 ways.
        elif (text := ask(schema, way)) is not None and name != "a chain that doubles":
            check(schema, text)
