import functools
import json
import re

import numpy as np
import pytest
import torch

import msr_framework as msr
import msr_whisper
from msr_framework import testing

TINY = "hf:openai/whisper-tiny"


@pytest.fixture(scope="session")
def runner():
    return msr_whisper.msr_runners()[0]


@pytest.fixture(scope="session")
def tiny_settings():
    """The harness's arguments for whisper-tiny, whose weights all tests share."""
    return {"artifact": TINY, "shared": msr.SharedResources()}


@pytest.fixture(scope="session")
def tiny(runner, tiny_settings):
    with testing.Harness(runner, max_batch=4, **tiny_settings) as harness:
        yield harness


@pytest.fixture(scope="session")
def hear(tiny):
    """From samples at 16 kHz to their transcript."""
    return lambda samples, **inputs: tiny.run({"audio": msr.Audio(samples, 16000), **inputs}).values["text"]


@pytest.fixture(scope="session")
def words():
    return lambda text: re.findall(r"[\w']+", text.lower())


@pytest.fixture(scope="session")
def babble():
    """Noise that comes in syllables, for checkpoints that understand nothing anyway. It needs `vad` off."""

    def make(seconds, seed=0):
        time = np.arange(int(seconds * 16000)) / 16000
        noise = np.random.default_rng(seed).standard_normal(len(time))
        return msr.Audio(0.1 * noise * np.sin(time * (6 + seed)) ** 2, 16000)

    return make


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Saves a seeded random Whisper in the published layout, and gives its folder."""

    @functools.cache
    def make(d_model=32, layers=2, heads=2, mels=80, words=300, multilingual=True, std=0.3, shard="1GB"):
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        folder = tmp_path_factory.mktemp("whisper")
        ids = _save_tokenizer(folder, words)
        config = WhisperConfig(
            vocab_size=len(ids),
            num_mel_bins=mels,
            d_model=d_model,
            init_std=std,
            # Tied random weights would only ever repeat their last token.
            tie_word_embeddings=False,
            begin_suppress_tokens=None,
            decoder_start_token_id=ids["startoftranscript"],
            **{f"{name}_token_id": ids["endoftext"] for name in ("pad", "bos", "eos")},
            **{f"{half}_layers": layers for half in ("encoder", "decoder")},
            **{f"{half}_attention_heads": heads for half in ("encoder", "decoder")},
            **{f"{half}_ffn_dim": 4 * d_model for half in ("encoder", "decoder")},
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            WhisperForConditionalGeneration(config).save_pretrained(folder, max_shard_size=shard)
        (folder / "generation_config.json").write_text(json.dumps(_generation_config(ids, multilingual)))
        return folder

    return make


def _save_tokenizer(folder, words):
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = ["endoftext", "startoftranscript", "en", "de", "fr"]
    special += ["translate", "transcribe", "startofprev", "nospeech", "notimestamps"]
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(words)}, unk_token="w0"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return {token.strip("<|>"): i for token, i in tokenizer.get_vocab().items()}


def _generation_config(ids, multilingual):
    settings = {
        "decoder_start_token_id": ids["startoftranscript"],
        "eos_token_id": ids["endoftext"],
        "pad_token_id": ids["endoftext"],
        "no_timestamps_token_id": ids["notimestamps"],
        "suppress_tokens": [1, 2, *range(ids["startoftranscript"], ids["notimestamps"])],
        "begin_suppress_tokens": [3, ids["endoftext"]],
        "is_multilingual": multilingual,
        "max_length": 448,
        "max_initial_timestamp_index": 50,
    }
    if multilingual:
        settings["lang_to_id"] = {f"<|{code}|>": ids[code] for code in ("en", "de", "fr")}
        settings["task_to_id"] = {task: ids[task] for task in ("transcribe", "translate")}
    return settings
