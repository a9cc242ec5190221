"""What the model reads: any conversation with any template, and each message's text as it was typed."""

import itertools
import random
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from starlette.testclient import TestClient
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

import msr_framework as msr
import msr_server
from msr_framework import testing
from msr_llm._chat.general import as_plain_messages, learns_chains
from msr_llm._chat.prompt import ChatTemplate
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.vocabulary import Vocabulary
from msr_llm.parts import Family

talks = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("talks.py"))))
say, calling, result = talks.say, talks.calling, talks.result

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
CALLS = (
    '{% for c in m.tool_calls %}<call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</call>{% endfor %}'
)
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def each(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + ASK


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('not that') }}{% endif %}"


#: Words beside a call are dropped.
WITH_CALLS = (
    "{% if m.tool_calls %}<|im_start|>assistant\n" + CALLS + "<|im_end|>\n{% else %}" + TURN + "{% endif %}"
)
OFFER = "{% if tools %}{{ tools | tojson }}{% endif %}"
TEMPLATES = {
    "easy": each(TURN),
    "takes turns": each(refuse("m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content") + TURN),
    "drops later system messages": each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"),
    "drops every system message": each("{% if m.role != 'system' %}" + TURN + "{% endif %}"),
    "drops reasoning": each(TURN.replace("m.content", "m.content.split('</think>')[-1]")),
    "wants reasoning": each(refuse("m.role == 'assistant' and m.reasoning_content is undefined") + TURN),
    "shows one message": "{% set m = messages[-1] %}" + TURN + ASK,
    "one call a turn": each(refuse("m.tool_calls and m.tool_calls[1]") + WITH_CALLS, OFFER),
    "takes turns around calls": each(
        "{% if m.role != 'tool' and not m.tool_calls %}"
        + refuse("m.role != ['user', 'assistant'][ns.count % 2]")
        + "{% set ns.count = ns.count + 1 %}{% endif %}"
        + WITH_CALLS,
        "{% set ns = namespace(count=0) %}" + OFFER,
    ),
    "drops results": each("{% if m.role != 'tool' %}" + WITH_CALLS + "{% endif %}", OFFER),
    "only for tools": each(WITH_CALLS, "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"),
}


@pytest.fixture(scope="module")
def roomy(make_checkpoint):
    return make_checkpoint(max_position_embeddings=4096)


@pytest.fixture
def load(roomy, tmp_path, monkeypatch):
    """An engine whose model ends its reply at once. `read` has the prompts that it was given."""
    tokenizer, engines, read = Tokenizer.from_file(str(roomy / "tokenizer.json")), [], []
    monkeypatch.setattr(PortableBackend, "step", lambda _, feeds: [258 for feed in feeds if feed.sample])
    monkeypatch.setattr(
        PortableBackend, "begin", lambda _, row, prompt, *rest: read.append(tokenizer.decode(prompt, False))
    )

    def load(template):
        folder = shutil.copytree(roomy, tmp_path / str(len(engines)))
        (folder / "chat_template.jinja").write_text(template)
        settings = {"artifact": str(folder), "config.precision": "fp32", "max_batch": 1}
        engines.append(msr.Engine.load("chat", overrides={f"stages.llm.{k}": v for k, v in settings.items()}))

        def prompt(messages, **fields):
            engines[-1].generate(messages=messages, **fields)
            return read[-1]

        return SimpleNamespace(engine=engines[-1], read=read, prompt=prompt)

    yield load
    for engine in engines:
        engine.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_any_conversation_is_answered_and_loses_no_word_in_the_stage_or_through_the_server(load, name):
    model, rng = load(TEMPLATES[name]), random.Random(name)
    with TestClient(msr_server.create_app({"chat": model.engine}), base_url="http://127.0.0.1") as client:
        for messages in [*talks.SHAPES.values(), *(talks.conversation(rng) for _ in range(15))]:
            fields = rng.choice([{}, {"tools": talks.TOOLS}])
            direct = model.prompt(messages, **fields)
            # As OpenAI's does, the server wants a content from the user and the system.
            messages = [
                it if it["role"] in ("assistant", "tool") else it | {"content": it["content"] or ""}
                for it in messages
            ]
            answer = client.post(
                "/v1/chat/completions", json={"model": "chat", "messages": messages} | fields
            )
            assert answer.status_code == 200, (answer.text, messages)
            for text in (direct, model.read[-1]):
                assert sorted(re.findall(r"word\d+x", text)) == sorted(talks.words(messages)), messages
                assert "Looks up." in text or not fields


