"""The stock client against the real language model, whose smallest size must be made to call a tool."""

import base64
import io
import re
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from PIL import Image

import msr_server

pytestmark = pytest.mark.slow

SMALL = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
COLOUR = [{"role": "user", "content": "Name a colour."}]
WEATHER = [{"role": "user", "content": "What is the weather in Köln?"}]


class Weather(pydantic.BaseModel):
    """Gives the forecast for a city."""

    city: Literal["Köln", "São Paulo"]
    days: int = pydantic.Field(ge=1, le=7)


TOOLS = [openai.pydantic_function_tool(Weather)]


@pytest.fixture(scope="module")
def server(serving):
    engines = msr_server.load_engines(["chat"], SMALL)
    engines |= msr_server.load_engines(["vision-chat"], {"stages.vision.config.tiles_per_side": 1})
    with serving(engines) as handle:
        yield handle


@pytest.fixture
def say(server):
    def say(messages, model="chat", max_tokens=12, **body):
        create = server.client.chat.completions.create
        reply = create(model=model, messages=messages, max_tokens=max_tokens, extra_body=body)
        return reply.choices[0].message.content

    return say


def test_both_routes_parse_a_reply_into_its_schema(server):
    reply = server.client.chat.completions.parse(model="chat", messages=WEATHER, response_format=Weather)
    response = server.client.responses.parse(model="chat", input=WEATHER, text_format=Weather)
    assert isinstance(response.output_parsed, Weather)
    assert response.output_parsed == reply.choices[0].message.parsed


def test_a_streamed_call_and_its_result_go_round_in_chat(server, say):
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with server.client.chat.completions.stream(model="chat", messages=WEATHER, **forced) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Weather)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    assert say([*WEATHER, choice.message.to_dict(mode="json"), result], tools=TOOLS, tool_choice="none")


def test_a_streamed_call_and_its_result_go_round_in_responses(server):
    responses, choice = server.client.responses, {"type": "function", "name": "Weather"}
    with responses.stream(model="chat", input=WEATHER, tools=TOOLS, tool_choice=choice) as stream:
        [call] = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Weather)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    response = responses.create(model="chat", input=[*WEATHER, call, result], max_output_tokens=2)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 2)


def test_usage_counts_the_tokens_that_came_from_the_cache(server):
    create = server.client.chat.completions.create
    _, again = (create(model="chat", messages=COLOUR, max_tokens=1).usage for _ in range(2))
    assert again.prompt_tokens_details.cached_tokens == again.prompt_tokens - 1


def test_an_unusable_schema_is_400_with_the_reason(say):
    schema = {"name": "a", "schema": {"$ref": "#/$defs/missing"}}
    with pytest.raises(openai.BadRequestError, match="missing"):
        say(COLOUR, response_format={"type": "json_schema", "json_schema": schema})


def test_a_name_and_a_variable_that_the_template_lacks_change_nothing(say):
    named = [COLOUR[0] | {"name": "guest"}]
    assert say(named, chat_template_kwargs={"enable_thinking": False}) == say(COLOUR)


def test_the_last_message_is_continued(say):
    begun = [*COLOUR, {"role": "assistant", "content": "The capital of France is"}]
    assert say(begun, continue_final_message=True, add_generation_prompt=False).startswith(" Paris")


def test_a_penalty_is_applied(say):
    begun = [*COLOUR, {"role": "assistant", "content": "red " * 11 + "red"}]
    free, penalised = (say(begun, continue_final_message=True, frequency_penalty=n) for n in (0, 2))
    assert penalised.count("red") < free.count("red")


def test_a_prompt_that_does_not_fit_has_its_code_and_param(say):
    with pytest.raises(openai.BadRequestError) as caught:
        say([{"role": "user", "content": "one two " * 5000}])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_the_manuals_tool_example_runs(server, capsys):
    manual = (Path(__file__).parents[3] / "docs" / "serving.md").read_text()
    example = re.search(r"### Tools.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(example.replace("http://127.0.0.1:8000", server.url).replace("voice-chat", "chat"), {})
    assert "Paris" in capsys.readouterr().out


def question_about(colour):
    Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    picture = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return {"role": "user", "content": [picture, {"type": "text", "text": "What colour is this image?"}]}


def test_a_second_picture_is_seen_in_its_own_turn(say):
    first = say([question_about("red")], "vision-chat")
    # After its own long answer the model only repeats that, as it does in transformers.
    turns = [question_about("red"), {"role": "assistant", "content": "Red."}, question_about("blue")]
    assert "red" in first.lower()
    assert "blue" in say(turns, "vision-chat").lower()
