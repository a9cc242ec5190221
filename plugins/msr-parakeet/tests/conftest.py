import functools

import numpy as np
import pytest
import torch
from benchmarks import peer_parakeet

import msr_framework as msr
import msr_parakeet
from msr_framework import testing


def _lively(model):
    """Fresh norms and biases are ones and zeros, which would hide one that is left out."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1:
            tensor.normal_(0, (0.5 if name.startswith("encoder.layers") else 1.5) * tensor[0].numel() ** -0.5)
        elif tensor.dim():
            tensor.uniform_(*((0.7, 1.3) if name.endswith(("weight", "running_var")) else (-0.1, 0.1)))
    model.decoder.embedding.weight.normal_()
    model.joint.head.weight -= model.joint.head.weight.mean(1, keepdim=True)
    model.joint.head.bias[model.config.blank_token_id] += 2
    model.joint.head.bias[:2] -= 100


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    @functools.cache
    def make(published=True, width=32, heads=2, adjust=lambda model: None):
        """`published` has the switches of the 0.6b models. The 1.1b has the others."""
        encoder = {
            "num_mel_bins": 128 if published else 80,
            "subsampling_conv_channels": 8,
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": 2,
            "num_attention_heads": heads,
            **dict.fromkeys(("attention_bias", "convolution_bias", "scale_input"), not published),
        }
        shape = {"vocab_size": 91, "decoder_hidden_size": 24, "encoder_config": encoder}
        return peer_parakeet.save_seeded(
            tmp_path_factory.mktemp("parakeet"), shape, lambda model: (_lively(model), adjust(model))
        )

    return make


@pytest.fixture(scope="session")
def reference():
    @functools.cache
    def load(folder):
        try:
            return peer_parakeet.Transformers(folder)
        except ImportError as error:
            pytest.skip(f"older transformers need librosa for Parakeet: {error}")

    return load


@pytest.fixture(scope="session")
def runner():
    return msr_parakeet.msr_runners()[0]


@pytest.fixture(scope="session")
def tiny(runner, make_checkpoint):
    with testing.Harness(runner, artifact=make_checkpoint(), config={"vad": False}, max_batch=4) as harness:
        yield harness


@pytest.fixture(scope="session")
def beeps():
    """Tones that change several times a second, over a hiss. The speech detector must be off for them."""

    def make(seconds, seed=0):
        rng, count = np.random.default_rng(seed), round(seconds * 16000)
        pitch, level = (
            rng.uniform(*span, count // 2000 + 1).repeat(2000)[:count] for span in ((0.05, 2.5), (0.2, 1))
        )
        samples = 0.3 * level**2 * (np.sin(pitch.cumsum()) + 0.1 * rng.standard_normal(count))
        return msr.Audio(torch.from_numpy(samples), 16000)

    return make
