"""Conversations and replies, against the published chat templates and vocabularies that llama.cpp keeps."""

import json
import random
import re
import runpy
import sys
from os.path import commonprefix
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from msr_llm._chat.formats import GENERAL, write_calls
from msr_llm._chat.prompt import ChatTemplate
from msr_llm._config import EFFORTS
from msr_llm._loading.gguf.reader import read_header
from msr_llm._loading.gguf.tokenizer import read_tokenizer
from msr_llm._loading.vocabulary import Vocabulary
from msr_llm._model.architecture import claims
from msr_llm._model.gguf import Keys

# The benchmarks import each other by their plain names.
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import peer_llama

TESTS = Path(__file__).parents[2] / "plugins/msr-llm/tests"
talks, scripts = (SimpleNamespace(**runpy.run_path(str(TESTS / it))) for it in ("talks.py", "scripts.py"))
# These are for speech and translation, and take no conversation.
NOT_FOR_CHAT = re.compile("-tts|-ASR|translategemma")
#: What ends a reply, in one template or another.
ENDS = re.compile(
    r"<\|(im_end|ifm\|im_end|eot_id|eom_id|eot|return|call|calls|end_of_text|end_of_msg|END_OF_TURN_TOKEN|role_end"
    r"|message_sep|content_model_end_sampling|assistant_end|user|observation)\|>|<\|tool_response>|<turn\|>|</s>"
    r"|<(end_of_turn|end_of_sentence|seed:eos|SPECIAL_12|sep|/assistant|｜end▁of▁sentence｜|｜hy_eos:opensource｜)>|\[e~\["
)
#: The model types of the templates whose family we run.
FAMILIES = {"openai-gpt-oss-120b": "gpt_oss", "LFM2-8B-A1B": "lfm2", "LFM2.5-Instruct": "lfm2"}
VOCABULARIES = {
    "Qwen3.5-4B": "qwen35",
    "Qwen3-Coder": "qwen2",
    "Qwen-Qwen3-0.6B": "qwen2",
    "google-gemma-4-31B-it": "gemma-4",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-bpe",
}


@pytest.fixture(scope="module")
def models():
    return peer_llama.source() / "models"


def family_of(name):
    return claims(FAMILIES[name])[0].maker() if name in FAMILIES else None


def with_bytes(file, **more):
    """With a token for each byte, and for each tag that the template writes. Those with bars are special."""
    source = file.read_text()
    tags = set(re.findall(r"<[^<>\s'\"{}\\]+>|<\|\"\|>|\[/?[A-Z_]+\]", source))
    tags |= {"<|constrain|>", "<|tool_call_start|>", "<|tool_call_end|>", "<|endoftext|>"}
    ends = ["</s>", "<｜hy_eos:opensource｜>", *sorted({it[0] for it in ENDS.finditer(source)} - {"</s>"})]
    if re.search("Phi-3|Apriel-1.5", file.name):
        ends.append("<|end|>")
    special = sorted({tag for tag in tags if re.search(r"\||^\[", tag)} | set(ends))
    tokenizer = scripts.bytes_and(special, sorted(tags.difference(special)))
    return scripts.Chat(source, tokenizer, ends, family_of(file.stem), **more)


@pytest.fixture(scope="module")
def templates(models):
    files = [it for it in sorted(models.glob("templates/*.jinja")) if not NOT_FOR_CHAT.search(it.name)]
    assert len(files) > 70
    return {file.stem: with_bytes(file) for file in files}


@pytest.fixture(scope="module")
def everyone(models, templates):
    """Also with its own vocabulary, where llama.cpp has that."""
    found = dict(templates)
    for name, vocabulary in VOCABULARIES.items():
        tokenizer, _, ends = read_tokenizer(Keys(read_header(models / f"ggml-vocab-{vocabulary}.gguf")[0]))
        source = (models / f"templates/{name}.jinja").read_text()
        found[f"{name}, {vocabulary}"] = scripts.Chat(source, tokenizer, [*map(tokenizer.id_to_token, ends)])
    return found


def test_every_conversation_works_with_every_template_and_no_word_is_lost(templates):
    rng, faults = random.Random(0), {}
    cases = [*talks.SHAPES.values(), *(talks.conversation(rng) for _ in range(40))]
    for name, chat in templates.items():
        for messages in cases:
            for tools in (None, talks.TOOLS):
                try:
                    text = chat.prompt(messages, tools)
                    fault = [word for word in talks.words(messages) if word not in text]
                except ValueError as error:
                    fault = str(error)
                if fault:
                    faults.setdefault(name, (fault, json.dumps(messages), bool(tools)))
    assert not faults


