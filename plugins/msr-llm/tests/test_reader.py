"""What becomes of a reply's tokens. The model is scripted: it writes a given text where it is allowed to."""

import json
import random
import shutil

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

import msr_framework as msr
from msr_framework import testing
from msr_llm._chat.loops import LoopGuard
from msr_llm._chat.repeats import KeyGuard, Quotes
from msr_llm._engine.portable.backend import PortableBackend

END = "<|im_end|>"
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n"
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}" + TURN + "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if thinks %}<think>\n{% endif %}{% endif %}"
    "{# </think> #}"
)
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
EACH = "{% for c in m.tool_calls or [] %}"
#: Each family's way to write calls: in a template, and as the model does.
FAMILIES = {
    "general": (
        "",
        '<tool_call>[{"name": "add", "arguments": {"n": 1}}, {"name": "ping", "arguments": {}}]</tool_call>',
    ),
    "hermes": (
        EACH + '{{ "\\n" if not loop.first }}<tool_call>\n{"name": "' + NAME + '", "arguments": ' + ARGUMENTS
        + "}\n</tool_call>{% endfor %}",
        '<tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    ),
    "llama": (
        EACH + "{{ raise_exception('one call') if not loop.first }}"
        '{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}{% endfor %}",
        '{"name": "add", "parameters": {"n": 1}}',
    ),
    "mistral": (
        EACH + "{{ raise_exception('bad id') if c.id | length != 9 }}"
        "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}"
        '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + ', "id": "{{ c.id }}"}'
        '{{ "]" if loop.last }}{% endfor %}',
        '[TOOL_CALLS] [{"name": "add", "arguments": {"n": 1}}, {"name": "ping", "arguments": {}}]',
    ),
    "later mistral": (
        EACH + "[TOOL_CALLS]" + NAME + "[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS + "{% endfor %}",
        '[TOOL_CALLS]add[ARGS]{"n": 1}[TOOL_CALLS]ping[ARGS]{}',
    ),
}  # fmt: skip
ADD = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["n"],
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": ADD}},
    {"type": "function", "function": {"name": "ping"}},
]
CALLS = [("add", {"n": 1}), ("ping", {})]


class Scripted:
    """A stage whose model writes the script, and the first allowed token wherever the script's is not."""

    def __init__(self, harness, tokenizer):
        self.harness, self.tokenizer = harness, tokenizer

    def step(self, feeds):
        tokens = []
        for feed in feeds:
            if len(feed.tokens) > 1 or not self.started:
                self.prompt[feed.start :] = feed.tokens
            if feed.sample:
                self.started = True
                token = self.script.pop(0) if self.script else self.tokenizer.token_to_id(END)
                if feed.allowed is not None:
                    bits = np.unpackbits(feed.allowed.view(np.uint8), bitorder="little")
                    token = token if bits[token] else int(bits.argmax())
                tokens.append(token)
        return tokens

    def run(self, script, sampling=None, **inputs):
        self.script = self.tokenizer.encode(script, add_special_tokens=False).ids
        self.started = False
        inputs = inputs if "messages" in inputs else {"prompt": "Hi"} | inputs
        out = self.harness.run(inputs | {"sampling": sampling or {}})
        self.read = self.tokenizer.decode(self.prompt, skip_special_tokens=False)
        self.reason = out.diagnostics["stop_reason"]
        functions = [call["function"] for call in out.values["tool_calls"] or ()]
        self.calls = [(it["name"], json.loads(it["arguments"])) for it in functions]
        self.reasoning, self.out = out.values["reasoning"], out
        return out.values["text"]


@pytest.fixture(scope="module")
def wide(make_checkpoint):
    return make_checkpoint(vocab_size=272, max_position_embeddings=4096)


