"""`meeting` with whisper-base and the real weights of CAM++, on Piper's voices."""

import numpy as np
import openai
import pytest
import torch
from benchmarks import campplus, clips
from served import serve

import msr_framework as msr
from msr_speakers._embedder import WINDOW, Embedder, filter_banks

LONG = [text for text in clips.SENTENCES if len(text) > 55]


def talk(voices, gap=0.3):
    turns = [clips.speak(text, voice) for text, voice in zip(LONG, voices, strict=False)]
    return np.concatenate([np.pad(turn, (0, int(gap * clips.RATE))) for turn in turns])


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meeting")
    with serve(folder, "meeting", "--set", f"stages.speakers.artifact={campplus.onnx_file()}") as served:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{served.port}/v1", api_key="none", max_retries=0)

        def ask(samples, response_format="diarized_json", **options):
            msr.Audio(samples, clips.RATE).save(file := folder / "talk.wav")
            return client.audio.transcriptions.create(
                model="gpt-4o-transcribe-diarize", file=file, response_format=response_format, **options
            )

        yield ask


def turns_of(segments):
    names = [segment.speaker for segment in segments]
    return "".join(name for name, before in zip(names, [None, *names], strict=False) if name != before)


def test_the_vectors_are_those_of_the_model_in_torch():
    samples = clips.speak(LONG[0])[:WINDOW]
    banks = torch.from_numpy(filter_banks(samples / (2 * abs(samples).max())))
    expected = campplus.reference()((banks - banks.mean(0))[None]).flatten().detach().numpy()
    assert Embedder(campplus.onnx_file(), 2).embed(samples) @ expected / np.linalg.norm(expected) > 0.9999


def test_openais_client_learns_who_spoke_in_every_format(ask):
    samples = talk(["ljspeech", "john", "cori", "john", "ljspeech", "cori"])
    whole = ask(samples)
    assert turns_of(whole.segments) == "ABCBAC"
    assert " ".join(segment.text for segment in whole.segments) == whole.text
    streamed = [event for event in ask(samples, stream=True) if event.type == "transcript.text.segment"]
    assert [one.model_dump() for one in streamed] == [one.model_dump() for one in whole.segments]
    assert turns_of(ask(samples, "verbose_json").segments) == "ABCBAC"
    assert all(f"\n{name}: " in ask(samples, format) for name, format in [("B", "srt"), ("C", "vtt")])
    assert len({one.speaker for one in ask(samples, extra_body={"msr_speakers": 2}).segments}) == 2


@pytest.mark.parametrize("voice", clips.VOICES)
def test_one_speaker_comes_out_as_one_even_around_music(ask, voice):
    samples = np.concatenate([clips.music(8), talk([voice] * 4), clips.music(5, 1), talk([voice] * 2)])
    assert turns_of(ask(samples).segments) == "A"


def test_a_far_quieter_speaker_is_told_apart(ask):
    samples = np.concatenate([talk(["john"] * 2), 0.05 * talk(["cori"] * 2), talk(["john"])])
    assert turns_of(ask(samples).segments) == "ABA"


def test_silence_has_no_speakers(ask):
    assert ask(np.zeros(3 * clips.RATE, np.float32)).segments == []


def test_an_option_that_the_transcriber_cannot_honour_is_the_clients_fault(ask):
    with pytest.raises(openai.BadRequestError, match="klingon"):
        ask(talk(["john"]), languages=["klingon"])
