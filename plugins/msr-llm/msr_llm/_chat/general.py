"""Tools for a model whose template has none: they, their calls and their results go into plain messages."""

import itertools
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

The first {questions} below are made-up examples. Never mention them."""
_RESULT = "<tool_response>{content}</tool_response>"
# With no call to make, a small model copies whatever stands for one in its own turns. So this is the user's.
_PLAIN_CALL = "Information from {name} {arguments}:"
_UNANSWERED = "(none)"
# Left with a request for what a tool does, a small model says that it cannot, whatever stands before that.
_AFTER_RESULTS = "What do those results say? Answer me from them."


def _call(name: str, arguments: dict[str, str], result: str, words: str = "") -> tuple[str, str]:
    call = write_calls(GENERAL, [{"function": {"name": name, "arguments": arguments}}])
    return f"{words}\n\n{call}".lstrip(), _RESULT.format(content=result)


# The user's and the assistant's turns, by turns. Told only in words, a small model calls a tool for every
# question, and calls it again after its result.
_ONE_CALL = (
    "What is 6 times 7, and what is a prime number?",
    "6 times 7 is 42. A prime number is a number above 1 that only 1 and itself divide.",
    "Is my front door locked?",
    *_call("door_state", {"door": "front"}, '{"locked": true, "since": "9:15"}'),
    "Yes, your front door has been locked since 9:15.",
)
# Without calls in a row it guesses the second one's argument, or makes up its result. Without the single
# calls it goes on to act unasked. And it copies the last examples most, so those have a call and none.
_CHAINS = (
    "What is 6 times 7?",
    "6 times 7 is 42.",
    "Look up Kim's number and ring it.",
    *_call("phone_number", {"person": "Kim"}, '{"number":"555-0142"}'),
    *_call(
        "ring", {"number": "555-0142"}, '{"ringing":true}', "Kim's number is 555-0142. Now I will ring it."
    ),
    "I am ringing Kim at 555-0142.",
    "What is Lee's number?",
    *_call("phone_number", {"person": "Lee"}, '{"number":"555-0177"}'),
    "Lee's number is 555-0177.",
    "Start the dishwasher.",
    *_call("dishwasher", {"action": "start"}, '{"running":true,"ends":"9:15"}'),
    "The dishwasher is running until 9:15.",
    "Who built the first aeroplane?",
    "The Wright brothers did, in 1903.",
    "How much fuel is left in Sam's car?",
    *_call("find_car", {"owner": "Sam"}, '{"plate":"KD-52"}'),
    *_call(
        "fuel_level", {"plate": "KD-52"}, '{"litres":18}', "Sam's car is KD-52. Now I will check its fuel."
    ),
    "Sam's car has 18 litres left.",
)


def learns_chains(width: int, max_seq: int) -> bool:
    """Whether examples of calls in a row help a model, and it has room for them.

    SmolLM2-1.7B, of width 2,048, learns from them. They cost the 360M, of width 960, its single calls.
    """
    return width >= 2048 and max_seq >= 2048


def read_messages(messages: Sequence[Any] | None, max_seq: int) -> list[Message]:
    """OpenAI-style messages with each content as one string, and calls and results told in words.

    Raises ValueError for what is not text.
    """
    return _in_words(read_turns(messages, max_seq, text_only=True))


def as_plain_messages(turns: Sequence[Turn], tools: Sequence[Tool], chains: bool = False) -> list[Turn]:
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
    return _with_offer(_results_as_user(plain), tools, chains and len(tools) > 1)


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


def _with_offer(turns: list[Turn], tools: Sequence[Tool], chains: bool) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = _OFFER.format(tools=listed, questions="questions" if chains else "two questions")
    said = zip(itertools.cycle(("user", "assistant")), _CHAINS if chains else _ONE_CALL)
    examples: list[Turn] = [{"role": role, "content": content} for role, content in said]
    if turns[0]["role"] == "system":
        return [{"role": "system", "content": joined(turns[0]["content"], offer)}, *examples, *turns[1:]]
    return [{"role": "system", "content": f"{_ASSISTANT} {offer}"}, *examples, *turns]