@pytest.fixture
def load(backbone, wide, tmp_path, monkeypatch):
    harnesses = []

    def load(family="general", **config):
        folder = shutil.copytree(wide, tmp_path / str(len(harnesses)))
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
        plain = ["<think>", "</think>", "two words", *["<tool_call>", "</tool_call>"] * (family == "hermes")]
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CALLS", FAMILIES[family][0]))
        harnesses.append(testing.Harness(backbone, config={"precision": "fp32"} | config, artifact=folder))
        model = Scripted(harnesses[-1], tokenizer)
        model.prompt = []
        monkeypatch.setattr(PortableBackend, "step", lambda _, feeds: model.step(feeds))
        return model

    yield load
    for harness in harnesses:
        harness.close()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_read_in_each_familys_format_and_are_never_text(load, family, choice):
    model = load(family)
    assert model.run(FAMILIES[family][1], {"tool_choice": choice}, tools=TOOLS) == ""
    assert (model.calls, model.reason) == (CALLS[:1] if family == "llama" else CALLS, "tool_calls")
    assert '"Adds."' in model.read


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_and_its_result_go_back_in_the_same_format(load, family):
    model = load(family)
    call = {
        "id": "call_from_elsewhere",
        "type": "function",
        "function": {"name": "add", "arguments": '{"n":1}'},
    }
    messages = [
        {"role": "user", "content": "Add one.", "name": "guest"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "It is 2" + END},
    ]
    assert model.run("Two.", messages=messages, tools=TOOLS) == "Two."
    assert '{"n": 1}' in model.read and "It is 2" in model.read and model.reason == "stop"
    assert model.prompt.count(model.tokenizer.token_to_id(END)) == model.read.count(END) - 1
    assert model.run("Two.", {"tool_choice": "none"}, messages=messages, tools=TOOLS) == "Two."
    assert '{"n": 1}' in model.read and "It is 2" in model.read
    assert family != "general" or "<tool_" not in model.read


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_the_model_spoils_still_fits(load, family):
    model = load(family)
    script = FAMILIES[family][1].replace('"n": 1', "it's 100")
    assert model.run(script, {"parallel_tool_calls": False, "stop": ["n"]}, tools=TOOLS) == ""
    assert [(name, list(arguments)) for name, arguments in model.calls] == [("add", ["n"])]


def test_text_may_come_before_a_call_or_merely_look_like_one(load):
    model = load()
    assert model.run("Let me see. " + FAMILIES["general"][1], tools=TOOLS) == "Let me see. "
    assert model.calls == CALLS
    assert model.run("a <tool> and <too", tools=TOOLS) == "a <tool> and <too"
    assert model.run("<tool_response>7", {"parallel_tool_calls": False}, tools=TOOLS) == "" and model.calls
    assert model.run(FAMILIES["general"][1]) == FAMILIES["general"][1]


def test_tool_choice_none_hides_the_tools_and_a_name_picks_one(load):
    model = load()
    assert model.run("No. " + FAMILIES["general"][1], {"tool_choice": "none"}, tools=TOOLS) == "No. "
    assert not model.calls and "Adds." not in model.read
    for choice in ("ping", {"type": "function", "function": {"name": "ping"}}):
        model.run("Hello", {"tool_choice": choice}, tools=TOOLS)
        assert model.calls == [("ping", {})]


def test_a_call_that_is_cut_off_says_length_and_gives_nothing(load):
    model = load()
    assert model.run(FAMILIES["general"][1], {"max_tokens": 30}, tools=TOOLS) == ""
    assert (model.calls, model.reason) == ([], "length")


@pytest.mark.parametrize("family", FAMILIES)
def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(load, family):
    model = load(family)
    sampling = {"json_schema": {"type": "object", "properties": {"name": {"type": "string"}}}}
    assert model.run('{"name": "Ada"}', sampling, tools=TOOLS) == '{"name": "Ada"}'
    assert model.run("{}", sampling, tools=TOOLS) == "{}"
    assert model.run(FAMILIES[family][1], sampling, tools=TOOLS) == ""
    assert model.calls[0] == CALLS[0]


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


NUMBER = {"type": "integer"}
POINT = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER, "z": NUMBER}, "required": ["y"]}
PATH = {
    "allOf": [{"properties": {"from": {"$ref": "#/$defs/point"}}}, {"properties": {"via": {"items": POINT}}}],
    "$defs": {"point": POINT},
}


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_white_space_and_the_order_of_keys_are_the_models_own(load, layout):
    path = {"via": [{"z": 1, "y": 2}, {"y": 3, "x": 4}], "from": {"z": 5, "y": 6, "x": 7}}
    model, text = load(), json.dumps(path, **layout)
    assert model.run(text, {"json_schema": PATH, "stop": "\n"}) == text
    tools = [{"type": "function", "function": {"name": "walk", "parameters": PATH}}]
    calls = json.dumps([{"name": "walk", "arguments": path}] * 2, **layout)
    assert model.run(f"<tool_call>\n{calls}\n</tool_call>", tools=tools) == ""
    assert model.calls == [("walk", path)] * 2


@pytest.mark.parametrize("reference", ["#spot", "#/definitions/a~1b%20c", "point.json", "urn:path#spot"])
def test_a_reference_may_be_a_pointer_an_anchor_or_an_id(load, reference):
    point = POINT | ({"$id": reference} if reference == "point.json" else {"$anchor": "spot"})
    schema = {"$id": "urn:path", "$ref": reference, "definitions": {"a/b c": point}}
    assert load().run('{"y": 1}', {"json_schema": schema}) == '{"y": 1}'


