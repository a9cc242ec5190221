"""Tools, a talk that outgrows the context, and the calls that are refused."""

import pytest

import msr_framework as msr
from msr_live import Conversation, Message, MessageDeleted, ReplyReasoning, ToolCalled

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def calling(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for id in ids]
    return lambda chat: f"It is {chat[-1]['content']}." if chat[-1]["role"] == "tool" else calls


def called(events):
    return [event.call.id for event in events if isinstance(event, ToolCalled)]


def test_a_spoken_turn_goes_on_once_each_tool_has_its_result(talk, writer, question):
    talk.update(tools=TOOLS)
    writer.answer = calling("a", "b")
    talk.say(question, 1)
    assert called(talk.until()) == ["a", "b"]
    talk.send_tool_result("b", "cold")
    assert [type(event).__name__ for event in talk.unread()] == ["MessageAdded"]
    talk.send_tool_result("a", "wet")
    reply = talk.until()[-1].messages[0]
    assert reply.text == "It is wet." and reply.audio_seconds == 0.5
    _, caller, *results = writer.asked[-1]
    assert [call["id"] for call in caller["tool_calls"]] == [result["tool_call_id"] for result in results]
    with pytest.raises(msr.Refused, match="has its result"):
        talk.send_tool_result("a", "again")


def test_a_call_with_no_result_does_not_block_the_talk(talk, writer):
    talk.update(tools=TOOLS)
    writer.answer, usual = calling("a"), writer.answer
    talk.ask("weather?")
    writer.answer = usual
    assert talk.ask("never mind").status == "completed"
    assert writer.asked[-1] == [{"role": "user", "content": "weather?\nnever mind"}]


def test_a_model_may_give_every_call_the_same_id(talk, writer):
    talk.update(tools=TOOLS)
    writer.answer = calling("call_0")
    for weather in ("wet", "dry"):
        talk.send_text("weather?")
        talk.send_tool_result(*called(talk.until()), weather)
        assert talk.until()[-1].messages[0].text == f"It is {weather}."


@pytest.mark.parametrize("limit", ["told", "refused at submit", "refused later"])
def test_the_oldest_turns_go_and_the_instructions_stay(talk, writer, limit):
    writer.max_seq, writer.refuses_late = 100, limit == "refused later"
    talk.update(instructions="Be brief.", speak=False, context_tokens=100 if limit == "told" else None)
    talk.add(Message("system", "It is Monday."))
    ends = [talk.ask(f"this is turn {n}") for n in range(60)]
    # A limit that it was not told ends one reply early, and is known from then on.
    assert [end.status for end in ends].count("completed") >= (60 if limit == "told" else 59)
    system, *turns = writer.asked[-1]
    assert system == {"role": "system", "content": "Be brief.\nIt is Monday."}
    numbers = [int(turn["content"].split()[-1]) for turn in turns[::2]]
    assert 3 <= len(numbers) <= 10 and numbers == list(range(60 - len(numbers), 60))
    assert talk.texts[0] == "It is Monday." and talk.messages[1].role == "user" and len(talk.messages) < 22


def test_each_dropped_message_is_announced(talk):
    talk.update(speak=False, context_tokens=16)
    first = talk.ask("one two three four").messages[0]
    talk.send_text("five")
    assert MessageDeleted(first.id, requested=False) in talk.until()
    assert talk.texts == ["five", "You said five"]


def test_a_limit_on_each_reply_is_not_taken_for_the_contexts(talk, writer):
    talk.update(speak=False)
    for n in range(10):
        # As when the stage's config, or a server, sets `max_tokens`.
        writer.max_seq = 8 * n + 7
        assert talk.ask("a b c d e").status == "length"
    assert len(talk.messages) == 20


def test_a_turn_too_long_even_alone_fails_and_the_talk_before_it_stays(talk, writer):
    writer.max_seq = 100
    talk.ask("hello")
    end = talk.ask("word " * 200)
    assert (end.status, end.code) == ("failed", "context_length_exceeded")
    assert talk.ask("history").messages[0].text == "user: hello | assistant: You said hello"


def test_the_talk_goes_on_after_a_failed_reply(talk):
    end = talk.ask("fail")
    assert end.status == "failed" and "the toy broke" in end.error
    assert talk.ask("again").status == "completed"


def test_text_that_no_message_can_hold_fails_the_reply(talk, writer):
    talk.update(speak=False)
    writer.answer = lambda chat: "Half an emoji: \ud83d"
    end = talk.ask("hello")
    assert end.status == "failed" and "surrogate" in end.error and talk.texts[1] == "Half an emoji: "


def test_a_closed_engine_fails_the_reply(talk, engine, writer, wait):
    writer.held_after = 1
    talk.send_text("hello")
    wait(lambda: writer.asked)
    engine.close()
    assert talk.until()[-1].status == talk.ask("again").status == "failed"


def test_a_replys_own_settings_hold_for_it_alone(talk, writer):
    talk.add(Message("user", "story"))
    talk.reply(instructions="Be brief.", speak=False, sampling={"max_tokens": 1})
    end = talk.until()[-1]
    assert (end.status, end.messages[0].audio_seconds, writer.asked[-1][0]["role"]) == (
        "length",
        None,
        "system",
    )
    assert talk.ask("hello").messages[0].audio_seconds and writer.asked[-1][0]["role"] == "user"


