"""GGUF files of hybrids and mixtures. tests/large makes them with llama.cpp's converter instead."""

import functools
import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import GgufCheckpoint
from msr_llm._model.weights import Weights

TOKENS = [*range(40)]
USUAL = {
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e3,
}
EXPERTS = {"expert_count": 8, "expert_used_count": 3, "expert_feed_forward_length": 32}
QWEN3_5 = {
    "ssm.conv_kernel": 4,
    "ssm.group_count": 2,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
}
GEMMA4 = {
    "attention.sliding_window": 24,
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "rope.freq_base_swa": 100.0,
    "final_logit_softcapping": 3.0,
}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
# For rows of conftest's FAMILIES: the architecture and the keys that the converter would write.
FILES = {
    "mixtral": (
        "llama",
        {"expert_count": 4, "expert_used_count": 2, "rope.freq_base": 1e6}
        | {"attention.layer_norm_rms_epsilon": 1e-5},
    ),
    "qwen3-moe": ("qwen3moe", EXPERTS | {"rope.freq_base": 1e4}),
    "qwen3.5": ("qwen35", QWEN3_5 | {"full_attention_interval": 2}),
    "qwen3.5-moe": (
        "qwen35moe",
        QWEN3_5
        | EXPERTS
        | {"feed_forward_length": None, "expert_shared_feed_forward_length": 96}
        | {"attention.recurrent_layers": [True, False, True]},
    ),
    "gemma4-e2b": (
        "gemma4",
        GEMMA4
        | {"attention.sliding_window_pattern": [True, True, False, True, False]}
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32}
        | {"feed_forward_length": [96, 96, 96, 192, 192]},
    ),
    "gemma4-moe": (
        "gemma4",
        GEMMA4
        | EXPERTS
        | {"attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1]},
    ),
    "gpt-oss": (
        "gpt-oss",
        EXPERTS
        | YARN
        | {"expert_feed_forward_length": 64, "attention.sliding_window": 24}
        | {"attention.layer_norm_rms_epsilon": 1e-5},
    ),
    "lfm2": (
        "lfm2",
        {"embedding_length": 128, "attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3}
        | {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 1e6},
    ),
}
JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
RENAMED = {
    r"dt_bias$": "dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(sinks|layer_scalar|_proj)$": r"\1.weight",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
    r"(\d)\.experts": r"\1.mlp.experts",
    r"block_sparse_moe\.experts\.w1": "mlp.experts.gate_proj",
    r"block_sparse_moe\.experts\.w2": "mlp.experts.down_proj",
    r"block_sparse_moe\.experts\.w3": "mlp.experts.up_proj",
}


def stacked(tensors):
    """With each layer's experts in one tensor."""
    for name in [name for name in tensors if ".experts.0." in name]:
        each = [name.replace(".experts.0.", f".experts.{n}.") for n in range(8)]
        tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(
            [tensors.pop(it) for it in each if it in tensors]
        )
    return tensors


def tiled(name, tensor):
    """Of four value heads that share two key heads, the second and third change places."""
    axis, size = int("out_proj" in name), 1 if len(tensor) == 4 else 64
    order = torch.arange(tensor.shape[axis])
    order[-4 * size :] = order[-4 * size :].view(4, size)[[0, 2, 1, 3]].flatten()
    return tensor.index_select(axis, order)


def converted(architecture, name, tensor):
    """Yields what the converter makes of a tensor, under a name that the `gguf` package translates."""
    for pattern, other in RENAMED.items():
        name = re.sub(pattern, other, name)
    if "linear_attn" in name and "norm" not in name:
        tensor = tiled(name, -tensor.exp() if name.endswith("A_log") else tensor)
    elif architecture.startswith("qwen35") and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    elif architecture == "llama" and re.search("[qk]_proj", name):
        tensor = tensor.view(-1, 2, 16, 64).transpose(1, 2).flatten(0, 2)
    elif architecture == "gpt-oss" and "experts" in name and name.endswith("weight"):
        tensor = tensor.mT
    if "gate_up_proj" in name:
        halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
        for part, half in zip(("gate_proj", "up_proj"), halves, strict=True):
            yield name.replace("gate_up_proj", part), half
    else:
        yield name, tensor.squeeze() if tensor.dim() > 1 else tensor


@pytest.fixture(scope="module")
def contents(family_checkpoint, make_checkpoint):
    """A family's folder, and its file's keys and tensors."""

    @functools.cache
    def contents(family):
        # The format has no key for Mixtral's window.
        plain = family == "mixtral"
        folder = make_checkpoint(family, num_local_experts=4) if plain else family_checkpoint(family)
        (architecture, own), tensors = FILES[family], {}
        layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
        names = gguf.get_tensor_name_map(number, layers)
        # Gemma 4's lacks experts whose gates are apart.
        names.mapping = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, layers).mapping | names.mapping
        for pair in stacked(load_file(folder / "model.safetensors")).items():
            for name, tensor in converted(architecture, *pair):
                tensors[names.get_name(name, [".weight", ".bias", ".scale"])] = tensor.contiguous().numpy()
        if architecture == "gemma4":
            tensors["rope_freqs.weight"] = np.float32([1] * 8 + [1e30] * 24)
        return folder, USUAL | own | {"block_count": layers}, tensors

    return contents


