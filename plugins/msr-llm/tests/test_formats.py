"""Each way to write calls and reasoning, learned from a small template of that form."""

import json
import random
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from msr_framework import testing
from msr_llm._chat.formats import GENERAL, write_calls
from msr_llm._chat.scalars import FORMATS, Trial, scalar, unquoted
from msr_llm.parts import Arguments, CallFormat, ThoughtMarks

scripts = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("scripts.py"))))
tool, HI = scripts.tool, scripts.HI

END = "<|end|>"
EACH = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
PAIRS = "{% for k, v in f.arguments.items() %}"
PLAIN = "{{ v if v is string else v | tojson }}"
COMMA = "{{ ',' if not loop.last }}"
MARKED = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}" + COMMA + "{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}" + COMMA + "{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
THOUGHT = "{% if m.reasoning_content %}OPEN{{ m.reasoning_content }}CLOSE{% endif %}{{ m.content }}"
THINK = THOUGHT.replace("OPEN", "<think>").replace("CLOSE", "</think>")
CHANNELS = (
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|stop|><|turn|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>"
    "commentary json<|message|>{{ f.arguments | tojson }}{% else %}<|channel|>final<|message|>{{ m.content }}"
    "{% endif %}"
)
#: How each template writes a reply, and a reply of its model with a thought, some words and two calls.
FORMS = {
    "parameters": (
        THINK + EACH + "<call>\n<function={{ f.name }}>\n" + PAIRS + "<parameter={{ k }}>\n" + PLAIN
        + "\n</parameter>\n{% endfor %}</function>\n</call>\n{% endfor %}",
        "<think>Hm.</think>So.<call>\n<function=note>\n<parameter=text>\n12\n</parameter>\n<parameter=urgent>\n"
        "True\n</parameter>\n</function>\n</call>\n<call>\n<function=ping>\n</function>\n</call>",
    ),
    "keys and values": (
        THINK + EACH + "<call>{{ f.name }}" + PAIRS + "<key>{{ k }}</key><value>" + PLAIN
        + "</value>{% endfor %}</call>{% endfor %}",
        "<think>Hm.</think>So.<call>note<key>text</key><value>12</value><key>urgent</key><value>true</value>"
        "</call><call>ping</call>",
    ),
    "flagged strings": (
        THINK + EACH + '<call><run name="{{ f.name }}">' + PAIRS
        + '<set name="{{ k }}" text="{{ (v is string) | tojson }}">' + PLAIN + "</set>{% endfor %}</call>"
        "{% endfor %}",
        '<think>Hm.</think>So.<call><run name="note"><set name="text" text="true">12</set>'
        '<set name="urgent" text="false">true</set></call><call><run name="ping"></call>',
    ),
    "marked strings": (
        THOUGHT.replace("OPEN", "<|part>thought\n").replace("CLOSE", "<part|>") + EACH
        + "<|call>call:{{ f.name }}{{ show(f.arguments) }}<call|>{% endfor %}",
        "<|part>thought\nHm.<part|>So.<|call>call:note{text:<|q|>12<|q|>,urgent:true}<call|>"
        "<|call>call:ping{}<call|>",
    ),
    "python": (
        THINK + "{% if m.tool_calls %}<|calls|>[" + EACH + "{{ f.name }}(" + PAIRS
        + "{{ k }}={{ v | tojson if v is string else v }}" + COMMA + "{% endfor %})" + COMMA
        + "{% endfor %}]<|done|>{% endif %}",
        "<think>Hm.</think>So.<|calls|>[note(text='12', urgent=True), ping()]<|done|>",
    ),
    "thought in parts": (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
        + EACH + "[CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}",
        '[THINK]Hm.[/THINK]So.[CALLS]note[ARGS]{"text": "12", "urgent": true}[CALLS]ping[ARGS]{}',
    ),
    "channels": (
        CHANNELS,
        "<|channel|>analysis<|message|>Hm.<|stop|><|turn|>assistant<|channel|>commentary<|message|>So.<|stop|>"
        '<|turn|>assistant to=functions.note<|channel|>commentary json<|message|>'
        '{"text": "12", "urgent": true}',
    ),
}  # fmt: skip
SPECIAL = [*re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z]+\]", str(FORMS)), END, "<|constrain|>"]
ADDED = ["<think>", "</think>", "<call>", "</call>", "<key>", "</key>", "<value>", "</value>"]
NOTE = {"properties": {"text": {"type": "string"}, "urgent": {"type": "boolean"}}, "required": ["text"]}
TOOLS = [tool("note", NOTE), tool("ping", None)]
CALLS = [("note", {"text": "12", "urgent": True}), ("ping", {})]


