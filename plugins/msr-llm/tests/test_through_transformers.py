"""Models that msr-llm has not ported, on small seeded checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing
from msr_llm._engine.through_transformers import backends as _backends

pytestmark = pytest.mark.slow

PROMPTS = ["Hi", "A prompt that is read in several pieces. " * 3, "Grüße, 世界"]
OWN_HEADS = {"head_dim": ..., "num_key_value_heads": ...}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
BATCHED = {
    "phi3": ("phi3", {"head_dim": ..., "pad_token_id": 256}),
    "gemma2, past its window": ("gemma2", {"sliding_window": 16, "pad_token_id": 256}),
    "gpt_neox": ("gpt_neox", OWN_HEADS),
    "gpt2": ("gpt2", OWN_HEADS),
    "bloom": ("bloom", OWN_HEADS | {"initializer_range": 0.5}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "llama with gelu": ("llama", {"hidden_act": "gelu", "mlp_bias": True}),
    "mistral, past its window": ("mistral", {"sliding_window": 16}),
}
UNBATCHED = {
    "mamba": ("mamba", OWN_HEADS | {"initializer_range": 1.0}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "head_dim": ...}),
}


@pytest.fixture(scope="module")
def neox(make_checkpoint):
    return make_checkpoint("gpt_neox", legible=True, **OWN_HEADS)


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens of each row, for each call of a model."""
    passes, call = [], _backends._ModelBackend._call

    def record(self, feeds, state, **inputs):
        passes.append([len(feed.tokens) for feed in feeds])
        return call(self, feeds, state, **inputs)

    monkeypatch.setattr(_backends._ModelBackend, "_call", record)
    return passes


def request(prompt, **sampling):
    return {"prompt": prompt, "sampling": {"max_tokens": 12, "stop_loops": False} | sampling}


@pytest.mark.parametrize("name", BATCHED | UNBATCHED)
def test_greedy_text_equals_transformers_alone_and_in_a_batch(
    backbone, make_checkpoint, reference, passes, caplog, name
):
    family, changes = (BATCHED | UNBATCHED)[name]
    folder = make_checkpoint(family, legible=True, tie_word_embeddings=False, **changes)
    with testing.Harness(backbone, config={"max_seq": 200}, artifact=folder, max_batch=3) as harness:
        passes.clear()
        together = harness.run_many([request(prompt) for prompt in PROMPTS])
        alone = [harness.run(request(prompt)) for prompt in PROMPTS]
    for prompt, out in zip(PROMPTS * 2, [*together, *alone], strict=True):
        text, tokens = reference(folder, prompt, 12)
        assert (out.values["text"], out.diagnostics["completion_tokens"]) == (text, len(tokens))
    # A model that took no notice of its prompt would prove nothing.
    assert len({out.values["text"] for out in alone}) > 1
    assert "the slower path" in caplog.text
    assert any(len(rows) > 1 for rows in passes) == (name in BATCHED) == ("take turns" not in caplog.text)


def test_a_prefix_is_read_once(backbone, neox, passes):
    with testing.Harness(backbone, artifact=neox, max_batch=2) as harness:
        first = harness.run(request(PROMPTS[1]))
        passes.clear()
        again = harness.run_many([request(PROMPTS[1])] * 2)
    assert [out.values for out in again] == [first.values] * 2
    assert [count for counts in passes for count in counts if count > 1] == [
        first.diagnostics["prompt_tokens"] % 64
    ] * 2


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_the_stage_conforms(backbone, neox, precision):
    examples = [
        request("Hi", max_tokens=3, seed=1),
        request("Hello there", max_tokens=3, temperature=0.8, seed=3),
    ]
    testing.check_conformance(backbone, examples, artifact=neox, config={"precision": precision})


def changed(folder, tmp_path, **changes):
    folder = shutil.copytree(folder, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"num_hidden_layers": 3}, {}, "no tensor gpt_neox.layers.2"),
        ({"intermediate_size": 128}, {}, r"dense_4h_to_h.weight has the shape \(64, 96\)"),
        ({"is_encoder_decoder": True}, {}, "has an encoder"),
        ({}, {"max_seq": 513}, "limit is 512"),
        ({}, {"precision": "int8"}, "not 'int8'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(backbone, neox, tmp_path, changes, config, cause):
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(backbone, config=config, artifact=changed(neox, tmp_path, **changes))


def test_longrope_runs_only_to_the_length_at_which_it_changes(backbone, make_checkpoint, reference):
    changes = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}
    folder = make_checkpoint("phi3", legible=True, **BATCHED["phi3"][1], **changes)
    assert (
        testing.run(backbone, request("Hi"), artifact=folder).values["text"] == reference(folder, "Hi", 12)[0]
    )
    with pytest.raises(msr.LoadError, match="limit is 64"):
        testing.Harness(backbone, config={"max_seq": 65}, artifact=folder)


def test_a_model_that_looks_ahead_is_refused_by_name(backbone, make_checkpoint):
    with pytest.raises(msr.LoadError, match="'bert' model cannot be run a token at a time"):
        testing.Harness(backbone, artifact=make_checkpoint("bert", **OWN_HEADS))


def test_pickled_weights_are_not_read(backbone, neox, tmp_path):
    folder = changed(neox, tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(msr.LoadError, match="only safetensors"):
        testing.Harness(backbone, artifact=folder)


def test_a_missing_head_is_not_made_up(backbone, neox, tmp_path):
    folder, weights = changed(neox, tmp_path), load_file(neox / "model.safetensors")
    save_file({k: v for k, v in weights.items() if k.startswith("gpt_neox.")}, folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"no tensor (embed_out|lm_head)\.weight"):
        testing.Harness(backbone, artifact=folder)


@pytest.mark.parametrize("family", ["gpt_neox", "novel"])
def test_code_that_a_checkpoint_brings_or_names_is_not_run(backbone, neox, reference, tmp_path, family):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    code |= {"attn_implementation": "someone/kernel", "experts_implementation": "deepgemm"}
    folder = changed(neox, tmp_path, model_type=family, **code)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if family == "novel":
        with pytest.raises(msr.LoadError, match="own code is never run"):
            testing.Harness(backbone, artifact=folder)
    else:
        assert (
            testing.run(backbone, request("Hi"), artifact=folder).values["text"]
            == reference(neox, "Hi", 12)[0]
        )
    assert not (tmp_path / "ran").exists()
