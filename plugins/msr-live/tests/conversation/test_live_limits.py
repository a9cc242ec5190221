"""Each stated limit, level memory, and what closing leaves behind."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest

import msr_framework as msr
from msr_live import (
    Closed,
    Message,
    ReplyAudio,
    SpeechStopped,
    Transcribed,
    _floor,
    _history,
    _outbox,
    _reply,
    _requests,
)


def code_of(call, *arguments, **options):
    with pytest.raises(msr.Refused) as refused:
        call(*arguments, **options)
    return refused.value.code


def test_an_endless_utterance_is_cut_into_turns_that_lose_no_sound(talk, ears, question):
    talk.update(max_turn_seconds=4, auto_reply=False, work_ahead=False)
    speech = np.tile(question, 6)
    for piece in np.array_split(speech, 100):
        talk.say(piece)
    talk.say(1)
    events = [event for _ in range(3) for event in talk.until(Transcribed)]
    assert [e.reason for e in events if isinstance(e, SpeechStopped)] == ["limit", "limit", "silence"]
    heard = np.concatenate([given["audio"].samples for given in ears.heard])
    assert np.array_equal(np.trim_zeros(heard), speech)


def test_without_detection_audio_past_the_limit_is_refused(talk):
    talk.update(max_turn_seconds=4, detect_turns=False)
    talk.say(3)
    assert code_of(talk.say, 2) == code_of(talk.add_audio, msr.Audio(np.zeros(5000), 1000)) == "too_long"
    assert talk.get(talk.commit_audio()).audio_seconds == 3


def test_an_idle_line_closes_though_silence_keeps_coming(talk):
    talk.update(idle_seconds=0.3)
    with pytest.raises(msr.Refused, match="closed"):
        while True:
            talk.say(0.1)
    assert list(talk) == [Closed("idle", "nothing was said for 0.3 s")]


def seconds_of(events):
    return sum(event.audio.duration for event in events if isinstance(event, ReplyAudio))


@pytest.fixture
def ask_for(writer, wait):
    """Has a reply of so many minutes written, of which nothing is read. A minute is 3.7 MB."""
    writer.answer = lambda chat: "On it goes. " * 100 * int(chat[-1]["content"])

    def ask(talk, minutes):
        talk.send_text(str(minutes))
        wait(lambda: not talk._replies.running)

    return ask


def test_a_reader_that_stops_loses_the_talk_and_its_sound(talk, ask_for, wait):
    talk.update(unread_seconds=0.5)
    ask_for(talk, 2)
    wait(lambda: talk.closed)
    *events, closed = talk
    assert closed.reason == "not_read" and not seconds_of(events) and talk.texts == ["2", ""]


def test_slow_readers_hold_no_slot_and_get_everything(toys, closing, talk_with, wait):
    engine = closing(msr.Engine.load(toys, overrides={"stages.llm.max_batch": 1, "stages.tts.max_batch": 1}))
    engine.stage("llm").answer = lambda chat: "On it goes. " * 300
    talks = [talk_with(engine) for _ in "ab"]
    for talk in talks:
        talk.send_text("hello")
    wait(lambda: not any(talk._replies.running for talk in talks))
    assert not any(engine.status().slots_held.values())
    assert [seconds_of(talk.until()) for talk in talks] == pytest.approx([180] * 2, abs=0.1)


def test_a_reply_too_far_ahead_of_its_reader_ends_and_can_still_be_played(talk, ask_for, monkeypatch):
    monkeypatch.setattr(_reply, "MAX_SOUND_BYTES", 1 << 20)
    ask_for(talk, 1)
    *events, end = talk.until()
    assert (end.status, end.code) == ("failed", "not_read") and 16 < seconds_of(events) < 18
    assert len(end.messages[0].text) == pytest.approx(20 * seconds_of(events), abs=2)
    talk.played(end.messages[0].id, 0.6)
    talk.interrupt()
    assert talk.texts[1] == "On it goes."


def test_when_all_talks_hold_too_much_the_one_with_the_most_goes(engine, talk_with, ask_for, monkeypatch):
    monkeypatch.setattr(_outbox, "OWN_BYTES", 1 << 20)
    monkeypatch.setattr(_outbox, "SHARED_BYTES", 12 << 20)
    hoarder, other = talk_with(engine), talk_with(engine)
    ask_for(hoarder, 3)
    assert not hoarder.closed
    ask_for(other, 1)
    *events, closed = hoarder
    assert "this one had the most" in closed.error and not seconds_of(events)
    assert seconds_of(other.until()) == pytest.approx(60, abs=0.1) and not _outbox._borrowed


def test_unread_events_of_the_applications_own_making_are_limited_too(talk):
    with pytest.raises(msr.Refused, match="closed"):
        for _ in range(70):
            talk.add(Message("user", "x" * 10**6))
    assert talk.unread()[-1].reason == "not_read"


def test_audio_faster_than_it_is_transcribed_is_refused_until_there_is_room(
    talk, ears, question, monkeypatch
):
    monkeypatch.setattr(_floor, "MAX_WAITING_SECONDS", 3)
    talk.update(auto_reply=False)
    ears.held = True
    talk.say(question, 1, question, 1)
    assert code_of(talk.say, question, 1) == "busy"
    ears.held = False
    talk.until(Transcribed), talk.until(Transcribed)
    talk.say(question, 1)
    assert talk.until(Transcribed)[-1].message == talk.messages[2]


def test_a_full_engine_is_tried_for_a_while(toys, closing, talk_with, wait, monkeypatch):
    engine = closing(msr.Engine.load(toys, max_live=1))
    first, second = talk_with(engine, speak=False), talk_with(engine)
    engine.stage("llm").held_after = 9
    first.send_text("endless")
    wait(lambda: engine.status().live)
    monkeypatch.setattr(_requests, "_BUSY_SECONDS", 0.05)
    assert second.ask("hello").code == "busy"
    monkeypatch.setattr(_requests, "_BUSY_SECONDS", 100)
    second.reply()
    first.close()
    assert second.until()[-1].status == "completed"


def test_the_history_is_limited_where_no_context_limits_it(talk, monkeypatch):
    monkeypatch.setattr(_history, "MAX_MESSAGES", 20)
    for _ in range(10):
        talk.add(Message("system", "rule"))
    assert code_of(talk.add, Message("system", "rule")) == "too_long"
    for n in range(50):
        talk.add(Message("user", str(n)))
    assert talk.texts == ["rule"] * 10 + [str(n) for n in range(40, 50)]


def test_replies_at_once_are_limited(talk, writer):
    writer.held_after = 0
    talk.send_text("hello")
    asides = [talk.reply(keep=False) for _ in range(4)]
    assert code_of(talk.reply) == code_of(talk.reply, keep=False) == "reply_in_progress"
    talk.cancel(asides[0])
    assert talk.reply(keep=False) not in asides


def test_closing_in_mid_work_leaves_no_thread_and_no_request(engine, talk_with, ears, question, wait):
    before = set(threading.enumerate())
    talk = talk_with(engine)
    talk.send_text("endless")
    talk.until(ReplyAudio)
    ears.held = True
    talk.say(question, 1, question, 0.2)
    talk.reply(keep=False)
    talk.close()
    wait(lambda: set(threading.enumerate()) <= before and not engine.status().live)
    assert talk.unread()[-1] == Closed("closed") and talk.next_event() is None
    assert code_of(talk.send_text, "hello") == "closed" and not any(engine.status().slots_held.values())


@pytest.mark.slow
def test_an_hour_of_talk_holds_level_memory(talk, writer, question):
    """Samples are NumPy's here, so that tracemalloc sees them."""
    talk.update(context_tokens=200)
    writer.answer = lambda chat: "Here is the answer. That is all."

    def go_on_until(minutes):
        while talk.audio_seconds < 60 * minutes:
            # Half of a reply is played, and the next turn has a pause in it.
            talk.say(question, 0.25)
            talk.say(question, 1)
            talk.played(talk.until()[-1].messages[0].id, 1)
            talk.say(25)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    go_on_until(1)
    tracemalloc.start()
    try:
        early, late = go_on_until(15), go_on_until(60)
    finally:
        tracemalloc.stop()
    # One turn's sound is 250 kB, and 90 turns lie between the two.
    assert late - early < 500_000 and len(talk.messages) < 50
