"""The native step on weights in GGUF's blocks, against torch on the same weights as `gguf` widens them."""

import zlib

import gguf
import numpy as np
import pytest
import torch

from msr_framework import testing
from msr_kernels import cpu
from msr_kernels.blocks import Blocks
from msr_kernels.grouped import GroupedLinear, grouped
from msr_llm._engine.backend import Feed
from msr_llm._engine.native.backend import NativeBackend
from msr_llm._engine.native.weights import PackedWeights, pack
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._loading.safetensors import Safetensors
from msr_llm._model.gpu_weights import GpuWeights
from msr_llm._model.weights import Weights

TOKENS = torch.randint(259, (60,), generator=torch.Generator().manual_seed(0)).tolist()
#: Where a block's fp16 scales lie, and how large they must be for weights of about 0.03 with no mean.
SCALES = {
    "Q4_0": {0: 6e-3},
    "Q4_1": {0: 6e-3, 2: -4.5e-2},
    "Q8_0": {0: 4e-4},
    "Q4_K": {0: 1e-4, 2: 7.5e-4},
    "Q5_K": {0: 5e-5, 2: 7.75e-4},
    "Q6_K": {208: 2e-5},
    "Q5_0": {0: 3e-3},
    "IQ4_NL": {0: 4e-4},
    "IQ4_XS": {0: 2e-5},
    # The step has no kernel for this one.
    "Q5_1": {0: 3e-3, 2: -4.65e-2},
}
MIXES = {kind: {"": kind} for kind in SCALES} | {
    "Q4_K_M": {"v_proj": "Q6_K", "down_proj": "Q6_K", "embed": "Q6_K", "": "Q4_K"},
    "unlike halves": {"up_proj": "Q5_K", "k_proj": None, "lm_head": None, "": "Q4_0"},
}


