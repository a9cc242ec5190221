"""On a GPU, with random weights in the shape of whisper-base."""

import pytest
import torch

import msr_framework as msr
from msr_vad.transcriber import mel_power
from msr_whisper._decoder import Choice
from msr_whisper._inspection import attention_to_sound, language_scores, token_scores
from msr_whisper._model import Model
from msr_whisper._rows import EagerRows, Feed, StaticRows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def base(make_checkpoint):
    return make_checkpoint(d_model=512, layers=6, heads=8, words=51855, std=0.05)


@pytest.fixture(autouse=True)
def as_on_a_lane():
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        yield


def answers(rows, babble, used=(0, 3, 7)):
    """Each row joins a step after the one before it, so their positions differ."""
    for row in used:
        list(rows.encode(row, mel_power(babble(1 + 4 * row, row).samples, 80)))
    steps = [[Feed(row, [97 * i + row], i - row, Choice.WORD) for row in used if i >= row] for i in range(24)]
    return torch.tensor([answer[:2] for step in steps if step for answer in rows.decode(step)])


def settings(base):
    return {"stages.asr.artifact": str(base), "stages.asr.config.vad": False}


def captured(model):
    rows = StaticRows(model, 8)
    rows.capture()
    return rows


@pytest.mark.parametrize("exact", [False, True])
def test_graph_replay_equals_eager(base, babble, exact):
    model = Model(base, torch.device("cuda"), exact)
    replayed = answers(captured(model), babble)
    assert torch.equal(replayed, answers(StaticRows(model, 8), babble))
    assert len(replayed[:, 0].unique()) > 3


@pytest.mark.parametrize(("exact", "tolerance"), [(False, 0.05), (True, 1e-3)])
def test_the_gpu_gives_the_probabilities_that_the_cpu_gives(base, babble, exact, tolerance):
    on_gpu = answers(captured(Model(base, torch.device("cuda"), exact)), babble)
    on_cpu = answers(EagerRows(Model(base, torch.device("cpu"), exact=True), 8), babble)
    torch.testing.assert_close(on_gpu[:, 1:], on_cpu[:, 1:], atol=tolerance, rtol=0)
    assert (on_gpu[:, 0] == on_cpu[:, 0]).float().mean() > 0.9


@pytest.mark.parametrize(("exact", "tolerance"), [(False, 0.05), (True, 1e-3)])
def test_prompts_languages_and_attention_on_the_gpu_are_as_on_the_cpu(base, babble, exact, tolerance):
    found = []
    for device in ("cuda", "cpu"):
        model = Model(base, torch.device(device), exact or device == "cpu")
        rows = captured(model) if device == "cuda" else EagerRows(model, 8)
        for row in (1, 5):
            list(rows.encode(row, mel_power(babble(8, row).samples, 80)))
        feeds = [Feed(1, list(range(10, 42)), 0, Choice.ALL), Feed(5, [7, 8, 9], 0, Choice.ALL)]
        scores = [torch.from_numpy(answer.scores) for answer in rows.decode(feeds)]
        languages = torch.from_numpy(language_scores(model, rows.heard(5), 800, [(0, 300), (300, 800)]))
        attention = attention_to_sound(model, rows.heard(5), 800, list(range(10, 30))).cpu()
        likelihoods = torch.from_numpy(token_scores(model, rows.heard(5), 800, (0, 200), list(range(10, 30))))
        found.append([*scores, languages.log(), attention.log(), likelihoods])
    torch.testing.assert_close(*found, atol=2 * tolerance, rtol=0)


def test_through_the_engine_every_option_works_beside_the_others(base, babble):
    options = [
        {},
        {"timestamps": "segment"},
        {"timestamps": "word", "prompt": "w7 w8 w9 " * 15},
        {"task": "translate"},
        {"temperature": 1.0},
    ]
    audio = babble(2.5)
    with msr.Engine.load("transcribe", overrides=settings(base)) as engine:
        channels = [msr.StreamChannel() for _ in options]
        for one, channel in zip(options, channels, strict=True):
            engine.submit(
                {"request:audio": audio, "request:transcription": one}, msr.Sinks(transcript=channel)
            )
        together = ["".join(channel) for channel in channels]
        alone = [engine.generate(audio=audio, transcription=one) for one in options]
    assert together[:4] == [reply.transcript for reply in alone[:4]]
    assert all(together) and together[4] != together[0]
    words = [word for segment in alone[2].segments for word in segment["words"]]
    times = [0, *(word[edge] for word in words for edge in ("start", "end")), 2.5]
    assert words and times == sorted(times)


def test_through_the_engine_neighbours_change_no_text_and_reserved_memory_does_not_grow(base, babble):
    recordings = [babble(seconds, seed) for seed, seconds in enumerate([35, 1, 2, 4, 1.5, 2.5, 0.5, 1, 2, 5])]
    with msr.Engine.load("transcribe", overrides=settings(base)) as engine:
        assert engine.stage("asr").ctx.device.type == "cuda"
        reserved = torch.cuda.memory_reserved()
        channels = [msr.StreamChannel() for _ in recordings]
        for audio, channel in zip(recordings, channels, strict=True):
            engine.submit({"request:audio": audio}, msr.Sinks(transcript=channel))
        together = ["".join(channel) for channel in channels]
        alone = [engine.generate(audio=audio, outputs=["transcript"]).transcript for audio in recordings]
        assert torch.cuda.memory_reserved() <= reserved
    assert all(together)
    assert together == alone
