"""Spoken turns: where they begin and end, and what the model is then told."""

import base64
import itertools
import time
from pathlib import Path

import numpy as np
import pytest

import msr_framework as msr

pytestmark = pytest.mark.slow

TRANSCRIPT = "conversation.item.input_audio_transcription"


def kinds(events):
    return [kind for kind, _ in itertools.groupby(event.type for event in events)]


def words(response):
    [part] = response.output[0].content
    return part.transcript if part.type == "output_audio" else part.text


def test_several_spoken_turns_each_have_the_protocols_events_and_the_talk_so_far(served, line, question):
    line.update(instructions="Be brief.")
    chat, last = [{"role": "system", "content": "Be brief."}], None
    for said in ("One.", "Two more.", "And a third."):
        served.stage("ears").words = said
        line.play(0.5, question, 1)
        events = line.until("response.done")
        assert kinds(event for event in events if not event.type.endswith(".delta")) == [
            "input_audio_buffer.speech_started",
            "input_audio_buffer.speech_stopped",
            "input_audio_buffer.committed",
            "conversation.item.added",
            "conversation.item.done",
            f"{TRANSCRIPT}.completed",
            "response.created",
            "response.output_item.added",
            "conversation.item.added",
            "response.content_part.added",
            "response.output_audio.done",
            "response.output_audio_transcript.done",
            "response.content_part.done",
            "conversation.item.done",
            "response.output_item.done",
            "response.done",
        ]
        response, heard = events[-1].response, line.of(f"{TRANSCRIPT}.completed")[-1]
        assert {events[0].item_id, events[1].item_id, events[2].item_id, events[3].item.id} == {heard.item_id}
        assert (events[2].previous_item_id, heard.transcript) == (last, said)
        assert (response.status, words(response)) == ("completed", said)
        assert "".join(e.delta for e in events if e.type == "response.output_audio_transcript.delta") == said
        assert response.usage.output_tokens == len(said.split())
        assert served.stage("model").chat == [*chat, {"role": "user", "content": said}]
        chat += [{"role": role, "content": said} for role in ("user", "assistant")]
        last = response.output[0].id
    assert len({event.event_id for event in line.events}) == len(line.events)


@pytest.mark.parametrize("piece", [961, 4800, 1 << 20])
def test_speech_is_timed_in_samples_whatever_the_size_of_the_pieces(line, question, piece):
    line.update({"turn_detection": {"prefix_padding_ms": 300, "silence_duration_ms": 700}})
    line.play(2, question, 2, piece=piece)
    started, stopped = line.until("input_audio_buffer.speech_stopped")
    assert started.audio_start_ms == pytest.approx(2000 - 300, abs=150)
    assert stopped.audio_end_ms == pytest.approx(2000 + len(question) / 48 + 700, abs=200)


@pytest.mark.parametrize(("pause", "turns"), [(0.25, 1), (1.0, 2)])
def test_a_short_pause_ends_no_turn(line, question, pause, turns):
    line.update({"turn_detection": {"create_response": False}})
    line.play(question, pause, question, 1)
    line.update()
    assert len(line.of("input_audio_buffer.committed")) == turns
    assert not line.of("response.created")


@pytest.mark.parametrize(
    ("detection", "turns"),
    [
        ({"type": "server_vad"}, 2),
        ({"type": "semantic_vad"}, 1),
        ({"type": "semantic_vad", "eagerness": "high"}, 2),
    ],
)
def test_only_semantic_vad_waits_in_an_unfinished_sentence(served, line, question, detection, turns):
    served.stage("ears").words = "I'd like a table for"
    line.update({"turn_detection": detection | {"create_response": False}})
    line.play(question, 1.5, question, 2.5)
    assert line.expect(f"{TRANSCRIPT}.completed").usage.seconds // 3 == (turns == 1)


