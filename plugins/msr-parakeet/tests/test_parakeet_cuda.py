"""On a GPU, with seeded weights and the real size of a head."""

import difflib

import pytest
import torch

import msr_framework as msr
from msr_framework import testing
from msr_parakeet._checkpoint import read_shape
from msr_parakeet._encoder import Encoder
from msr_parakeet._parts import read_parts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Every size of graph, at its edges too, and more long windows than one graph holds.
SECONDS = [0.3, 5.12, 5.14, 14, 19, 30, 2, 3, 4, 400]


@pytest.fixture(scope="module")
def folder(make_checkpoint):
    return make_checkpoint(width=256, heads=2)


@pytest.fixture(scope="module")
def requests(beeps):
    return [
        {
            "audio": beeps(seconds, seed),
            "transcription": {"timestamps": "word"},
            "language": ["", "en"][seed % 2],
        }
        for seed, seconds in enumerate(SECONDS)
    ]


def harness(runner, folder, device, precision):
    config = {"vad": False, "precision": precision}
    return testing.Harness(runner, artifact=folder, config=config, device=device, max_batch=24)


def words(outcome):
    return [tuple(word.values()) for segment in outcome.values["segments"] or () for word in segment["words"]]


def test_in_fp32_the_gpu_writes_the_cpus_words_and_times(runner, folder, requests):
    with harness(runner, folder, "cuda", "fp32") as gpu, harness(runner, folder, "cpu", "fp32") as cpu:
        ours, theirs = ([word for one in it.run_many(requests) for word in words(one)] for it in (gpu, cpu))
    # cuDNN convolves fp32 with fewer bits, and a seeded model has many near ties.
    assert len(ours) > 500 and difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio() > 0.97


def test_bf16_stays_close_to_fp32(folder, beeps):
    shape, found = read_shape(folder), []
    samples, lengths = (
        torch.stack([beeps(10.24, seed).samples for seed in range(2)]),
        torch.tensor([163840, 90000]),
    )
    for device, precision in (("cuda", "bf16"), ("cpu", "fp32")):
        encoder = Encoder(shape, read_parts(folder, shape, torch.device(device), precision))
        x, group = encoder.embed(samples.to(device), lengths.to(device))
        for layer in encoder.layers:
            x = layer(x, [group])
        found.append(encoder.project(x.float())[~group.padding.flatten()].cpu())
    assert (found[0] - found[1]).norm() < 0.06 * (found[1] - found[1].mean(0)).norm()


def test_neighbours_change_no_word_and_reserved_memory_does_not_grow(runner, folder, requests):
    with harness(runner, folder, "cuda", "auto") as gpu:
        gpu.run(requests[1])
        reserved = torch.cuda.memory_reserved()
        together = [words(outcome) for outcome in gpu.run_many(requests)]
        assert together == [words(gpu.run(request)) for request in requests]
        assert torch.cuda.memory_reserved() <= reserved
    assert all(together[1:])


def test_it_takes_whispers_place_in_the_topology(folder, beeps):
    stage = {"runner": "parakeet.transcriber", "artifact": str(folder), "config.vad": False}
    with msr.Engine.load("transcribe", overrides={f"stages.asr.{k}": v for k, v in stage.items()}) as engine:
        assert engine.stage("asr").ctx.device.type == "cuda"
        assert engine.generate(audio=beeps(40)).transcript
