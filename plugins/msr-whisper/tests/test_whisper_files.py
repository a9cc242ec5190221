"""Checkpoints in older layouts, and ones that are damaged or overwritten."""

import json
import shutil

import pytest
from damage import overwrite, zero
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import msr_framework as msr
from msr_framework import testing
from msr_whisper._checkpoint import read_tokenizer

CONFIG = {"vad": False}


@pytest.fixture
def folder(make_checkpoint, tmp_path):
    return shutil.copytree(make_checkpoint(), tmp_path / "model")


def test_a_loaded_checkpoint_may_be_overwritten(runner, folder, babble):
    with testing.Harness(runner, artifact=folder, config=CONFIG) as harness:
        before = harness.run({"audio": babble(1)}).values["text"]
        overwrite(folder)
        assert before
        assert harness.run({"audio": babble(1)}).values["text"] == before


def test_weights_that_were_not_filled_are_named(runner, folder):
    zero(folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"model\.safetensors is damaged"):
        testing.Harness(runner, artifact=folder)


def test_a_size_that_cannot_work_is_named(runner, folder):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"encoder_layers": 0}))
    with pytest.raises(msr.LoadError, match=r"config\.json is damaged: its encoder_layers is 0"):
        testing.Harness(runner, artifact=folder)


@pytest.mark.parametrize("added_in", ["added_tokens.json", "tokenizer_config.json"])
def test_a_tokenizer_in_parts_equals_the_whole_one(tmp_path, added_in):
    whole, text = Tokenizer(models.BPE()), " Grüße an alle, die alle grüßen."
    whole.pre_tokenizer, whole.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    whole.train_from_iterator([text], trainers.BpeTrainer(vocab_size=30, show_progress=False))
    whole.model.save(str(tmp_path))
    whole.add_special_tokens(["<|endoftext|>", "<|de|>"])
    added = {number: {"content": it.content} for number, it in whole.get_added_tokens_decoder().items()}
    forms = {
        "added_tokens.json": {added[number]["content"]: number for number in sorted(added, reverse=True)},
        "tokenizer_config.json": {"added_tokens_decoder": added},
    }
    (tmp_path / added_in).write_text(json.dumps(forms[added_in]))
    ours, tokens = read_tokenizer(tmp_path), whole.encode(f"<|de|>{text}<|endoftext|>").ids
    assert ours.encode(f"<|de|>{text}<|endoftext|>").ids == tokens
    assert ours.decode(tokens) == text
