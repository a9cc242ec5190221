"""Each client, on its defaults, runs the tool that the model chooses and gets an answer from its result."""

import asyncio
import json
from typing import Literal

import agents
import litellm
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

QUESTION = "What is the temperature in Lisbon right now?"
FACT = "Maria is 34 years old and lives in Portugal. Give her name, age and country."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_temperature",
            "description": "Gives the current temperature in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        },
    }
]
# LiteLLM hides these itself, but pytest resets the filters.
pytestmark = pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Person(pydantic.BaseModel):
    """A person's details."""

    name: str
    age: int
    country: Literal["España", "Portugal"]


MARIA = Person(name="Maria", age=34, country="Portugal")


@pytest.fixture(scope="module")
def url(serve):
    # Smaller models do not choose a tool unless they are made to.
    return serve("chat", "--set", "stages.llm.artifact=hf:HuggingFaceTB/SmolLM2-1.7B-Instruct")


@pytest.fixture
def asked():
    return []


@pytest.fixture
def get_temperature(asked):
    def get_temperature(city: str) -> str:
        """Gives the current temperature in a city."""
        asked.append(city)
        return "23 degrees Celsius"

    return get_temperature


def check_round(asked, answer):
    assert len(asked) == 1
    assert "Lisbon" in asked[0]
    assert "23" in answer


@streamed_or_not
def test_litellm_finishes_a_tool_round(url, get_temperature, asked, stream):
    messages = [{"role": "user", "content": QUESTION}]

    def complete():
        reply = litellm.completion(
            "openai/chat", messages, api_base=url, api_key="unused", tools=TOOLS, stream=stream
        )
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0]

    choice = complete()
    assert choice.finish_reason == "tool_calls"
    messages.append(choice.message)
    for call in choice.message.tool_calls:
        result = get_temperature(**json.loads(call.function.arguments))
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result}
        )
    check_round(asked, complete().message.content)


def test_litellm_knows_a_prompt_that_does_not_fit(url):
    messages = [{"role": "user", "content": "one two " * 5000}]
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/chat", messages, api_base=url, api_key="unused")


@streamed_or_not
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain_finishes_a_tool_round(url, get_temperature, asked, options, stream):
    function = tool(get_temperature)
    model = ChatOpenAI(model="chat", base_url=url, api_key="unused", streaming=stream, **options)
    model = model.bind_tools([function])
    messages = [HumanMessage(QUESTION)]
    reply = model.invoke(messages)
    messages += [reply, *map(function.invoke, reply.tool_calls)]
    check_round(asked, model.invoke(messages).text)


@pytest.mark.parametrize("options", [{}, {"method": "function_calling"}], ids=["default", "function_calling"])
def test_langchain_gets_structured_output(url, options):
    model = ChatOpenAI(model="chat", base_url=url, api_key="unused")
    assert model.with_structured_output(Person, **options).invoke(FACT) == MARIA


def run_agent(url, question, *, responses=True, stream=False, **options):
    async def run():
        agent = agents.Agent(
            "Assistant", instructions="You are a helpful assistant.", model="chat", **options
        )
        async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=None if responses else False)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, question, run_config=config)
            result = agents.Runner.run_streamed(agent, question, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    return asyncio.run(run())


@streamed_or_not
@pytest.mark.parametrize("responses", [True, False], ids=["responses", "chat"])
def test_the_agents_sdk_finishes_a_tool_round(url, get_temperature, asked, responses, stream):
    tools = [agents.function_tool(get_temperature)]
    result = run_agent(url, QUESTION, responses=responses, stream=stream, tools=tools)
    check_round(asked, result.final_output)
    assert (result.last_response_id or "").startswith("resp_") == responses


def test_the_agents_sdk_gets_its_output_type(url):
    assert run_agent(url, FACT, output_type=Person).final_output == MARIA