@pytest.mark.parametrize("stops_by_itself", [False, True])
def test_a_listeners_word_leaves_no_client_in_silence(served, line, question, stops_by_itself):
    [item] = line.ask("Here is the first. " + "And more. " * 30).output
    served.stage("ears").words = "Uh-huh."
    line.play(question[:21_000])
    if stops_by_itself:
        line.connection.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=2000)
    line.play(1)
    if stops_by_itself:
        assert line.sound(line.expect("response.done").response)
        assert "Go on" in served.stage("model").chat[-1]["content"]
    else:
        deadline = time.monotonic() + 60
        while not hasattr(served.stage("ears"), "seen") and time.monotonic() < deadline:
            time.sleep(0.01)
        line.update()
        served.wait_until_idle()
        assert line.item(item.id) == item and not line.of("input_audio_buffer.speech_started")


def test_hiss_and_hum_start_no_turn_and_hide_none(line, question, pcm):
    hiss = 0.1 * np.random.default_rng(0).standard_normal(72_000)
    hum = sum(0.1 / n * np.sin(2 * np.pi * 50 * n * np.arange(72_000) / 24_000) for n in range(1, 8))
    line.play(*(pcm(msr.Audio(noise, 24_000)) for noise in (hiss, hum)))
    line.update()
    assert not line.of("input_audio_buffer.speech_started")
    line.play(question, 1)
    assert line.expect("response.done").response.status == "completed"


def test_speech_over_a_reply_cancels_it_and_becomes_the_next_turn(served, line, question):
    line.add("Forever.")
    line.connection.response.create()
    first = line.expect("response.output_audio.delta")
    served.stage("ears").words = "Stop."
    line.play(question, 1)
    stopped = line.expect("response.done").response
    assert line.of("input_audio_buffer.speech_started")
    assert (stopped.status, stopped.status_details.reason) == ("cancelled", "turn_detected")
    assert (stopped.output[0].id, stopped.output[0].status) == (first.item_id, "incomplete")
    sent = len(line.sound(stopped))
    assert len(words(stopped).split()) == pytest.approx(sent / 24_000, abs=0.1)
    assert words(line.expect("response.done").response) == "Stop."
    assert len(line.sound(stopped)) == sent
    assert [turn["content"] for turn in served.stage("model").chat] == ["Forever.", words(stopped), "Stop."]


def test_speech_leaves_a_reply_alone_if_the_client_says_so(line, question):
    line.update({"turn_detection": {"interrupt_response": False}}, output_modalities=["text"])
    line.add("Forever.")
    line.connection.response.create()
    line.play(question, 1)
    line.expect(f"{TRANSCRIPT}.completed")
    line.connection.response.cancel()
    assert line.expect("response.done").response.status_details.reason == "client_cancelled"
    assert line.expect("response.done").response.status == "completed"


@pytest.mark.parametrize(
    ("played", "cut", "kept"),
    [
        (0, 0, ""),
        (2000, 2000, "Here is the first."),
        (99_000, 4000, "Here is the first. That was the second."),
    ],
)
def test_truncation_keeps_only_the_words_that_were_played(served, line, played, cut, kept):
    [item] = line.ask("Here is the first. That was the second.").output
    line.connection.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=played)
    assert line.expect("conversation.item.truncated").audio_end_ms == cut
    assert line.item(item.id).content[0].transcript == kept
    line.ask("Next.")
    told = [turn["content"] for turn in served.stage("model").chat if turn["role"] == "assistant"]
    assert told == [kept] * bool(kept)


def test_without_detection_a_turn_is_what_was_committed(line, question):
    assert line.update({"turn_detection": None}).audio.input.turn_detection is None
    assert line.refusal("input_audio_buffer.commit").code == "input_audio_buffer_commit_empty"
    line.play(question, 2)
    line.connection.input_audio_buffer.clear()
    assert kinds(line.until("input_audio_buffer.cleared")) == ["input_audio_buffer.cleared"]
    line.play(3)
    line.connection.input_audio_buffer.commit()
    line.connection.response.create()
    assert words(line.expect("response.done").response) == "3 seconds."
    assert line.of(f"{TRANSCRIPT}.completed")[0].usage.seconds == pytest.approx(3, abs=0.01)


def test_a_recording_can_be_an_item(line):
    part = {"type": "input_audio", "audio": base64.b64encode(bytes(96_000)).decode()}
    line.connection.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
    line.connection.response.create()
    assert words(line.expect("response.done").response) == "2 seconds."
    assert not line.of("input_audio_buffer.committed")