def chat(form, joined=(), asking="", **more):
    template = (
        MARKED + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}"
        "{% if m.role == 'assistant' %}" + (FORMS[form][0] if form in FORMS else form)
        + "<|end|>{% else %}: {{ m.content }}<|stop|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant" + asking + "{% endif %}"
    )  # fmt: skip
    return scripts.Chat(template, scripts.bytes_and(SPECIAL, ADDED, joined), [END], **more)


def calling(*calls, **more):
    made = [{"id": "a", "type": "function", "function": {"name": n, "arguments": it}} for n, it in calls]
    return {"role": "assistant", "content": "", "tool_calls": made, **more}


def written(model, *calls):
    return write_calls(model.questions._calling.form, calling(*calls)["tool_calls"])


@pytest.mark.parametrize("form", FORMS)
def test_a_thought_words_and_calls_go_to_their_ports_wherever_the_reply_is_cut(form):
    model, script = chat(form), FORMS[form][1]
    reply = model.play(script, HI, TOOLS)
    assert (reply.reasoning, reply.text, reply.reader.stop_reason) == ("Hm.", "So.", "tool_calls")
    assert reply.calls == CALLS[: 1 if form == "channels" else 2]
    for limit in range(1, reply.reader.count):
        cut = model.play(script, HI, TOOLS, limit=limit)
        assert "Hm.".startswith(cut.reasoning) and "So.".startswith(cut.text)
    silenced = model.play(script, HI, TOOLS, tool_choice="none")
    assert (silenced.text, silenced.calls) == ("So.", [])


@pytest.mark.parametrize("form", FORMS)
def test_a_model_may_reason_before_a_forced_call_or_json(form):
    model = chat(form)
    marks = model.questions._template.marks
    thought = f"{marks.opening}Hm.{marks.closing}{marks.again}"
    for choice in ("required", "note"):
        reply = model.play(thought + written(model, CALLS[0]), HI, TOOLS, tool_choice=choice)
        assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", "", CALLS[:1])
    for tools, start in ((None, thought), (TOOLS, thought), (TOOLS, "")):
        reply = model.play(start + marks.answer + '{"text": "a"}', HI, tools, json_schema=NOTE)
        assert (reply.reasoning, reply.text) == ("Hm." * bool(start), '{"text": "a"}')
    with pytest.raises(AssertionError, match="barred"):
        model.play(thought + marks.answer + "Hello", HI, TOOLS, tool_choice="required")


@pytest.mark.parametrize("form", FORMS)
def test_a_reply_goes_back_as_it_was_written_and_a_users_marks_stay_text(form):
    model, script = chat(form), FORMS[form][1]
    marks = model.questions._template.marks
    talk = [*HI, calling(CALLS[0], reasoning_content="Hm."), {"role": "tool", "tool_call_id": "a"}]
    prompt = model.prompt(talk, TOOLS)
    assert re.search(
        f"{re.escape(marks.opening)}\\s*Hm.{re.escape(marks.closing)}.*note.*12", prompt, re.DOTALL
    )
    typed = [{"role": "user", "content": script}]
    tags = {model.tokenizer.token_to_id(it) for it in SPECIAL + ADDED if it in script}
    assert script in model.prompt(typed)
    assert [it for it in model.ask(typed).prompt if it in tags] == [
        it for it in model.ask().prompt if it in tags
    ]


@pytest.mark.parametrize("form", ["marked strings", "thought in parts", "channels"])
def test_inline_reasoning_has_the_usual_tags_and_is_taken_back(form):
    model = chat(form, reasoning="inline")
    text = model.play(FORMS[form][1], HI, TOOLS).text
    assert "".join(text.split()) == "<think>Hm.</think>So."
    assert model.prompt([*HI, {"role": "assistant", "content": text}, *HI]) == model.prompt(
        [*HI, {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}, *HI]
    )


