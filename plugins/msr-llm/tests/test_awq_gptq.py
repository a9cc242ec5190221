import json
import shutil

import numpy as np
import pytest
import torch
from damage import overwrite
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing
from msr_kernels.blocks import Blocks
from msr_llm._loading.checkpoint import Checkpoint

AWQ = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 32, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
#: Each with whether its groups fit Q4_1's blocks.
SCHEMES = {
    "awq": (AWQ, True),
    "awq in groups of 64": (AWQ | {"group_size": 64}, True),
    "gptq": (GPTQ, True),
    "gptq with true zeros": (GPTQ | {"checkpoint_format": "gptq_v2"}, True),
    "gptq in one group": (GPTQ | {"group_size": -1}, True),
    "gptq in groups of 16": (GPTQ | {"group_size": 16}, False),
    "gptq with act-order": (GPTQ | {"desc_act": True}, False),
    "gptq in 8 bits": (GPTQ | {"bits": 8}, False),
}
REQUEST = {"prompt": "Hi there", "sampling": {"max_tokens": 8}}


def packed(values, bits, order):
    """Along each row, the values of a word from its lowest bits up."""
    words = np.zeros((len(values), values.shape[1] // len(order)), np.uint32)
    for place, which in enumerate(order):
        words |= values[:, which :: len(order)].astype(np.uint32) << place * bits
    return torch.from_numpy(words.view(np.int32))


def quantised(scheme, outputs, inputs, random):
    """Seeded tensors as the method stores them, and the weights that they stand for."""
    bits, size = scheme["bits"], inputs if scheme["group_size"] == -1 else scheme["group_size"]
    groups = np.arange(inputs) // size
    groups = random.permutation(groups) if scheme.get("desc_act") else groups
    values = random.integers(2**bits, size=(inputs, outputs))
    zeros = random.integers(2**bits, size=(groups.max() + 1, outputs))
    scales = (random.uniform(0.2, 0.5, zeros.shape) / 2**bits).astype(np.float16)
    weights = np.stack([(values[n] - zeros[group]) * scales[group] for n, group in enumerate(groups)], axis=1)
    if scheme["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {"qweight": packed(values, bits, order), "qzeros": packed(zeros, bits, order)}
    else:
        order = range(32 // bits)
        zeros = zeros if "checkpoint_format" in scheme else (zeros - 1) % 2**bits
        stored = {
            "qweight": packed(values.T, bits, order).T.contiguous(),
            "qzeros": packed(zeros, bits, order),
        }
        stored["g_idx"] = torch.tensor(groups, dtype=torch.int32)
    return stored | {"scales": torch.from_numpy(scales)}, torch.tensor(weights, dtype=torch.float32)


def write_pair(source, tmp_path, scheme, **changes):
    """A quantised checkpoint, and a plain one with the same weights."""
    small, plain = (shutil.copytree(source, tmp_path / name) for name in ("small", "plain"))
    stored, wide, random = {}, load_file(source / "model.safetensors"), np.random.default_rng(0)
    for name, tensor in wide.items():
        if name.endswith("_proj.weight"):
            parts, wide[name] = quantised(scheme, *tensor.shape, random)
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[name] = tensor
    save_file(stored, small / "model.safetensors")
    save_file(wide, plain / "model.safetensors")
    settings = json.loads((source / "config.json").read_text()) | {"quantization_config": scheme | changes}
    (small / "config.json").write_text(json.dumps(settings))
    return small, plain


@pytest.mark.parametrize(("scheme", "in_blocks"), SCHEMES.values(), ids=SCHEMES)
def test_weights_equal_the_plain_formula(tiny, tmp_path, scheme, in_blocks):
    small, plain = write_pair(tiny, tmp_path, scheme)
    source = Checkpoint(small).source()
    for name, expected in load_file(plain / "model.safetensors").items():
        assert name in source
        assert torch.equal(source.read(name, *expected.shape), expected)
        if name.endswith("_proj.weight"):
            matrix = source.matrix(name, *expected.shape)
            assert isinstance(matrix, Blocks) == in_blocks
            # Only a block's lowest value is rounded, to fp16.
            torch.testing.assert_close(
                matrix.widened() if in_blocks else matrix, expected, atol=2**-13, rtol=0
            )


@pytest.mark.parametrize("scheme", [AWQ, GPTQ | {"desc_act": True}], ids=["awq", "gptq"])
def test_a_checkpoint_answers_as_transformers_does(backbone, make_checkpoint, reference, tmp_path, scheme):
    small, plain = write_pair(make_checkpoint("qwen2"), tmp_path, scheme)
    out = testing.run(backbone, REQUEST, config={"precision": "fp32"}, artifact=small)
    assert out.values["text"] == reference(plain, REQUEST["prompt"], 8)[0]


def test_four_bits_run_as_they_are_and_answer_as_their_widened_weights_do(
    backbone, make_checkpoint, tmp_path, device
):
    small, _ = write_pair(make_checkpoint("qwen2"), tmp_path, AWQ)
    request = REQUEST | {"sampling": {"max_tokens": 2}}
    kept, widened = (
        testing.run(backbone, request, config={"precision": precision}, artifact=small, device=device)
        for precision in ("auto", "fp32")
    )
    assert kept.values == widened.values


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        (AWQ, {"version": "gemv"}, "AWQ's version 'gemv' is not supported"),
        (GPTQ, {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (GPTQ, {"bits": 3}, "GPTQ with 3 bits is not supported"),
        (GPTQ, {"group_size": 0}, "group_size 0"),
        (GPTQ, {"group_size": 64}, r"qzeros is torch.int32 of the shape \(2, 16\)"),
    ],
)
def test_another_layout_is_refused_by_name(backbone, tiny, tmp_path, scheme, changes, cause):
    with pytest.raises(msr.LoadError, match=cause):
        testing.run(backbone, REQUEST, artifact=write_pair(tiny, tmp_path, scheme, **changes)[0])


def test_a_loaded_checkpoint_may_be_overwritten(backbone, tiny, tmp_path):
    small, _ = write_pair(tiny, tmp_path, GPTQ)
    expected = testing.run(backbone, REQUEST, artifact=small).values
    with testing.Harness(backbone, artifact=small) as harness:
        overwrite(small)
        assert harness.run(REQUEST).values == expected


def test_a_model_that_runs_through_transformers_is_refused(backbone, make_checkpoint, tmp_path):
    small, _ = write_pair(make_checkpoint(hidden_act="relu"), tmp_path, AWQ)
    with pytest.raises(msr.LoadError, match=r"through transformers.*AWQ is not supported"):
        testing.run(backbone, REQUEST, artifact=small)
