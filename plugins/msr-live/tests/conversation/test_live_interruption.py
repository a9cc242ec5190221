"""Speech over a reply, and the words that the history keeps. The toy voice says 20 characters a second."""

import threading

import numpy as np
import pytest

import msr_framework as msr
from msr_live import Interrupted, MessageTruncated, ReplyAudio, ReplyEnded, ReplyText, Transcribed
from msr_live._sound import Sound

FIRST, SECOND = "First comes this one.", "Then there is a second sentence."


@pytest.fixture
def mid_reply(talk, writer):
    """Two sentences have been read as sound, and the third is being written. Gives the message's id."""
    writer.held_after = 12
    talk.send_text("story")
    talk.until(ReplyAudio)
    return talk.until(ReplyAudio)[-1].message_id


def test_speech_cancels_the_reply_at_once_and_is_the_next_turn(
    talk, engine, writer, question, mid_reply, wait
):
    talk.played(mid_reply, 1.1)
    talk.say(question[:11000])
    events = [event for event in talk.until() if not isinstance(event, ReplyText)]
    assert [type(event).__name__ for event in events] == ["SpeechStarted", "Interrupted", "ReplyEnded"]
    assert (events[-1].status, events[-1].messages[0].text) == ("interrupted", FIRST)
    wait(lambda: not engine.status().live)
    talk.say(question[11000:], 1)
    assert {event.message_id for event in talk.until() if isinstance(event, ReplyAudio)} == {
        talk.messages[3].id
    }
    assert [message["content"] for message in writer.asked[-1]] == ["story", FIRST, "2 seconds"]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0, ""),
        (0.1, ""),
        (0.7, "First comes"),
        (1.1, FIRST),
        (1.7, f"{FIRST} Then there"),
        (99, f"{FIRST} {SECOND}"),
    ],
)
def test_only_whole_words_that_were_played_stay(talk, mid_reply, seconds, words):
    talk.played(mid_reply, seconds)
    talk.interrupt()
    assert talk.texts == ["story", words]


def test_words_always_come_before_their_sound(talk):
    for _ in range(50):
        talk.send_text("story")
        letters = 0
        for event in talk.until():
            letters += len(event.text) if isinstance(event, ReplyText) else 0
            letters -= round(20 * event.audio.duration) if isinstance(event, ReplyAudio) else 0
            assert letters >= 0


def test_with_no_word_of_playing_the_sound_that_was_read_counts(talk, mid_reply):
    talk.interrupt()
    assert talk.texts == ["story", f"{FIRST} {SECOND}"]


def test_a_finished_reply_that_is_still_playing_is_cut(talk, question):
    reply = talk.ask("story").messages[0]
    talk.played(reply.id, 1.1)
    talk.say(question[:11000])
    _, interrupted, truncated = talk.until(MessageTruncated)
    assert interrupted == Interrupted() and truncated == MessageTruncated(talk.get(reply.id), requested=False)
    assert (truncated.message.text, truncated.message.audio_seconds) == (FIRST, 1.1)


def test_a_finished_reply_whose_sound_is_unread_is_cut(talk, wait):
    talk.send_text("story")
    talk.until(ReplyAudio)
    wait(lambda: not any(thread.name == "msr-live reply" for thread in threading.enumerate()))
    talk.interrupt()
    assert talk.texts == ["story", FIRST] and not any(isinstance(e, ReplyAudio) for e in talk.unread())


def test_a_reply_that_was_played_out_is_left_alone(talk, question):
    reply = talk.ask("story").messages[0]
    talk.played(reply.id, reply.audio_seconds)
    talk.say(question, 1)
    assert Interrupted() not in talk.until() and talk.get(reply.id) == reply


def test_truncate_corrects_the_history_afterwards(talk):
    reply = talk.ask("story").messages[0]
    assert talk.truncate(reply.id, 1000) == reply
    assert talk.truncate(reply.id, 1.1).text == talk.texts[1] == FIRST
    with pytest.raises(msr.Refused, match="spoken"):
        talk.truncate(talk.messages[0].id, 1)


def test_truncating_a_reply_in_progress_cancels_it(talk, mid_reply):
    talk.truncate(mid_reply, 1.1)
    assert talk.until()[-1].status == "cancelled" and talk.texts == ["story", FIRST]


def test_a_cough_before_any_answer_was_heard_does_not_cost_the_answer(talk, ears, writer, question):
    ears.hear, writer.held_after = lambda audio: "", 0
    talk.send_text("hello")
    talk.say(question, 1)
    assert talk.until()[-1].status == "interrupted"
    writer.held_after = None
    assert talk.until()[-1].messages[0].text == "You said hello"


def test_without_interrupt_the_turn_is_answered_after_the_reply(talk, writer, question, mid_reply):
    talk.update(interrupt=False)
    talk.say(question, 1)
    talk.until(Transcribed)
    writer.held_after = None
    assert [talk.until()[-1].status for _ in "ab"] == ["completed"] * 2
    assert talk.texts[1].endswith("it ends.") and talk.texts[2:] == ["2 seconds", "You said 2 seconds"]


def test_typing_interrupts_too_and_a_written_reply_keeps_what_was_written(talk, writer, wait):
    talk.update(speak=False)
    writer.held_after = 4
    talk.send_text("story")
    wait(lambda: talk.texts[1:] == [FIRST + " "])
    talk.send_text("stop")
    assert [talk.until()[-1].status for _ in "ab"] == ["interrupted", "completed"]
    assert talk.texts == ["story", FIRST + " ", "stop", "You said stop"]


def test_a_reply_outside_the_talk_is_neither_interrupted_nor_kept(talk, writer, mid_reply):
    aside = talk.reply(keep=False, speak=False, messages=talk.messages[:1])
    talk.interrupt()
    writer.held_after = None
    ends = [talk.until(ReplyEnded)[-1] for _ in "ab"]
    assert [(end.reply_id == aside, end.status) for end in ends] == [
        (False, "interrupted"),
        (True, "completed"),
    ]
    assert len(talk.messages) == 2


def test_an_interruption_loads_no_engine(talk, mid_reply, monkeypatch):
    monkeypatch.delattr(msr.Engine, "load")
    talk.played(mid_reply, 1.1)
    talk.interrupt()
    assert talk.texts == ["story", FIRST]


def test_a_voice_that_gives_no_text_gets_an_estimate(talk, engine):
    engine.stage("tts").text_of = lambda piece: None
    reply = talk.ask("story").messages[0]
    assert talk.truncate(reply.id, 1.7).text == f"{FIRST} Then there"


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0.6, "Go on,"), (1.2, "Go on, then."), (2.4, "Go on, then."), (3.8, "Go on, then.\nA long")],
)
def test_pauses_hold_no_words_and_a_piece_may_take_several_chunks(seconds, words):
    sound, quiet = Sound(), np.zeros(100)
    sound.add(msr.Audio(np.r_[np.ones(100), quiet], 100, text="Go on, then.\n"), 0)
    sound.add(msr.Audio(np.r_[quiet[:50], np.ones(100)], 100, text="A long piece"), 0)
    sound.add(msr.Audio(np.ones(100), 100), 0)
    assert sound.heard(seconds) == words
