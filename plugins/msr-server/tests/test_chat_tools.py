"""Tools, formats, pictures and hints in /v1/chat/completions, on a stage that plays a script."""

import json

import openai
import pydantic
import pytest

import msr_framework as msr

HELLO = [{"role": "user", "content": "hello"}]


class Weather(pydantic.BaseModel):
    city: str
    days: int | None


def tool(name, **rest):
    return {"type": "function", "function": {"name": name, **rest}}


def call(call_id, name, **arguments):
    return {"id": call_id, **tool(name, arguments=json.dumps(arguments, ensure_ascii=False))}


TOOLS = [tool("Weather", description="The forecast.", parameters=Weather.model_json_schema()), tool("auto")]
CALLS = [call("call_1", "Weather", city="Köln", days=None), call("call_2", "auto")]
CALLING = [("text", "Let me"), ("text", " look."), ("tool_calls", CALLS), ("end", "tool_calls")]
RESULTS = [
    {"role": "tool", "tool_call_id": f"call_{n}", "content": text} for n, text in ((1, "rain"), (2, ""))
]


@pytest.fixture
def completions(agent_server, actor):
    return agent_server.client.chat.completions


@pytest.fixture
def ask(completions):
    return lambda messages=HELLO, model="agent", **body: completions.create(
        model=model, messages=messages, stream=body.pop("stream", False), extra_body=body
    )


def refusal(ask, *arguments, **body):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(*arguments, **body)
    return caught.value


def test_tools_reach_the_topology_and_its_calls_come_back(ask, actor):
    actor.script = CALLING[2:]
    [choice] = ask(tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.to_dict()["tool_calls"] == CALLS
    assert actor.seen == {"messages": HELLO, "tools": TOOLS}


def test_a_reply_that_calls_no_tool_has_no_calls(ask):
    [choice] = ask(tools=TOOLS, tool_choice="auto").choices
    assert choice.finish_reason == "stop"
    assert choice.message.to_dict() == {"role": "assistant", "content": "Hello.", "refusal": None}


def test_the_clients_stream_helper_assembles_calls_and_can_send_them_back(completions, ask, actor):
    actor.script = [("reasoning", "Hm."), *CALLING]
    tools = [openai.pydantic_function_tool(Weather), TOOLS[1]]
    with completions.stream(model="agent", messages=HELLO, tools=tools) as stream:
        done = [event.name for event in stream if event.type == "tool_calls.function.arguments.done"]
        [choice] = stream.get_final_completion().choices
    assert (done, choice.finish_reason) == (["Weather", "auto"], "tool_calls")
    assert choice.message.tool_calls[0].function.parsed_arguments == Weather(city="Köln", days=None)
    for reply in (choice.message.to_dict(mode="json"), choice.message.model_dump(mode="json")):
        ask([*HELLO, reply, *RESULTS], tools=tools)
        sent = {
            "role": "assistant",
            "content": "Let me look.",
            "reasoning_content": "Hm.",
            "tool_calls": CALLS,
        }
        assert actor.seen["messages"] == [*HELLO, sent, *RESULTS]


@pytest.mark.parametrize("content", [None, "", []])
def test_a_call_is_sent_back_with_any_form_of_no_content(ask, actor, content):
    bare = {"id": "call_2", "index": 0, "function": {"name": "auto", "arguments": ""}}
    reply = {"role": "assistant", "content": content, "tool_calls": [bare], "annotations": [], "audio": None}
    result = {"role": "tool", "tool_call_id": "call_2", "name": "auto", "content": content}
    ask([*HELLO, reply, result])
    sent = {"role": "assistant", "content": None, "tool_calls": CALLS[1:]}
    assert actor.seen["messages"][1:] == [sent, RESULTS[1]]


def test_another_models_refusal_is_sent_back_as_its_words(ask, actor):
    for reply in ({"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}):
        ask([*HELLO, {"role": "assistant", **reply}, *HELLO])
        assert actor.seen["messages"][1] == {"role": "assistant", "content": "No."}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool(name) for name in names]}}


