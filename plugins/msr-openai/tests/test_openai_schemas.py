"""When a schema is sent as strict, and how an answer is held to it."""

import json

import pytest

import msr_framework as msr
from msr_openai import _schemas

TEXT = {"type": "string"}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


@pytest.fixture
def ask(mock, tmp_path):
    engine = mock.engine(tmp_path, "chat")

    def ask(schema, *deltas, finish_reason="stop", tools=None):
        mock.answer = lambda call: call.reply(*deltas, finish_reason=finish_reason)
        payload = {
            "request:prompt": "Hi",
            "request:sampling": {"json_schema": schema},
            "request:tools": tools,
        }
        return engine.submit(payload, msr.Sinks(text=msr.StreamChannel())).result(60)

    return ask


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (closed(a=TEXT, b={"anyOf": [closed(c=TEXT), {"type": "null"}]}), True),
        (
            closed(a={"type": "array", "items": {"$ref": "#/$defs/b"}}) | {"$defs": {"b": closed(c=TEXT)}},
            True,
        ),
        (closed(a=TEXT, b=TEXT) | {"required": ["a"]}, False),
        (closed(a=TEXT) | {"additionalProperties": True}, False),
        (closed(a={"type": "array", "items": closed(b=TEXT) | {"required": []}}), False),
        (closed(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": {"type": "object"}}}, False),
        (closed(a={"allOf": [TEXT]}), False),
        (closed(a=TEXT | {"format": "uri"}), False),
        (closed(a={}), False),
        (closed(a=True), False),
        (closed(a=TEXT) | {"properties": 3}, False),
        ({"type": "array", "items": TEXT}, False),
    ],
)
def test_a_schema_is_strict_only_where_openai_allows_it(mock, ask, schema, strict):
    assert ask(schema, "{", finish_reason="length").ok
    sent = mock.calls[0].body["response_format"]["json_schema"]
    assert (sent["schema"], sent["strict"]) == (schema, strict)


ORDER = closed(item=TEXT | {"pattern": r"^\p{Lu}"}, count={"type": "integer"}) | {
    "required": ["item"],
    "patternProperties": {"^x-": TEXT},
}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ('{"item": "Öl"}', None),
        ('<think>Hm.</think> {"count": 2, "item": "Tea", "x-note": ""}', None),
        ('{"count": 2}', "'item' is a required"),
        ('{"item": "Tea", "count": "2"}', "at $.count"),
        ('{"item": "tea"}', "does not match"),
        ('{"item": "Tea", "x-note": 1}', "not of type 'string'"),
        ('{"item": "Tea", "cups": 1}', "'cups' is not allowed"),
        ('{"item": "Tea", "count": NaN}', "not JSON"),
        ("Sure! Tea.", "not JSON"),
    ],
)
def test_a_reply_is_held_to_its_schema(ask, reply, cause):
    response = ask(ORDER, reply[:5], reply[5:])
    assert response.ok if cause is None else cause in response.error and not response.refused


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_tools_arguments_are_held_to_its_schema(ask, strict):
    tools = [{"type": "function", "function": {"name": "buy", "parameters": ORDER, "strict": strict}}]
    response = ask(None, {"tool_calls": [{"function": {"name": "buy", "arguments": "{}"}}]}, tools=tools)
    assert response.ok != strict and ("a call of 'buy'" in response.error) == strict


DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
FORKS = {str(n): DIALECT | {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(50)} | {"50": TEXT}


@pytest.mark.parametrize(
    "schema",
    [{"pattern": "((a{999}){999}){999}"}, {"$ref": "#/$defs/0", "$defs": FORKS}, {"$ref": "#"}, {"type": 3}],
)
def test_a_schema_that_cannot_be_checked_in_time_is_the_requests_fault(ask, schema, monkeypatch):
    monkeypatch.setattr(_schemas, "_CHECK_SECONDS", 0.1)
    response = ask(schema, '"a"')
    assert response.refused and "too hard to check" in response.error


def test_no_pattern_backtracks(ask):
    assert "does not match" in ask({"pattern": "^(a|aa)+$"}, json.dumps("a" * 90 + "b")).error


def test_a_reference_is_never_fetched(mock, ask, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        mock.RequestHandlerClass, "do_GET", lambda call: fetched.append(call.whole({})), False
    )
    assert ask({"$ref": f"{mock.url}/schema"}, "{}").refused and not fetched
