import base64
import json
import random

import numpy as np
import pytest

import msr_framework as msr
import msr_live
from msr_framework import testing

FULL = "context_length_exceeded"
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
LOOSE = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA, "strict": False}}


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
        ({"extra_body": {"verbosity": "low"}}, {}, {"verbosity": "low"}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({}, {"top_k": 0, "repetition_penalty": 1.0, "stop_loops": False, "tool_choice": "auto"}, {}),
        ({}, {"json_schema": {"type": "object"}}, {"response_format": {"type": "json_object"}}),
        ({}, {"json_schema": SCHEMA}, {"response_format": LOOSE}),
        (
            {"extensions": True, "template": {"a": 1}},
            {"top_k": 4, "template": {"b": 2}},
            {"top_k": 4, "chat_template_kwargs": {"a": 1, "b": 2}},
        ),
    ],
)
def test_options_are_sent_under_the_apis_names(mock, config, sampling, sent):
    mock.answer = lambda call: call.reply("{}")
    mock.run("chat", {**HELLO, "sampling": sampling}, **config)
    always = ("model", "messages", "stream", "stream_options")
    assert {key: value for key, value in mock.calls[0].body.items() if key not in always} == sent


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"prompt": " "}, "nothing to answer"),
        ({"prompt": "\ud800"}, "lone surrogate"),
        ({"image_embeds": np.zeros((1, 2), np.float32)}, "local encoder"),
        ({"messages": [user([{"type": "image"}])]}, "mark 1 pictures"),
        ({"messages": [user(3)]}, "content must be a string"),
        ({"messages": [{"role": "robot", "content": ""}]}, "the role 'robot'"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "tool_call_id"),
        ({"messages": [{**user("a"), "audio": {"id": "x"}}]}, "has 'audio'"),
        ({"sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"sampling": {"max_tokens": True}}, "max_tokens must be a whole number"),
        ({"sampling": {"reasoning_effort": "lots"}}, "reasoning_effort must be one of"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [3]}]}, "list of calls"),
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
    outcome = mock.run("chat", {**HELLO, "tools": TOOLS})
    second = {"id": "b", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    assert outcome.chunks == {"text": ["Looking."], "reasoning": [], "tool_calls": [[CALL, second]]}
    assert outcome.diagnostics["stop_reason"] == "tool_calls"
    assert mock.calls[0].body["tools"] == TOOLS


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
def test_thinking_in_a_field_is_apart_unless_asked_inline(mock, field):
    mock.answer = lambda call: call.reply({field: "Hm"}, {field: "m."}, "{}")
    assert mock.run("chat", HELLO, reasoning="inline").values == {
        "text": "<think>Hmm.</think>{}",
        "reasoning": "",
        "tool_calls": None,
    }
    assert mock.run("chat", HELLO).values == {"text": "{}", "reasoning": "Hmm.", "tool_calls": None}
    assert json.loads(mock.run("chat", HELLO, reasoning="inline", json_schema=SCHEMA).values["text"]) == {}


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
    with testing.Harness(mock.runners["chat"], config=mock.config()) as harness:
        for count in (0, 1, 2, 3, len(said) - 1):
            cuts = sorted(chance.sample(range(1, len(said)), count))
            pieces = [said[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            mock.answer = lambda call, pieces=pieces: call.reply(*pieces)
            assert harness.run(HELLO).values == {"text": text, "reasoning": thought, "tool_calls": None}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("tools", "choice", "offered", "called"),
    [
        (TOOLS, "none", None, "time"),
        (TOOLS, "weather", TOOLS[:1], "time"),
        (TOOLS, named("time"), TOOLS[1:], "weather"),
        (TOOLS, "required", TOOLS, "wipe"),
        (TOOLS, "auto", TOOLS, "wipe"),
        (None, "auto", None, "time"),
    ],
)
def test_a_call_that_was_not_allowed_never_comes_out(mock, tmp_path, tools, choice, offered, called):
    mock.answer = lambda call: call.reply(call_part(0, "a", name=called), finish_reason="tool_calls")
    payload = {"request:prompt": "Hi", "request:tools": tools, "request:sampling": {"tool_choice": choice}}
    sinks = msr.Sinks(tool_calls=msr.StreamChannel())
    response = mock.engine(tmp_path, "chat").submit(payload, sinks).result()
    assert f"called the tool '{called}'" in response.error and mock.calls[0].body.get("tools") == offered
    with pytest.raises(msr.RequestFailed):
        next(sinks.tool_calls)


def test_a_named_tool_is_asked_for_by_name_and_one_call_means_the_first(mock):
    mock.answer = lambda call: call.reply(
        call_part(0, "a", **CALL["function"]), call_part(1, "b", name="weather")
    )
    sampling = {"tool_choice": "weather", "parallel_tool_calls": False}
    outcome = mock.run("chat", {**HELLO, "tools": TOOLS, "sampling": sampling})
    assert (outcome.values["tool_calls"], outcome.diagnostics["calls_left_out"]) == ([CALL], 1)
    assert mock.calls[0].body["tool_choice"] == named("weather")


SIGNED = CALL | {"extra_content": {"google": {"thought_signature": "c2ln"}}}


def tool_loop(**said):
    caller = {"role": "assistant", "content": None, "tool_calls": [SIGNED], **said}
    result = {"role": "tool", "tool_call_id": "a", "content": "Rain."}
    return {"messages": [user("Weather?"), caller, result], "tools": TOOLS}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_and_a_calls_extra_content_go_back_as_the_server_gave_them(mock, tmp_path, field):
    engine = mock.engine(tmp_path, "chat")
    mock.answer = lambda call: call.reply({field: "Oslo, then."}, {"tool_calls": [SIGNED]})
    first = engine.generate(prompt="Weather?", tools=TOOLS)
    assert (first.reasoning, first.tool_calls) == ("Oslo, then.", [SIGNED])
    engine.generate(**tool_loop(reasoning_content=first.reasoning, annotations=[{"type": "url_citation"}]))
    assert mock.calls[1].body["messages"] == tool_loop(**{field: "Oslo, then."})["messages"]


def test_fields_that_a_server_does_not_know_are_left_out_from_then_on(mock, tmp_path, caplog):
    def answer(call):
        for field in ("reasoning_content", "extra_content"):
            if field in str(call.body):
                return call.whole({"error": {"message": f"Unknown parameter: 'messages[1].{field}'."}}, 400)
        return call.usual()

    mock.answer, engine = answer, mock.engine(tmp_path, "chat")
    assert [engine.generate(**tool_loop(reasoning="Hm.")).text for _ in "ab"] == ["You said: Rain."] * 2
    assert len(mock.calls) == 4 and mock.calls[-1].body["messages"][1]["tool_calls"] == [CALL]
    assert caplog.text.count("the server refuses") == 2


def test_a_refusal_of_another_kind_drops_no_field(mock):
    mock.answer = lambda call: call.whole(
        {"error": {"message": "reasoning_content must be passed back"}}, 400
    )
    with pytest.raises((msr.Refused, msr.RequestFailed), match="passed back"):
        mock.run("chat", tool_loop(reasoning_content="Hm."))
    assert len(mock.calls) == 1


def test_pictures_are_sent_in_their_places_and_a_tools_come_after_its_round(mock):
    mark, words = {"type": "image"}, {"type": "text", "text": "Here."}
    messages = [
        user([mark]),
        {"role": "assistant", "content": None, "tool_calls": [CALL, CALL | {"id": "b"}]},
        {"role": "tool", "tool_call_id": "a", "content": [words, mark]},
        {"role": "tool", "tool_call_id": "b", "content": "Rain."},
    ]
    images = [np.full((8, 8, 3), grey, np.uint8) for grey in (0, 100, 200)]
    mock.run("chat", {"messages": messages, "images": images, "prompt": "And this?"})

    def grey(part):
        return int(msr.load_image(base64.b64decode(part["image_url"]["url"].split(",")[1]))[0, 0, 0])

    sent = mock.calls[0].body["messages"]
    found = [
        (index, message["role"], grey(part))
        for index, message in enumerate(sent)
        for part in message["content"] or ()
        if "image_url" in part
    ]
    assert found == [(0, "user", 0), (4, "user", 100), (5, "user", 200)]
    assert sent[2]["content"][0] == words and sent[3] == messages[3] and mark == {"type": "image"}


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, {"error": {"code": 400, "type": "exceed_context_size_error", "message": "No room."}}, FULL),
        (
            400,
            {"object": "error", "code": 400, "message": "This model's maximum context length is 64."},
            FULL,
        ),
        (400, {"error": {"code": 400, "message": "It is longer than the maximum model length of 64."}}, FULL),
        (200, {"error": {"code": 400, "message": "The model's context length is only 64 tokens."}}, FULL),
        (400, {"error": {"code": 400, "message": "The temperature is too high."}}, "invalid_value"),
        (500, {"error": {"message": "Cannot allocate the maximum model length."}}, None),
    ],
)
def test_each_servers_way_to_say_that_the_context_is_full_gives_one_code(mock, tmp_path, status, body, code):
    mock.answer = lambda call: (call.begin(), call.event(body)) if status == 200 else call.whole(body, status)
    request = mock.engine(tmp_path, "chat").submit(
        {"request:prompt": "Hi"}, msr.Sinks(text=msr.StreamChannel())
    )
    assert not request.result().ok and request.result().code == code


