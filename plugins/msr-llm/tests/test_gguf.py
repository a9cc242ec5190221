import json
import re
import shutil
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
    "biased mlp": ("llama", {"mlp_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}}),
    "yarn rope": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **ROPE}}),
    "llama3 rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ROPE}},
    ),
}
# The keys that llama.cpp's converter adds for rows of conftest's FAMILIES.
FAMILY_KEYS = {
    "gemma2": {"attention.sliding_window": 24, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": {
        "attention.sliding_window": 24,
        "attention.sliding_window_pattern": 2,
        "rope.freq_base_swa": 100.0,
    },
    "phi3": {"attention.sliding_window": 24},
    "phi4-mini": {"rope.dimension_count": 24, "rope.scaling.attn_factor": 1.5**0.5},
    "granite": {"embedding_scale": 3.0, "attention.scale": 0.125, "residual_scale": 0.4, "logit_scale": 2.0},
    "smollm3": {},
}
EPSILON = "llama.attention.layer_norm_rms_epsilon"
REQUEST = {"prompt": "A prompt of some length. " * 3, "sampling": {"max_tokens": 12}}


def width_of(config):
    return getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def keys_of(folder, config, family):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    vocab = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": width_of(config),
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


def write_gguf(folder, path, kind="F32", keys=None, tensors=None, per_part=0):
    """Writes a checkpoint as llama.cpp's converter does, and gives transformers' model of what was stored."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    config = model.config
    family = config.model_type.replace("mistral", "llama").removesuffix("_text")
    keys = keys_of(folder, config, family) | (keys or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", family), split_max_tensors=per_part)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    stored = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        own = TYPES[kind if tensor.dim() == 2 else "F32"]
        data = gguf.quantize(tensor.numpy(), own)
        model.get_parameter(name).data.copy_(torch.tensor(gguf.dequantize(data, own)))
        if family.startswith("gemma") and "norm" in name:
            data = data + 1
        if family in ("llama", "granite", "smollm3") and re.search("[qk]_proj", name):
            width = width_of(config)
            data = data[[n - n % width + n % width // 2 + n % 2 * width // 2 for n in range(len(data))]]
        stored[names.get_name(name, try_suffixes=[".weight", ".bias"])] = data, own
    for reach in ("short", "long"):
        if factors := config.rope_parameters.get(f"{reach}_factor"):
            stored[f"rope_factors_{reach}.weight"] = np.float32(factors), None
    if config.rope_parameters.get("rope_type") == "llama3":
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


def assert_same_logits(path, model, length=40):
    checkpoint, place, tokens = GgufCheckpoint(path), (torch.device("cpu"), torch.float32), [*range(length)]
    llama = checkpoint.architecture()
    backend = PortableBackend(
        llama.load(Weights(checkpoint.source(), *place)), llama.shape, length + 1, 1, *place
    )
    [ours], theirs = backend.forward([Feed(0, 0, tokens)]), model(torch.tensor([tokens])).logits[0, -1]
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(("family", "changes"), MODELS.values(), ids=MODELS)
def test_each_family_gives_the_logits_of_transformers(make_checkpoint, tmp_path, family, changes):
    assert_same_logits(
        tmp_path / "m.gguf", write_gguf(make_checkpoint(family, **changes), tmp_path / "m.gguf")
    )


@pytest.mark.parametrize("name", FAMILY_KEYS)
def test_a_familys_own_tensors_and_keys_give_the_logits_of_transformers(family_checkpoint, tmp_path, name):
    folder = shutil.copytree(family_checkpoint(name), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    if "query_pre_attn_scalar" in config:
        # No key has it.
        (folder / "config.json").write_text(json.dumps(config | {"query_pre_attn_scalar": 32}))
    keys = {
        f"{config['model_type'].removesuffix('_text')}.{key}": it for key, it in FAMILY_KEYS[name].items()
    }
    model = write_gguf(folder, tmp_path / "m.gguf", "Q8_0", keys)
    for length in (40, 100):
        assert_same_logits(tmp_path / "m.gguf", model, length)


def test_an_outside_family_reads_the_files_that_it_describes(backbone, file, install, tmp_path):
    expected = testing.run(backbone, REQUEST, artifact=file).values
    code = "from msr_llm.parts import Family, Gguf\nclass Own(Family):\n    gguf = Gguf(paired=True)\n"
    install("msr_own", code + "class Bare(Family): ...", {"novel": "msr_own:Own", "llama": "msr_own:Bare"})
    (tmp_path / "novel.gguf").write_bytes(file.read_bytes().replace(b"llama", b"novel"))
    # Ours still reads those that a package which takes its place does not describe.
    for path in (tmp_path / "novel.gguf", shutil.copy(file, tmp_path)):
        assert testing.run(backbone, REQUEST, artifact=path).values == expected


def test_phi3s_control_tokens_take_up_the_space_after_them(family_checkpoint, tmp_path):
    folder = family_checkpoint("phi3")
    tokens = keys_of(folder, transformers.AutoConfig.from_pretrained(folder), "")["tokenizer.ggml.tokens"]
    write_gguf(folder, tmp_path / "m.gguf", keys={"tokenizer.ggml.tokens": [*tokens[:257], "<|end|>", "<s>"]})
    found = ChatTemplate(tmp_path / "m.gguf").tokenizer.encode("<|end|>\na<s>\n")
    assert found.ids == [257, tokens.index("a"), 258, tokens.index("Ċ")]


@pytest.fixture
def parts(tiny, tmp_path):
    (tmp_path / "parts").mkdir()
    write_gguf(tiny, tmp_path / "parts" / "m[1].gguf", "Q8_0", per_part=8)
    return sorted((tmp_path / "parts").iterdir())


@pytest.mark.parametrize("inside", ["q8", "q8/m[1]-00001-of-00003.gguf"])
def test_a_file_in_parts_is_named_by_its_folder_or_its_first_part(backbone, file, parts, tmp_path, inside):
    expected = testing.run(backbone, REQUEST, artifact=file).values
    local = parts[0].parent / inside[3:]
    assert testing.run(backbone, REQUEST, artifact=local).values == expected
    with mock_hub(tmp_path / "hub") as hub:
        hub.publish("owner/repo", {f"q8/{it.name}": it.read_bytes() for it in parts} | {"m.gguf": b"other"})
        assert testing.run(backbone, REQUEST, artifact=f"hf:owner/repo/{inside}").values == expected
    assert sorted(hub.sent) == [f"q8/{it.name}" for it in parts]


def test_the_twins_that_macos_writes_are_no_second_model(backbone, parts):
    for part in parts:
        part.with_name(f"._{part.name}").write_bytes(b"\0\5\26\7")
    assert testing.run(backbone, REQUEST, artifact=parts[0].parent).diagnostics["completion_tokens"] == 12


def test_a_later_part_that_changes_is_read_again(backbone, tiny, parts):
    before = testing.run(backbone, REQUEST, artifact=parts[0]).values
    reader = gguf.GGUFReader(parts[2], "r+")
    next(it for it in reader.tensors if it.name == "output_norm.weight").data[:] *= -1
    reader.data.flush()
    assert testing.run(backbone, REQUEST, artifact=parts[0]).values != before


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_part_is_named(backbone, parts, lost):
    parts[lost].unlink()
    with pytest.raises(msr.LoadError, match=f"one of 3 parts, and {re.escape(parts[lost].name)} is missing"):
        testing.run(backbone, REQUEST, artifact=parts[0].parent)


def test_a_part_under_anothers_name_is_refused(backbone, parts):
    shutil.copy(parts[1], parts[2])
    with pytest.raises(msr.LoadError, match=r"00003-of-00003.gguf: .* must end in -00002-of-00003"):
        testing.run(backbone, REQUEST, artifact=parts[0])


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
        (
            {"general.architecture": "mamba"},
            {},
            "'mamba' is not one of gemma2, gemma3, (?!.*(_|smolvlm)).*llama",
        ),
        ({"general.type": "adapter"}, {}, "'adapter'"),
        ({"split.count": 3}, {}, "one of 3 parts"),
        ({"general.architecture": "qwen2", "qwen2.expert_count": 8}, {}, "mixture of experts"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"llama.nextn_predict_layers": 2}, {}, "leaves it 0 of 2 layers"),
        ({"llama.attention.head_count_kv": [2, 2, 2]}, {}, "head_count_kv has 3 items, and not 2"),
        ({"llama.attention.head_count_kv": [0, 0]}, {}, "head_count_kv is not a list of sizes"),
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