def test_any_order_holds_for_64_keys_and_within_each_64_of_more(load):
    model, keys = load(), [f"k{n}" for n in range(100)]
    for count, order in ((64, keys[63::-1]), (100, keys[63::-1] + keys[:63:-1])):
        schema = {"properties": dict.fromkeys(keys[:count], NUMBER), "required": keys[:count]}
        text = json.dumps(dict.fromkeys(order, 1))
        assert model.run(text, {"json_schema": schema}) == text


@pytest.mark.parametrize(
    ("schema", "start", "barred"),
    [
        (POINT, '{"x": 1, "z": 2', "}"),
        (POINT, '{"y": 1, "', "y"),
        (POINT, '{"y": 1, "x": 1, "z": 1', ","),
        (POINT | {"additionalProperties": True}, '{"y": 1, "y', '"'),
        ({"type": "object"}, '{"a": {"a": "a", "b": ["a", "a"]}, "b": "}", "a', '"'),
        ({"type": "object", "minProperties": 2}, '{"a": 1', "}"),
        (POINT, '{"y":\n' + " " * 64, " "),
        (POINT, '{"y":' + " " * 4, " "),
        (POINT, "{\n\n" + '"y":\n\n', "\n"),
    ],
)
def test_no_key_is_left_out_or_repeated_and_white_space_ends(load, schema, start, barred):
    text = load().run(start + barred, {"json_schema": schema, "max_tokens": len(start) + 1})
    assert text[:-1] == start and text[-1] != barred


def test_a_token_that_holds_a_whole_key_cannot_repeat_it():
    guard = KeyGuard(Quotes([b',"id":', b'id"', b'ids"', b'"id"']))
    guard.take(b'{"id": 1')
    assert guard.barred() == [0]
    guard.take(b', "')
    assert guard.barred() == [1]


@pytest.mark.parametrize("lead", ["\n", " ", "```json\n", "\n```\n"])
def test_a_blank_or_a_fence_before_json_is_allowed_and_left_out(load, lead):
    model = load()
    assert model.run(lead + '{"y": 1}\n```', {"json_schema": POINT}, tools=TOOLS) == '{"y": 1}'
    assert json.loads(model.run(lead + "42\n```", {"json_schema": NUMBER})) == 42
    assert model.run(lead + '"Z\\u00fcrich"', {"json_schema": {"type": "string"}}) == '"Z\\u00fcrich"'


@pytest.mark.parametrize(
    ("hard", "value", "cause"),
    [
        ({"type": "array", "items": NUMBER, "contains": {"const": 1}}, [2], "'contains'"),
        ({"type": "string", "maxLength": 3, "pattern": "(?<=a)b"}, "ab", "look-behind"),
        ({"type": "integer", "not": {"const": 3}}, 4, "'not'"),
        ({"type": "float"}, 0.5, "type cannot be 'float'"),
        ({"$ref": "#/$defs/lost"}, None, "lost"),
    ],
)
def test_a_tool_is_held_to_what_can_be_enforced_unless_it_is_strict(load, caplog, hard, value, cause):
    model, tools = load("llama"), [*TOOLS, tool("odd", n=NUMBER, v=hard)]
    assert model.run("Hello.", tools=tools) == "Hello."
    assert "'odd'" in caplog.text and cause in caplog.text
    call = json.dumps({"name": "odd", "parameters": {"v": value, "n": 1}})
    model.run(call, tools=tools)
    assert model.calls == [("odd", {"v": value, "n": 1})]
    model.run(call.replace('"n": 1', '"n": "1"'), tools=tools)
    assert all(isinstance(arguments["n"], int) for _, arguments in model.calls)
    with pytest.raises(msr.Refused, match=f"the tool 'odd' cannot be used: .*{cause}"):
        model.run("Hello.", tools=[*TOOLS, tool("odd", strict=True, v=hard)])
    model.run("Hello.", tools=[tool("plain", strict=True, n=NUMBER)])
    assert "strict" not in model.read


@pytest.mark.parametrize(
    "text", ['{"river": "Nile"}', '{"name": "Ada", "parameters": 2}', '{"name": "add"}', 'So: {"name": "ad']
)
def test_with_no_marker_json_that_is_no_call_is_text(load, text):
    model = load("llama")
    assert (model.run(text, tools=TOOLS), model.calls, model.reason) == (text, [], "stop")


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "add", "parameters": {"n": 1}}',
        '{\n  "name":"add",\n  "arguments": {"n": 1}\n}',
        '{"type": "function", "name": "add", "parameters": {"n": 1}}',
    ],
)
def test_with_no_marker_a_call_may_follow_words(load, call):
    model = load("llama")
    assert (model.run("I {will} add." + call, tools=TOOLS), model.calls) == ("I {will} add.", CALLS[:1])
    assert (model.run("\n" + call, tools=TOOLS), model.calls) == ("", CALLS[:1])