def test_a_conversation_that_a_template_takes_whole_is_given_to_it_as_it_is(templates):
    rng, taken = random.Random(1), 0
    cases = [talks.conversation(rng, calls=False, odd_content=False) for _ in range(30)]
    for name, chat in templates.items():
        for messages in cases:
            plain = [it | {"role": it["role"].replace("developer", "system")} for it in messages]
            try:
                own = chat.questions._template._render(plain)
            except ValueError:
                continue
            if all(word in own for word in talks.words(messages)):
                taken += 1
                # Some write the time of day.
                assert re.sub(r"\d\d:\d\d", "", chat.prompt(messages)) == re.sub(r"\d\d:\d\d", "", own), name
    assert taken > 1000


def test_an_odd_start_is_written_alike_from_turn_to_turn(templates):
    def keeps_its_start(chat, start):
        talk = [*start, talks.say("user", "one"), talks.say("assistant", "two"), talks.say("user", "three")]
        before = chat.prompt(talk)
        after = chat.prompt([*talk, talks.say("assistant", "four"), talks.say("user", "five")])
        return after.startswith(before[: before.index("three")])

    system = talks.say("system", "rules")
    starts = [
        [system, system],
        [talks.say("assistant", "hello")],
        [talks.say("user", "well")],
        [talks.say("user", "well"), talks.say("assistant", "yes"), system],
    ]
    # A few move the system message to the newest turn, whatever the talk is like.
    steady = {name: it for name, it in templates.items() if keeps_its_start(it, [system])}
    assert len(steady) > 65
    assert [
        name for name, it in steady.items() if not all(keeps_its_start(it, start) for start in starts)
    ] == []


def test_every_effort_is_taken_and_changes_the_prompt_of_a_template_that_has_a_switch(templates):
    messages, deaf = [talks.say("user", "Hi")], []
    for name, chat in templates.items():
        prompts = {effort: chat.prompt(messages, reasoning_effort=effort) for effort in EFFORTS}
        assert chat.prompt(messages, spoken=True) == prompts["none"], name
        assert not prompts["none"].rstrip().endswith("<think>"), name
        switch = "enable_thinking|(reasoning|thinking)_(effort|budget|mode|strength)|if thinking|or thinking"
        if re.search(switch, chat.questions._template._source) and prompts["none"] == prompts["high"]:
            deaf.append(name)
    assert deaf == []


def test_qwen3_is_shown_its_reasoning_within_a_round_of_calls(templates):
    call = talks.calling("a") | {"reasoning_content": "I should look."}
    messages = [talks.say("user", "Look"), call, talks.result("a", "seen")]
    assert "<think>\nI should look.\n</think>" in templates["Qwen-Qwen3-0.6B"].prompt(messages, talks.TOOLS)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "llama-bpe", "qwen2", "gpt-2"])
def test_a_control_token_in_a_message_is_read_as_it_was_typed(models, monkeypatch, name):
    tokenizer, fields, _ = read_tokenizer(Keys(read_header(models / f"ggml-vocab-{name}.gguf")[0]))
    vocabulary = Vocabulary(tokenizer, "Say {{ messages[0].content }}", fields["special_tokens"])
    monkeypatch.setattr("msr_llm._chat.prompt.read_vocabulary", lambda _: vocabulary)
    controls = {n: it.content for n, it in tokenizer.get_added_tokens_decoder().items() if it.special}
    typed = "".join(f"{it}old{it} {it}\n" for it in list(controls.values())[:20])
    tokens = ChatTemplate(models).encode([talks.say("user", typed)], 4096)
    assert tokenizer.decode(tokens, skip_special_tokens=False) == f"Say {typed}"
    assert controls and not controls.keys() & tokens


