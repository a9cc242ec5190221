import json
import re
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from damage import overwrite, zero
from huggingface_hub import constants
from mock_hub import mock_hub
from safetensors.torch import load_file

import msr_framework as msr
from msr_framework import testing
from msr_llm._chat.prompt import ChatTemplate
from msr_llm._engine.backend import Feed
from msr_llm._engine.draft import Draft
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import GgufCheckpoint
from msr_llm._model.weights import Weights

TYPES = gguf.GGMLQuantizationType
ROPE = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}}),
    "yarn rope": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **ROPE}}),
    "llama3 rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ROPE}},
    ),
}
EPSILON = "llama.attention.layer_norm_rms_epsilon"
REQUEST = {"prompt": "A prompt of some length. " * 3, "sampling": {"max_tokens": 12}}


def keys_of(folder, config, family):
    rope, vocab = (
        config.rope_parameters,
        json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"],
    )
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return {f"{family}.{key}": value for key, value in own.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [
            *sorted(vocab, key=vocab.get),
            "ÿÿ",
            "<|im_start|>",
            "<|im_end|>",
        ],
        "tokenizer.ggml.token_type": [1] * 257 + [3] * 2,
        # A file must have a merge, so one that no text needs takes the place of a control token.
        "tokenizer.ggml.merges": ["ÿ ÿ"],
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def write_gguf(folder, path, kind="F32", keys=None, tensors=None):
    """Writes a checkpoint as llama.cpp's converter does, and gives transformers' model of what was stored."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = model.config
    family = config.model_type.replace("mistral", "llama")
    keys = keys_of(folder, config, family) | (keys or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", family))
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    stored = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        own = TYPES[kind if tensor.dim() == 2 else "F32"]
        data = gguf.quantize(tensor.numpy(), own)
        model.get_parameter(name).data.copy_(torch.tensor(gguf.dequantize(data, own)))
        if family == "llama" and re.search("[qk]_proj", name):
            width = config.head_dim
            data = data[[n - n % width + n % width // 2 + n % 2 * width // 2 for n in range(len(data))]]
        stored[names.get_name(name, try_suffixes=[".weight", ".bias"])] = data, own
    if config.rope_parameters["rope_type"] == "llama3":
        plain = ROPE["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        stored["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), None
    for name, (data, own) in (stored | (tensors or {})).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    write_gguf(tiny, path, "Q8_0")
    return path


def assert_same_logits(path, model):
    checkpoint, place, tokens = GgufCheckpoint(path), (torch.device("cpu"), torch.float32), list(range(40))
    llama = checkpoint.architecture()
    backend = PortableBackend(llama.load(Weights(checkpoint.source(), *place)), llama.shape, 64, 1, *place)
    [ours], theirs = backend.forward([Feed(0, 0, tokens)]), model(torch.tensor([tokens])).logits[0, -1]
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(("family", "changes"), MODELS.values(), ids=MODELS)
def test_each_family_gives_the_logits_of_transformers(make_checkpoint, tmp_path, family, changes):
    assert_same_logits(
        tmp_path / "m.gguf", write_gguf(make_checkpoint(family, **changes), tmp_path / "m.gguf")
    )


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_each_type_is_widened_to_what_the_file_holds(tiny, tmp_path, kind):
    assert_same_logits(tmp_path / "m.gguf", write_gguf(tiny, tmp_path / "m.gguf", kind))


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_file_answers_as_the_folder_that_it_was_made_from(backbone, tiny, tmp_path, precision):
    write_gguf(tiny, tmp_path / "m.gguf")
    ours, folder = (
        testing.run(backbone, REQUEST, config={"precision": precision}, artifact=artifact)
        for artifact in (tmp_path / "m.gguf", tiny)
    )
    assert ours.values["text"]
    assert (ours.values, ours.diagnostics) == (folder.values, folder.diagnostics)


def test_sampling_keys_are_given_under_the_names_of_generation_config(tiny, file, tmp_path):
    own = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1}
    write_gguf(tiny, tmp_path / "m.gguf", keys={f"general.sampling.{key}": own[key] for key in own})
    expected = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    assert GgufCheckpoint(tmp_path / "m.gguf").generation() == expected
    assert GgufCheckpoint(file).generation() == {}


def test_of_a_repository_only_the_named_file_is_downloaded(backbone, file, tmp_path):
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("owner/repo", {file.name: file.read_bytes(), "larger.gguf": b"other"})
        out = testing.run(backbone, REQUEST, artifact=f"hf:owner/repo/{file.name}")
    assert (out.diagnostics["completion_tokens"], hub.sent) == (12, [file.name])


@pytest.mark.parametrize("beside", [{}, {"config.json": b"{}", "mmproj-f16.gguf": b"other"}])
def test_a_repository_with_one_file_is_that_file(backbone, file, tmp_path, monkeypatch, beside):
    expected = testing.run(backbone, REQUEST, artifact=file).values
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("owner/repo", {"m[1].gguf": file.read_bytes(), **beside})
        assert testing.run(backbone, REQUEST, artifact="hf:owner/repo").values == expected
        assert hub.sent == ["m[1].gguf"]
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert testing.run(backbone, REQUEST, artifact="hf:owner/repo").values == expected
        monkeypatch.undo()
    assert testing.run(backbone, REQUEST, artifact=file.parent).values == expected


def test_a_repository_with_several_files_lists_them(backbone, tmp_path):
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("owner/repo", {"m-Q8_0.gguf": b"a", "m-Q4_0.gguf": b"b"})
        with pytest.raises(msr.LoadError, match=r"2 GGUF files.*: m-Q4_0\.gguf, m-Q8_0\.gguf"):
            testing.run(backbone, REQUEST, artifact="hf:owner/repo")
    assert hub.sent == []


def test_safetensors_go_before_a_file_beside_them(backbone, tiny, tmp_path):
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("owner/repo", {it.name: it.read_bytes() for it in tiny.iterdir()} | {"m.gguf": b"a"})
        testing.run(backbone, REQUEST, artifact="hf:owner/repo")
    assert "generation_config.json" in hub.sent
    assert "m.gguf" not in hub.sent


@pytest.mark.slow
def test_pull_takes_the_newest_only_file_of_a_model_and_of_its_draft(backbone, file, tmp_path):
    names = {"artifact": "hf:owner/repo", "config.draft": "hf:owner/drafts/small"}
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("owner/repo", {"old.gguf": file.read_bytes()})
        testing.run(backbone, REQUEST, artifact="hf:owner/repo")
        hub.publish("owner/repo", {"new.gguf": file.read_bytes() + b"\0"})
        hub.publish("owner/drafts", {"small/d.gguf": file.read_bytes(), "large.gguf": b"a"})
        settings = [f"--set=stages.llm.{key}={name}" for key, name in names.items()]
        subprocess.run([sys.executable, "-m", "msr_framework", "pull", "chat", *settings], check=True)
        hub.asked.clear()
        testing.run(backbone, REQUEST, artifact="hf:owner/repo", config={"draft": names["config.draft"]})
    assert (hub.sent, hub.asked) == (["old.gguf", "new.gguf", "small/d.gguf"], [])


@pytest.mark.parametrize("pair", [("file", "file"), ("tiny", "file"), ("file", "tiny")], ids="-".join)
def test_a_file_can_be_a_draft_or_have_one(backbone, untimed_drafts, monkeypatch, request, pair):
    large, small = map(request.getfixturevalue, pair)
    rights = []
    monkeypatch.setattr(Draft, "note", lambda _, reply, right: rights.append(right))
    alone, helped = (
        testing.run(backbone, REQUEST, config=config, artifact=large)
        for config in ({}, {"draft": str(small)})
    )
    assert helped.values == alone.values
    assert any(rights)


@pytest.mark.parametrize("written", ["", "{{ bos_token }}"])
def test_a_prompt_starts_with_one_first_token_if_the_file_asks_for_it(tiny, tmp_path, written):
    keys = {"tokenizer.ggml.bos_token_id": 257, "tokenizer.ggml.add_bos_token": True}
    write_gguf(
        tiny,
        tmp_path / "m.gguf",
        keys=keys | {"tokenizer.chat_template": written + "{{ messages[0].content }}{{ eos_token }}"},
    )
    template = ChatTemplate(tmp_path / "m.gguf")
    words = template.tokenizer.encode("Hi", add_special_tokens=False).ids
    assert template.encode([{"role": "user", "content": "Hi"}], 9) == [257, *words, 258]


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not one of .*llama"),
        ({"general.type": "adapter"}, {}, "'adapter'"),
        ({"split.count": 3}, {}, "one of 3 parts"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.block_count": 1}, {}, "has the tensor 'blk.1"),
        ({"llama.attention.head_count": [4, 4]}, {}, "head_count is not of the type int"),
        ({"llama.feed_forward_length": 128}, {}, r"gate_proj.weight has the shape \(96, 64\)"),
        ({"llama.rope.dimension_count": 16}, {}, "partial_rotary_factor is not supported"),
        ({"llama.rope.dimension_count": 34}, {}, "rope.dimension_count is 34"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' is not supported"),
        *(({EPSILON: it}, {}, f"rms_epsilon is {it:g}") for it in (np.inf, np.nan, -0.5, 0.0)),
        *(({"llama.rope.freq_base": it}, {}, f"freq_base is {it:g}") for it in (0.0, -9.0, np.inf)),
        ({"llama.rope.scaling.factor": -2.0}, {}, "factor is -2"),
        ({"llama.rope.scaling.attn_factor": 0.0}, {}, "attn_factor is 0"),
        ({}, {"rope_freqs.weight": (np.zeros(16, np.float32), None)}, "not all positive"),
        ({}, {"output_norm.weight": (np.full(64, np.nan, np.float32), None)}, "not finite"),
        ({}, {"output.weight": (np.full((259, 68), 0x7C, np.uint8), TYPES.Q8_0)}, "impossible values"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "merges 'a' and 'b'"),
        ({"tokenizer.chat_template": None}, {}, "no chat template"),
        ({}, {"blk.0.ffn_norm.bias": (np.ones(96, np.float32), None)}, "'blk.0.ffn_norm.bias'"),
        ({}, {"blk.1.ffn_up.weight": (None, None)}, "no tensor for model.layers.1.mlp.up_proj"),
        ({}, {"output.weight": (np.ones((259, 64), np.int8), None)}, "'output.weight' has the type I8"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(backbone, tiny, tmp_path, keys, tensors, cause):
    write_gguf(tiny, tmp_path / "m.gguf", keys=keys, tensors=tensors)
    with pytest.raises(msr.LoadError, match=f"m.gguf.*{cause}"):
        testing.run(backbone, REQUEST, artifact=tmp_path / "m.gguf")


def after(marker, skip, patch):
    def change(data):
        at = data.index(marker) + len(marker) + skip
        return data[:at] + patch + data[at + len(patch) :]

    return change


DAMAGE = {
    "empty": (lambda data: b"", "does not start as a GGUF file does"),
    "a web page": (lambda data: b"<!DOCTYPE html>", "does not start as a GGUF file does"),
    "cut in the header": (lambda data: data[:2000], "cut off or damaged: it has 2,000 bytes"),
    "cut in the weights": (lambda data: data[:-100], "cut off or damaged"),
    "a later version": (after(b"GGUF", 0, b"\x09"), "version 9"),
    "the length of a list": (after(b"token_type", 8, b"\xff" * 7), "damaged: a list has more than"),
    "a name": (after(b"general.", 0, b"\xff"), "damaged"),
    "a type": (after(b"output_norm.weight", 12, struct.pack("<I", 999)), "has the type 999"),
    "the last tensor's type": (after(b"output_norm.weight", 12, b"\1"), "128 bytes follow its last tensor"),
    "an offset": (after(b"output_norm.weight", 16, bytes(8)), "damaged: .* does not start where"),
}


@pytest.mark.parametrize(("change", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_though_it_was_whole_before(file, tmp_path, change, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(file.read_bytes())
    GgufCheckpoint(path)
    path.write_bytes(change(file.read_bytes()))
    with pytest.raises(ValueError, match=f"m.gguf: .*{cause}"):
        GgufCheckpoint(path)


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
def test_a_file_that_was_not_filled_is_named(backbone, tiny, tmp_path, kind):
    write_gguf(tiny, tmp_path / "m.gguf", kind)
    zero(tmp_path / "m.gguf", 0.7)
    with pytest.raises(msr.LoadError, match=r"m\.gguf is damaged: .* are all zeros"):
        testing.run(backbone, REQUEST, artifact=tmp_path / "m.gguf")


@pytest.mark.parametrize(("kind", "precision"), [("Q8_0", "auto"), ("F16", "auto"), ("F32", "fp32")])
def test_a_loaded_file_may_be_overwritten(backbone, tiny, tmp_path, kind, precision):
    write_gguf(tiny, path := tmp_path / "m.gguf", kind)
    settings = {"artifact": path, "config": {"precision": precision}}
    expected = testing.run(backbone, REQUEST, **settings).values
    with testing.Harness(backbone, **settings) as harness:
        overwrite(path)
        assert harness.run(REQUEST).values == expected
