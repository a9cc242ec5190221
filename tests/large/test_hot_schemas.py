"""A 135M model at temperature 1.2, through `msr serve`'s application and the stock client."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import uvicorn
from pydantic import BaseModel, Field

import msr_server


class Stop(BaseModel):
    city: Literal["Zürich", "東京", "Lima"]
    nights: int = Field(ge=1, le=14)


class Trip(BaseModel):
    title: str = Field(max_length=30)
    stops: list[Stop] = Field(min_length=1, max_length=3)
    budget: int | None = Field(ge=0, le=9999)


@pytest.fixture(scope="module")
def client():
    overrides = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
    engines = msr_server.load_engines(["chat"], overrides)
    server = uvicorn.Server(uvicorn.Config(msr_server.create_app(engines), log_level="warning"))
    with engines["chat"], socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none")
        server.should_exit = True
        thread.join()


def samples(client, **options):
    """`parse` raises for a reply that is cut off or does not fit."""

    def sample(seed):
        messages = [{"role": "user", "content": "Plan a trip."}]
        return client.chat.completions.parse(
            model="chat", messages=messages, temperature=1.2, seed=seed, **options
        ).choices[0]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(sample, range(100)))


def test_100_replies_fit_their_schema(client):
    trips = [choice.message.parsed for choice in samples(client, response_format=Trip)]
    assert all(isinstance(trip, Trip) for trip in trips)
    assert len({trip.model_dump_json() for trip in trips}) > 90


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": {"type": "function", "function": {"name": "Trip"}}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ],
)
def test_100_forced_calls_fit_their_tools(client, options):
    tools = [openai.pydantic_function_tool(model) for model in (Trip, Stop)]
    for choice in samples(client, tools=tools, **options):
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        assert choice.message.tool_calls
        assert all(
            isinstance(call.function.parsed_arguments, Trip | Stop) for call in choice.message.tool_calls
        )
