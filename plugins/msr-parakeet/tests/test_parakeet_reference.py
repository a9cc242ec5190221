"""A seeded model beside transformers. tests/large has the real weights."""

import pytest
import torch

from msr_framework import testing
from msr_parakeet._checkpoint import read_shape
from msr_parakeet._encoder import Encoder
from msr_parakeet._parts import read_parts

WORDS = {"timestamps": "word"}

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")


def encoded(folder, precision, samples, lengths=None):
    shape = read_shape(folder)
    encoder = Encoder(shape, read_parts(folder, shape, torch.device("cpu"), precision))
    x, group = encoder.embed(samples, lengths)
    for layer in encoder.layers:
        x = layer(x, [group])
    return encoder.project(x).view(len(samples), group.positions, -1)


def expected(peer, audio):
    with torch.inference_mode():
        output = peer.model.get_audio_features(**peer.features([audio.samples.numpy()]))
    return output.pooler_output[0, : output.attention_mask.sum()]


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("seconds", [0.17, 1.28, 2.3456, 30])
def test_the_encoder_gives_transformers_vectors(make_checkpoint, reference, beeps, published, seconds):
    folder, audio = make_checkpoint(published), beeps(seconds)
    ours = encoded(folder, "fp32", audio.samples[None])[0]
    torch.testing.assert_close(ours, expected(reference(folder), audio), atol=1e-3, rtol=0)


def test_int8_stays_close(make_checkpoint, reference, beeps):
    folder, audio = make_checkpoint(), beeps(5)
    ours, theirs = encoded(folder, "int8", audio.samples[None])[0], expected(reference(folder), audio)
    assert 0 < (ours - theirs).norm() < 0.05 * (theirs - theirs.mean(0)).norm()


def test_what_lies_in_the_padding_of_a_gpus_rows_changes_nothing(make_checkpoint, beeps):
    folder, lengths = make_checkpoint(), [40960, 2900, 20001, 20480]
    rows = torch.stack([beeps(2.56, seed).samples for seed in range(4)])
    for padded, samples, length in zip(
        encoded(folder, "fp32", rows, torch.tensor(lengths)), rows, lengths, strict=True
    ):
        alone = encoded(folder, "fp32", samples[None, :length])[0]
        torch.testing.assert_close(padded[: len(alone)], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("published", [True, False])
def test_a_batch_in_fp32_gives_transformers_words_and_times(
    runner, make_checkpoint, reference, beeps, published
):
    folder, config = make_checkpoint(published), {"vad": False, "precision": "fp32"}
    recordings = [beeps(seconds, seed) for seed, seconds in enumerate([6.4, 0.96, 3.2])]
    with testing.Harness(runner, artifact=folder, config=config, max_batch=4) as harness:
        outcomes = harness.run_many([{"audio": audio, "transcription": WORDS} for audio in recordings])
    peer = reference(folder)
    for audio, outcome in zip(recordings, outcomes, strict=True):
        ours = [word for segment in outcome.values["segments"] for word in segment["words"]]
        for word, theirs in zip(ours, peer.words(audio.samples.numpy()), strict=True):
            assert (word["word"], word["start"]) == (theirs["word"], pytest.approx(theirs["start"]))
            # We give a last token that takes no time one position.
            assert -1e-6 < word["end"] - min(theirs["end"], audio.duration) < 0.081
    assert [outcomes[1].values["text"]] == peer.transcribe([recordings[1].samples.numpy()])
    # The comparison has met blanks, and tokens of several durations, also of none.
    written = peer.generate([recordings[0].samples.numpy()])
    assert peer.model.config.blank_token_id in written.sequences[0, 1:]
    durations = written.durations[0, 1:].unique()
    assert len(durations) >= 3 and (0 in durations or not published)
