"""/v1/responses, on a stage that plays a script."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

ROUTE = "/v1/responses"
HELLO = [{"role": "user", "content": "hello"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Weather(pydantic.BaseModel):
    city: str


WEATHER = {"name": "Weather", "parameters": Weather.model_json_schema(), "strict": True}
TOOLS = [{"type": "function", **WEATHER}, {"type": "function", "name": "clock", "description": None}]
CALLS = [
    {"id": "call_1", "type": "function", "function": {"name": "Weather", "arguments": '{"city": "Köln"}'}},
    {"id": "call_2", "type": "function", "function": {"name": "clock", "arguments": "{}"}},
]
CALLING = [("reasoning", "Hm."), ("text", "Let me look."), ("tool_calls", CALLS), ("end", "tool_calls")]


@pytest.fixture
def responses(agent_server, actor):
    return agent_server.client.responses


@pytest.fixture
def fetch(agent_server, actor):
    return lambda **body: agent_server.fetch(ROUTE, {"model": "agent", "input": "hello"} | body)


@pytest.fixture
def events(fetch):
    """A stream's events as they were sent, each checked against the client's types."""

    def read(**body):
        blocks = [block.split("\n") for block in fetch(stream=True, **body).body.decode().split("\n\n")[:-1]]
        found = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
        assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in found]
        numbers = [EVENT.validate_python(event, strict=True).sequence_number for event in found]
        assert numbers == list(range(len(found)))
        return found

    return read


def without_ids(value):
    if isinstance(value, dict):
        return {
            key: without_ids(v) for key, v in value.items() if key not in ("id", "created_at", "completed_at")
        }
    return [without_ids(item) for item in value] if isinstance(value, list) else value


def test_a_response_has_its_text_usage_and_settings(responses, actor):
    settings = {
        "instructions": "Be brief.",
        "temperature": 0.5,
        "max_output_tokens": 9,
        "metadata": {"a": "b"},
    }
    response = responses.create(model="agent", input="hello", store=True, **settings)
    assert (response.output_text, response.status, response.store) == ("Hello.", "completed", False)
    assert (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens) == (
        7,
        3,
        10,
    )
    assert settings.items() <= response.to_dict().items()
    assert actor.seen == {
        "messages": [{"role": "system", "content": "Be brief."}, *HELLO],
        "sampling": {"temperature": 0.5, "max_tokens": 9},
    }


def test_a_topology_with_only_a_prompt_is_served(responses):
    assert responses.create(model="plain", input="naïve 你好").output_text == "naïve 你好"


def test_a_stream_opens_fills_and_closes_each_item_in_turn(events, actor):
    actor.script = CALLING
    found = events(tools=TOOLS)

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def written(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    called = item("function_call_arguments.delta", "function_call_arguments.done")
    items = [written("reasoning_text"), written("output_text"), called, called]
    expected = [(index, f"response.{name}") for index, names in enumerate(items) for name in names]
    assert [(event["output_index"], event["type"]) for event in found[2:-1]] == expected
    assert [found[n]["type"].removeprefix("response.") for n in (0, 1, -1)] == [
        "created",
        "in_progress",
        "completed",
    ]
    output = found[-1]["response"]["output"]
    assert output == [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert all(
        event["item_id"] == output[event["output_index"]]["id"] for event in found if "item_id" in event
    )


@pytest.mark.parametrize(
    "script",
    [CALLING, CALLING[2:], [], [("reasoning", "Hm"), ("end", "length")], [("text", "on"), ("end", "loop")]],
)
def test_a_whole_response_is_the_one_that_ends_its_stream(fetch, events, actor, script):
    actor.script = script
    whole = fetch(tools=TOOLS).body
    assert Response.model_validate_json(whole, strict=True).output
    assert without_ids(json.loads(whole)) == without_ids(events(tools=TOOLS)[-1]["response"])


def test_text_keeps_leaving_and_a_client_that_leaves_cancels(agent_server, responses, eventually):
    with responses.create(model="omni", input="forever", stream=True) as stream:
        assert [next(stream).type for _ in range(7)][4:] == ["response.output_text.delta"] * 3
    eventually(agent_server.idle)


def test_the_clients_stream_helper_assembles_a_reply_that_can_be_sent_back(responses, actor):
    actor.script = CALLING
    tools = [openai.pydantic_function_tool(Weather), TOOLS[1]]
    with responses.stream(model="agent", input="hello", tools=tools) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert text == response.output_text == "Let me look."
    assert (response.output[0].content[0].text, response.output[2].parsed_arguments.city) == ("Hm.", "Köln")
    results = [
        {"type": "function_call_output", "call_id": "call_1", "output": "rain"},
        {
            "type": "function_call_output",
            "call_id": "call_2",
            "output": [{"type": "input_text", "text": "noon"}],
        },
    ]
    for items in (response.output, [item.model_dump(mode="json") for item in response.output]):
        responses.create(model="agent", input=[*HELLO, *items, *results], tools=TOOLS)
        assert actor.seen["messages"][1:] == [
            {"role": "assistant", "content": "Let me look.", "reasoning_content": "Hm.", "tool_calls": CALLS},
            {"role": "tool", "content": "rain", "tool_call_id": "call_1"},
            {"role": "tool", "content": "noon", "tool_call_id": "call_2"},
        ]


def test_calls_with_no_text_before_them_are_one_turn(responses, actor):
    actor.script = CALLING[2:]
    output = responses.create(model="agent", input="hello", tools=TOOLS).output
    assert [item.type for item in output] == ["function_call"] * 2
    responses.create(model="agent", input=[*HELLO, *output])
    assert actor.seen["messages"][1:] == [{"role": "assistant", "content": None, "tool_calls": CALLS}]


@pytest.mark.parametrize(
    ("choice", "count", "passed"),
    [
        ("required", 2, "required"),
        ({"type": "function", "name": "clock"}, 2, {"type": "function", "function": {"name": "clock"}}),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "Weather"}]},
            1,
            "required",
        ),
    ],
)
def test_tools_and_their_choice_reach_the_topology_as_in_chat(responses, actor, choice, count, passed):
    options = {"tool_choice": choice, "parallel_tool_calls": False}
    response = responses.create(model="agent", input="hello", tools=TOOLS, **options)
    assert options.items() <= response.to_dict().items()
    assert (
        actor.seen["tools"]
        == [{"type": "function", "function": f} for f in (WEATHER, {"name": "clock"})][:count]
    )
    assert actor.seen["sampling"] == {"tool_choice": passed, "parallel_tool_calls": False}


def test_the_clients_parse_helper_gets_its_model(responses, actor):
    actor.script = [("text", '{"city": "Köln"}')]
    response = responses.parse(model="agent", input="hello", text_format=Weather)
    assert response.output_parsed == Weather(city="Köln")
    assert actor.seen["sampling"] == {"json_schema": response.text.format.schema_}
    assert response.text.format.schema_["required"] == ["city"]
    responses.create(
        model="agent", input=[*HELLO, *response.output], text={"format": {"type": "json_object"}}
    )
    assert actor.seen["sampling"] == {"json_schema": {"type": "object"}}


def test_pictures_stay_in_their_messages(responses, actor, media):
    def picture(width):
        return {
            "type": "input_image",
            "image_url": media.image_part(width, 1)["image_url"]["url"],
            "detail": "high",
        }

    first = {"role": "user", "content": [{"type": "input_text", "text": "look"}, picture(2)]}
    responses.create(model="agent", input=[first, {"role": "user", "content": [picture(3)]}])
    contents = [message["content"] for message in actor.seen["messages"]]
    assert contents == [[{"type": "text", "text": "look"}, {"type": "image"}], [{"type": "image"}]]
    assert [image.shape[1] for image in actor.seen["images"]] == [2, 3]


@pytest.mark.parametrize(("reason", "own"), [("length", None), ("loop", "loop")])
def test_a_reply_that_was_cut_off_is_incomplete(events, actor, reason, own):
    actor.script = [("text", "on on"), ("end", reason)]
    last = events(max_output_tokens=2)[-1]
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert (response["incomplete_details"], response.get("stop_reason")) == (
        {"reason": "max_output_tokens"},
        own,
    )
    assert response["output"][0]["status"] == "incomplete"


def test_hints_leave_the_request_as_it_is(responses, actor):
    hints = {
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "truncation": "auto",
    }
    hints |= {"text": {"verbosity": "low"}, "user": "u", "prompt_cache_key": "k", "background": False}
    responses.create(model="agent", input="hello", previous_response_id=None, **hints)
    assert actor.seen == {"messages": HELLO}


def part(**values):
    return [{"role": "user", "content": [values]}]


@pytest.mark.parametrize(
    ("change", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "pmpt_1"}, "input": None}, "prompt", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "no log probabilities"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "no message"),
        ({"input": ["hello"]}, "input[0]", "an object whose type is message"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": part(type="input_file")}, "input[0].content[0]", "input_text"),
        ({"input": part(type="input_image", file_id="f")}, "input[0].content[0].image_url", "required"),
        ({"input": part(type="input_image", image_url="a.png")}, "input[0].content[0].image_url", "data URL"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "type is function"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "xml"}}}, "text.format", "json_schema"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than"),
        ({"model": "plain", "instructions": "Be brief."}, "input", "one message"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused_by_name(fetch, change, param, cause, stream):
    answer = fetch(stream=stream, **change)
    error = json.loads(answer.body)["error"]
    assert (answer.status, error["param"]) == (400, param)
    assert cause in error["message"]


def test_a_prompt_that_does_not_fit_has_its_code_and_param(responses, actor):
    actor.script = [("refuse", "context_length_exceeded")]
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(model="agent", input="hello", stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("step", "code"), [(("fail", "it was told to"), "server_error"), (("refuse", "late"), "invalid_prompt")]
)
def test_a_stream_that_fails_ends_with_an_error_and_a_failed_response(responses, events, actor, step, code):
    actor.script = [("text", "one"), step]
    *_, error, last = events()
    assert (error["type"], last["type"], last["response"]["error"]["code"]) == (
        "error",
        "response.failed",
        code,
    )
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="it was told to"):
            list(responses.create(model="agent", input="hello", stream=stream))


def test_details_give_the_route(responses):
    response = responses.create(model="agent", input="hello", extra_body={"msr_details": True})
    assert response.msr["route"]["stages"] == ["actor"]


def test_the_effort_of_reasoning_and_a_tools_strict_reach_the_topology(responses, actor):
    responses.create(model="agent", input="hello", reasoning={"effort": "minimal"}, tools=TOOLS[:1])
    assert actor.seen["sampling"] == {"reasoning_effort": "minimal"}
    assert actor.seen["tools"] == [{"type": "function", "function": WEATHER}]


def test_each_round_of_a_tool_loop_keeps_its_reasoning_its_extra_content_and_its_picture(
    responses, actor, media
):
    items, sent = [*HELLO], [*HELLO]
    picture = {"type": "input_image", "image_url": media.image_part(6, 1)["image_url"]["url"]}
    for call in CALLS:
        signed = [call | {"extra_content": {"signature": call["id"]}}]
        actor.script = [("reasoning", thought := f"I need {call['id']}."), ("tool_calls", signed)]
        items += responses.create(model="agent", input=items, tools=TOOLS).output
        items.append({"type": "function_call_output", "call_id": call["id"], "output": [picture]})
        sent.append(
            {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": signed}
        )
        sent.append({"role": "tool", "content": [{"type": "image"}], "tool_call_id": call["id"]})
    responses.create(model="agent", input=items, tools=TOOLS)
    assert (actor.seen["messages"], len(actor.seen["images"])) == (sent, 2)
