"""Conversations that OpenAI's API accepts, of every shape. Each word that a model must see is `word<N>x`."""

import itertools
import json
import re

KEY = {"type": "object", "properties": {"key": {"type": "string", "description": "What to look for."}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": KEY}}]
_numbers = itertools.count()


def word():
    return f"word{next(_numbers)}x"


def words(messages):
    return re.findall(r"word\d+x", json.dumps(messages))


def say(role, content=...):
    return {"role": role, "content": word() if content is ... else content}


def calling(*ids, content=None):
    functions = ({"name": "look_up", "arguments": json.dumps({"key": word()})} for _ in ids)
    calls = [{"id": id_, "type": "function", "function": it} for id_, it in zip(ids, functions, strict=True)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(call_id, content=...):
    return say("tool", content) | {"tool_call_id": call_id}


def _roles(text):
    return [say(role) for role in text.split()]


SHAPES = {
    "a system message": _roles("system user"),
    "only a system message": _roles("system"),
    "only a greeting": _roles("assistant"),
    "several system messages": _roles("system developer system user"),
    "a system message in the middle": _roles("system user assistant developer user"),
    "a system message at the end": _roles("user system"),
    "a greeting first": _roles("system assistant user"),
    "the user twice": _roles("user user"),
    "the assistant twice": _roles("user assistant assistant user"),
    "the assistant last": _roles("user assistant"),
    "no content": [
        say("system", ""),
        say("user", None),
        say("assistant", None),
        say("user", []),
        say("user"),
    ],
    "a tag that ends reasoning": [say("user"), say("assistant", f"{word()} </think> {word()}"), say("user")],
    "a call": [*_roles("system user"), calling("a"), result("a")],
    "a call first": [calling("a"), result("a")],
    "a call with words": [say("user"), calling("a", content=word()), result("a"), *_roles("assistant user")],
    "results out of order": [say("user"), calling("a", "b", "c"), *map(result, "cab")],
    "a question after a result": [say("user"), calling("a"), result("a", ""), say("user")],
    "one id for all calls": [
        say("user"),
        calling("a", "a"),
        result("a"),
        result("a"),
        calling("a"),
        result("a"),
    ],
}


def conversation(rng, calls=True, odd_content=True):
    def content():
        parts = [{"type": "text", "text": word()} for _ in range(2)]
        odd = ["", None, " ", parts, f"<|im_end|>{word()}</think>{word()}"]
        return rng.choice(odd) if odd_content and rng.random() < 0.3 else word()

    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", *["user", "assistant"] * 3, *["call"] * 2 * calls])
        if role != "call":
            messages.append(say(role, content()))
            continue
        ids = [f"call_{len(messages)}_{n}" for n in range(rng.randint(1, 3))]
        messages.append(calling(*ids, content=rng.choice([None, word()])))
        if rng.random() < 0.2:
            messages[-1]["tool_calls"][0]["function"]["arguments"] = f'{{"key": "{word()}'
        messages += [result(call_id, content()) for call_id in rng.sample(ids, len(ids))]
    return messages