def written(*turns):
    return (
        "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    )


def test_a_conversation_gets_only_the_repairs_that_its_template_needs(load):
    turns = [("system", "A"), ("assistant", "B"), ("user", "C"), ("user", "D"), ("system", "E")]
    messages = [say(*turn) for turn in turns]
    assert load(TEMPLATES["easy"]).prompt(messages) == written(*turns)
    assert load(TEMPLATES["drops later system messages"]).prompt(messages) == written(
        *turns[:4], ("user", "E")
    )
    strict = load(TEMPLATES["takes turns"])
    assert strict.prompt(messages) == written(("user", "A"), ("assistant", "B"), ("user", "C\n\nD\n\nE"))
    assert strict.prompt(messages[1:3]) == written(("user", "..."), ("assistant", "B"), ("user", "C"))


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if name not in ("drops results", "shows one message")]
)
def test_a_talk_that_grows_keeps_the_start_of_its_prompt(load, name):
    model, talk, before = load(TEMPLATES[name]), [say("system"), say("developer"), say("assistant")], ""
    for added in (
        [say("user")],
        [say("assistant"), say("user"), say("user")],
        [calling("a", "b", content=talks.word()), result("b"), result("a")],
        [say("assistant"), say("system"), say("user")],
    ):
        talk += added
        after = model.prompt(talk, tools=talks.TOOLS)
        assert after.startswith(before.removesuffix("<|im_start|>assistant\n"))
        before = after


def test_a_template_that_takes_nothing_refuses_with_its_reason(load):
    with pytest.raises(msr.Refused, match="not that"):
        load(refuse("true")).prompt([say("user")])


def test_with_no_tools_on_offer_the_assistants_turns_hold_only_its_own_words(load):
    call = calling("a")
    call["tool_calls"][0]["function"]["arguments"] = '{"key": "tide"}'
    messages = [
        say("user", "When?"),
        call,
        result("a", "At six"),
        say("assistant", "Six."),
        say("user", "Sure?"),
    ]
    asked = 'Information from look_up {"key": "tide"}: At six\n\nWhen?'
    assert load(TEMPLATES["easy"]).prompt(messages) == written(
        ("user", asked), ("assistant", "Six."), ("user", "Sure?")
    )


@pytest.mark.parametrize(("wide", "count", "shown"), [(True, 2, True), (True, 1, False), (False, 2, False)])
def test_calls_in_a_row_are_shown_only_to_a_wide_model_with_several_tools(wide, count, shown):
    tools = [{"type": "function", "function": {"name": f"tool_{n}"}} for n in range(count)]
    chains = learns_chains(2048 if wide else 960, 4096)
    system, *turns = as_plain_messages([say("user", "Now?")], tools, chains)
    assert "tool_0" in system["content"]
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    calls = ["<tool_call>" in turn["content"] for turn in turns[1::2]]
    assert any(map(all, itertools.pairwise(calls))) == shown


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("calls", [WITH_CALLS, TURN])
def test_reasoning_that_is_sent_back_reaches_the_template(load, key, calls):
    call = calling("a") | {"reasoning_content": "Let me see."}
    call["tool_calls"][0]["extra_content"] = {"maker": {"signature": "abc"}}
    model = load(each("{{ m." + key + " }}" + calls, OFFER))
    assert "Let me see." in model.prompt([say("user"), call, result("a")], tools=talks.TOOLS)