def test_a_live_talk_goes_on_when_a_server_has_no_more_room(mock, tmp_path):
    full = {"error": {"code": 400, "type": "exceed_context_size_error", "message": "No room."}}
    mock.answer = lambda call: call.whole(full, 400) if len(call.body["messages"]) > 6 else call.usual()
    with msr_live.Conversation(mock.engine(tmp_path, "chat")) as talk:
        for turn in range(10):
            talk.send_text(f"turn {turn}")
            end = next(event for event in talk if isinstance(event, msr_live.ReplyEnded))
            assert end.messages[0].text == f"You said: turn {turn}"
        assert 2 < len(talk.messages) <= 6


def test_it_states_its_context_and_all_the_servers_counts_and_takes_no_guess(mock, tmp_path):
    details = {
        "prompt_tokens_details": {"cached_tokens": 8},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    usage = {"prompt_tokens": 9, "completion_tokens": 3, **details}
    mock.answer = lambda call: call.whole({"choices": [{"finish_reason": "stop"}], "usage": usage})
    engine = mock.engine(tmp_path, "chat", context_tokens=512)
    assert engine.limits == {"far": msr.Limits(context_tokens=512)}
    assert engine.generate(prompt="Hi").response.usage_of("text") == msr.Usage(
        prompt_tokens=9, completion_tokens=3, cached_tokens=8, reasoning_tokens=2, stop_reason="stop"
    )
    assert not any(runner.pure for runner in mock.runners.values())


def test_a_spoken_reply_does_not_think_unless_asked_where_the_server_takes_that(mock, tmp_path):
    (tmp_path / "far.toml").write_text(
        "schema_version = 1\nlanes.main.device = 'cpu'\n"
        "terminals = { text = 'llm:text', audio = 'tts:audio' }\n"
        "stages.tts = { runner = 'openai.voice', inputs.text = 'llm:text' }\n[stages.llm]\n"
        "runner = 'openai.chat'\ninputs = { prompt = 'request:prompt', sampling = 'request:sampling' }"
    )
    configs = {"stages.llm.config": mock.config(extensions=True), "stages.tts.config": mock.config()}
    with msr.Engine.load(tmp_path / "far.toml", overrides=configs) as engine:
        for output, effort in ("audio", None), ("audio", "low"), ("text", None):
            engine.generate(prompt="Hi", sampling={"reasoning_effort": effort}, outputs=output)
    sent = [call.body.get("chat_template_kwargs") for call in mock.calls if "chat" in call.path]
    assert sent == [{"enable_thinking": False}, None, None]


@pytest.mark.slow
def test_chat_keeps_the_stage_contract(mock):
    examples = [
        HELLO,
        {"messages": [user("Hi")], "transcript": "there", "tools": TOOLS, "sampling": {"seed": 1}},
    ]
    testing.check_conformance(mock.runners["chat"], examples, config=mock.config())
