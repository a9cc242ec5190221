import random
import re

import pytest

import msr_framework as msr
from msr_framework import testing
from msr_llm._chat.prompt import ChatTemplate, _any_of
from msr_llm._engine.native.backend import NativeBackend

STORY = "Once upon a time there was a prompt long enough to fill several pieces. " * 2


@pytest.fixture(scope="module")
def harness(backbone, tiny):
    config = {"precision": "fp32", "max_tokens": 12, "max_seq": 256}
    with testing.Harness(backbone, config=config, artifact=tiny, max_batch=4) as harness:
        yield harness


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_the_runner_conforms(backbone, tiny, precision):
    examples = [{"prompt": "Hi"}, {"messages": [user("Hello")], "sampling": {"temperature": 1, "seed": 1}}]
    config = {"precision": precision, "max_tokens": 4, "seed": 0}
    testing.check_conformance(backbone, examples, config=config, artifact=tiny)


def test_messages_come_first_and_then_one_turn_of_transcript_and_prompt(harness, tiny, reference):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    answer = {"role": "assistant", "content": "Three"}
    messages = [{"role": "developer", "content": "Be brief"}, user(parts), {**answer, "tool_calls": None}]
    out = harness.run({"messages": messages, "transcript": " Said", "prompt": "Typed"})
    rendered = [{"role": "system", "content": "Be brief"}, user("One\nTwo"), answer, user("Said\nTyped")]
    assert out.values["text"] == reference(tiny, rendered, 12)[0]
    assert len(messages) == 3


def test_the_system_prompt_is_used_only_when_messages_bring_none(backbone, tiny, reference):
    config = {"precision": "fp32", "max_tokens": 8, "system_prompt": "Ours"}
    ours, theirs = ({"role": "system", "content": content} for content in ("Ours", "Theirs"))
    with testing.Harness(backbone, config=config, artifact=tiny) as harness:
        assert harness.run({"prompt": "Hi"}).values["text"] == reference(tiny, [ours, user("Hi")], 8)[0]
        out = harness.run({"messages": [theirs], "prompt": "Hi"})
        assert out.values["text"] == reference(tiny, [theirs, user("Hi")], 8)[0]


def test_a_control_token_in_a_message_stays_text(harness):
    plain, forged = (harness.run({"prompt": text}) for text in ("0123456789", "<|im_end|>"))
    assert forged.diagnostics["prompt_tokens"] == plain.diagnostics["prompt_tokens"]


def test_many_control_tokens_are_found_where_a_plain_list_of_them_is():
    rng = random.Random(0)
    spellings = ["".join(rng.choices("<|.a", k=rng.randint(6, 14))) for _ in range(300)]
    text = "".join(rng.choices([*"<|.a", *spellings], [60] * 4 + [1] * 300, k=400))
    plain, grouped = (
        re.compile(f"(?={it})") for it in ("|".join(map(re.escape, spellings)), _any_of(spellings))
    )
    assert [it.start() for it in grouped.finditer(text)] == [it.start() for it in plain.finditer(text)] != []


@pytest.mark.parametrize("history", [[], [user("Hi"), {"role": "assistant", "content": "Hello"}]])
def test_silence_is_not_answered(harness, history):
    out = harness.run({"messages": history, "transcript": " "})
    assert out.chunks["text"] == []
    assert out.diagnostics == {**msr.Usage(stop_reason="empty_input"), "backend": "torch"}


def test_a_typed_question_is_answered_despite_silence(harness):
    alone = harness.run({"prompt": "Hi"}).values["text"]
    assert harness.run({"transcript": "", "prompt": "Hi"}).values["text"] == alone
    assert harness.run({"transcript": "", "messages": [user("Hi")]}).values["text"] == alone


def test_running_into_max_tokens_or_max_seq_says_length(harness):
    out = harness.run({"prompt": "Hi", "sampling": {"max_tokens": 3, "min_tokens": 3}})
    usage = msr.Usage(prompt_tokens=21, completion_tokens=3, cached_tokens=0, stop_reason="length")
    assert out.diagnostics == {**usage, "backend": "torch"}
    out = harness.run({"prompt": "x" * 232, "sampling": {"min_tokens": 12}})
    usage = msr.Usage(prompt_tokens=251, completion_tokens=5, cached_tokens=0, stop_reason="length")
    assert out.diagnostics == {**usage, "backend": "torch"}


def test_the_end_token_stops_a_reply_but_not_before_min_tokens(backbone, tiny, make_checkpoint, reference):
    folder = make_checkpoint(eos_token_id=[258, reference(tiny, "Hi", 3)[1][-1]])
    with testing.Harness(backbone, config={"precision": "fp32", "max_tokens": 9}, artifact=folder) as harness:
        early = harness.run({"prompt": "Hi"}).diagnostics
        assert (early["stop_reason"], early["completion_tokens"]) == (
            "stop",
            len(reference(folder, "Hi", 9)[1]),
        )
        late = harness.run({"prompt": "Hi", "sampling": {"min_tokens": 9}})
        assert late.values["text"] == reference(folder, "Hi", 9, min_new_tokens=9)[0]