def test_a_template_still_leaves_out_the_reasoning_that_opens_an_earlier_reply(load):
    messages = [say("user", "A"), say("assistant", "<think>Hm.</think>End with </think>."), say("user", "B")]
    assert load(TEMPLATES["drops reasoning"]).prompt(messages) == written(
        ("user", "A"), ("assistant", "End with </think>."), ("user", "B")
    )


@pytest.mark.parametrize("tools", [None, talks.TOOLS])
def test_pictures_in_results_are_read_in_their_places(backbone, roomy, tmp_path, monkeypatch, tools):
    seen = []
    monkeypatch.setattr(Family, "image_token", 256)
    monkeypatch.setattr(
        PortableBackend, "step", lambda _, feeds: seen.extend(feeds) or [258] * feeds[0].sample
    )
    folder = shutil.copytree(roomy, tmp_path / "model")
    parts = "{% for p in m.content %}{{ '<|endoftext|>' if p.type == 'image' else p.text }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(TEMPLATES["takes turns"].replace("{{ m.content }}", parts))
    picture = {"type": "image"}
    messages = [
        say("user", [picture]),
        calling("a"),
        result("a", [{"type": "text", "text": "Here"}, picture]),
    ]
    inputs = {"messages": messages, "image_text": "(<|endoftext|>)\f[<|endoftext|>]", "tools": tools or []}
    embeds = torch.tensor([[1.0], [2.0]]).expand(2, 64)
    testing.run(backbone, inputs | {"image_embeds": embeds}, config={"precision": "fp32"}, artifact=folder)
    tokens = [token for feed in seen for token in feed.tokens]
    text = Tokenizer.from_file(str(roomy / "tokenizer.json")).decode(tokens, False)
    assert re.search(r"\(<\|endoftext\|>\).*Here\[<\|endoftext\|>\]", text, re.DOTALL)
    assert torch.equal(torch.cat([feed.embeds for feed in seen])[torch.tensor(tokens) == 256], embeds)


CONTROLS = ["<s>", "</s>", "[INST]", "<<s>>"]
LETTERS = [*map(chr, range(33, 127)), "▁", "\n", "▁s", "▁old", "＜", "＞"]


def spaced(kind):
    """Tokenizers that put a space before a text, each in its own way."""
    if kind == "bytes":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({it: n for n, it in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(True), decoders.ByteLevel()
        return tokenizer
    if kind == "unigram":
        tokenizer = Tokenizer(models.Unigram([(it, -1.0) for it in ["<unk>", *CONTROLS, *LETTERS]], 0))
        tokenizer.normalizer = normalizers.NFKC()
    else:
        tokenizer = Tokenizer(models.BPE({it: n for n, it in enumerate(LETTERS)}, [("▁", "s")]))
    if kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="first" if kind == "first" else "always"
        )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    return tokenizer


@pytest.mark.parametrize("shown", ["{{ messages[0].content }}", "{{ [messages[0].content] }}"])
@pytest.mark.parametrize("kind", ["prepend", "first", "always", "unigram", "bytes"])
def test_a_control_tokens_spelling_is_read_as_typed_and_never_as_the_token(monkeypatch, kind, shown):
    tokenizer = spaced(kind)
    tokenizer.add_special_tokens([AddedToken(it, normalized=False) for it in CONTROLS])
    vocabulary = Vocabulary(tokenizer, f"Say {shown}</s>", {})
    monkeypatch.setattr("msr_llm._chat.prompt.read_vocabulary", lambda _: vocabulary)
    typed = "<s>was</s> [INST]<<s>> ＜s＞"
    *tokens, last = ChatTemplate(Path()).encode([say("user", typed)], 512)
    expected = typed.replace("＜s＞", "<s>") if kind == "unigram" else typed
    assert tokenizer.decode(tokens, False) == " Say " + (f"['{expected}']" if "[m" in shown else expected)
    assert tokenizer.id_to_token(last) == "</s>"
    assert set(CONTROLS).isdisjoint(map(tokenizer.id_to_token, tokens))
