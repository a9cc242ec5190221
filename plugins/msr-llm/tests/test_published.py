"""Checkpoints as they are published: fused experts, MXFP4, FP8 and compressed-tensors.

Each is held to the library that writes or reads the format.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing
from msr_framework.modeling import WeightsFile
from msr_kernels.blocks import Blocks
from msr_llm._loading.checkpoint import Checkpoint

REQUEST = {"prompt": "Hi there", "sampling": {"max_tokens": 8}}
EXACT = {"precision": "fp32"}
E4M3 = torch.float8_e4m3fn
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
PROJECTIONS = ("gate", "up", "down")
KERNELS = {"cpu": "native", "cuda": "cuda"}


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def written(folder, target, tensors, quantisation=None):
    shutil.copytree(folder, target)
    save_file({name: it.contiguous() for name, it in tensors.items()}, target / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    extra = {} if quantisation is None else {"quantization_config": quantisation}
    (target / "config.json").write_text(json.dumps(settings | extra))
    return target


def assert_same_reply(backbone, folder, plain):
    ours, expected = (testing.run(backbone, REQUEST, config=EXACT, artifact=it) for it in (folder, plain))
    assert ours.values == expected.values


def one_by_one(folder):
    """All of a seeded mixture's tensors, whichever way this transformers has saved its experts."""
    source = Checkpoint(folder).source()
    tensors = {name: it for name, it in tensors_of(folder).items() if ".experts." not in name}
    for router in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        count, hidden = tensors[router].shape
        inner = Checkpoint(folder).architecture().settings["moe_intermediate_size"]
        for expert in range(count):
            for part in PROJECTIONS:
                name = router.replace("gate.weight", f"experts.{expert}.{part}_proj.weight")
                tensors[name] = source.read(name, *((hidden, inner) if part == "down" else (inner, hidden)))
    return tensors