@pytest.mark.parametrize(
    ("body", "tools", "sampling"),
    [
        ({"tool_choice": "auto", "parallel_tool_calls": True}, TOOLS, None),
        ({"tool_choice": "none"}, TOOLS, {"tool_choice": "none"}),
        ({"tool_choice": "required"}, TOOLS, {"tool_choice": "required"}),
        ({"tool_choice": tool("auto")}, TOOLS, {"tool_choice": tool("auto")}),
        ({"tool_choice": allowed("auto", "auto")}, TOOLS[1:], None),
        ({"tool_choice": allowed("required", "Weather")}, TOOLS[:1], {"tool_choice": "required"}),
        ({"tool_choice": allowed("auto")}, None, None),
        ({"parallel_tool_calls": False}, TOOLS, {"parallel_tool_calls": False}),
        ({"tools": [], "tool_choice": "none", "parallel_tool_calls": False}, None, None),
    ],
)
def test_each_form_of_tool_choice_reaches_the_topology(ask, actor, body, tools, sampling):
    ask(**{"tools": TOOLS} | body)
    assert (actor.seen.get("tools"), actor.seen.get("sampling")) == (tools, sampling)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "no tool to call"),
        ({"tools": TOOLS, "tool_choice": tool("clock")}, "'clock', which is not among"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "clock")}, "'clock', which is not among"),
        ({"tools": TOOLS, "tool_choice": "required", "model": "omni"}, "cannot call tools"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(ask, body, cause):
    error = refusal(ask, **body)
    assert (error.param, cause in error.body["message"]) == ("tool_choice", True)


def test_a_topology_without_tools_answers_an_offer_with_text_and_refuses_results(ask, caplog):
    assert ask(model="plain", tools=TOOLS, parallel_tool_calls=False).choices[0].message.content == "hello"
    assert "plain is offered tools and will call none" in caplog.text
    error = refusal(ask, [*HELLO, {"role": "assistant", "tool_calls": CALLS}, *RESULTS], model="omni")
    assert (error.param, "no tools input" in error.message) == ("messages[1]", True)


def test_the_clients_parse_helper_gets_its_model_and_can_send_it_back(completions, ask, actor):
    actor.script = [("text", text := '{"city": "Köln", "days": 2}')]
    [choice] = completions.parse(model="agent", messages=HELLO, response_format=Weather).choices
    assert choice.message.parsed == Weather(city="Köln", days=2)
    assert actor.seen["sampling"]["json_schema"]["properties"] == Weather.model_json_schema()["properties"]
    ask([*HELLO, choice.message.model_dump(mode="json", warnings=False), *HELLO])
    assert actor.seen["messages"][1] == {"role": "assistant", "content": text}


def schema_format(**rest):
    return {"type": "json_schema", "json_schema": {"name": "a", **rest}}


@pytest.mark.parametrize(
    ("body", "sampling"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": schema_format(schema={"const": None})}, {"json_schema": {"const": None}}),
        ({"response_format": schema_format(schema={})}, {"json_schema": {}}),
        (
            {"frequency_penalty": 0.5, "presence_penalty": -1},
            {"frequency_penalty": 0.5, "presence_penalty": -1},
        ),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"template": {"enable_thinking": False}}),
        ({"stop_loops": False}, {"stop_loops": False}),
    ],
)
def test_formats_penalties_and_template_variables_are_sampling_keys(ask, actor, body, sampling):
    ask(**body)
    assert actor.seen["sampling"] == sampling
    assert refusal(ask, model="plain", **body).param in body


@pytest.mark.parametrize("vllm", [{}, {"add_generation_prompt": False}])
def test_the_last_reply_is_continued_on_request(ask, actor, vllm):
    messages = [*HELLO, {"role": "assistant", "content": "My colour is"}]
    ask(messages, continue_final_message=True, **vllm)
    assert actor.seen == {"messages": messages, "sampling": {"continue_final_message": True}}
    error = refusal(ask, messages, continue_final_message=True, add_generation_prompt=True)
    assert error.param == "add_generation_prompt"


def test_hints_and_neutral_values_leave_the_request_as_it_is(ask, actor):
    hints = {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "flex", "verbosity": "low"}
    hints |= {"prediction": {"type": "content", "content": "a"}}
    hints |= {"stream_options": {"include_usage": True, "include_obfuscation": True}}
    neutral = {"frequency_penalty": 0, "chat_template_kwargs": {}, "n": 1}
    neutral |= {"continue_final_message": False, "add_generation_prompt": True}
    part = {"type": "text", "text": "hello", "cache_control": {"type": "ephemeral"}}
    ask([{"role": "user", "content": [part], "name": "guest"}], **hints, **neutral)
    assert actor.seen == {"messages": HELLO}
    hints |= {"reasoning_effort": "high", "stop_loops": True}
    assert ask(model="plain", **hints, **neutral).choices[0].message.content == "hello"


@pytest.mark.parametrize(("asked", "given"), [("none", "none"), ("max", "xhigh")])
def test_the_effort_of_reasoning_and_a_wish_to_stop_loops_reach_the_topology(ask, actor, asked, given):
    ask(reasoning_effort=asked, stop_loops=True)
    assert actor.seen["sampling"] == {"reasoning_effort": given, "stop_loops": True}


def test_a_neutral_value_replaces_the_topologys_own(serving, tmp_path):
    @msr.stage
    def keys(prompt: str, sampling: dict, *, frequency_penalty: float = 0) -> str:
        return json.dumps(dict(sampling))

    (file := tmp_path / "own.toml").write_text(
        'schema_version = 1\nterminals.text = "keys:text"\nlanes.main.device = "cpu"\n'
        '[stages.keys]\nrunner = "keys"\nconfig.frequency_penalty = 1.0\n'
        'inputs = { prompt = "request:prompt", sampling = "request:sampling" }\n'
    )
    with serving({"own": msr.Engine.load(file, runners=msr.StageRegistry([keys]))}) as server:
        reply = server.chat("a", "own", frequency_penalty=0, presence_penalty=0)
    assert json.loads(reply.choices[0].message.content) == {"frequency_penalty": 0}


