"""SmolLM2-1.7B with several tools on `auto`. The questions and their answers are model-labelled."""

import json
import re

import pytest

import msr_framework as msr


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
TOOLS = [
    tool("get_weather", "Gives the current weather in a city.", city=TEXT),
    tool("stock_price", "Gives the price of a share, by its ticker symbol.", symbol=TEXT),
    tool("set_timer", "Starts a timer.", minutes={"type": "integer"}),
    tool(
        "convert_money",
        "Converts an amount between two currency codes.",
        amount=NUMBER,
        source=TEXT,
        target=TEXT,
    ),
    tool("track_parcel", "Says where a parcel is.", parcel_number=TEXT),
    tool(
        "switch_light",
        "Switches the light of a room.",
        room=TEXT,
        state={"type": "string", "enum": ["on", "off"]},
    ),
]
#: A question, its tool, the arguments, the tool's result, and what the final answer must hold.
CALLS = [
    ("What's the weather like in Oslo?", "get_weather", ["Oslo"], {"celsius": 13, "sky": "cloudy"}, "13"),
    ("Do I need an umbrella in Lima right now?", "get_weather", ["Lima"], {"sky": "heavy rain"}, "rain"),
    ("How warm is it in Cairo today?", "get_weather", ["Cairo"], {"celsius": 37}, "37"),
    ("weather tokyo", "get_weather", ["Tokyo"], "Snow, minus 2 degrees", "snow"),
    ("What is AAPL trading at?", "stock_price", ["AAPL"], {"dollars": 212.5}, "212.5"),
    ("Give me the share price for NVDA, please.", "stock_price", ["NVDA"], "141.07 USD", "141.07"),
    ("How much does one MSFT share cost?", "stock_price", ["MSFT"], {"price": 433}, "433"),
    ("Set a timer for 12 minutes.", "set_timer", [12], {"rings_at": "14:42"}, "14:42"),
    ("The eggs need seven minutes. Can you time them?", "set_timer", [7], "The timer is running.", "timer"),
    ("Start a timer for half an hour.", "set_timer", [30], {"error": "too many timers"}, "too many"),
    ("Convert 250 USD to EUR.", "convert_money", [250, "USD", "EUR"], {"amount": 231.4}, "231.4"),
    ("How many JPY do I get for 40 GBP?", "convert_money", [40, "GBP", "JPY"], "780", "780"),
    ("What is 19.99 CHF in CAD?", "convert_money", [19.99, "CHF", "CAD"], {"amount": 31.2}, "31.2"),
    ("Where is my parcel ZX4471?", "track_parcel", ["ZX4471"], {"place": "Leipzig"}, "Leipzig"),
    ("Has package 88231 arrived yet?", "track_parcel", ["88231"], "Delivered on Tuesday", "Tuesday"),
    ("I'm waiting for shipment AB-902. Any news?", "track_parcel", ["AB-902"], "Held at customs", "customs"),
    ("Turn on the kitchen light.", "switch_light", ["kitchen", "on"], "done", "on"),
    ("Lights off in the bedroom.", "switch_light", ["bedroom", "off"], {"state": "off"}, "off"),
    ("It's too dark in the garage.", "switch_light", ["garage", "on"], {"state": "on"}, "on"),
    (
        "Please switch the hall light off.",
        "switch_light",
        ["hall", "off"],
        "The bulb is broken.",
        "broken|not working",
    ),
]
PLAIN = [
    ("What is the capital of Spain?", "Madrid"),
    ("Who wrote Romeo and Juliet?", "Shakespeare"),
    ("How many legs does a spider have?", "eight|8"),
    ("Translate 'thank you' into French.", "merci"),
    ("Which planet is the largest?", "Jupiter"),
    ("What do bees make?", "honey"),
    ("What currency does Japan use?", "yen"),
    ("Why does ice float on water?", "dens"),
    ("Hello! How are you?", ""),
    ("Tell me a short joke.", ""),
]


@pytest.fixture(scope="module")
def ask():
    overrides = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct"}
    with msr.Engine.load("chat", overrides=overrides) as engine:
        yield lambda *messages: engine.generate(messages=messages, tools=TOOLS, sampling={"max_tokens": 80})


def grade_call(ask, question, name, arguments, result, needle):
    """Whether it chose the tool, filled the arguments and used the result."""
    user = {"role": "user", "content": question}
    first = ask(user)
    calls = first.tool_calls or []
    if [call["function"]["name"] for call in calls] != [name]:
        print("wrong tool:", question, first)
        return False, False, False
    filled = json.loads(calls[0]["function"]["arguments"]).values()
    is_filled = plain(filled) == plain(arguments)
    content = result if isinstance(result, str) else json.dumps(result)
    second = ask(
        user,
        {"role": "assistant", "content": first.text, "tool_calls": calls},
        {"role": "tool", "tool_call_id": calls[0]["id"], "content": content},
    )
    is_used = not second.tool_calls and bool(re.search(needle, second.text, re.I))
    if not (is_filled and is_used):
        print("wrong arguments or answer:", question, list(filled), second)
    return True, is_filled, is_used


def plain(values):
    return [value.lower() if isinstance(value, str) else value for value in values]


def grade_plain(ask, question, needle):
    reply = ask({"role": "user", "content": question})
    is_right = not reply.tool_calls and bool(reply.text.strip()) and bool(re.search(needle, reply.text, re.I))
    if not is_right or not needle:
        print("plain:", question, reply)
    return is_right


@pytest.mark.timeout(1800)
def test_it_calls_the_right_tool_uses_the_result_and_answers_plain_questions(ask):
    answered = sum(grade_plain(ask, *case) for case in PLAIN)
    grades = [grade_call(ask, *case) for case in CALLS]
    chosen, filled, used = map(sum, zip(*grades, strict=True))
    right = sum(map(all, grades)) + answered
    print(f"of {len(CALLS)}: {chosen} right tools, {filled} right arguments, {used} results used")
    print(f"of {len(PLAIN)}: {answered} answered with no call; in all {right} of 30")
    assert right >= 24
