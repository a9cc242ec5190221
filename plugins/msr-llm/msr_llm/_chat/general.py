"""Tools for a model whose template has none: they, their calls and their results go into plain messages."""

import json
from collections.abc import Sequence
from typing import Any

from msr_llm._chat.formats import GENERAL, write_calls
from msr_llm._chat.messages import Content, Message, Turn, images_in, joined, read_turns
from msr_llm._chat.tools import Tool

_ASSISTANT = "You are a helpful assistant."
_OFFER = """Answer general questions yourself, in plain words.

You also have these tools:
{tools}

Only if the user asks for what a tool does, reply with a call in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>

The first two questions below are made-up examples. Never mention them."""
_RESULT = "<tool_response>{content}</tool_response>"
# With no call to make, a small model copies whatever stands for one in its own turns. So this is the user's.
_PLAIN_CALL = "Information from {name} {arguments}:"
_UNANSWERED = "(none)"
# Left with a request for what a tool does, a small model says that it cannot, whatever stands before that.
_AFTER_RESULTS = "What do those results say? Answer me from them."
# Told only in words, a small model calls a tool for every question, and calls it again after its result.
# Examples of two calls in a row help SmolLM2-1.7B with those, but cost the 360M its single calls.
_EXAMPLES = (
    ("user", "What is 6 times 7, and what is a prime number?"),
    ("assistant", "6 times 7 is 42. A prime number is a number above 1 that only 1 and itself divide."),
    ("user", "Is my front door locked?"),
    ("assistant", '<tool_call>[{"name": "door_state", "arguments": {"door": "front"}}]</tool_call>'),
    ("user", _RESULT.format(content='{"locked": true, "since": "9:15"}')),
    ("assistant", "Yes, your front door has been locked since 9:15."),
)


def read_messages(messages: Sequence[Any] | None, max_seq: int) -> list[Message]:
    """OpenAI-style messages with each content as one string, and calls and results told in words.

    Raises ValueError for what is not text.
    """
    return _in_words(read_turns(messages, max_seq, text_only=True))


def as_plain_messages(turns: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
    if not tools:
        told = _in_words(turns)
        if turns and turns[-1]["role"] == "tool":
            told[-1] = told[-1] | {"content": joined(told[-1]["content"], _AFTER_RESULTS)}
        return told
    plain: list[Turn] = []
    for turn in turns:
        if turn["role"] == "tool":
            turn = turn | {"content": _tagged(turn["content"])}
        elif "tool_calls" in turn:
            turn = _without_calls(turn) | {
                "content": joined(turn["content"], write_calls(GENERAL, turn["tool_calls"]))
            }
        plain.append(turn)
    return _with_offer(_results_as_user(plain), tools)


def _tagged(content: Content) -> Content:
    before, after = _RESULT.split("{content}")
    return before + content + after if isinstance(content, str) else [before, *content, after]


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"}


def _in_words(turns: Sequence[Turn]) -> list[Turn]:
    """Each call is told beside its result, and the assistant keeps only its own words."""

    def told(call: Turn, result: Content) -> Turn:
        name, arguments = (
            call["function"]["name"],
            json.dumps(call["function"]["arguments"], ensure_ascii=False),
        )
        head = _PLAIN_CALL.format(name=name, arguments=arguments)
        return {"role": "tool", "content": f"{head} {result}" if isinstance(result, str) else [head, *result]}

    answered = {turn["tool_call_id"] for turn in turns if turn["role"] == "tool"}
    calls: dict[str, list[Turn]] = {}
    plain: list[Turn] = []
    for turn in turns:
        if turn["role"] == "tool":
            # Some servers give all calls one id.
            own = calls[turn["tool_call_id"]]
            plain.append(told(own.pop(0) if len(own) > 1 else own[0], turn["content"]))
        elif "tool_calls" in turn:
            calls |= {call["id"]: [] for call in turn["tool_calls"]}
            plain += [_without_calls(turn)] * bool(turn["content"].strip())
            for call in turn["tool_calls"]:
                calls[call["id"]].append(call)
                plain += [] if call["id"] in answered else [told(call, _UNANSWERED)]
        else:
            plain.append(turn)
    return _results_as_user(_results_first(plain))


def _results_first(turns: Sequence[Turn]) -> list[Turn]:
    """A small model answers what it read last, so that must be the question. Images keep their order."""
    made: list[Turn] = []
    for turn in turns:
        goes_before = turn["role"] == "tool" and made and made[-1]["role"] == "user"
        if goes_before and not (images_in(turn) and images_in(made[-1])):
            made.insert(-1, turn)
        else:
            made.append(turn)
    return made


def _results_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """Results make one turn with each other, and with the user's words next to them."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and (runs[-1][-1]["role"], turn["role"]) in (
            ("tool", "tool"),
            ("tool", "user"),
            ("user", "tool"),
        ):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        {"role": "user", "content": joined(*(it["content"] for it in run))}
        if run[0]["role"] in ("user", "tool")
        else run[0]
        for run in runs
    ]


def _with_offer(turns: list[Turn], tools: Sequence[Tool]) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = _OFFER.format(tools=listed)
    examples: list[Turn] = [{"role": role, "content": content} for role, content in _EXAMPLES]
    if turns[0]["role"] == "system":
        return [{"role": "system", "content": joined(turns[0]["content"], offer)}, *examples, *turns[1:]]
    return [{"role": "system", "content": f"{_ASSISTANT} {offer}"}, *examples, *turns]
