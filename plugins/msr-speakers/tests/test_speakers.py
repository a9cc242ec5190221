"""The stage and its topology, with a toy embedder."""

from pathlib import Path
from typing import Annotated, NamedTuple

import onnx
import pytest
import torch

import msr_framework as msr
import msr_speakers
from msr_framework import testing

[LABEL] = msr_speakers.msr_runners()


@pytest.fixture(scope="module")
def stage(embedder):
    with testing.Harness(LABEL, artifact=embedder) as harness:
        yield harness


def names(outcome):
    return "".join(segment["speaker"] for segment in outcome.values["segments"])


def test_a_segment_is_cut_where_the_speaker_changes_and_names_come_in_order(stage, talk):
    outcome = stage.run(talk("21120"))
    assert [(one["speaker"], one["start"], one["end"]) for one in outcome.values["segments"]] == [
        ("A", 0, 3),
        ("B", 4, 11),
        ("A", 12, 15),
        ("C", 16, 19),
    ]
    assert outcome.values["text"] == (
        "A: This is voice 2.\nB: This is voice 1. This is voice 1.\nA: This is voice 2.\nC: This is voice 0."
    )
    assert outcome.diagnostics == {"speakers": 3, "seconds": {"A": 6, "B": 7, "C": 3}}


def test_one_speaker_comes_out_as_one_and_the_segment_is_as_it_was(stage, talk):
    inputs = talk("111")
    inputs["segments"][0]["tokens"] = [1, 2]
    assert stage.run(inputs).values["segments"] == [inputs["segments"][0] | {"speaker": "A"}]
    assert "speaker" not in inputs["segments"][0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_it_takes_the_number_of_speakers(stage, talk, count):
    assert len(set(names(stage.run(talk("012012") | {"speakers": count})))) == count


@pytest.mark.parametrize("count", [0, -1, 65, 2.5, True, "two", [2]])
def test_a_number_that_cannot_be_is_refused(stage, talk, count):
    with pytest.raises(msr.Refused, match="speakers must be a whole number from 1 to 64"):
        stage.run(talk("0") | {"speakers": count})


def test_rate_channels_and_level_make_no_difference(stage, talk):
    inputs = talk("0110")
    mono = inputs["audio"].mono(44100).samples
    stereo = msr.Audio(0.2 * torch.stack([mono, 0.5 * mono]), 44100)
    assert names(stage.run(inputs | {"audio": stereo})) == "ABA"


def test_segments_with_no_words_stay_whole(stage, talk):
    segments = [{"start": 4 * at, "end": 4 * at + 3, "text": "Words."} for at in (2, 0, 1)]
    assert names(stage.run(talk("010") | {"segments": segments})) == "AAB"


@pytest.mark.parametrize("samples", [0, 100, 16000])
def test_words_over_silence_still_get_a_speaker(stage, samples):
    segments = [{"start": 0, "end": 0, "text": "One."}, {"start": 0, "end": 5, "text": "Two."}]
    inputs = {"audio": msr.Audio(torch.zeros(samples), 16000), "segments": segments, "speakers": 3}
    assert names(stage.run(inputs)) == "AA"


def test_no_words_give_no_speakers_and_the_segments_of_another_recording_are_refused(stage, talk):
    assert stage.run(talk("0") | {"segments": []}).diagnostics["speakers"] == 0
    with pytest.raises(msr.RequestFailed, match="refused the request: the segments begin after the audio"):
        stage.run(talk("0") | {"segments": [{"start": 60, "end": 61, "text": "Late."}]})


def test_it_keeps_the_contract(embedder, talk):
    testing.check_conformance(LABEL, [talk("01"), talk("2")], artifact=embedder, rechunk=False)


def test_a_file_that_is_no_embedder_is_refused_by_name(embedder, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(Path(embedder).read_bytes()[:-40])
    other = '<ir_version: 8, opset_import: ["": 13]> m (float[N,T,80] x) => (float[N,T,80] y) {y = Abs(x)}'
    onnx.save(onnx.parser.parse_model(other), tmp_path / "other.onnx")
    for name, cause in [
        ("cut.onnx", "cut.onnx is damaged"),
        ("other.onnx", "other.onnx is damaged, or is no speaker embedder"),
        ("", "found cut.onnx, other.onnx"),
    ]:
        with pytest.raises(msr.LoadError, match=cause):
            testing.run(LABEL, {}, artifact=str(tmp_path / name))


class Heard(NamedTuple):
    text: str
    segments: Annotated[list, msr.Kind("segments")]


@pytest.mark.parametrize("options", [None, {"prompt": "Names"}, {"timestamps": "segment"}])
def test_meeting_asks_for_word_times_whatever_else_the_request_asks_for(embedder, talk, options):
    inputs, asked = talk("010"), []

    @msr.stage
    def ears(audio: msr.Audio, transcription: dict) -> Heard:
        asked.append(transcription)
        return Heard(inputs["segments"][0]["text"], inputs["segments"])

    overrides = {"stages.asr.runner": "ears", "stages.speakers.artifact": embedder}
    runners = msr.StageRegistry([ears, LABEL, msr_speakers.word_times])
    with msr.Engine.load(
        "meeting", overrides=overrides | {"stages.timed.runner": "word_times"}, runners=runners
    ) as engine:
        reply = engine.generate(audio=inputs["audio"], transcription=options)
        assert list(engine.terminals) == ["dialogue", "transcript", "segments"]
    assert asked == [(options or {}) | {"timestamps": "word"}]
    assert [line[0] for line in reply.dialogue.splitlines()] == ["A", "B", "A"]
    assert " ".join(segment["text"] for segment in reply.segments) == reply.transcript
