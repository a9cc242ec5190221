"""Fails rather than skips without the extension: its build is optional, so nothing else would tell."""

import logging
import struct
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

import msr_kernels
from msr_framework import testing
from msr_framework.modeling import Tensors
from msr_kernels import _linear, cpu
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import Checkpoint

every_instruction_set = pytest.mark.parametrize("instructions", cpu.instruction_sets())
TOKENS = torch.randint(259, (100,), generator=torch.Generator().manual_seed(0)).tolist()
MODELS = {
    "llama": ("llama", {}),
    "biased, tied": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen2, bf16": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "dtype": "bfloat16"}),
    "qwen3, fp16": ("qwen3", {"num_key_value_heads": 4, "head_dim": 128, "dtype": "float16"}),
    "odd widths": ("mistral", {"hidden_size": 48, "intermediate_size": 80, "head_dim": 80}),
}


@pytest.fixture
def native(open_backend):
    return lambda folder, instructions, threads=2: open_backend(folder, instructions, 128, 12, threads)


@pytest.fixture(scope="module")
def large_vocabulary(make_checkpoint):
    return make_checkpoint(vocab_size=5003, num_hidden_layers=1)


def read(backend, row, tokens, piece, start=0):
    for first in range(start, len(tokens), piece):
        logits = backend.forward([Feed(row, first, tokens[first : first + piece])])
    return logits[0]


@every_instruction_set
@pytest.mark.parametrize(("family", "changes"), MODELS.values(), ids=MODELS)
def test_logits_equal_the_portable_path_on_the_same_int8_weights(
    make_checkpoint, rounded_weights, native, instructions, family, changes
):
    folder = make_checkpoint(family, **changes)
    design = Checkpoint(folder).architecture()
    model = design.load(rounded_weights(Tensors(folder)))
    theirs = read(
        PortableBackend(model, design.shape, 128, 1, torch.device("cpu"), torch.float32), 0, TOKENS, 50
    )
    ours = read(native(folder, instructions), 0, TOKENS, 48)
    assert (ours - theirs).norm() < 0.005 * theirs.norm()


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe", "gemma4-e2b", "gemma4-moe", "gpt-oss", "lfm2"])
def test_a_hybrid_or_mixture_differs_from_torch_only_by_its_int8_weights(
    family_checkpoint, rounded_weights, native, name
):
    checkpoint = Checkpoint(folder := family_checkpoint(name))
    design = checkpoint.architecture()
    model = design.load(rounded_weights(checkpoint.source()))
    portable = PortableBackend(model, design.shape, 128, 1, torch.device("cpu"), torch.float32)
    ours, theirs = (read(it, 0, TOKENS, 40) for it in (native(folder, cpu.instruction_sets()[0]), portable))
    assert (ours - theirs).norm() < 0.005 * theirs.norm()


@every_instruction_set
def test_no_bit_depends_on_pieces_neighbours_threads_or_a_copied_prefix(native, tiny, instructions):
    alone = read(native(tiny, instructions, threads=1), 0, TOKENS, 1)
    backend = native(tiny, instructions, threads=5)
    for piece in (2, 3, 5, 7, 13, 48, 100):
        assert torch.equal(read(backend, 3, TOKENS, piece), alone)
    read(backend, 4, TOKENS[:37] + TOKENS[:50], 48)
    backend.copy_prefix(4, 5, 37)
    assert torch.equal(read(backend, 5, TOKENS, 48, start=37), alone)
    for count in range(1, 10):
        others = [Feed(row, 0, [row]) for row in range(12) if row != 3][:count]
        assert torch.equal(backend.forward([*others, Feed(3, 99, TOKENS[99:])])[-1], alone)


@every_instruction_set
def test_embeddings_stand_in_for_their_tokens(native, tiny, instructions):
    backend = native(tiny, instructions)
    feeds = [Feed(0, 0, TOKENS[:9]), Feed(1, 0, [0] * 9, embeds=backend.embed(TOKENS[:9]))]
    assert torch.equal(*backend.forward(feeds))


