"""Patience in an unfinished sentence, a listener's words over a reply, and a microphone that stops."""

import numpy as np
import pytest

import msr_framework as msr
from msr_live import (
    Interrupted,
    ReplyAudio,
    SpeechStarted,
    SpeechStopped,
    Transcribed,
    _floor,
    _wording,
)

STORY = "First comes this one. Then there is a second sentence. The third is here too. And so it ends."
OPENING, WHOLE = "I'd like a table for", "I'd like a table for six."


@pytest.fixture(autouse=True)
def only_samples_count(monkeypatch):
    """The clock would make a loaded machine look like a microphone that stops, or a reply that is over."""
    monkeypatch.setattr(_floor, "_WORDS_SECONDS", 120)
    monkeypatch.setattr(_floor, "_LATE_SECONDS", 120)
    monkeypatch.setattr("msr_live._sound.time", type("Stopped", (), {"monotonic": lambda: 0.0}))


@pytest.fixture
def word(question):
    return question[:7000]


@pytest.fixture
def hesitant(ears):
    ears.hear = lambda audio: OPENING if audio.duration < 3 else WHOLE


def count(kind, events):
    return sum(isinstance(event, kind) for event in events)


@pytest.mark.parametrize("piece", [320, 10**6])
@pytest.mark.parametrize(
    ("pause", "patience", "turns"), [(0.8, 2, 1), (1.8, 2, 1), (2.4, 2, 2), (2.4, 3, 1), (0.8, 0, 2)]
)
def test_a_pause_in_an_unfinished_sentence_may_last_as_long_as_patience(
    talk, hesitant, question, weighed, piece, pause, patience, turns
):
    talk.update(auto_reply=False, patience_seconds=patience)
    sound = np.concatenate([question, np.zeros(round(16000 * pause)), question, np.zeros(56000)])
    for first in range(0, len(sound), piece):
        talk.say(sound[first : first + piece].astype(np.float32))
    assert count(SpeechStopped, weighed()) == turns
    assert talk.texts == ([WHOLE] if turns == 1 else [OPENING] * 2)


def test_a_finished_sentence_waits_for_no_patience(talk, ears, question):
    ears.hear = lambda audio: WHOLE
    talk.say(question, 0.9)
    assert talk.until()[-1].messages[0].text == f"You said {WHOLE}" and len(ears.heard) == 1


