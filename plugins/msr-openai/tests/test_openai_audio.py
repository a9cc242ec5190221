import numpy as np
import pytest

import msr_framework as msr
from msr_framework import testing


def tone(seconds=0.5, rate=44_100):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
    return msr.Audio(np.stack([wave, wave]), rate)


def stream(*events):
    def answer(call):
        call.begin()
        for event in events:
            call.event(event)
        call.end()

    return answer


def delta(text):
    return {"type": "transcript.text.delta", "delta": text}


def chat_like(text, reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": reason}]}


DONE = {"type": "transcript.text.done", "text": " One two"}


def test_audio_is_sent_as_mono_at_16_khz(mock):
    outcome = mock.run("transcriber", {"audio": tone(), "language": "pt-BR"})
    assert outcome.values["text"] == "8000 samples"
    assert outcome.diagnostics == {"language": "pt", "audio_seconds": 0.5}
    form = mock.calls[0].body
    sent = msr.Audio.load(form.pop("file"))
    assert (sent.samples - tone().mono(16_000).samples).abs().max() < 1e-4
    assert form == {"model": b"far", "language": b"pt", "response_format": b"json", "stream": b"true"}


def test_a_request_can_ask_for_detection_in_place_of_the_stages_language(mock):
    for language in ("", "auto"):
        mock.run("transcriber", {"audio": tone(), "language": language}, language="de", stream=False)
    assert [call.body.get("language") for call in mock.calls] == [b"de", None]
    assert "stream" not in mock.calls[0].body


@pytest.mark.parametrize(
    ("events", "chunks"),
    [
        ([delta(" One"), delta(" two"), DONE], ["One", " two"]),
        ([DONE], ["One two"]),
        ([chat_like(" One"), chat_like(" two", "stop")], ["One", " two"]),
    ],
)
def test_a_transcript_streams(mock, events, chunks):
    mock.answer = stream(*events)
    assert mock.run("transcriber", {"audio": tone()}).chunks["text"] == chunks


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (stream(delta("One")), "before the transcript was complete"),
        (stream(chat_like("One", "length")), "cut the transcript short"),
        (lambda call: call.whole({"words": "One"}), "has no 'text'"),
    ],
)
def test_half_a_transcript_is_a_failure(mock, answer, cause):
    mock.answer = answer
    with pytest.raises(msr.RequestFailed, match=cause):
        mock.run("transcriber", {"audio": tone()})


def test_no_sound_needs_no_call(mock):
    assert (mock.run("transcriber", {"audio": tone(0)}).values["text"], mock.calls) == ("", [])


def test_each_piece_gives_one_chunk_at_the_servers_rate(mock):
    pieces = ["Hello there, ", " ... ", "€", "Bye."]
    chunks = mock.run("voice", {"text": testing.Chunks(*pieces)}).chunks["audio"]
    heard = ["".join(chr(round(sample * 32768)) for sample in chunk.samples.tolist()) for chunk in chunks]
    assert heard == [chunk.text for chunk in chunks] == ["Hello there, ", "€", "Bye."]
    assert {chunk.sample_rate for chunk in chunks} == {22_050}
    assert mock.calls[0].body == {
        "model": "far",
        "input": pieces[0],
        "voice": "alloy",
        "response_format": "wav",
    }


def test_instructions_go_to_the_server_only_if_there_are_any(mock):
    for instructions in ("Speak calmly.", ""):
        mock.run("voice", {"text": "Hi", "speech": {"instructions": instructions}})
    assert [call.body.get("instructions") for call in mock.calls] == ["Speak calmly.", None]


def test_the_stage_lists_its_voices_with_the_default_first(mock):
    settings = {"runner": "openai.voice", "config": mock.config(voice="ash", voices=["nova"])}
    overrides = {f"stages.tts.{key}": value for key, value in settings.items()}
    with msr.Engine.load("speak", overrides=overrides) as engine:
        assert engine.stage("tts").voices == ["ash", "nova"]


def test_a_request_chooses_its_voice_and_speed(mock):
    for speech in ({}, {"speaker": 3, "speed": 2}, {"voice": "nova", "speed": None}):
        mock.run("voice", {"text": "Hi", "speech": speech}, voice="ash", speed=1.5)
    sent = [(call.body["voice"], call.body["speed"]) for call in mock.calls]
    assert sent == [("ash", 1.5), (3, 2), ("nova", 1.5)]


def half_a_sound(call):
    call.begin("audio/wav")
    call.write(call.sound(np.ones(4000))[:4000])
    call.break_off()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(half_a_sound, "broke off"), (lambda call: call.whole({"ok": 1}), "no usable sound")],
)
def test_what_is_not_a_whole_sound_is_a_failure(mock, answer, cause):
    mock.answer = answer
    with pytest.raises(msr.RequestFailed, match=cause):
        mock.run("voice", {"text": "Hi"})


@pytest.mark.parametrize(
    ("runner", "inputs", "cause"),
    [
        ("transcriber", {"audio": tone(), "language": "12"}, "a code such as 'de'"),
        ("transcriber", {"audio": msr.Audio(np.zeros(15_000), 1)}, "max_seconds"),
        ("transcriber", {"audio": msr.Audio(np.full(9, np.nan), 8000)}, "not finite"),
        ("voice", {"text": "a" * 5000}, "text.sentences"),
        ("voice", {"text": "Hi", "speech": {"pitch": 2}}, "unknown speech key 'pitch'"),
        ("voice", {"text": "Hi", "speech": {"speed": 9}}, "from 0.25 to 4"),
        ("voice", {"text": "Hi", "speech": {"voice": "a", "speaker": 1}}, "not both"),
    ],
)
def test_bad_input_is_refused_at_submit(mock, runner, inputs, cause):
    with pytest.raises(msr.Refused, match=cause):
        mock.run(runner, inputs)
    assert not mock.calls


@pytest.mark.slow
def test_the_transcriber_keeps_the_stage_contract(mock):
    examples = [{"audio": tone(0.1), "language": "en"}, {"audio": tone(0.2)}]
    testing.check_conformance(mock.runners["transcriber"], examples, config=mock.config())


@pytest.mark.slow
def test_the_voice_keeps_the_stage_contract(mock):
    examples = [{"text": testing.Chunks("One. ", "Two.")}, {"text": "Three.", "speech": {"speed": 2}}]
    testing.check_conformance(mock.runners["voice"], examples, config=mock.config(), rechunk=False)