def test_reasoning_tokens_are_counted_with_their_tags(load):
    model = load()
    model.run("<think>Hm.</think>Blue.")
    assert (model.out.diagnostics["reasoning_tokens"], model.out.diagnostics["completion_tokens"]) == (5, 11)


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_inline_unless_it_is_set_apart(load, opened):
    script, sampling = "<think>\n" * (not opened) + "Hm.</think>\n\nBlue.", {"template": {"thinks": opened}}
    model = load(reasoning="inline")
    assert (model.run(script, sampling), model.reasoning) == ("<think>\nHm.</think>\n\nBlue.", "")
    model = load(reasoning="separate")
    assert (model.run(script, sampling), model.reasoning) == ("Blue.", "Hm.")
    assert model.run("A <think> tag") == "A <think> tag"


def test_a_model_may_reason_before_json_or_a_call_but_cannot_end_there(load):
    model = load(reasoning="inline")
    assert model.run('<think>Hm.</think>{"n": 3}', {"json_schema": ADD}) == '{"n": 3}'
    assert model.reasoning == "Hm."
    thought = "<think><tool_call></think>"
    assert model.run(thought + FAMILIES["general"][1], {"tool_choice": "required"}, tools=TOOLS) == thought
    assert model.calls == CALLS
    model.run("<think>Hm." + END, {"json_schema": ADD, "max_tokens": 9})
    assert model.reason == "length"


def test_a_requests_template_variables_go_over_the_stages(load):
    model = load(template={"thinks": True})
    model.run("")
    assert model.read.endswith("<think>\n")
    model.run("", {"template": {"thinks": False}})
    assert model.read.endswith("assistant\n")
    with pytest.raises(msr.Refused, match="cannot set the variable 'chat_template'"):
        model.run("", {"template": {"chat_template": "{{ 1 }}"}})


def test_the_last_message_can_be_continued(load):
    model = load()
    messages = [{"role": "user", "content": "A colour?"}, {"role": "assistant", "content": "I like"}]
    assert model.run(" blue.", {"continue_final_message": True}, messages=messages) == " blue."
    assert model.read.endswith("assistant\nI like")
    with pytest.raises(msr.Refused, match="the assistant's"):
        model.run("", {"continue_final_message": True})


def test_markers_that_are_not_special_stay_text_and_added_words_stay_tokens(load):
    model = load("hermes")
    model.run("", prompt="<tool_call> two words </think>")
    found = [
        model.tokenizer.token_to_id(text) in model.prompt for text in ("<tool_call>", "</think>", "two words")
    ]
    assert found == [False, False, True]


def test_a_replacement_character_that_is_meant_is_sent_at_once(load):
    model = load()
    assert model.run("a\ufffd\ufffdb\ufffd") == "a\ufffd\ufffdb\ufffd"
    assert model.out.chunks["text"] == list("a\ufffd\ufffdb\ufffd")


ITEM = "Towels and paper towels: pack some towels and paper towels to keep things clean."
LOOP = "Pack:\n\n1. A hat.\n\n" + "".join(f"{n}. {ITEM}\n\n" for n in range(2, 12))


def test_a_loop_is_ended_and_most_of_it_is_never_sent(load):
    model = load(stop_loops=True)
    assert model.run(LOOP) == LOOP[: LOOP.index("\n\n4.")]
    assert model.reason == "loop"
    assert (model.run(LOOP, {"stop_loops": False}), model.reason) == (LOOP, "stop")
    model.run(LOOP, {"min_tokens": 700})
    assert (model.reason, model.out.diagnostics["completion_tokens"]) == ("loop", 700)


@pytest.mark.parametrize(
    ("text", "is_loop"),
    [
        ("la " * 200, True),
        ("\n" * 500, True),
        ("好的，没问题。" * 80, True),
        ((ITEM * 2 + "Then go. ") * 5, True),
        (f"{ITEM} " * 3 + "Done.", False),
        ("ha" * 100, False),
        ("\n".join(map(str, range(600))), False),
        ("".join(f"{n}. {n} times 7 is {7 * n}, as the table of sevens says.\n" for n in range(60)), False),
        ("".join(f"Verse {n} is new.\n{ITEM}\n{ITEM}\n" for n in range(8)), False),
    ],
)
def test_what_counts_as_a_loop_does_not_depend_on_the_pieces(text, is_loop):
    rng = random.Random(0)
    for _ in range(20):
        guard, sent, start = LoopGuard(), "", 0
        while start < len(text) and not guard.looping:
            sent += guard.push(text[start : (start := start + rng.randint(1, 8))], may_end=True)
        assert guard.looping == is_loop
        assert text.startswith(sent) if is_loop else sent + guard.flush() == text