@every_instruction_set
def test_a_sum_of_the_largest_values_does_not_overflow(make_checkpoint, native, instructions):
    folder = make_checkpoint(hidden_size=1024, num_hidden_layers=1)
    ones = {"lm_head.weight": torch.ones(259, 1024), "model.norm.weight": torch.ones(1024)}
    save_file(load_file(folder / "model.safetensors") | ones, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    backend = native(folder, instructions)
    [logits] = backend.forward([Feed(0, 0, [0], embeds=torch.full((1, 1024), 1e6))])
    assert logits.tolist() == pytest.approx([1024] * 259, rel=1e-3)


@every_instruction_set
@pytest.mark.parametrize("top_k", [1, 3, 40])
def test_a_large_vocabulary_gives_each_of_its_top_k_and_no_other(
    large_vocabulary, open_backend, instructions, top_k
):
    backend = open_backend(large_vocabulary, instructions, 4, 50)
    ranked = backend.forward([Feed(0, 0, [7])])[0].argsort(descending=True).tolist()
    for row in range(50):
        backend.begin(
            row, [7], Sampling(seed=row, temperature=100, top_k=top_k, min_tokens=99), frozenset(ranked[:2])
        )
    drawn = {token for _ in range(8) for token in backend.step([Feed(row, 0, [7]) for row in range(50)])}
    assert drawn == set(ranked[2 : 2 + top_k])


def test_logits_that_are_not_finite_are_an_error(native, tiny):
    backend = native(tiny, cpu.instruction_sets()[0])
    for sampling in (Sampling(), Sampling(temperature=1, top_p=0.5)):
        backend.begin(0, [0], sampling, frozenset())
        with pytest.raises(FloatingPointError):
            backend.step([Feed(0, 0, [0], embeds=torch.full((1, 64), torch.nan))])


@pytest.mark.parametrize(
    ("entry", "choice"),
    [
        ((12, 0), (0, 0)),
        ((0, 128), (0, 0)),
        ((0, -1), (0, 0)),
        ((0, 32), (0, 0)),
        ((0, 0), (1, 0)),
        ((0, 0), (0, 12)),
    ],
)
def test_an_index_out_of_range_is_refused(native, tiny, entry, choice):
    backend = native(tiny, "plain")
    backend.reserve(0, 0, 32)
    entries = struct.pack("6i", *entry, 1, entry[1], -1, -1) + bytes(4 * cpu.MAX_AXES)
    with pytest.raises(ValueError, match="out of range"):
        cpu.step(backend._session, entries, 1, bytes(4 * 64), b"", struct.pack("2i", *choice))


def test_workers_that_have_gone_to_sleep_wake_for_the_next_step(native, tiny):
    backend = native(tiny, "plain", threads=4)
    expected = read(backend, 0, TOKENS[:8], 8)
    for pause in range(40):
        time.sleep(pause * 2e-5)
        assert torch.equal(read(backend, 0, TOKENS[:8], 8), expected)
    backend.close()


def test_without_the_extension_the_portable_path_runs_and_says_so(backbone, tiny, monkeypatch, caplog):
    # Or later tests would be left with the answer that it keeps.
    monkeypatch.setattr(_linear, "is_built", lambda: False)
    monkeypatch.delattr(msr_kernels, "cpu")
    monkeypatch.setitem(sys.modules, "msr_kernels.cpu", None)
    with caplog.at_level(logging.WARNING):
        out = testing.run(backbone, {"prompt": "Hi", "sampling": {"max_tokens": 2}}, artifact=tiny)
    assert out.diagnostics["completion_tokens"] == 2
    assert "portable path" in caplog.text


def test_widths_that_the_native_step_lacks_take_the_portable_path(backbone, make_checkpoint, caplog):
    folder = make_checkpoint(intermediate_size=100)
    out = testing.run(backbone, {"prompt": "Hi", "sampling": {"max_tokens": 2}}, artifact=folder)
    assert out.diagnostics["completion_tokens"] == 2
    assert "portable path" in caplog.text