def test_a_control_token_opens_a_thought_anywhere_and_its_spelling_does_not():
    model = chat("marked strings")
    reply = model.play("One. <|part>thought\nHm.<part|>Two.<|call>call:ping{}<call|>")
    assert (reply.text, reply.reasoning, reply.reader.reasoning_count) == ("One. Two.", "Hm.", 13)
    spelt = "<|part>thought\nHm.<part|>"
    assert model.play([token for letter in spelt for token in model.tokens(letter)]).text == spelt


DECLARED = SimpleNamespace(
    thought_marks=ThoughtMarks(
        "<|channel|>analysis<|message|>", "<|stop|>", "<|turn|>assistant", "<|channel|>final<|message|>"
    ),
    call_format=CallFormat(
        " to=functions.",
        "<|channel|>commentary json<|message|>",
        None,
        "",
        other_openings=("<|channel|>commentary to=functions.",),
        other_betweens=(" <|constrain|>json<|message|>",),
    ),
)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_family_may_declare_ways_that_its_template_does_not_show(choice):
    script = "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}"
    reply = chat("channels", family=DECLARED).play(script, HI, TOOLS, tool_choice=choice)
    assert (reply.text, reply.calls) == ("", CALLS[1:])
    tuned = chat("parameters", family=DECLARED).play(FORMS["parameters"][1], HI, TOOLS)
    assert (tuned.reasoning, tuned.text, tuned.calls) == ("Hm.", "So.", CALLS)


def test_a_declared_format_serves_a_template_that_lists_tools_but_writes_no_calls():
    form = CallFormat(
        "<|calls|>[", "(", "), ", ")]<|done|>", Arguments(after_key="=", separator=", ", quote='"')
    )
    model = chat("{{ m.content }}", family=SimpleNamespace(thought_marks=None, call_format=form))
    assert model.play(FORMS["python"][1], HI, TOOLS).calls == CALLS
    talk = [
        *HI,
        calling(("note", {"text": "<|done|>", "urgent": True})),
        {"role": "tool", "tool_call_id": "a"},
    ]
    assert '<|calls|>[note(text="<|done|>", urgent=True)]<|done|>' in model.prompt(talk, TOOLS)
    assert model.ask(talk, TOOLS).prompt.count(model.tokenizer.token_to_id("<|done|>")) == 1


@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        ("<|channel|>final <|constrain|>json<|message|>So.", "", "So."),
        (
            "<|channel|>analysis code<|message|>Hm.<|stop|><|turn|>assistant<|channel|>final<|message|>So.",
            "Hm.",
            "So.",
        ),
        ("<|channel|>analysis to=python<|message|>print(1)", "", ""),
        (" to=browser.open<|channel|>analysis<|message|>{}", "", ""),
        ("So, with no channel.", "", "So, with no channel."),
        ("<|channel|>final " + "So. " * 30, "", "final " + "So. " * 30),
    ],
)
def test_a_heading_that_the_template_does_not_show_is_never_text(script, reasoning, text):
    reply = chat("channels").play(script)
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_an_effort_is_one_that_the_model_knows_and_none_leaves_no_room_to_reason():
    model = chat("channels")
    source = model.questions._template._source
    model = scripts.Chat("{{ reasoning_effort or 'medium' }}" + source, model.tokenizer, [END])
    for effort, level in {"none": "low", "minimal": "low", "medium": "medium", "xhigh": "high"}.items():
        assert model.prompt(reasoning_effort=effort).startswith(level + "<|turn|>")
    assert model.prompt(spoken=True).endswith("<|channel|>analysis<|message|><|stop|><|turn|>assistant")
    assert model.play("<|channel|>final<|message|>So.", spoken=True).text == "So."
    opened = chat("marked strings", asking="<|part>thought\n")
    assert opened.play("Hm.<part|>So.").reasoning == "Hm."
    assert opened.play("So.", spoken=True).text == "So."


def test_what_ends_a_thought_does_not_end_the_reply_though_a_file_says_so():
    model = chat("channels")
    hasty = scripts.Chat(model.questions._template._source, model.tokenizer, [END, "<|stop|>"])
    assert hasty.play(FORMS["channels"][1], HI, TOOLS).calls == CALLS[:1]