def test_transcription_takes_hints_can_be_switched_off_and_says_when_it_fails(served, line, question):
    asked = {"model": "gpt-4o-transcribe", "language": "de", "prompt": "Bridges.", "keywords": ["Köln"]}
    line.update({"transcription": asked})
    line.play(question, 1)
    line.expect("response.done")
    seen = served.stage("ears").seen
    assert (seen["language"], seen["transcription"]) == ("de", {"prompt": "Bridges. Köln"})
    line.update({"transcription": None})
    line.play(question, 1)
    assert not [kind for kind in kinds(line.until("response.done")) if TRANSCRIPT in kind]
    line.update({"transcription": {"language": "xx"}})
    line.play(question, 1)
    assert "unknown language" in line.expect(f"{TRANSCRIPT}.failed").error.message


def test_several_languages_and_an_effort_of_reasoning_are_passed_on(served, line, question):
    line.update({"transcription": {"languages": ["de", "fr"]}}, reasoning={"effort": "low"})
    line.play(question, 1)
    line.expect("response.done")
    assert served.stage("ears").seen["transcription"] == {"languages": ["de", "fr"]}
    assert served.stage("model").seen["sampling"] == {"reasoning_effort": "low"}


def test_a_transcriber_that_takes_only_sound_can_be_the_ears_of_voice_chat(serve, tmp_path, question):
    toys = Path(__file__).parents[1] / "conversation/toys/steps.py"
    (tmp_path / "ears.py").write_text(
        "import msr_framework as msr\n@msr.stage\ndef hear(audio: msr.Audio) -> str:\n    return 'Ahoy.'"
    )
    (tmp_path / "plain.toml").write_text(
        "schema_version = 1\nextends = 'voice-chat'\nlanes.think.device = 'cpu'\n"
        f"stages.asr.runner = 'ears.py:hear'\nstages.llm.runner = '{toys}:writer'\n"
        f"stages.tts.runner = '{toys}:voice'"
    )
    with msr.Engine.load(tmp_path / "plain.toml") as engine:
        line = serve(engines={"plain": engine}).call()
        line.update({"transcription": {"language": "en", "prompt": "Boats."}})
        line.play(question, 1)
        assert words(line.expect("response.done").response) == "You said Ahoy."


@pytest.mark.parametrize("models", [["voice"], ["voice", "ears"]])
def test_a_transcription_session_only_transcribes(serve, question, models):
    served = serve(*models)
    served.stage("ears", models[-1]).words = "Noted."
    line = served.call(extra_query={"intent": "transcription"})
    assert line.session.type == "transcription"
    line.update({"transcription": {"model": "whisper-1", "language": "en"}}, type="transcription")
    for _ in range(2):
        line.play(question, 1)
        assert line.expect(f"{TRANSCRIPT}.completed").transcript == "Noted."
    assert "transcription session" in line.refusal("response.create").message
    assert not line.of("response.created")


def test_a_replys_sound_is_one_unbroken_stream_at_24_khz(line):
    response = line.ask("Here is the first. That was the second.")
    samples = np.frombuffer(line.sound(response), "<i2") / 32768
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(96_000) / 24_000)
    assert len(samples) == len(tone)
    assert np.abs(samples - tone)[100:-100].max() < 0.002


def test_a_very_long_sentence_comes_in_events_that_a_client_accepts(line):
    assert len(line.sound(line.ask("a " * 90))) == 45 * 48_000
    assert max(len(event.delta) for event in line.of("response.output_audio.delta")) < 100_000


@pytest.mark.parametrize("name", ["audio/pcmu", "audio/pcma"])
def test_telephone_sound_goes_out_and_comes_back_as_the_same_tone(served, line, name):
    line.update({"format": {"type": name}, "turn_detection": None}, {"format": {"type": name}})
    sound = line.sound(line.ask("Two words."))
    assert len(sound) == 8000
    line.play(sound)
    line.connection.input_audio_buffer.commit()
    line.expect(f"{TRANSCRIPT}.completed")
    heard = served.stage("ears").seen["audio"]
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(heard.sample_rate) / heard.sample_rate)
    assert np.abs(heard.samples.numpy() - tone)[200:-200].max() < 0.03