@pytest.fixture
def write(contents, tmp_path):
    """Writes a family's file, with changes to its keys and tensors."""

    def write(family, keys=(), tensors=(), joined=False, experts="F32"):
        _, own, stored = contents(family)
        stored, architecture = dict(stored), FILES[family][0]
        for whole, parts in JOINED.items() if joined else ():
            for first in [name for name in stored if f".{parts[0]}." in name]:
                each = [first.replace(parts[0], it) for it in parts]
                if all(it in stored for it in each):
                    stored[first.replace(parts[0], whole)] = np.concatenate(
                        [stored.pop(it) for it in each], int("exps" in whole)
                    )
        writer = gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
        for key, value in (own | dict(keys)).items():
            if value is not None:
                writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(["a", "b", "ab", "<end>"])
        writer.add_token_types([1, 1, 1, 3])
        writer.add_token_merges(["a b"])
        for name, data in (stored | dict(tensors)).items():
            kind = gguf.GGMLQuantizationType[experts if name.endswith("exps.weight") else "F32"]
            writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / "m.gguf"

    return write


def logits_of(path):
    checkpoint, place = GgufCheckpoint(path), (torch.device("cpu"), torch.float32)
    family = checkpoint.architecture()
    model = family.load(Weights(checkpoint.source(), *place))
    return PortableBackend(model, family.shape, 64, 1, *place).forward([Feed(0, 0, TOKENS)])[0]


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "joined"])
@pytest.mark.parametrize("family", FILES)
def test_a_file_gives_the_logits_of_its_checkpoint(contents, write, reference_logits, family, joined):
    theirs = reference_logits(contents(family)[0], TOKENS)[-1]
    assert (logits_of(write(family, joined=joined)) - theirs).norm() < 1e-4 * theirs.norm()


def test_the_layer_that_guesses_ahead_is_left_out(write):
    expected, keys = logits_of(write("qwen3.5")), {"block_count": 4, "nextn_predict_layers": 1}
    more = {f"blk.3.{it}.weight": np.ones(64, np.float32) for it in ("attn_norm", "nextn.enorm")}
    assert torch.equal(logits_of(write("qwen3.5", keys, more)), expected)


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "joined"])
def test_an_expert_is_its_own_blocks_of_the_file(contents, write, joined):
    source = GgufCheckpoint(write("gpt-oss", joined=joined, experts="MXFP4")).source()
    expected = gguf.quantize(
        contents("gpt-oss")[2]["blk.1.ffn_up_exps.weight"], gguf.GGMLQuantizationType.MXFP4
    )
    blocks = source.matrix("model.layers.1.mlp.experts.5.up_proj.weight", 64, 64)
    assert blocks.kind == "MXFP4"
    assert np.array_equal(blocks.data, expected[5])


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "cause"),
    [
        ("qwen3-moe", {"expert_count": 9}, {}, r"exps.weight has the shape \(8, .* there are 9 experts"),
        ("qwen3-moe", {"expert_count": -8}, {}, "expert_count is -8"),
        ("qwen3-moe", {"expert_used_count": None}, {}, "lacks the key qwen3moe.expert_used_count"),
        ("qwen3-moe", {"expert_feed_forward_length": 16}, {}, "gate_up_exps.weight has 64 outputs"),
        ("qwen3-moe", {"attention.head_count_kv": 1}, {}, "attn_qkv.weight has 256 outputs"),
        ("qwen3-moe", {"attention.head_count_kv": 4}, {}, "attn_qkv.weight has 256 outputs"),
        ("qwen3-moe", {}, {"blk.0.ffn_up_exps.scale": np.ones(8, np.float32)}, "'blk.0.ffn_up_exps.scale'"),
        ("qwen3.5", {}, {"blk.0.ssm_a": np.ones(4, np.float32)}, "ssm_a has impossible values"),
        ("qwen3.5", {"full_attention_interval": 3}, {}, "no tensor for model.layers.1.linear_attn"),
        ("qwen3.5", {"ssm.conv_kernel": 3}, {}, r"conv1d.weight has the shape \(384, 4\)"),
        ("gemma4-moe", {"attention.sliding_window_pattern": [True]}, {}, "has 1 items, and not 2"),
        ("gemma4-e2b", {"attention.shared_kv_layers": 4}, {}, "no cache to share"),
    ],
)
def test_a_header_that_does_not_fit_is_refused_by_name(write, family, keys, tensors, cause):
    with pytest.raises(ValueError, match=f"m.gguf.*{cause}"):
        logits_of(write(family, keys, tensors, joined=True))