def test_a_template_whose_calls_cannot_be_followed_gets_the_general_format():
    twice = EACH + "<call>{{ f.name }}" + PAIRS + "<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</call>{% endfor %}"
    model = chat("{{ m.content }}" + twice)
    assert model.play(write_calls(GENERAL, calling(*CALLS)["tool_calls"]), HI, TOOLS).calls == CALLS
    unlisted = model.questions._template._source.replace(twice, FORMS["python"][0]).replace(
        "tools | tojson", "1"
    )
    assert scripts.Chat(unlisted, model.tokenizer, [END]).questions._calling is None


TEXTS = ["", "12", "-0.5", "true", "None", "null", " a ", "\n", "a\n\nb\n", '"', "'", "\\", "\\n", "<",
         "a < b", "</p>", "<parameter=x>", '{"a": 1}', "[1, 2]", "é漢🙂", "a, b=c)", "}", "\t"]  # fmt: skip


def random_value(rng, depth=0):
    """A schema, and a value that fits it."""
    kind = rng.choice(["string", "string", "enum", "limited", "integer", "number", "boolean", "maybe"]
                      + ["array", "object", "free"] * (depth < 2))  # fmt: skip
    text = "".join(rng.choices(TEXTS, k=rng.randint(1, 2)))
    if kind == "array":
        schema, value = random_value(rng, depth + 1)
        return {"type": "array", "items": schema}, [value] * rng.randint(0, 2)
    if kind == "object":
        return random_object(rng, depth + 1)
    return {
        "string": ({"type": "string"}, text),
        "enum": ({"enum": [text, "other", 3]}, text),
        "limited": ({"type": "string", "minLength": len(text), "maxLength": len(text) + 1}, text),
        "integer": ({"type": "integer", "maximum": 99}, rng.randint(-99, 99)),
        "number": ({"type": "number"}, rng.choice([0.25, -3, 1.5e20])),
        "boolean": ({"type": "boolean"}, rng.random() < 0.5),
        "maybe": ({"type": ["string", "null"]}, rng.choice([None, "12", "nul", "007"])),
        "free": ({}, rng.choice([{"a b": [1, None, text]}, [], 7, "007", "[1 2]"])),
    }[kind]


def random_object(rng, depth=0):
    members = {
        key: random_value(rng, depth) for key in rng.sample(["a", "ab", "a_b", "é", "x-y"], rng.randint(0, 4))
    }
    schema = {"type": "object", "properties": {key: it[0] for key, it in members.items()}}
    schema["required"] = [key for key in members if rng.random() < 0.6]
    value = {key: it[1] for key, it in members.items() if key in schema["required"] or rng.random() < 0.7}
    if rng.random() < 0.3:
        schema["additionalProperties"], value["more"] = random_value(rng, 2)
    return schema, dict(rng.sample(list(value.items()), len(value)))


def cut_at_random(rng, text):
    """Into pieces of a few characters, and the tags that are tokens."""
    pieces = []
    for index, part in enumerate(re.split(f"({'|'.join(map(re.escape, SPECIAL + ADDED))})", text)):
        while part:
            size = len(part) if index % 2 else rng.randint(1, 7)
            pieces.append(part[:size])
            part = part[size:]
    return pieces


@pytest.mark.parametrize("form", FORMS)
def test_any_arguments_survive_writing_and_reading_however_they_are_cut_into_tokens(form):
    rng, plain, cases = random.Random(form), chat(form), []
    for _ in range(60):
        schema, arguments = random_object(rng)
        calls = [("do", arguments)] * (1 if form == "channels" else rng.randint(1, 2))
        cases.append((schema, calls, cut_at_random(rng, written(plain, *calls))))
    model = chat(form, {piece for *_, pieces in cases for piece in pieces}.difference(SPECIAL + ADDED))
    as_bytes, number = model.tokenizer.pre_tokenizer.pre_tokenize_str, model.tokenizer.token_to_id
    for schema, calls, pieces in cases:
        tokens = [number(it if it in SPECIAL + ADDED else as_bytes(it)[0][0]) for it in pieces]
        tools = [tool("do", schema, strict=True), tool("do_more", NOTE)]
        reply = model.play(tokens, HI, tools, tool_choice=rng.choice(["auto", "required"]))
        assert (json.dumps(reply.calls), reply.text) == (json.dumps(calls), ""), pieces


