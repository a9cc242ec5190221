"""SmolLM2-360M on the same prompts, free and under the grammar. The 30 questions are model-labelled."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import msr_framework as msr
from msr_llm._chat.general import as_plain_messages
from msr_llm._chat.tools import read_tools

TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
#: A question and its answer.
ANSWERS = [
    (
        "Give the capital of Italy as JSON, with the keys country and capital.",
        {"country": "Italy", "capital": "Rome"},
    ),
    ("Mia is 31 years old. Write her name and age as JSON.", {"name": "Mia", "age": 31}),
    (
        'Is "I loved this film" positive or negative? Answer in JSON with the key sentiment.',
        {"sentiment": "positive"},
    ),
    ("What is 12 plus 30? Answer in JSON with the key sum.", {"sum": 42}),
    ("Write the point x = 3, y = 8, z = 5 as a JSON object.", {"x": 3, "y": 8, "z": 5}),
    (
        "Dune is a book by Frank Herbert from 1965. Give its title, author and year as JSON.",
        {"title": "Dune", "author": "Frank Herbert", "year": 1965},
    ),
    (
        "Put the date 14 March 2021 into JSON with the numbers year, month and day.",
        {"year": 2021, "month": 3, "day": 14},
    ),
    ("A lamp costs 25 euros. Write JSON with the keys product and price.", {"product": "lamp", "price": 25}),
    (
        "Put red, green and blue into a JSON object, as a list under the key colors.",
        {"colors": ["red", "green", "blue"]},
    ),
    ("Give the symbol of oxygen as JSON, with the keys name and symbol.", {"name": "oxygen", "symbol": "O"}),
    (
        "Tom lives in Lyon, France. Write JSON with his name, and an address that has city and country.",
        {"name": "Tom", "address": {"city": "Lyon", "country": "France"}},
    ),
    (
        "The server is on port 8080 of the host alpha. Write JSON with port and host.",
        {"port": 8080, "host": "alpha"},
    ),
    ("Is the sun a star? Answer in JSON with the boolean key answer.", {"answer": True}),
    (
        "Translate cat into Spanish. Answer in JSON with the keys english and spanish.",
        {"english": "cat", "spanish": "gato"},
    ),
    ("A box has a width of 20 and a depth of 7. Write that as JSON.", {"width": 20, "depth": 7}),
    (
        "The user jo42 has a score of 900. Write JSON with username and score.",
        {"username": "jo42", "score": 900},
    ),
    (
        "A train goes from Bern to Basel. Write JSON with the keys from and to.",
        {"from": "Bern", "to": "Basel"},
    ),
    ("How many legs has a dog? Answer in JSON with the keys animal and legs.", {"animal": "dog", "legs": 4}),
]
DESCRIPTIONS = {
    "move": "Moves the cursor to a row and a column.",
    "convert": "Converts an amount from a source currency code to a target one.",
    "alarm": "Sets an alarm.",
    "book_table": "Books a table in a restaurant.",
}
#: A question, its tool and the arguments.
CALLS = [
    ("Move the cursor to row 12 and column 40.", "move", {"row": 12, "column": 40}),
    ("Move the cursor to column 3, row 9.", "move", {"column": 3, "row": 9}),
    ("Move to row 100, column 1.", "move", {"row": 100, "column": 1}),
    ("Convert 250 USD to EUR.", "convert", {"amount": 250, "source": "USD", "target": "EUR"}),
    ("Convert 40 GBP into JPY.", "convert", {"amount": 40, "source": "GBP", "target": "JPY"}),
    ("Please convert 7 CHF to CAD.", "convert", {"amount": 7, "source": "CHF", "target": "CAD"}),
    ("Set an alarm for 7:30.", "alarm", {"hour": 7, "minute": 30}),
    ("Set an alarm at hour 22, minute 15.", "alarm", {"hour": 22, "minute": 15}),
    ("I need an alarm at 6:45.", "alarm", {"hour": 6, "minute": 45}),
    ("Book a table at Roma for 4 guests.", "book_table", {"restaurant": "Roma", "guests": 4}),
    ("Book a table for 2 guests at Sakura.", "book_table", {"guests": 2, "restaurant": "Sakura"}),
    ("Reserve a table at Olive for 9 guests.", "book_table", {"restaurant": "Olive", "guests": 9}),
]


def schema_of(value, required=True):
    """Its keys are in the alphabet's order, as many programs write them, and not in the question's."""
    schema = {"type": TYPES[type(value)]}
    if isinstance(value, dict):
        schema["properties"] = {key: schema_of(value[key], required) for key in sorted(value)}
        schema["required"] = sorted(value) if required else []
    return schema


def first_json(text):
    """Generous to a free reply: words and a fence around its JSON are no fault."""
    for start in re.finditer(r"\{", text):
        try:
            return json.JSONDecoder().raw_decode(text, start.start())[0]
        except ValueError:
            continue
    return None


def same(got, wanted):
    """Case does not count, nor do quotes around a number."""
    got, wanted = (json.dumps(it, sort_keys=True).lower().replace('"', "") for it in (got, wanted))
    return got == wanted


@pytest.fixture(scope="module")
def ask():
    overrides = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-360M-Instruct"}
    with msr.Engine.load("chat", overrides=overrides) as engine:
        yield lambda sampling=(), **inputs: engine.generate(
            sampling={"temperature": 0, "max_tokens": 80, **dict(sampling)}, **inputs
        )


def answers(ask, question, wanted):
    """Free, as any object, and under its schema with optional keys and with required ones."""
    schemas = [None, {"type": "object"}, schema_of(wanted, required=False), schema_of(wanted)]
    texts = [ask({"json_schema": schema}, prompt=question).text for schema in schemas]
    return [(same(first_json(text), wanted), text) for text in texts]


def calls(ask, question, name, arguments):
    """Free, and with a tool_choice of auto, required and the name."""
    wanted, messages = {"name": name, "arguments": arguments}, [{"role": "user", "content": question}]
    function = {"name": name, "description": DESCRIPTIONS[name]}
    tools = [{"type": "function", "function": function | {"parameters": schema_of(arguments, False)}}]
    text = ask(messages=as_plain_messages(messages, read_tools(tools))).text
    grades = [(same(first_json(text), wanted), text)]
    for choice in ("auto", "required", name):
        made = [
            it["function"]
            for it in ask({"tool_choice": choice}, messages=messages, tools=tools).tool_calls or ()
        ]
        grades.append(
            (same([it | {"arguments": json.loads(it["arguments"])} for it in made], [wanted]), made)
        )
    return grades


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("grade", "cases"), [(answers, ANSWERS), (calls, CALLS)], ids=["answers", "calls"])
def test_the_grammar_makes_no_right_answer_wrong(ask, grade, cases):
    with ThreadPoolExecutor(8) as pool:
        grades = list(pool.map(lambda case: grade(ask, *case), cases))
    counts = [sum(is_right for is_right, _ in column) for column in zip(*grades, strict=True)]
    print(f"right of {len(cases)}: {counts}. {grade.__doc__}")
    assert counts[0] >= len(cases) / 3
    assert [
        (free, held) for (was_right, free), *rest in grades for right, held in rest if was_right > right
    ] == []
