"""On a GPU, with random weights in the shape of whisper-base."""

import pytest
import torch

import msr_framework as msr
from msr_whisper._decoder import Choice
from msr_whisper._features import mel_power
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
    steps = [[Feed(row, 97 * i + row, i - row, Choice.WORD) for row in used if i >= row] for i in range(24)]
    return torch.tensor([answer for step in steps if step for answer in rows.decode(step)])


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


def test_through_the_engine_neighbours_change_no_text_and_reserved_memory_does_not_grow(base, babble):
    recordings = [babble(seconds, seed) for seed, seconds in enumerate([35, 1, 2, 4, 1.5, 2.5, 0.5, 1, 2, 5])]
    with msr.Engine.load("transcribe", overrides={"stages.asr.artifact": str(base)}) as engine:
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
