"""Where a spoken turn begins and ends, and the work that is done in its pauses."""

import asyncio
import contextlib
import itertools
import re

import numpy as np
import pytest

import msr_framework as msr
import msr_live
from msr_live import ReplyEnded, SpeechStarted, SpeechStopped, Transcribed


def kinds(events):
    return [name for name, _ in itertools.groupby(type(event).__name__ for event in events)]


def times(events):
    return [event.at for event in events if isinstance(event, SpeechStarted | SpeechStopped)]


def test_a_spoken_turn_gives_its_events_in_order(talk, question):
    talk.say(1, question, 1)
    events = talk.until()
    opening = [
        "SpeechStarted",
        "SpeechStopped",
        "MessageAdded",
        "Transcribed",
        "ReplyStarted",
        "MessageAdded",
    ]
    assert kinds(events)[:6] == opening and set(kinds(events)[6:-1]) == {"ReplyText", "ReplyAudio"}
    assert times(events) == pytest.approx([1, 1 + len(question) / 16000], abs=0.12)
    assert talk.texts == ["2 seconds", "You said 2 seconds"]
    assert events[0].message_id == events[3].message.id == talk.messages[0].id
    assert (events[-1].status, events[-1].messages) == ("completed", talk.messages[1:])
    assert events[-1].usage == msr_live.Usage(2, 4)


@pytest.mark.parametrize(
    ("pause", "silence", "turns"), [(0.3, 0.5, 1), (0.45, 0.5, 1), (0.8, 0.5, 2), (0.8, 1, 1)]
)
def test_only_a_pause_of_the_set_length_ends_a_turn(talk, question, pause, silence, turns):
    talk.update(auto_reply=False, silence_seconds=silence, patience_seconds=0)
    talk.say(0.5, question, pause, question, 1.5)
    assert len(times(talk.unread())) == 2 * turns


@pytest.mark.parametrize("lead", [0, 0.013, 0.2, 1, 1.008, 1.016, 1.024, 3.021])
def test_the_transcriber_gets_the_first_syllable_and_the_last(talk, ears, question, lead):
    talk.say(lead, question, 1)
    talk.until(Transcribed)
    heard = ears.heard[-1]["audio"].samples.numpy()
    assert np.array_equal(np.trim_zeros(heard), question) and len(heard) < len(question) + 0.6 * 16000