@pytest.mark.parametrize(
    ("said", "goes_on"), [("What is the capital?", True), ("Was ist die Hauptstadt?", False)]
)
def test_an_english_voice_that_breaks_off_is_waited_for_though_its_words_are_whole(
    talk, ears, question, weighed, said, goes_on
):
    ears.hear = lambda audio: said
    talk.update(auto_reply=False)
    ended = []
    for share in range(35, 80, 5):
        talk.say(0.5, question[: len(question) * share // 100], 1.5)
        ended.append(count(SpeechStopped, weighed()))
        talk.clear_audio()
        talk.unread()
    assert (0 in ended) == goes_on


@pytest.mark.parametrize(
    ("report", "turns"),
    [
        ({}, 1),
        ({"language": "en", "end_probability": 0.99}, 1),
        ({"language": "en", "end_probability": 0.2}, 0),
        ({"language": "nl", "end_probability": 0.2}, 1),
        ({"language": 7, "end_probability": "low"}, 1),
    ],
)
def test_an_english_sentence_is_waited_for_if_its_transcriber_doubts_its_end(
    talk, ears, question, weighed, report, turns
):
    ears.hear, ears.report = lambda audio: "Is Paris in France?", report
    talk.update(auto_reply=False)
    talk.say(0.5, question, 1.5)
    assert count(SpeechStopped, weighed()) == turns


def test_a_transcriber_that_is_not_pure_hears_no_sound_twice(toys, closing, talk_with, question):
    engine = closing(msr.Engine.load(toys, overrides={"stages.asr.pure": False}))
    talk, ears, pieces = talk_with(engine), engine.stage("asr"), iter([OPENING, "six."])
    ears.hear = lambda audio: next(pieces)
    talk.say(question, 1, question, 1)
    message = talk.until(Transcribed)[-1].message
    assert message.text == WHOLE
    assert sum(heard["audio"].duration for heard in ears.heard) == pytest.approx(message.audio_seconds)


def test_words_that_do_not_come_hold_up_no_turn_for_ever(talk, ears, question, monkeypatch):
    monkeypatch.setattr(_floor, "_WORDS_SECONDS", 0)
    ears.held = True
    talk.say(question, 1)
    assert talk.until(SpeechStopped)[-1].reason == "silence"
    ears.held = False
    assert talk.until()[-1].status == "completed"


@pytest.mark.parametrize("held", [False, True])
def test_a_reply_that_is_asked_for_answers_the_sound_that_came_before(
    talk, ears, hesitant, question, weighed, held
):
    talk.update(auto_reply=False)
    ears.held = held
    talk.say(question, 1)
    assert held or not count(SpeechStopped, weighed())
    talk.reply()
    ears.held = False
    assert talk.until()[-1].messages[0].text == f"You said {OPENING}"


@pytest.mark.parametrize("pause", [0, 0.25, 1])
def test_a_microphone_that_stops_ends_its_turn(talk, engine, hesitant, question, monkeypatch, wait, pause):
    monkeypatch.setattr(_floor, "_LATE_SECONDS", -1.8)
    talk.say(0.5, question)
    talk.say(pause)
    assert talk.until()[-1].messages[0].text == f"You said {OPENING}"
    wait(lambda: not engine.status().live)


@pytest.fixture
def playing(talk):
    """The whole story has been read, and half a second of it played."""
    reply = talk.ask("story").messages[0]
    talk.played(reply.id, 0.5)
    return reply


@pytest.mark.parametrize(
    "said",
    [
        "Uh-huh.",
        "Oh, okay!",
        "MM HMM",
        "OIC",
        "Um, home.",
        "(coughs)",
        "you",
        "Thank you.",
        "",
        "嗯。",
    ],
)
def test_a_listeners_word_leaves_a_reply_whole_and_is_no_turn(talk, ears, playing, word, weighed, said):
    ears.hear = lambda audio: said
    talk.say(0.5, word, 1)
    assert weighed() == [] and ears.heard and talk.texts == ["story", STORY]


def test_it_leaves_a_reply_that_is_being_written_to_go_on(talk, ears, writer, word, weighed):
    ears.hear, writer.held_after = lambda audio: "Okay.", 12
    talk.send_text("story")
    talk.until(ReplyAudio)
    talk.say(word, 1)
    assert not count(SpeechStarted | Interrupted, weighed())
    writer.held_after = None
    assert talk.until()[-1].status == "completed" and talk.texts == ["story", STORY]


@pytest.mark.parametrize(
    "said", ["Wait.", "Stop", "Okay, but why?", "And you?", "I'm home.", "Warte mal.", "停"]
)
def test_other_words_stop_it_and_are_answered(talk, ears, playing, word, said):
    ears.hear = lambda audio: said
    talk.say(0.6, word, 2.5)
    events = talk.until()
    assert [type(event) for event in events[:2]] == [SpeechStarted, Interrupted]
    assert events[0].at == pytest.approx(0.6, abs=0.12)
    assert talk.texts == ["story", "First", said, f"You said {said}"]


def test_a_stop_word_is_heeded_before_the_speech_is_over(talk, ears, playing, word):
    ears.hear = lambda audio: "Wait"
    talk.say(word)
    assert not count(SpeechStopped, talk.until(Interrupted))


@pytest.mark.parametrize(
    ("looks", "stops"),
    [
        (["That's what I'm saying.", "That's right."], False),
        (["Okay, I'm not sure.", "Okay, I said.", "Okay, I see."], False),
        (["Okay, but", "Okay, but why"], True),
        (["Go back.", "Go back to"], True),
    ],
)
def test_words_in_speech_that_goes_on_count_once_two_looks_agree(
    talk, ears, playing, question, wait, looks, stops
):
    given = iter(looks)
    ears.hear = lambda audio: next(given, looks[-1])
    for at in range(0, 14400, 800):
        talk.say(question[at : at + 800])
        wait(lambda: not talk._floor._turn.look)
    assert len(ears.heard) >= len(looks) and count(Interrupted, talk.unread()) == stops


@pytest.mark.parametrize(
    ("reply", "language"), [(STORY, "en"), ("Erst kommt dieser Satz. Dann kommt noch ein zweiter.", None)]
)
def test_only_the_first_looks_are_told_that_a_talk_is_english(talk, ears, writer, word, reply, language):
    writer.answer, ears.hear = lambda chat: reply, lambda audio: "Stop"
    talk.played(talk.ask("hm").messages[0].id, 0.1)
    talk.say(word[:6000])
    talk.until(Interrupted)
    talk.say(word[6000:], 1)
    talk.until(Transcribed)
    assert [ears.heard[at].get("language") for at in (0, -1)] == [language, None]


def test_long_speech_stops_it_though_no_words_have_come(talk, ears, playing, question):
    ears.held = True
    talk.say(question[:20000])
    assert count(Interrupted, talk.unread()) == 1


def test_a_long_sound_in_which_no_words_are_heard_leaves_it_whole(
    talk, ears, playing, question, wait, weighed
):
    ears.hear = lambda audio: ""
    talk.say(question[:10000])
    wait(lambda: talk._floor._turn.seen[1])
    talk.say(question[10000:22000], 1)
    assert weighed() == []


@pytest.mark.parametrize(("words", "stops"), [((), True), (["ja", "ach so"], False)])
def test_the_listeners_words_can_be_others_or_none(talk, ears, playing, word, weighed, words, stops):
    ears.hear = lambda audio: "Ach so, ja."
    talk.update(listener_words=words)
    talk.say(word, 1)
    assert count(Interrupted, weighed()) == stops


@pytest.mark.parametrize(("played", "is_a_turn"), [(0.1, False), (3.2, True), (4.5, True), (7.5, False)])
def test_okay_in_answer_to_a_question_is_a_turn(talk, ears, writer, word, weighed, played, is_a_turn):
    writer.answer = lambda chat: (
        f"I have found a table at the Italian place. Shall I book it for you? {STORY}"
    )
    talk.played(talk.ask("hello").messages[0].id, played)
    ears.hear = lambda audio: "Okay."
    talk.say(word, 1)
    weighed()
    assert ("Okay." in talk.texts) == is_a_turn


def test_a_reply_counts_as_playing_for_as_long_as_its_sound_lasts(talk, ears, word, weighed):
    talk.ask("story")
    ears.hear = lambda audio: "Okay."
    talk.say(3, word, 1)
    assert weighed() == []
    talk.say(1, word, 1)
    assert talk.until()[-1].messages[0].text == "You said Okay."


@pytest.mark.parametrize("said", ["Uh-huh.", ""])
@pytest.mark.parametrize("how", ["before we notice", "during it", "we took it for a turn"])
def test_a_reply_that_was_stopped_for_nothing_is_taken_up(talk, ears, writer, playing, question, said, how):
    ears.hear = lambda audio: said
    talk.played(playing.id, 1.1)
    if how == "before we notice":
        talk.truncate(playing.id, 1.1)
    talk.say(question[: 10**6 if how == "we took it for a turn" else 7000], *[1] * (how != "during it"))
    if how == "during it":
        talk.truncate(playing.id, 1.1)
        talk.say(1)
    assert talk.until()[-1].messages[0].audio_seconds
    *_, heard, asked = writer.asked[-1]
    assert heard["content"] == "First comes this one." and "Go on from where you stopped" in asked["content"]
    assert talk.texts[2] == said


@pytest.mark.parametrize(
    "text",
    [
        "I'd like a table for",
        "I'd like a table for.",
        "I'D LIKE A TABLE FOR",
        "i would like the",
        "Can you tell me why the?",
        "Send it to Anna and, um",
        "My order arrived yesterday but...",
        "Ich möchte einen Tisch für...",
        "Ich möchte einen Tisch für",
        "我想要，",
    ],
)
def test_these_are_unfinished(text):
    assert _wording.is_unfinished(text, "")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Yes.",
        "Turn it on.",
        "Who is this for?",
        "what are you talking about",
        "WHAT IS THE CAPITAL OF FRANCE",
        "Let's go with plan A.",
        'He said "stop."',
        "Mach das Licht an.",
        "Was ist das?",
        "Il y en a.",
        "Hvad er det for?",
        "Co to jest? Zrób to.",
        "今天天气怎么样",
        "วันนี้อากาศเป็นอย่างไร",
    ],
)
def test_these_are_not(text):
    assert not _wording.is_unfinished(text, "")


@pytest.mark.parametrize("text", ["Are okay.", "R, I see.", "R-I-C", "M-M-Hum", "at"])
def test_a_misheard_listeners_word_says_nothing(text):
    assert _wording.says_nothing(text, _wording.LISTENER_WORDS)


@pytest.mark.parametrize("text", ["Are you sure?", "You sure?", "Are we?", "Okay, B.", "Rick", "No."])
def test_a_few_short_words_may_say_something(text):
    assert not _wording.says_nothing(text, _wording.LISTENER_WORDS)


def test_a_transcriber_that_writes_no_full_stops_is_found_out():
    earlier = [[], ["Hello there", "How are you?"], ["Hello there", "How are you"]]
    assert [_wording.is_unfinished("Where is Paris", "", texts) for texts in earlier] == [True, True, False]


def test_the_rules_of_english_are_not_for_a_talk_in_another_language():
    assert [_wording.is_unfinished("I would like the.", name) for name in ("en-GB", "English", "de")] == [
        1,
        1,
        0,
    ]
