"""Checkpoints in older layouts, and ones that are damaged or overwritten."""

import json
import shutil

import pytest
from damage import overwrite, zero
from mock_hub import mock_hub
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import msr_framework as msr
from msr_framework import testing
from msr_framework.modeling import Tensors
from msr_whisper._checkpoint import read_tokenizer

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("name", ["model.safetensors", "tuned-1.safetensors"])
def test_a_second_load_reads_no_weights_unless_they_have_changed(runner, folder, babble, monkeypatch, name):
    shards = dict.fromkeys(Tensors(folder).names(), name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").rename(folder / name)

    def heard():
        return testing.run(runner, {"audio": babble(1)}, artifact=folder, config=CONFIG).values["text"]

    before = heard()
    with monkeypatch.context() as patch:
        patch.setattr("msr_whisper._parts.Tensors", None)
        assert heard() == before
    zero(folder / name)
    with pytest.raises(msr.LoadError, match="is damaged"):
        heard()


def test_weights_that_were_not_filled_are_named(runner, folder):
    zero(folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"model\.safetensors is damaged"):
        testing.Harness(runner, artifact=folder)


def test_a_size_that_cannot_work_is_named(runner, folder):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"encoder_layers": 0}))
    with pytest.raises(msr.LoadError, match=r"config\.json is damaged: its encoder_layers is 0"):
        testing.Harness(runner, artifact=folder)


@pytest.mark.slow
@pytest.mark.parametrize("early", [False, True])
def test_a_fine_tune_without_tokenizer_json_is_fetched_and_heard(runner, folder, babble, tmp_path, early):
    """An early one has no generation_config.json either, and its few tokens would be an English one's."""
    source = folder / "generation_config.json"
    generation = json.loads(source.read_text()) | {"is_multilingual": False}
    source.write_text(json.dumps(generation))
    expected = testing.run(runner, {"audio": babble(1)}, artifact=folder, config=CONFIG).values["text"]
    whole = json.loads((folder / "tokenizer.json").read_text())
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "tokenizer.json"}
    # The whole tokenizer is of words, and Ġ is the byte for a space.
    parts = {"vocab.json": {f"Ġ{word}": number for word, number in whole["model"]["vocab"].items()}}
    parts["added_tokens.json"] = {token["content"]: token["id"] for token in whole["added_tokens"]}
    if early:
        parts["config.json"] = json.loads(files["config.json"]) | json.loads(files.pop(source.name))
    files |= {name: json.dumps(part).encode() for name, part in parts.items()}
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("some/tuned", files | {"merges.txt": b"#version: 0.2\n"})
        out = testing.run(runner, {"audio": babble(1)}, artifact="hf:some/tuned", config=CONFIG)
    assert expected
    assert out.values["text"] == expected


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