@pytest.mark.parametrize("form", FORMS)
def test_a_forced_call_fits_its_schema_whatever_the_model_draws(form):
    short = {"type": "string", "maxLength": 4}
    inner = {
        "properties": {"a:b": short, "n": {"enum": [None, 1, "1"]}},
        "required": ["a:b"],
        "type": "object",
    }
    properties = {
        "code": {"type": "string", "pattern": "^[A-C]{2}-\\d$"},
        "day": {"type": "string", "format": "date"},
        "size": {"anyOf": [{"enum": ["auto", "1x"]}, {"type": "integer", "minimum": 1, "maximum": 20}]},
        "rows": {"type": "array", "items": inner, "maxItems": 2},
        "note": short | {"minLength": 2},
    }
    kinds = [
        {"properties": {"id": it, "kind": {"const": it["type"]}}, "required": ["id", "kind"]}
        for it in ({"type": "string", "pattern": "^[1-9]$"}, {"type": "integer", "minimum": 1, "maximum": 9})
    ]
    rng, model = (
        random.Random(form),
        chat(form, asking=FORMS[form][1].partition("So.")[0].partition("<|channel|>c")[0]),
    )
    for schema in [{"properties": properties, "required": ["code", "size", "note"]}, {"anyOf": kinds}] * 6:
        reply = model.draw(rng, HI, [tool("do", schema, strict=True)], tool_choice="do")
        jsonschema.validate(reply.calls[0][1], schema)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-02-29T23:59:01.5+01:00", "2024-02-29 23:59:01Z"),
        ("time", "07:30:00Z", "24:00:00Z"),
        ("date", "2000-02-29", "1900-02-29"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-b.example.org", "-a.org"),
        ("ipv4", "10.0.255.1", "10.0.256.1"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://example.org/a%20b?c=d#e", "example.org/a b"),
    ],
)
def test_a_string_with_no_quotes_is_held_to_its_format(name, good, bad):
    trial = Trial(unquoted(scalar("string", [("format", name)])))
    assert name in FORMATS and trial.takes_text(good) and not trial.takes_text(bad)


def test_later_prompts_part_just_after_a_branch():
    # As many do, it opens a thought in the prompt, and drops those that came before the last question.
    past = "{% if 'user' in messages[loop.index0:] | map(attribute='role') %}"
    past += "{% set m = dict(m, reasoning_content='') %}"
    model = chat(past + "{% endif %}" + FORMS["parameters"][0], asking="<think>")

    def say(role, words):
        return {"role": role, "content": words, "reasoning_content": "Hm." * (role == "assistant")}

    start = [say("system", "Be brief."), say("user", "One?"), say("assistant", "Yes."), say("user", "Two?")]
    called = [*start, calling(CALLS[0], reasoning_content="Hm."), {"role": "tool", "tool_call_id": "a"}]
    for talk, later in [
        (start, [*start, say("assistant", "No."), say("user", "Three?")]),
        (start, [*start[:3], say("user", "Four?")]),
        (start, [start[0], say("user", "Five?")]),
        (called, [*called, say("assistant", "No."), say("user", "Three?")]),
        (called, [*called, calling(CALLS[1]), called[-1]]),
    ]:
        question, tokens = model.ask(talk, TOOLS), model.ask(later, TOOLS).prompt
        shared = next(
            at for at, pair in enumerate(zip(question.prompt, tokens, strict=False)) if len(set(pair)) > 1
        )
        assert shared - 1 in question.branches()


def test_a_hybrids_next_turn_reads_only_what_is_new(backbone, family_checkpoint, tmp_path):
    folder = shutil.copytree(family_checkpoint("qwen3.5"), tmp_path / "model")
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns + "<|im_start|>assistant\n<think>\n")
    system = {"role": "system", "content": "Be brief. " * 12}
    first, other, said = ({"role": "user", "content": it * 20} for it in ("Why? ", "How? ", "So? "))
    with testing.Harness(backbone, config={"precision": "int8", "max_tokens": 3}, artifact=folder) as harness:

        def unread(*messages):
            usage = harness.run({"messages": list(messages)}).diagnostics
            return usage["prompt_tokens"] - usage["cached_tokens"]

        assert unread(system, first) > 240
        assert unread(system, first, {"role": "assistant", "content": "As"}, said) < len(said["content"]) + 40
        assert unread(system, other) < len(other["content"]) + 30