def test_deleting_a_reply_in_progress_cancels_it(talk, writer, wait):
    writer.held_after = 1
    talk.send_text("hello")
    wait(lambda: len(talk.messages) == 2)
    talk.delete(talk.messages[1].id)
    assert talk.until()[-1].status == "cancelled" and talk.texts == ["hello"]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda talk: talk.send_text(" "), "invalid_value"),
        (lambda talk: talk.send_text("x" * 1_000_001), "invalid_value"),
        (lambda talk: talk.send_text("\ud83d"), "invalid_value"),
        (lambda talk: talk.push_audio(b"bytes"), "invalid_value"),
        (lambda talk: talk.update(instructions="Be brief.", silence_seconds=-1), "invalid_value"),
        (lambda talk: talk.update(silence=1), "invalid_value"),
        (lambda talk: talk.update(transcription={"task": "translate"}), "unsupported"),
        (lambda talk: talk.reply(threshold=0.1), "invalid_value"),
        (lambda talk: talk.reply(messages=3), "invalid_value"),
        (lambda talk: talk.played("mine", float("nan")), "invalid_value"),
        (lambda talk: talk.add(Message("user", id="mine")), "duplicate_id"),
        (lambda talk: talk.add(Message("user"), after="other"), "unknown_id"),
        (lambda talk: talk.add(Message("robot")), "invalid_value"),
        (lambda talk: talk.delete("other"), "unknown_id"),
        (lambda talk: talk.send_tool_result("other", ""), "unknown_id"),
        (lambda talk: talk.cancel(), "no_reply"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(talk, call, code):
    talk.add(Message("user", "hello", id="mine"))
    before = talk.unread() and talk.settings
    with pytest.raises(msr.Refused) as refused:
        call(talk)
    assert refused.value.code == code and (talk.settings, talk.texts, talk.unread()) == (
        before,
        ["hello"],
        [],
    )


def test_a_topology_does_what_its_terminals_allow(toys, tmp_path, closing, talk_with, question):
    def without(*terminals):
        removed = [f"terminals.{name}" for name in terminals]
        (tmp_path / "part.toml").write_text(f"schema_version = 1\nextends = '{toys}'\nremove = {removed}")
        return closing(msr.Engine.load(tmp_path / "part.toml"))

    deaf = talk_with(without("transcript"))
    with pytest.raises(msr.Refused, match="cannot listen"):
        deaf.say(question)
    assert deaf.ask("hello").status == "completed"
    with pytest.raises(msr.Refused, match="cannot reply"):
        talk_with(without("text")).send_text("hello")
    with pytest.raises(msr.Refused, match="a conversation needs"):
        Conversation(without("text", "transcript"))


@pytest.fixture
def small(toys, closing):
    """Its model states a context of 200 words."""
    return closing(msr.Engine.load(toys, overrides={"stages.llm.config.max_seq": 200}))


def test_a_stated_context_is_kept_to(small, talk_with):
    talk = talk_with(small, speak=False)
    assert {talk.ask(f"this is turn {n}").status for n in range(60)} == {"completed"}
    assert 14 <= len(talk.messages) <= 28


@pytest.mark.parametrize("history", ["answered", "added"])
def test_old_turns_go_before_a_long_turn_leaves_its_reply_no_room(small, talk_with, history):
    talk, writer = talk_with(small, speak=False), small.stage("llm")
    writer.answer = lambda chat: "word " * 30
    for _ in range(3):
        if history == "answered":
            talk.ask("ask " * 12)
        else:
            talk.add(Message("user", "ask " * 12)), talk.add(Message("assistant", "word " * 30))
    assert len(talk.messages) == 6
    end = talk.ask("more " * 70)
    assert (end.status, end.usage.completion_tokens, len(talk.messages)) == ("completed", 30, 2)


def test_a_model_in_front_lends_the_reply_neither_its_context_nor_its_counts(
    toys, tmp_path, closing, talk_with
):
    (tmp_path / "behind.toml").write_text(
        f"schema_version = 1\nextends = '{toys}'\nstages.llm.inputs.prompt = 'first:text'\n"
        f"stages.llm.config.max_seq = 2000\n[stages.first]\nrunner = '{toys / 'steps.py'}:writer'\n"
        "inputs.prompt = 'request:prompt'\nconfig.max_seq = 20"
    )
    talk = talk_with(
        closing(msr.Engine.load(tmp_path / "behind.toml")), speak=False, sampling={"max_tokens": 4}
    )
    ends = [talk.ask("hello") for _ in range(10)]
    assert (ends[-1].status, ends[-1].usage.completion_tokens, len(talk.messages)) == ("length", 4, 20)


def test_each_round_of_calls_goes_back_with_its_own_reasoning_and_extra_content(talk, writer):
    talk.update(tools=TOOLS)
    talk.add(Message("user", "weather?"))
    rounds = [calling(*ids)([{"role": "user"}]) for ids in ("ab", "c")]
    rounds[0][0]["extra_content"] = {"google": {"thought_signature": "xyz"}}
    for thought, calls in zip(("Two towns.", "One more."), rounds, strict=True):
        writer.thought, writer.answer = thought, lambda chat, calls=calls: calls
        talk.reply()
        events = talk.until()
        assert [event.text for event in events if isinstance(event, ReplyReasoning)] == [thought]
        for call_id in called(events):
            talk.add(Message("tool", "wet", tool_call_id=call_id))
    talk.reply()
    talk.until()
    assert [turn for turn in writer.asked[-1] if turn["role"] == "assistant"] == [
        {"role": "assistant", "content": None, "tool_calls": rounds[0], "reasoning_content": "Two towns."},
        {"role": "assistant", "content": None, "tool_calls": rounds[1], "reasoning_content": "One more."},
    ]
