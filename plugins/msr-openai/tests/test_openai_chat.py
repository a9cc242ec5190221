import json
import random

import numpy as np
import pytest

import msr_framework as msr
from msr_framework import testing

HELLO = {"prompt": "Hello"}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "time")]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def user(text):
    return {"role": "user", "content": text}


def call_part(index=None, id=None, **function):
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


def test_a_reply_comes_in_the_servers_pieces_with_its_counts(mock):
    outcome = mock.run("chat", HELLO)
    assert outcome.chunks == {"text": ["You", " said: ", "Hello"], "reasoning": [], "tool_calls": []}
    assert outcome.diagnostics == {"prompt_tokens": 11, "completion_tokens": 7, "stop_reason": "stop"}
    assert mock.calls[0].path == "/v1/chat/completions"
    assert mock.calls[0].body == {
        "model": "far",
        "messages": [user("Hello")],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_counts_that_the_server_does_not_give_are_marked_as_estimates(mock):
    mock.answer = lambda call: call.reply("a", "b", finish_reason="length", usage=False)
    report = {"prompt_tokens": 0, "completion_tokens": 2, "tokens_estimated": True, "stop_reason": "length"}
    assert mock.run("chat", HELLO).diagnostics == report


def test_a_server_that_does_not_stream_is_understood(mock):
    choice = {
        "message": {"content": "Whole.", "tool_calls": [CALL, {**CALL, "id": "b"}]},
        "finish_reason": "stop",
    }
    mock.answer = lambda call: call.whole({"choices": [choice]})
    values = mock.run("chat", {**HELLO, "tools": TOOLS}).values
    assert (values["text"], values["tool_calls"]) == ("Whole.", [CALL, {**CALL, "id": "b"}])


def test_transcript_and_prompt_make_one_turn_after_the_messages(mock):
    earlier = [user("Weather?"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    earlier.append({"role": "tool", "tool_call_id": "a", "content": ""})
    sent_back = [{**message, "refusal": None} for message in earlier]
    mock.run(
        "chat", {"messages": sent_back, "transcript": " Said ", "prompt": "typed"}, system_prompt="Be brief."
    )
    system = {"role": "system", "content": "Be brief."}
    assert mock.calls[0].body["messages"] == [system, *earlier, user("Said\ntyped")]


def test_silence_is_not_answered(mock):
    talk = [user("Hi"), {"role": "assistant", "content": "Hello."}]
    outcome = mock.run("chat", {"messages": talk, "transcript": testing.Chunks()})
    assert (outcome.values["text"], outcome.diagnostics["stop_reason"], mock.calls) == ("", "empty_input", [])


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
STRICT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA, "strict": True}}


@pytest.mark.parametrize(
    ("config", "sampling", "sent"),
    [
        (
            {"temperature": 1, "seed": 3},
            {"temperature": np.float32(0.5), "seed": None},
            {"temperature": 0.5, "seed": 3},
        ),
        ({"stop": ["a"], "max_tokens": 9}, {"stop": []}, {"max_tokens": 9}),
        ({"max_tokens_field": "max_completion_tokens"}, {"max_tokens": 5}, {"max_completion_tokens": 5}),
        ({"extra_body": {"reasoning_effort": "low"}}, {}, {"reasoning_effort": "low"}),
        ({}, {"top_k": 0, "repetition_penalty": 1.0, "stop_loops": False, "tool_choice": "auto"}, {}),
        ({}, {"json_schema": {"type": "object"}}, {"response_format": {"type": "json_object"}}),
        ({}, {"json_schema": SCHEMA}, {"response_format": STRICT}),
        (
            {"extensions": True, "template": {"a": 1}},
            {"top_k": 4, "template": {"b": 2}},
            {"top_k": 4, "chat_template_kwargs": {"a": 1, "b": 2}},
        ),
    ],
)
def test_options_are_sent_under_the_apis_names(mock, config, sampling, sent):
    mock.run("chat", {**HELLO, "sampling": sampling}, **config)
    always = ("model", "messages", "stream", "stream_options")
    assert {key: value for key, value in mock.calls[0].body.items() if key not in always} == sent


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"prompt": " "}, "nothing to answer"),
        ({"prompt": "\ud800"}, "lone surrogate"),
        ({"image_embeds": np.zeros((1, 2), np.float32)}, "local encoder"),
        ({"messages": [user([{"type": "image"}])]}, r"content\[0\] marks a picture"),
        ({"messages": [user(3)]}, "content must be a string"),
        ({"messages": [{"role": "robot", "content": ""}]}, "the role 'robot'"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "tool_call_id"),
        ({"messages": [{**user("a"), "audio": {"id": "x"}}]}, "has 'audio'"),
        ({"sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"sampling": {"max_tokens": True}}, "max_tokens must be a whole number"),
        ({"sampling": {"top_k": 4}}, "top_k is not in OpenAI's API"),
        ({"sampling": {"stop_loops": True}}, "stop_loops cannot"),
        ({"sampling": {"tool_choice": "required"}}, "has no tools"),
        ({"sampling": {"tool_choice": "wether"}, "tools": TOOLS}, "names 'wether'"),
        ({"sampling": {"json_schema": {"enum": {1}}}}, "holds set"),
        ({"tools": [{"name": "weather"}]}, r"tools\[0\] must look like"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_submit(mock, inputs, cause):
    with pytest.raises(msr.Refused, match=cause):
        mock.run("chat", HELLO | inputs)
    assert not mock.calls


def test_the_last_message_can_be_continued(mock):
    talk, sampling = [user("Hi"), {"role": "assistant", "content": "He"}], {"continue_final_message": True}
    mock.run("chat", {"messages": talk, "sampling": sampling}, extensions=True)
    body = mock.calls[0].body
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    with pytest.raises(msr.Refused, match="last message"):
        mock.run("chat", {"messages": talk[:1], "sampling": sampling}, extensions=True)


@pytest.mark.parametrize(
    "parts",
    [
        [
            call_part(0, "a", name="weather"),
            call_part(1, "b", name="time"),
            call_part(0, arguments='{"city": '),
            call_part(0, arguments='"Oslo"}'),
        ],
        [call_part(0, "a", **CALL["function"]), call_part(0, "b", name="time", arguments="{}")],
    ],
    ids=["interleaved", "all at index 0"],
)
def test_tool_calls_are_joined_into_one_chunk(mock, parts):
    mock.answer = lambda call: call.reply("Looking.", *parts)
    outcome = mock.run("chat", {**HELLO, "tools": TOOLS, "sampling": {"tool_choice": "weather"}})
    second = {"id": "b", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    assert outcome.chunks == {"text": ["Looking."], "reasoning": [], "tool_calls": [[CALL, second]]}
    assert outcome.diagnostics["stop_reason"] == "tool_calls"
    body = mock.calls[0].body
    assert (body["tools"], body["tool_choice"]) == (
        TOOLS,
        {"type": "function", "function": {"name": "weather"}},
    )


def test_half_a_tool_call_is_never_given(mock):
    half, inputs = call_part(0, "a", name="weather", arguments='{"ci'), {**HELLO, "tools": TOOLS}
    mock.answer = lambda call: call.reply(half, finish_reason="length")
    outcome = mock.run("chat", inputs)
    assert (outcome.chunks["tool_calls"], outcome.diagnostics["stop_reason"]) == ([], "length")
    mock.answer = lambda call: call.reply(half, finish_reason="tool_calls")
    with pytest.raises(msr.RequestFailed, match="JSON object of arguments"):
        mock.run("chat", inputs)


def test_a_server_that_ignores_tool_choice_fails_the_request(mock):
    with pytest.raises(msr.RequestFailed, match="called no tool"):
        mock.run("chat", {**HELLO, "tools": TOOLS, "sampling": {"tool_choice": "required"}})


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_thinking_in_a_field_is_inline_unless_asked_apart(mock, field):
    mock.answer = lambda call: call.reply({field: "Hm"}, {field: "m."}, "{}")
    assert mock.run("chat", HELLO).values == {
        "text": "<think>Hmm.</think>{}",
        "reasoning": "",
        "tool_calls": None,
    }
    assert mock.run("chat", HELLO, reasoning="separate").values["reasoning"] == "Hmm."
    assert json.loads(mock.run("chat", HELLO, json_schema=SCHEMA).values["text"]) == {}


@pytest.mark.parametrize(
    ("said", "thought", "text"),
    [
        ("\n<think>a < b </th</think>\n\nSo <think> is a tag.", "a < b </th", "So <think> is a tag."),
        (" <thin ice", "", " <thin ice"),
        ("<thi", "", "<thi"),
        ("<think>cut off </thi", "cut off </thi", ""),
    ],
)
def test_a_think_section_is_set_apart_however_it_is_cut(mock, said, thought, text):
    chance = random.Random(0)
    with testing.Harness(mock.runners["chat"], config=mock.config(reasoning="separate")) as harness:
        for count in (0, 1, 2, 3, len(said) - 1):
            cuts = sorted(chance.sample(range(1, len(said)), count))
            pieces = [said[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            mock.answer = lambda call, pieces=pieces: call.reply(*pieces)
            assert harness.run(HELLO).values == {"text": text, "reasoning": thought, "tool_calls": None}


def test_chat_keeps_the_stage_contract(mock):
    examples = [
        HELLO,
        {"messages": [user("Hi")], "transcript": "there", "tools": TOOLS, "sampling": {"seed": 1}},
    ]
    testing.check_conformance(mock.runners["chat"], examples, config=mock.config())