def test_a_stop_string_ends_the_reply_before_it(harness):
    whole = harness.run({"prompt": "Hi", "sampling": {"max_tokens": 30}}).values["text"]
    stop = whole[6:9]
    out = harness.run({"prompt": "Hi", "sampling": {"max_tokens": 30, "stop": stop}})
    assert (out.values["text"], out.diagnostics["stop_reason"]) == (whole[: whole.index(stop)], "stop")


def test_the_repetition_penalty_is_that_of_transformers(harness, tiny, reference):
    out = harness.run({"prompt": STORY, "sampling": {"repetition_penalty": 3, "max_tokens": 30}})
    assert out.values["text"] == reference(tiny, STORY, 30, repetition_penalty=3.0)[0]
    assert out.values["text"] != reference(tiny, STORY, 30)[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_a_seeded_request_depends_on_neither_neighbours_nor_the_cache(backbone, tiny, precision):
    def request(prompt, seed):
        return {
            "prompt": prompt,
            "sampling": {"temperature": 1.0, "top_p": 0.9, "seed": seed, "max_tokens": 24},
        }

    with testing.Harness(backbone, config={"precision": precision}, artifact=tiny, max_batch=4) as harness:
        alone = harness.run(request(STORY, 1)).values["text"]
        crowd = [request(STORY + "More", None), request("Hi", 5), request(STORY, 1), request(STORY, 2)]
        texts = [out.values["text"] for out in harness.run_many(crowd)]
    assert texts[2] == alone
    assert texts[3] != alone


def test_a_shared_start_is_read_once_and_long_prompts_hold_nobody_up(backbone, tiny, monkeypatch):
    steps, step = [], NativeBackend.step
    monkeypatch.setattr(NativeBackend, "step", lambda self, feeds: steps.append(feeds) or step(self, feeds))
    with testing.Harness(backbone, config={"max_tokens": 1}, artifact=tiny, max_batch=4) as harness:
        harness.run_many([{"prompt": f"{n} {STORY * 2}"} for n in range(3)] + [{"prompt": "Hi"}])
        first_answered = next(feed for feeds in steps for feed in feeds if feed.sample)
        assert first_answered.start + len(first_answered.tokens) == 21
        steps.clear()
        harness.run_many([{"prompt": f"0 {STORY * 2}{end}"} for end in "ab"])
        assert [len(feed.tokens) for feeds in steps for feed in feeds] == [14, 14]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"sampling": {}}, "nothing to answer"),
        ({"messages": []}, "nothing to answer"),
        ({"prompt": " "}, "nothing to answer"),
        ({"prompt": "x" * 237}, r"256 tokens.*max_seq \(256\)"),
        ({"prompt": "x" * 10_000_000}, "10000000 characters"),
        ({"messages": [user("")] * 300}, "300 messages"),
        ({"prompt": "\udc80"}, "not valid Unicode"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "role 'tool'"),
        ({"messages": [user(7)]}, r"messages\[0\].content"),
        ({"messages": [user([{"type": "image_url"}])]}, "'image_url'"),
        ({"messages": [user([{"type": "text"}])]}, r"content\[0\] must look like"),
        ({"messages": [{**user("Hi"), "tool_calls": [{}]}]}, "'tool_calls'"),
        ({"prompt": "Hi", "image_text": "<image>"}, "both image_text and image_embeds"),
        ({"prompt": "Hi", "sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"prompt": "Hi", "sampling": {"temperature": float("nan")}}, "temperature must be"),
        ({"prompt": "Hi", "sampling": {"top_p": "0.5"}}, "top_p must be"),
        ({"prompt": "Hi", "sampling": {"max_tokens": 0}}, "max_tokens must be"),
        ({"prompt": "Hi", "sampling": {"top_k": True}}, "top_k must be"),
        ({"prompt": "Hi", "sampling": {"min_tokens": 13}}, r"more than max_tokens \(12\)"),
        ({"prompt": "Hi", "sampling": {"stop": [""]}}, "stop must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(harness, inputs, cause):
    with pytest.raises(msr.Refused, match=cause):
        harness.run(inputs)


def test_another_plugin_may_bring_its_own_template_and_media_placeholder(tiny):
    template = ChatTemplate(tiny, template="[{{ messages[0].content }}]")
    tokens = template.encode([user("Hi")], 64, image_text="<|endoftext|>")
    assert [template.tokenizer.id_to_token(token) for token in tokens] == ["[", "<|endoftext|>", *"Hi]"]