class RandomBlocks(Safetensors):
    """Every bit of a block but its fp16 scales is random, so that every field takes every value."""

    def __init__(self, folder, kinds):
        super().__init__(folder)
        self._kinds = kinds

    def matrix(self, name, outputs, inputs):
        kind = next(kind for part, kind in self._kinds.items() if part in name)
        if kind is None:
            return super().read(name, outputs, inputs) / 5
        length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        data = rng.integers(0, 256, (outputs * inputs // length, size), dtype=np.uint8)
        factors = rng.uniform(0.5, 1.5, (len(data), 1))
        for at, scale in SCALES[kind].items():
            data[:, at : at + 2] = (scale * factors).astype(np.float16).view(np.uint8)
        return Blocks(kind, data.reshape(outputs, -1), inputs)

    def read(self, name, *shape):
        found = self.matrix(name, *shape) if len(shape) == 2 else super().read(name, *shape)
        return found.widened() if isinstance(found, Blocks) else found


@pytest.fixture(scope="module")
def wide(make_checkpoint):
    return make_checkpoint("qwen2", hidden_size=256, intermediate_size=512, num_attention_heads=8)


@pytest.fixture(scope="module")
def tied_wide(make_checkpoint):
    return make_checkpoint(hidden_size=256, intermediate_size=256, head_dim=64, tie_word_embeddings=True)


def native(folder, source, instructions, precision="int8"):
    llama = Checkpoint(folder).architecture()
    return NativeBackend(PackedWeights(llama, pack(llama, source, precision), instructions), 64, 2, 2)


def in_torch(folder, source):
    llama, place = Checkpoint(folder).architecture(), (torch.device("cpu"), torch.float32)
    backend = PortableBackend(llama.load(Weights(source, *place)), llama.shape, 64, 1, *place)
    return backend.forward([Feed(0, 0, TOKENS)])[0]


@pytest.mark.parametrize("instructions", cpu.instruction_sets())
@pytest.mark.parametrize("mix", MIXES)
def test_logits_equal_torchs_and_no_bit_depends_on_the_pass(wide, mix, instructions):
    source = RandomBlocks(wide, MIXES[mix])
    backend, theirs = native(wide, source, instructions), in_torch(wide, source)
    [ours] = backend.forward([Feed(0, 0, TOKENS)])
    # What is left is the rounding of activations to 8 bits.
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    for position, token in enumerate(TOKENS):
        [alone] = backend.forward([Feed(1, position, [token])])
    assert torch.equal(alone, ours)


@pytest.mark.parametrize("kind", SCALES)
@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_in_blocks_gives_the_rows_of_the_file(wide, tied_wide, kind, tied):
    folder = tied_wide if tied else wide
    source = RandomBlocks(folder, {"": kind})
    rows = native(folder, source, "plain").embed(range(259))
    torch.testing.assert_close(rows, source.read("model.embed_tokens.weight", 259, 256), rtol=1e-6, atol=1e-8)


def test_a_tied_embedding_in_blocks_is_held_once(tied_wide):
    family, source = (
        Checkpoint(tied_wide).architecture(),
        RandomBlocks(tied_wide, {"embed": "Q8_0", "": "Q5_0"}),
    )
    packed = pack(family, source, "int8")
    assert packed.tables[0].start < packed.step_bytes == len(packed.data)
    [ours], theirs = (
        native(tied_wide, source, "plain").forward([Feed(0, 0, TOKENS)]),
        in_torch(tied_wide, source),
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("kind", [kind for kind in SCALES if kind != "Q5_1"])
def test_weights_take_no_more_memory_than_in_the_file(wide, kind):
    llama, source = Checkpoint(wide).architecture(), RandomBlocks(wide, {"": kind})
    names = [name for name in source.names() if name.endswith(("proj.weight", "head.weight"))]
    stored = sum(source.matrix(name, *source.stored(name).shape).data.size for name in names)
    # The rest is each output's bias, the norms, and the head's last tile.
    assert stored < pack(llama, source, "int8").step_bytes < 1.07 * stored


def test_int4_is_near_the_original_and_about_half_the_size_of_int8(backbone, wide):
    llama, source = Checkpoint(wide).architecture(), Safetensors(wide)
    [ours] = native(wide, source, "plain", "int4").forward([Feed(0, 0, TOKENS[:1])])
    [int8] = native(wide, source, "plain").forward([Feed(0, 0, TOKENS[:1])])
    assert 0.01 * int8.norm() < (ours - int8).norm() < 0.5 * int8.norm()
    assert pack(llama, source, "int4").step_bytes < 0.7 * pack(llama, source, "int8").step_bytes
    inputs = {"prompt": "Hi", "sampling": {"max_tokens": 4, "min_tokens": 4}}
    out = testing.run(backbone, inputs, artifact=wide, config={"precision": "int4"})
    assert out.diagnostics["completion_tokens"] == 4


@pytest.mark.parametrize("instructions", cpu.instruction_sets())
def test_an_input_that_is_not_a_number_is_not_hidden(wide, instructions):
    backend = native(wide, RandomBlocks(wide, {"": "Q8_0"}), instructions)
    [logits] = backend.forward([Feed(0, 0, [0], embeds=torch.full((1, 256), torch.nan))])
    assert logits.isnan().all()


@pytest.mark.parametrize("kinds", MIXES.values(), ids=MIXES)
def test_for_a_gpu_blocks_keep_their_values_in_four_bits_or_eight(wide, kinds):
    source, outputs = RandomBlocks(wide, kinds), {"q_proj": 256, "k_proj": 64, "v_proj": 64}
    outputs = {f"model.layers.0.self_attn.{name}": size for name, size in outputs.items()}
    product = GpuWeights(source, torch.device("cpu"), None).linear(outputs, 256)
    expected = torch.cat([source.read(f"{name}.weight", size, 256) for name, size in outputs.items()])
    assert product.bits == (4 if set(kinds.values()) <= {"Q4_0", "Q4_1", "Q4_K"} else 8)
    assert (product.widened() - expected).norm() < 6e-3 * expected.norm()


@pytest.mark.parametrize(("bits", "steps"), [(4, 1), (8, 0.5)])
def test_for_a_gpu_floats_of_any_width_are_rounded_to_a_near_step(bits, steps):
    """Four bits may cut off a group's extremes, for the sake of the rest."""
    matrix = torch.rand(20, 200, generator=torch.Generator().manual_seed(0)) - 0.5
    matrix[3] = 0
    product = GroupedLinear.of(grouped(matrix, bits, torch.device("cpu")), 200)
    assert (product.widened() - matrix).abs().max() < steps / (2**bits - 1) + 3e-3
    assert not product.widened()[3].any()