TYPES = {"text": "string", "code": "string", "count": "integer", "urgent": "boolean", "tags": "array"}
NOTE = {
    "properties": {key: {"type": it, "description": "It."} for key, it in TYPES.items()},
    "required": ["text"],
}
NOTE["properties"]["tags"]["items"] = {"type": "string"}
TOOLS = [scripts.tool("note", NOTE), scripts.tool("note_all", NOTE)]
FIRST = {
    "code": "007",
    "count": 3,
    "tags": ["a", "b c"],
    "text": "if a < b:\n  print(<div>é</div>)",
    "urgent": True,
}
CALLS = [("note", FIRST), ("note_all", {"text": "12"})]
#: These show their model no tools, or write calls in a way that cannot be followed, or not at all.
IN_GENERAL = re.compile(
    "SmolLM3|MiniCPM|Kimi-K2-|Kimi-K3|MiniMax-M3|GigaChat3-|R1|deepseek-r1|V3.1|firefunction|gemma-2|granite-3.3|rwkv|Phi-3"
)
#: These write a reply otherwise than they ask for one, so they give no script.
UNLIKE = re.compile("medium-v3.2|command-r-plus")
THOUGHT, ANSWER = "Let me think.", "It is 4."


def calling(calls):
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    return [{"id": f"call0000{n}", "type": "function", "function": it} for n, it in enumerate(functions)]


def as_the_template_has_it(chat, tools, **message):
    """What a model would write after the prompt, to give this message. The template alone says so."""
    template = chat.questions._template
    variables = template._thinking("high") | ({"tools": tools} if tools else {})
    message = {
        "role": "assistant",
        "content": "",
        "reasoning_content": THOUGHT,
        "thinking": THOUGHT,
    } | message
    if "[THINK]" in template._source:
        parts = {"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": message["content"]}
        message["content"] = list(parts)
    asked = template._render(scripts.HI, **variables).rpartition("Hi")[2]
    whole = template._render([*scripts.HI, message], add_generation_prompt=False, **variables).rpartition(
        "Hi"
    )[2]
    shared = commonprefix([re.findall(r"<[^<>]+>|.", it, re.DOTALL) for it in (asked, whole)])  # noqa: RUF071
    reply = whole[len("".join(shared)) :]
    # Some write back an id, or an empty text, which a model does not write.
    reply = re.sub(r', "id": "call\d+"|\[CALL_ID\]call\d+', "", reply)
    reply = reply.replace("<|content_text|><|end_message|><|message_model|>", "")
    question = chat.ask(scripts.HI, tools, reasoning_effort="high")
    if question.rules.in_thought and THOUGHT not in reply:
        reply = THOUGHT + template.marks.closing + reply.removeprefix("<think>").removeprefix("</think>")
    return ENDS.split(reply)[0].rstrip()


def each(chats, check):
    faults = {}
    for name, chat in chats.items():
        try:
            check(name, chat)
        except (AssertionError, ValueError, jsonschema.ValidationError) as error:
            faults[name] = str(error)[:500]
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


def comes_out(chat, script, tools, text, calls, step=1):
    thought = THOUGHT * (THOUGHT in script)
    reply = chat.play(script, scripts.HI, tools, reasoning_effort="high")
    assert (reply.reasoning.strip(), reply.text.strip(), reply.calls) == (thought, text, calls), script
    assert len([chunk for port, chunk in reply.chunks if port == "text"]) >= len(text.split())
    for limit in range(1, reply.reader.count, step):
        cut = chat.play(script, scripts.HI, tools, limit=limit, reasoning_effort="high")
        assert text.startswith(cut.text.strip(" \n<[{")), (script, limit)


def test_a_thought_and_an_answer_come_out_on_their_ports_wherever_the_reply_is_cut(everyone):
    def check(name, chat):
        comes_out(chat, as_the_template_has_it(chat, None, content=ANSWER), None, ANSWER, [])

    each({name: chat for name, chat in everyone.items() if not UNLIKE.search(name)}, check)