def test_reasoning_comes_apart_from_the_content_and_before_it(ask, actor):
    actor.script = [("reasoning", "Think"), ("reasoning", " hard."), ("text", "Yes.")]
    message = ask().choices[0].message
    assert (message.reasoning_content, message.content) == ("Think hard.", "Yes.")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in ask(stream=True)]
    assert "".join(delta["reasoning_content"] for delta in deltas[1:-2]) == "Think hard."
    assert deltas[-2:] == [{"content": "Yes."}, {}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("reason", "extra"), [("loop", {"stop_reason": "loop"}), ("length", {})])
def test_a_loop_ends_as_length_with_a_stop_reason_of_its_own(ask, actor, stream, reason, extra):
    actor.script = [("text", "on on on"), ("end", reason)]
    [choice] = (list(ask(stream=True))[-1] if stream else ask()).choices
    assert (choice.finish_reason, choice.model_extra) == ("length", extra)


@pytest.mark.parametrize("before", [[], [("end", "stop")]], ids=["in admit", "later"])
def test_a_prompt_that_does_not_fit_has_its_code_and_param(ask, actor, before):
    actor.script = [*before, ("refuse", "context_length_exceeded")]
    error = refusal(ask)
    assert (error.code, error.param) == ("context_length_exceeded", "messages")
    assert error.body["message"].startswith("the prompt is too long: ")
    with pytest.raises(openai.APIError) as caught:
        list(ask(stream=True))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_each_picture_stays_at_its_place_in_its_message(ask, actor, media):
    def conversation(first, second, third):
        return [
            {"role": "user", "content": [first]},
            {"role": "assistant", "content": "Teal."},
            {"role": "user", "content": [second, {"type": "text", "text": "or"}, third]},
            {"role": "assistant", "content": "Both."},
            *HELLO,
        ]

    pictures = [media.image_part(width, 1) for width in (2, 3, 4)]
    pictures[0]["image_url"]["detail"] = "low"
    ask(conversation(*pictures))
    assert actor.seen["messages"] == conversation(*[{"type": "image"}] * 3)
    assert [image.shape[1] for image in actor.seen["images"]] == [2, 3, 4]


def test_pictures_beside_a_recording_are_left_for_the_new_turn(ask, actor, media):
    last = [media.image_part(3, 1), media.audio_part(1)]
    ask([{"role": "user", "content": [media.image_part(2, 1)]}, {"role": "user", "content": last}])
    assert actor.seen["messages"] == [{"role": "user", "content": [{"type": "image"}]}]
    assert [image.shape[1] for image in actor.seen["images"]] == [2, 3]
    assert actor.seen["transcript"] == "1.0 seconds of sound"


def test_pictures_past_the_limits_are_refused(ask, actor, media, monkeypatch):
    def pictures(count):
        return [{"role": "user", "content": [media.image_part(5, 2)] * count}]

    ask(pictures(64))
    assert len(actor.seen["images"]) == 64
    assert "64 images, not 65" in refusal(ask, pictures(65)).message
    monkeypatch.setattr("msr_server._limits.PIXELS", 20)
    assert refusal(ask, pictures(4)).param == "messages[0].content[2].image_url"


def test_a_tools_result_can_hold_a_picture_and_a_reply_cannot(ask, actor, media):
    def conversation(first, second):
        return [
            {"role": "user", "content": [first]},
            {"role": "assistant", "content": None, "tool_calls": CALLS[1:]},
            RESULTS[1] | {"content": [{"type": "text", "text": "The map:"}, second]},
        ]

    ask(conversation(media.image_part(2, 1), media.image_part(5, 1)))
    assert actor.seen["messages"] == conversation(*[{"type": "image"}] * 2)
    assert [image.shape[1] for image in actor.seen["images"]] == [2, 5]
    drawn = {"role": "assistant", "content": [media.image_part(2, 1)]}
    assert refusal(ask, [drawn, *HELLO]).param == "messages[0].content[0].image_url"


@pytest.mark.parametrize("stream", [False, True])
def test_a_calls_extra_content_comes_out_and_goes_back_in(ask, completions, actor, stream):
    signed = [CALLS[0] | {"extra_content": {"maker": {"signature": "c2ln"}}}]
    actor.script = [("tool_calls", signed)]
    if stream:
        with completions.stream(model="agent", messages=HELLO, tools=TOOLS) as events:
            reply = events.get_final_completion()
    else:
        reply = ask(tools=TOOLS)
    ask([*HELLO, reply.choices[0].message.to_dict() | {"reasoning": "Which city?"}, RESULTS[0]])
    sent = {"role": "assistant", "content": None, "reasoning_content": "Which city?", "tool_calls": signed}
    assert actor.seen["messages"][1] == sent


def test_a_tools_strict_reaches_the_topology_as_it_was_given(ask, actor):
    tools = [tool("exact", strict=True), tool("loose", strict=False), tool("plain")]
    ask(tools=tools)
    assert actor.seen["tools"] == tools


def test_a_refusal_without_a_code_is_a_400(ask, actor):
    actor.script = [("refuse", None)]
    assert "it was told to" in refusal(ask).message
