import json
import shutil

import pytest
import torch
import transformers
from damage import overwrite, zero

import msr_framework as msr
from msr_framework import testing
from msr_llm._engine.backend import Feed
from msr_llm._model.family import Family

ROPE = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True}),
    "sharded": ("llama", {"shard_size": "100KB"}),
    "mistral": ("mistral", {"sliding_window": 256}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}}),
    "yarn rope": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **ROPE}}),
    "llama3 rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ROPE}},
    ),
}


@pytest.mark.parametrize(("family", "changes"), MODELS.values(), ids=MODELS)
def test_greedy_fp32_equals_transformers(backbone, make_checkpoint, reference, family, changes):
    folder = make_checkpoint(family, **changes)
    prompts = ["Hi", "A prompt that is read in several pieces. " * 4, "Grüße, 世界"]
    with testing.Harness(backbone, config={"precision": "fp32"}, artifact=folder, max_batch=3) as harness:
        outs = harness.run_many([{"prompt": prompt, "sampling": {"max_tokens": 16}} for prompt in prompts])
    for prompt, out in zip(prompts, outs, strict=True):
        text, tokens = reference(folder, prompt, 16)
        assert (out.values["text"], out.diagnostics["completion_tokens"]) == (text, len(tokens))


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.06), ("int8", 0.06)])
def test_logits_are_close_to_those_of_transformers(tiny, open_backend, precision, error):
    backend, tokens = open_backend(tiny, precision, 64, 1), list(range(40))
    ours = torch.stack(backend.forward([Feed(0, 0, tokens[:-1])]) + backend.forward([Feed(0, 39, [39])]))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([tokens])).logits[0, -2:]
    assert (ours - theirs).norm() < error * theirs.norm()


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"model_type": "novel"}, {}, "'novel' is not supported.*llama, mistral, .*qwen2, qwen3"),
        ({"model_type": "vit"}, {}, "'vit' is not supported"),
        ({"model_type": None}, {}, "names no model_type"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes"),
        ({"model_type": "qwen3"}, {}, "no tensor model.layers.0.self_attn.q_norm"),
        ({"num_hidden_layers": 3}, {}, "no tensor model.layers.2"),
        ({"intermediate_size": 128}, {}, r"gate_proj.weight has the shape \(96, 64\)"),
        ({"num_hidden_layers": 1}, {}, "more than the 1 layers"),
        ({"num_attention_heads": 0}, {}, "config.json is damaged: its num_attention_heads is 0"),
        ({"rms_norm_eps": -1.0}, {}, "config.json is damaged: its rms_norm_eps is -1.0"),
        ({}, {"max_seq": 513}, "limit is 512"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(backbone, tiny, tmp_path, changes, config, cause):
    folder = shutil.copytree(tiny, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    with pytest.raises(msr.LoadError, match=cause):
        testing.run(backbone, {"prompt": "Hi"}, config=config, artifact=folder)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("config.json", "no config.json"),
        ("tokenizer.json", "no tokenizer.json"),
        ("chat_template.jinja", "no chat template"),
        ("model.safetensors", "no model.safetensors"),
    ],
)
def test_a_missing_file_is_named(backbone, tiny, tmp_path, file, cause):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns(file))
    with pytest.raises(msr.LoadError, match=cause):
        testing.run(backbone, {"prompt": "Hi"}, artifact=folder)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_weights_that_were_not_filled_are_named(backbone, make_checkpoint, family):
    folder = make_checkpoint(family)
    zero(folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"model\.safetensors is damaged: .* are all zeros"):
        testing.run(backbone, {"prompt": "Hi"}, artifact=folder)


WAYS = {
    "the native step": ("llama", {}, {}),
    "a draft": ("llama", {}, {"draft": ...}),
    "torch in int8": ("llama", {"intermediate_size": 100}, {}),
    "torch in fp32": ("llama", {}, {"precision": "fp32"}),
    "transformers": ("gpt_neox", {}, {"precision": "fp32"}),
}


@pytest.mark.parametrize(("family", "changes", "config"), WAYS.values(), ids=WAYS)
def test_a_loaded_checkpoint_may_be_overwritten(backbone, make_checkpoint, family, changes, config):
    folder, request = make_checkpoint(family, **changes), {"prompt": "Hello", "sampling": {"max_tokens": 8}}
    config = {key: str(folder) if value is ... else value for key, value in config.items()}
    expected = testing.run(backbone, request, artifact=folder, config=config).values
    with testing.Harness(backbone, artifact=folder, config=config) as harness:
        overwrite(folder)
        assert harness.run(request).values == expected


def test_engines_with_the_same_resources_share_weights(tiny, monkeypatch):
    shared, overrides = msr.SharedResources(), {"stages.llm.artifact": str(tiny), "lanes.main.device": "cpu"}
    request = {"prompt": "Hi", "sampling": {"max_tokens": 8}, "outputs": ["text"]}
    with msr.Engine.load("chat", shared, overrides=overrides) as first:
        monkeypatch.setattr(Family, "layer", lambda *_: pytest.fail("the weights were read again"))
        with msr.Engine.load("chat", shared, overrides=overrides) as second:
            assert second.generate(**request).text == first.generate(**request).text