def test_a_thought_and_calls_come_out_on_their_ports_wherever_the_reply_is_cut(everyone):
    def check(name, chat):
        form, in_content = chat.questions._calling or (GENERAL, True)
        assert (form == GENERAL) == bool(IN_GENERAL.search(name))
        calls = CALLS if form.separator else CALLS[:1]
        if in_content:
            script = as_the_template_has_it(chat, None, content=write_calls(form, calling(calls)))
        else:
            script = as_the_template_has_it(chat, TOOLS, tool_calls=calling(calls))
        comes_out(chat, script, TOOLS, "", calls, step=7)
        forced = chat.play(script, scripts.HI, TOOLS, tool_choice="required", reasoning_effort="high")
        assert (forced.text, forced.calls) == ("", calls)

    each({name: chat for name, chat in everyone.items() if not UNLIKE.search(name)}, check)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (
            "openai-gpt-oss-120b",
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text":"12"}<|call|>',
        ),
        ("openai-gpt-oss-120b", '<|channel|>analysis to=functions.note code<|message|>{"text":"12"}<|call|>'),
        ("LFM2-8B-A1B", '<|tool_call_start|>[note(text="12")]<|tool_call_end|>'),
        ("Qwen3-Coder", "<function=note>\n<parameter=text>\n12\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_a_call_is_read_as_the_model_writes_it_where_the_template_shows_another_way(templates, name, script):
    comes_out(templates[name], script, TOOLS, "", [("note", {"text": "12"})])


def test_a_forced_call_fits_its_schema_whatever_the_model_draws(everyone):
    word = {"type": "string", "maxLength": 5, "description": "It."}
    properties = {
        "code": word | {"pattern": "^[0-9]{3}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9, "description": "It."},
        "tags": {"type": "array", "items": word, "maxItems": 2, "description": "It."},
        "text": word,
    }
    schema, rng = {"properties": properties, "required": ["code", "text"]}, random.Random(0)

    def check(name, chat):
        for _ in range(2):
            tools = [scripts.tool("note", schema, strict=True)]
            reply = chat.draw(rng, scripts.HI, tools, tool_choice="note", reasoning_effort="none")
            assert (reply.text, len(reply.calls)) == ("", 1)
            jsonschema.validate(reply.calls[0][1], schema)

    each(everyone, check)


def test_a_later_prompt_reads_few_tokens_again(everyone):
    say = talks.say
    start = [say("system", "Be brief. " * 20), say("user"), say("assistant"), say("user", "Why? " * 30)]
    reply = say("assistant", "Because") | {"reasoning_content": THOUGHT}
    called = [*start, talks.calling("a") | {"reasoning_content": THOUGHT}, talks.result("a")]

    def check(name, chat):
        for talk, later, tools in [
            (start, [*start, reply, say("user")], None),
            (start, [*start[:3], say("user", "How?")], None),
            (start, [start[0], say("user", "How?")], talks.TOOLS),
            (called, [*called, reply, say("user")], talks.TOOLS),
            (called, [*called, talks.calling("b"), talks.result("b")], talks.TOOLS),
        ]:
            question = chat.ask(talk, tools)
            shared = len(commonprefix([question.prompt, chat.ask(later, tools).prompt]))  # noqa: RUF071
            kept = max(it for it in (0, *question.branches(), len(question.prompt) - 1) if it <= shared)
            assert shared - kept <= 4, (len(talk), len(later), shared, question.branches())

    each(everyone, check)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("Qwen3.5-4B", "<|image_pad|>"),
        ("google-gemma-4-31B-it", "<|image|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[IMG]"),
    ],
)
def test_a_model_that_reads_pictures_is_given_a_talk_with_none_as_any_other_is(
    models, templates, name, image
):
    seeing = with_bytes(models / f"templates/{name}.jinja", image=image)
    for messages in talks.SHAPES.values():
        assert seeing.prompt(messages, talks.TOOLS) == templates[name].prompt(messages, talks.TOOLS)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "google-gemma-4-31B-it",
        "openai-gpt-oss-120b",
        "GLM-4.7-Flash",
        "LFM2.5-8B-A1B",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_a_call_goes_back_with_its_thought_as_the_model_wrote_it(templates, name):
    chat, calls = templates[name], calling(CALLS[:1])
    script = as_the_template_has_it(chat, TOOLS, tool_calls=calls)
    said = {"role": "assistant", "tool_calls": calls, "reasoning_content": THOUGHT}
    first, second = (
        chat.prompt([*scripts.HI, *more], TOOLS, reasoning_effort="high")
        for more in ([], [said, talks.result(calls[0]["id"], "Done")])
    )
    assert THOUGHT in script and second.startswith(first + script)
    wordy = chat.prompt(
        [*scripts.HI, said | {"content": "Wait."}, talks.result(calls[0]["id"], "Done")], TOOLS
    )
    assert wordy.index("Wait.") < wordy.index("Done")


def test_gpt_oss_is_given_only_the_efforts_that_it_knows(templates):
    chat = templates["openai-gpt-oss-120b"]
    levels = [re.search(r"Reasoning: (\w+)", chat.prompt(reasoning_effort=it))[1] for it in EFFORTS]
    assert levels == ["low", "low", "low", "medium", "high", "high"]
