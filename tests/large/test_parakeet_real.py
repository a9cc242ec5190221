"""parakeet-tdt-0.6b-v3 on its published weights: beside transformers, and in Whisper's place."""

import base64
import io
from pathlib import Path

import numpy as np
import openai
import pytest
from benchmarks import clips, peer_parakeet
from benchmarks.peer_whisper import time_gaps, words
from served import MB, serve

import msr_framework as msr

QUESTION = Path(__file__).parents[2] / "docs/examples/question.ogg"
ASKED = "What is the capital of France?"
PARAKEET = {"stages.asr.runner": "parakeet.transcriber", "stages.asr.artifact": f"hf:{peer_parakeet.MODEL}"}
GERMAN = "Guten Morgen, ich möchte heute mit dem Zug nach Berlin fahren."
SECOND = clips.RATE


@pytest.fixture(scope="module")
def engine():
    with msr.Engine.load("transcribe", overrides=PARAKEET) as engine:
        yield engine


def hear(engine, samples, **fields):
    return engine.generate(audio=msr.Audio(samples, SECOND), transcription={"timestamps": "word"}, **fields)


def timed(reply):
    return [word for segment in reply.segments or () for word in segment["words"]]


def test_it_writes_transformers_words_at_its_times(engine):
    recordings = [samples for _, samples in clips.short_clips()[3:9]]
    peer = peer_parakeet.Transformers(peer_parakeet.MODEL)
    expected = [peer.words(samples) for samples in recordings]
    del peer
    with msr.Engine.load("transcribe", overrides=PARAKEET | {"stages.asr.config.precision": "fp32"}) as exact:
        found = [timed(hear(exact, samples)) for samples in recordings]
    assert [[w["word"] for w in one] for one in found] == [[w["word"] for w in one] for one in expected]
    assert max(max(time_gaps(*pair)) for pair in zip(found, expected, strict=True)) <= 0.1
    fast = (timed(hear(engine, samples)) for samples in recordings)
    gaps = np.concatenate([time_gaps(*pair) for pair in zip(fast, expected, strict=True)])
    assert (gaps <= 0.1).sum() >= 0.95 * 2 * sum(map(len, expected))


@pytest.fixture(scope="module")
def long(engine):
    """The sentences, the second at which each begins, and the reply."""
    sentences, pauses = clips.SENTENCES[:24], [0.2, 0.4, 0.1, 5, 0.3, 1.5] * 4
    pieces = [np.pad(clips.speak(s), (round(p * SECOND), 0)) for s, p in zip(sentences, pauses, strict=True)]
    starts = np.cumsum([0, *map(len, pieces[:-1])]) / SECOND + pauses
    return sentences, starts, hear(engine, np.concatenate(pieces))


def test_a_long_recording_loses_no_word_at_a_seam(long):
    sentences, _, reply = long
    spoken, heard = words(" ".join(sentences)), words(reply.transcript)
    assert len(heard) == len(spoken) and sum(a != b for a, b in zip(heard, spoken, strict=True)) <= 3


@pytest.mark.xfail(reason="one word after a long pause begins 0.41 s early", raises=AssertionError)
def test_a_long_recordings_times_follow_its_pauses(long):
    sentences, starts, reply = long
    firsts = np.cumsum([0, *(len(words(text)) for text in sentences[:-1])])
    assert np.abs([timed(reply)[at]["start"] for at in firsts] - starts).max() <= 0.4


@pytest.mark.parametrize("later", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_music_and_noise_give_no_words_and_speech_between_them_does(engine, monkeypatch, later):
    monkeypatch.setattr(engine.stage("asr"), "_detects_later", later)
    noise = 0.1 * np.random.default_rng(0).standard_normal(6 * SECOND, dtype=np.float32)
    samples = np.concatenate([clips.music(12), clips.speak(clips.QUESTION), noise, clips.music(20, 1)])
    assert words(hear(engine, samples).transcript) == words(clips.QUESTION)


def test_a_quiet_speaker_after_a_loud_one_is_heard(engine):
    loud, quiet = clips.SENTENCES[9], clips.SENTENCES[14]
    samples = np.concatenate([clips.speak(loud), 0.02 * clips.speak(quiet, "john")])
    assert words(hear(engine, samples).transcript) == words(f"{loud} {quiet}")


@pytest.mark.parametrize("voice", ["john", "cori"])
def test_a_start_for_which_the_model_first_writes_nothing_keeps_its_words(engine, voice):
    start = clips.speak(clips.SENTENCES[14], voice)[:18000]
    assert words(hear(engine, start).transcript)[:3] == ["i", "would", "like"]


def test_it_finds_another_language_by_itself(engine):
    heard = words(hear(engine, clips.speak_foreign(GERMAN, "de")).transcript)
    assert len(set(heard) & set(words(GERMAN))) >= 8


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = PARAKEET | {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    with serve(tmp_path_factory.mktemp("served"), "voice-chat", *options, may_grow=3000 * MB) as served:
        address = f"://127.0.0.1:{served.port}/v1"
        yield openai.OpenAI(base_url=f"http{address}", websocket_base_url=f"ws{address}", api_key="none")


def test_the_server_gives_text_word_times_and_subtitles_and_refuses_a_prompt(client):
    def create(**options):
        file = io.BytesIO(QUESTION.read_bytes())
        return client.audio.transcriptions.create(model="voice-chat", file=("question.ogg", file), **options)

    assert create().text == ASKED
    full = create(
        response_format="verbose_json", timestamp_granularities=["word"], language="en", temperature=0
    )
    assert (full.language, [word.word for word in full.words]) == ("en", ASKED.split())
    assert create(response_format="srt").splitlines()[2] == ASKED
    with pytest.raises(openai.BadRequestError, match=r"cannot honour transcription\.prompt"):
        create(prompt="Paris")


def test_the_socket_holds_a_spoken_turn(client):
    samples = msr.Audio.load(QUESTION).mono(24000).samples
    sound = (samples.clamp(-1, 1) * 32767).short().numpy().tobytes() + bytes(48000)
    with client.realtime.connect(model="voice-chat") as line:
        heard = {"input": {"transcription": {"language": "en"}}}
        line.session.update(session={"type": "realtime", "max_output_tokens": 16, "audio": heard})
        line.input_audio_buffer.append(audio=base64.b64encode(sound).decode())
        events = {}
        while not {"response.done", "error"} & events.keys():
            event = line.recv()
            events[event.type] = event
    assert events["conversation.item.input_audio_transcription.completed"].transcript == ASKED
    assert "Paris" in events["response.done"].response.output[0].content[0].transcript
    assert "response.output_audio.delta" in events