@pytest.mark.parametrize("rate", [16000, 44100])
def test_the_size_of_the_pieces_changes_nothing(engine, talk_with, ears, question, rate):
    quiet = np.zeros(12000, np.float32)
    mono = msr.Audio(np.concatenate([quiet, question, quiet, question, quiet]), 16000).mono(rate).samples
    ears.hear = lambda audio: f"{len(audio.samples)} {audio.samples.abs().sum():.1f}"
    sizes = np.random.default_rng(0).integers(0, 3000, 1000)
    results = []
    for cuts in ([], range(0, len(mono), 61), range(0, len(mono), rate // 50), np.cumsum(sizes)):
        talk = talk_with(engine, auto_reply=False)
        for piece in np.split(np.stack([mono, mono]), cuts, axis=1):
            talk.push_audio(msr.Audio(piece, rate))
        results.append((times(talk.until(Transcribed) + talk.until(Transcribed)), talk.texts))
    assert len(results[0][0]) == 4 and results[1:] == [results[0]] * 3


def test_the_rate_may_change_between_pieces(talk, question):
    talk.push_audio(msr.Audio(np.zeros(48000, np.float32), 48000))
    talk.push_audio(msr.Audio(question, 16000).mono(8000))
    talk.say(1)
    assert times(talk.until()) == pytest.approx([1, 1 + len(question) / 16000], abs=0.2)


def test_turns_that_come_faster_than_real_time_are_transcribed_in_order_and_answered_once(talk, question):
    talk.say(*(part for count in (1, 2, 3) for part in (np.tile(question, count), 1)))
    transcripts = [event.message.text for event in talk.until() if isinstance(event, Transcribed)]
    assert len(set(transcripts)) == 3 and transcripts == sorted(transcripts)
    assert talk.texts == [*transcripts, "You said " + "\n".join(transcripts)]


def test_the_answer_is_made_in_the_pause_and_shown_only_after_it(talk, engine, ears, writer, question, wait):
    talk.say(0.5, question, 0.25)
    wait(lambda: engine.stage("tts").said)
    assert kinds(talk.unread()) == ["SpeechStarted"] and talk.messages == ()
    talk.say(0.5)
    assert talk.until()[-1].messages[0].text == "You said 2 seconds"
    assert len(ears.heard) == len(writer.asked) == 1


def test_only_the_start_of_a_long_answer_is_made_ahead(talk, engine, writer, question, wait):
    writer.answer = lambda chat: "On it goes. " * 30
    talk.say(0.5, question, 0.25)
    wait(lambda: writer.written >= 32 and len(engine.stage("tts").said) >= 2)
    assert writer.written == 32
    talk.say(0.5)
    assert talk.until()[-1].usage.completion_tokens == 90


def test_the_answer_is_dropped_unseen_if_the_speaker_goes_on(talk, engine, writer, question, wait):
    writer.held_after = 2
    talk.say(0.5, question, 0.25)
    wait(lambda: writer.asked)
    talk.say(question[:8000])
    wait(lambda: not engine.status().live)
    writer.held_after = None
    talk.say(question[8000:], 1)
    events = talk.until()
    assert "2 seconds" not in str(events) and talk.texts == ["4 seconds", "You said 4 seconds"]


def test_an_answer_made_ahead_is_not_used_once_the_instructions_have_changed(talk, writer, question, wait):
    talk.say(0.5, question, 0.25)
    wait(lambda: writer.asked)
    talk.update(instructions="Be brief.")
    talk.say(0.5)
    talk.until()
    assert [chat[0]["role"] for chat in writer.asked] == ["user", "system"]


@pytest.mark.parametrize("end", ["clear", "commit", "no reply", "interrupted at once", "close"])
def test_an_answer_that_nothing_takes_frees_its_slots(talk, engine, ears, writer, question, wait, end):
    writer.held_after = 0
    talk.say(0.5, question, 0.25)
    wait(lambda: writer.asked)
    if end == "no reply":
        talk.update(auto_reply=False)
        talk.say(1)
    elif end == "interrupted at once":
        talk.say(1, question[:8000])
    else:
        {"clear": talk.clear_audio, "commit": talk.commit_audio, "close": talk.close}[end]()
    wait(lambda: not engine.status().live)
    assert len(writer.asked) == 1


def test_without_work_ahead_nothing_is_asked_in_a_pause(talk, engine, ears, question):
    talk.update(work_ahead=False)
    talk.say(0.5, question, 0.25)
    talk.say(question, 1)
    talk.until()
    assert len(ears.heard) == 1


def test_a_turn_with_no_words_gets_no_reply(talk, ears, question):
    ears.hear = lambda audio: " "
    talk.say(question, 1)
    assert talk.until(Transcribed)[-1].message.text == "" and talk.unread() == []


def test_the_talk_goes_on_after_a_failed_transcription(talk, ears, question):
    ears.hear, usual = lambda audio: 1 / 0, ears.hear
    talk.say(question, 1)
    assert "division by zero" in talk.until(msr_live.TranscriptionFailed)[-1].error
    ears.hear = usual
    talk.say(question, 1)
    assert talk.until()[-1].messages[0].text == "You said 2 seconds"


def test_turns_can_be_ended_by_hand(talk, ears, question):
    talk.update(detect_turns=False, language="de")
    talk.say(question, 3)
    talk.clear_audio()
    with pytest.raises(msr.Refused, match="no audio"):
        talk.commit_audio()
    talk.say(question, 2, question)
    assert talk.unread() == [] and talk.commit_audio(id="mine") == "mine"
    talk.reply()
    talk.until()
    assert talk.texts == ["5 seconds", "You said 5 seconds"] and talk.messages[0].id == "mine"
    assert [heard["language"] for heard in ears.heard] == ["de"]


def test_a_recording_can_be_put_anywhere_in_the_history(talk, question):
    talk.ask("hello")
    added = talk.add_audio(msr.Audio(question, 16000), first=True)
    assert talk.until(Transcribed)[-1].message == talk.get(added.id) == talk.messages[0]
    assert talk.texts == ["2 seconds", "hello", "You said hello"] and talk.unread() == []


def test_bad_samples_are_refused_and_do_not_deafen_it(talk, question):
    with pytest.raises(msr.Refused, match="NaN"):
        talk.say(np.full(1000, np.nan, np.float32))
    talk.say(question, 1)
    assert talk.until()[-1].status == "completed"


def test_the_manuals_program_runs(engine, examples, monkeypatch, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (examples / "../live.md").read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(examples)
    monkeypatch.setattr(msr.Engine, "load", lambda name: contextlib.nullcontext(engine))
    exec(program, {})
    assert capsys.readouterr().out == "You: 2 seconds\nYou said 2 seconds"


def test_async_for_reads_the_events_and_a_cancelled_reader_loses_none(talk, question):
    async def read():
        events = []
        async for event in talk:
            events.append(event)
            if isinstance(event, ReplyEnded):
                talk.close()
        return events

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read(), 0.01)
        return await asyncio.gather(read(), asyncio.to_thread(talk.say, question, 1))

    events, _ = asyncio.run(main())
    assert kinds(events)[0] == "SpeechStarted" and kinds(events)[-2:] == ["ReplyEnded", "Closed"]