def fused(tensors, transposed):
    whole = {name: it for name, it in tensors.items() if ".experts." not in name}
    for router in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        prefix, count = router.replace("gate.weight", "experts."), len(tensors[router])
        gate, up, down = (
            torch.stack([tensors[f"{prefix}{n}.{part}_proj.weight"] for n in range(count)])
            for part in PROJECTIONS
        )
        for name, tensor in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            whole[prefix + name] = tensor.mT if transposed else tensor
    return whole


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [32, 64], ids=["square gate_up", "square down"])
def test_fused_experts_are_read_one_at_a_time(make_checkpoint, tmp_path, monkeypatch, inner, transposed):
    folder = make_checkpoint("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=inner)
    tensors, sizes, read = one_by_one(folder), [], WeightsFile.read
    source = Checkpoint(written(folder, tmp_path / "m", fused(tensors, transposed))).source()
    monkeypatch.setattr(WeightsFile, "read", lambda *it, **kw: sizes.append(it[1].size) or read(*it, **kw))
    for name in (it for it in tensors if ".experts." in it):
        assert name in source
        assert torch.equal(source.matrix(name, *tensors[name].shape), tensors[name])
    assert max(sizes) == 2 * inner * 64 * 4
    with pytest.raises(ValueError, match=r"down_proj\[3\] has the shape .* but config.json implies"):
        source.read("model.layers.0.mlp.experts.3.down_proj.weight", 64, 96)
    with pytest.raises(ValueError, match="so no part 4"):
        source.read("model.layers.0.mlp.experts.4.down_proj.weight", 64, inner)


def test_mixtral_is_read_under_transformers_own_names_too(backbone, family_checkpoint, tmp_path):
    folder, tensors = family_checkpoint("mixtral"), {}
    for name, tensor in tensors_of(folder).items():
        for old, new in (
            ("block_sparse_moe", "mlp"),
            ("w1", "gate_proj"),
            ("w3", "up_proj"),
            ("w2", "down_proj"),
        ):
            name = name.replace(old, new)
        tensors[name] = tensor
    assert_same_reply(backbone, written(folder, tmp_path / "m", fused(tensors, False)), folder)


def test_tensors_that_the_text_model_does_not_use_are_left_alone(backbone, family_checkpoint, tmp_path):
    folder = family_checkpoint("gemma4-e2b, wrapped")
    unused = ["mtp.layers.0.input_layernorm.weight", "model.language_model.layers.4.self_attn.k_proj.weight"]
    tensors = tensors_of(folder) | {name: torch.ones(3) for name in unused}
    assert_same_reply(backbone, written(folder, tmp_path / "m", tensors), folder)


@pytest.fixture
def in_mxfp4(family_checkpoint, tmp_path):
    """gpt-oss with seeded blocks, and with the floats that transformers makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, random = family_checkpoint("gpt-oss"), torch.Generator().manual_seed(0)
    stored, wide = tensors_of(folder), tensors_of(folder)
    for name in [it for it in wide if it.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        shape = count, outputs, inputs // 32
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=random).byte()
        scales = stored[f"{name}_scales"] = torch.randint(121, 125, shape, generator=random).byte()
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    small = written(folder, tmp_path / "small", stored, {"quant_method": "mxfp4"})
    return small, written(folder, tmp_path / "plain", wide)


def test_mxfp4_keeps_its_blocks_and_answers_as_transformers_does(backbone, in_mxfp4, reference):
    small, plain = (Checkpoint(it).source() for it in in_mxfp4)
    for name in (f"model.layers.1.mlp.experts.{n}.{it}_proj.weight" for n in (0, 7) for it in PROJECTIONS):
        assert (blocks := small.matrix(name, 64, 64)).kind == "MXFP4"
        assert torch.equal(blocks.widened(), plain.read(name, 64, 64))
    out = testing.run(backbone, REQUEST, config=EXACT, artifact=in_mxfp4[0])
    assert out.values["text"] == reference(in_mxfp4[1], REQUEST["prompt"], 8)[0]


@pytest.mark.parametrize("precision", ["auto", "int4"])
def test_mxfp4_runs_in_the_kernels(backbone, in_mxfp4, device, precision):
    request = REQUEST | {"sampling": {"max_tokens": 4, "min_tokens": 4}}
    out = testing.run(backbone, request, config={"precision": precision}, artifact=in_mxfp4[0], device=device)
    assert (out.diagnostics["completion_tokens"], out.diagnostics["backend"]) == (4, KERNELS[device])


def in_fp8(tensor, grid, random):
    """Seeded values and scales of a tensor's shape, and what transformers makes of them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values = (100 * torch.randn(tensor.shape, generator=random)).clamp(-448, 448).to(E4M3)
    scales = (1 + torch.rand((*tensor.shape[:-2], *grid), generator=random)) / 1000
    if not hasattr(Fp8Dequantize, "_dequantize_one"):
        pytest.skip("this transformers widens FP8 only within a model")
    return values, scales, Fp8Dequantize(None)._dequantize_one(values, scales).float()


@pytest.mark.parametrize(
    ("block", "grid", "suffix"),
    [
        ([16, 32], lambda rows, columns: (rows // 16, columns // 32), "_scale_inv"),
        (None, lambda *_: (), "_scale_inv"),
        (None, lambda *_: (1,), "_scale"),
        (None, lambda rows, _: (rows, 1), "_scale"),
    ],
    ids=["blocks", "tensor", "tensor in a list", "channels"],
)
def test_fp8_equals_transformers_widening(backbone, tiny, tmp_path, block, grid, suffix):
    stored, wide, random = tensors_of(tiny), tensors_of(tiny), torch.Generator().manual_seed(0)
    for name in [it for it in wide if it.endswith("_proj.weight")]:
        stored[name], stored[name + suffix], wide[name] = in_fp8(wide[name], grid(*wide[name].shape), random)
        stored[name.replace("weight", "activation_scale")] = torch.tensor(0.5)
    small = written(tiny, tmp_path / "small", stored, FP8 | {"weight_block_size": block})
    source = Checkpoint(small).source()
    assert all(torch.equal(source.read(name, *it.shape), it) for name, it in wide.items())
    assert_same_reply(backbone, small, written(tiny, tmp_path / "plain", wide))


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_in_fp8(family_checkpoint, tmp_path, transposed):
    folder, random = family_checkpoint("qwen3-vl-moe"), torch.Generator().manual_seed(0)
    wide = fused(one_by_one(folder), transposed)
    stored = dict(wide)
    for name in [it for it in wide if ".experts." in it]:
        grid = [size // 16 for size in wide[name].shape[1:]]
        stored[name], stored[f"{name}_scale_inv"], wide[name] = in_fp8(wide[name], grid, random)
    small = written(folder, tmp_path / "small", stored, FP8 | {"weight_block_size": [16, 16]})
    ours, expected = one_by_one(small), one_by_one(written(folder, tmp_path / "plain", wide))
    assert all(torch.equal(ours[name], expected[name]) for name in expected)


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
INT8, FLOAT8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
#: A format, the settings of its weights, and the type of the blocks that hold them.
COMPRESSED = {
    "w4a16": ("pack-quantized", INT4, "Q4_0"),
    "w4a16 with zeros": ("pack-quantized", INT4 | {"symmetric": False}, "Q4_1"),
    "w4a16 in groups of 16": ("pack-quantized", INT4 | {"group_size": 16}, None),
    "w8a16": ("pack-quantized", INT8 | {"strategy": "channel"}, "Q8_0"),
    "w8a16 with zeros": ("pack-quantized", INT8 | {"strategy": "channel", "symmetric": False}, None),
    "w8a8": ("int-quantized", INT8 | {"strategy": "channel"}, "Q8_0"),
    "w8a8 with zeros": ("int-quantized", INT8 | {"strategy": "tensor", "symmetric": False}, None),
    "fp8": ("float-quantized", FLOAT8 | {"strategy": "tensor"}, None),
    "fp8 by channel": ("float-quantized", FLOAT8 | {"strategy": "channel"}, None),
    "fp8 in uneven blocks": (
        "float-quantized",
        FLOAT8 | {"strategy": "block", "block_structure": [48, 64]},
        None,
    ),
    "mxfp8": ("mxfp8-quantized", FLOAT8 | MX, None),
    "mxfp4": ("mxfp4-pack-quantized", FLOAT4 | MX, "MXFP4"),
    "nvfp4": ("nvfp4-pack-quantized", FLOAT4 | {"strategy": "tensor_group", "group_size": 16}, None),
}


def compressed(folder, tmp_path, layout, weights, **changes):
    """A checkpoint from the library's compressor, and a plain one from its decompressor."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor, random = BaseCompressor.get_value_from_registry(layout), torch.Generator().manual_seed(0)
    stored, wide, half = tensors_of(folder), tensors_of(folder), 2 ** (weights["num_bits"] - 1)
    # Qwen3.5's smallest projections are left in floats, as they mostly are.
    for name in [it for it in wide if it.endswith(("_proj.weight", "_qkv.weight", "_z.weight"))]:
        rows, columns = wide[name].shape
        block = weights.get("block_structure") or (1, weights.get("group_size", columns))
        grid = (1,) if weights["strategy"] == "tensor" else (-(-rows // block[0]), -(-columns // block[1]))
        # Few enough digits for every type that a scale is stored in.
        scales = 2.0 ** torch.randint(-2, 0, grid, generator=random) / half
        own = {"weight": stored.pop(name), "weight_scale": scales}
        if "scale_dtype" not in weights:
            own["weight_scale"] = scales * (1 + torch.randint(4, grid, generator=random) / 4)
        if layout.startswith("nvfp4"):
            own |= {"weight_scale": own["weight_scale"] * 64, "weight_global_scale": torch.tensor([64.0])}
        if not weights.get("symmetric", True):
            own["weight_zero_point"] = torch.randint(-half // 2, half // 2, grid, generator=random).to(
                torch.int8
            )
        own = compressor.compress(own, scheme)
        stored |= {name.removesuffix("weight") + part: it for part, it in own.items()}
        wide[name] = compressor.decompress(own, scheme)["weight"].float()
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    small = written(folder, tmp_path / "small", stored, settings | changes)
    return small, written(folder, tmp_path / "plain", wide)


@pytest.mark.parametrize(("layout", "weights", "kind"), COMPRESSED.values(), ids=COMPRESSED)
def test_compressed_tensors_equal_the_librarys_own_reading(tiny, tmp_path, layout, weights, kind):
    small, plain = compressed(tiny, tmp_path, layout, weights)
    source = Checkpoint(small).source()
    for name, expected in tensors_of(plain).items():
        assert name in source
        assert torch.equal(source.read(name, *expected.shape), expected)
        if name.endswith("_proj.weight"):
            matrix = source.matrix(name, *expected.shape)
            assert (matrix.kind if isinstance(matrix, Blocks) else None) == kind
            assert torch.equal(matrix.widened() if kind else matrix, expected)
    assert Checkpoint(small).gpu_precision() == (
        "int8" if weights["type"] == "float" and not kind else "auto"
    )


@pytest.mark.parametrize(
    ("scheme", "precision"), [("w4a16", "auto"), ("w8a8", "auto"), ("fp8", "auto"), ("fp8", "int4")]
)
def test_a_compressed_hybrid_with_experts_runs_in_the_kernels(
    backbone, family_checkpoint, tmp_path, device, scheme, precision
):
    folder = family_checkpoint("qwen3.5-moe, wrapped")
    folder = written(folder, tmp_path / "apart", one_by_one(folder))
    small, plain = compressed(folder, tmp_path, *COMPRESSED[scheme][:2])
    assert_same_reply(backbone, small, plain)
    out = testing.run(backbone, REQUEST, config={"precision": precision}, artifact=small, device=device)
    assert out.diagnostics["backend"] == KERNELS[device]


def group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4 | weights}}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "marlin-24"}, "with the format 'marlin-24' is not supported"),
        ({"sparsity_config": {"format": "sparse-bitmask"}}, "the sparse format 'sparse-bitmask'"),
        ({"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "a transform"),
        (group(num_bits=3), "weights of the type 'int' in 3 bits"),
        (group(strategy="token"), "the strategy 'token'"),
        (group(strategy="block", block_structure=[0, 4]), r"block of \[0, 4\] is not two positive numbers"),
        (group(group_size=16), r"weight_scale has the shape \(\d+, 2\), but config.json implies \(\d+, 4\)"),
        (group(num_bits=8), r"weight_packed is torch.int32 of the shape \(\d+, 8\), but"),
        ({"config_groups": ["W4A16"]}, "quantization_config is damaged"),
    ],
)
def test_a_scheme_that_is_not_read_is_refused_by_name(backbone, tiny, tmp_path, changes, cause):
    small, _ = compressed(tiny, tmp_path, "pack-quantized", INT4, **changes)
    with pytest.raises(msr.LoadError, match=cause):
        testing.run(backbone, REQUEST, artifact=small)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"": torch.full((96, 64), torch.nan).to(E4M3)}, "up_proj.weight has values that are not finite"),
        ({"_scale_inv": None}, "up_proj.weight is torch.float8_e4m3fn; only"),
        ({"": torch.ones(96, 64, dtype=torch.int8)}, "up_proj.weight is torch.int8 of the shape"),
    ],
)
def test_damaged_fp8_is_refused(backbone, tiny, tmp_path, changes, cause):
    own = {"": torch.ones(96, 64).to(E4M3), "_scale_inv": torch.tensor(0.1)} | changes
    own = {f"model.layers.1.mlp.up_proj.weight{end}": it for end, it in own.items() if it is not None}
    with pytest.raises(msr.LoadError, match=cause):
        testing.run(backbone, REQUEST, artifact=written(tiny, tmp_path / "m", tensors_of(tiny) | own, FP8))
