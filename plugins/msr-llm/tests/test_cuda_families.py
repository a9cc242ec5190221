"""Hybrids, mixtures and pictures on the GPU's backend. test_families.py holds them to transformers."""

import random

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_kernels.blocks import Blocks
from msr_kernels.grouped import Fp4Linear, GroupedLinear
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.cuda.backend import CudaBackend
from msr_llm._engine.draft import Draft
from msr_llm._engine.engine import TokenEngine
from msr_llm._engine.generation import Prompt
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._engine.rows import Rows
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._model.gpu_weights import GpuWeights

DEVICE = torch.device("cuda", 0)
VOCAB, MAX_SEQ = 259, 192
REQUESTS = 40


@pytest.fixture(autouse=True)
def _lane():
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        yield
    torch.cuda.synchronize()


class ExpertsInFp4:
    def __init__(self, source):
        self._source, self.read = source, source.read

    def __contains__(self, name):
        return name in self._source

    def matrix(self, name, *size):
        stored = self._source.matrix(name, *size)
        return Blocks.quantize(stored, "MXFP4") if ".experts." in name else stored


@pytest.fixture
def load(family_checkpoint):
    def load(family, bits=None):
        checkpoint = Checkpoint(family_checkpoint(family))
        source, bits = (
            (ExpertsInFp4(checkpoint.source()), None) if bits == "fp4" else (checkpoint.source(), bits)
        )
        return checkpoint.architecture().load(GpuWeights(source, DEVICE, bits, sliced=True))

    return load


def tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_near_torch(model, feeds, longest_run=0):
    """The logits of a reply's tokens. The median, since rounding may tip a token to another expert."""
    ours = CudaBackend(model, MAX_SEQ, 1, longest_run=longest_run)
    sizes = model.stack.shape, MAX_SEQ, 1, DEVICE, torch.bfloat16
    theirs = PortableBackend(model, *sizes, longest_run=longest_run)
    prompt, errors = [token for feed in feeds for token in feed.tokens], []
    for backend in (theirs, ours):
        backend.begin(0, prompt, Sampling(), frozenset())
        for feed in feeds:
            assert backend.reserve(0, feed.start, feed.start + len(feed.tokens))
            drawn = backend.step([feed])
    for place in range(len(prompt), len(prompt) + 5):
        assert ours.reserve(0, place, place + 1) and theirs.reserve(0, place, place + 1)
        feed = Feed(0, place, drawn, shift=feeds[-1].shift)
        # It is a token ahead, so it has read this feed already.
        found, (expected,) = ours._passes.logits[0].clone(), theirs.forward([feed])
        errors.append((found - expected).norm() / expected.norm())
        drawn = ours.step([feed])
    assert torch.stack(errors).median() < 0.04


@pytest.mark.parametrize(
    ("family", "bits", "form"),
    [("gpt-oss", "fp4", Fp4Linear), ("qwen3.5-moe", 8, GroupedLinear), ("gemma4-moe", 4, GroupedLinear)],
)
def test_quantised_experts_give_the_logits_of_their_widened_weights(load, family, bits, form):
    model = load(family, bits)
    assert type(model.stack.layers[0].mlp.experts.mlps[0].down) is form
    assert_near_torch(model, [Feed(0, 0, tokens(40))])


def test_convolutions_give_torchs_logits_after_a_prompt_in_pieces(load):
    feeds = [Feed(0, 0, tokens(66), sample=False), Feed(0, 66, tokens(1))]
    assert_near_torch(load("lfm2 with biases"), feeds)


@pytest.mark.parametrize("family", ["gemma4-31b, wrapped", "gemma4-e2b, wrapped", "qwen3.5, wrapped"])
def test_a_picture_enters_as_it_does_in_torch(load, family):
    model, length = load(family), 70
    stack, place = model.stack, range(9, 9 + length)
    embeds = torch.randn(length, stack.shape.hidden, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    picture = Feed(0, place.start, [256] * length, False, embeds)
    last = Feed(0, place.stop, tokens(2, seed=1))
    if stack.rotary.axes is not None:
        picture.positions = place.start + torch.arange(length)[:, None] // torch.tensor([length, 10, 7])
        picture.shift = last.shift = 10 - length
        last.positions = torch.arange(place.stop, place.stop + 2)[:, None].expand(2, 3) + last.shift
    else:
        picture.together = [place]
    assert_near_torch(model, [Feed(0, 0, tokens(place.start), False), picture, last], length)


def replies(engine, asked, rows, rng=None):
    """By their numbers. With `rng`, they arrive at random, and some are cancelled or sit steps out."""
    waiting, running, whole = list(enumerate(asked)), {}, {}
    while waiting or running:
        while waiting and len(running) < rows and (rng is None or rng.random() < 0.7):
            number, (prompt, sampling) = waiting.pop(0)
            running[number] = engine.start(Prompt(prompt), sampling, lambda _: True)
        engine.step([it for it in running.values() if rng is None or rng.random() < 0.9])
        for number, generation in list(running.items()):
            if generation.ended:
                whole[number] = generation.keys, generation.cached_tokens
            if generation.ended or (rng is not None and rng.random() < 0.005):
                engine.release(running.pop(number))
    return whole


@pytest.mark.usefixtures("untimed_drafts")
@pytest.mark.parametrize(
    ("family", "has_draft"),
    [
        ("qwen3.5-moe", False),
        ("qwen3.5", True),
        ("lfm2 with biases", True),
        ("gemma4-e2b", False),
        ("gpt-oss", True),
    ],
)
def test_no_reply_changes_under_arrivals_cancels_guesses_and_a_small_cache(
    load, family, has_draft, monkeypatch
):
    model, rng, lost, empty = load(family), random.Random(0), [], Rows._empty
    monkeypatch.setattr(Rows, "_empty", lambda rows, it: lost.append(it.position) or empty(rows, it))

    def engine(rows, cache_tokens=None, has_draft=False):
        draft = (
            Draft(CudaBackend(model, MAX_SEQ, rows, has_draft=True), MAX_SEQ, VOCAB) if has_draft else None
        )
        backend = CudaBackend(model, MAX_SEQ, rows, cache_tokens, has_draft)
        return TokenEngine(backend, rows, MAX_SEQ, VOCAB, (), draft)

    asked = [
        (
            tokens(64) * (seed % 3 > 0) + tokens(rng.randint(50, 62), seed + 1),
            Sampling(temperature=rng.choice([0, 0.5]), seed=seed, max_tokens=rng.randint(16, 50)),
        )
        for seed in range(REQUESTS)
    ]
    crowded = replies(engine(4, MAX_SEQ + 64, has_draft), asked, 4, rng)
    alone = replies(engine(1), asked, 1)
    assert all(text == alone[number][0] for number, (text, _) in crowded.items())
    assert len(crowded) > REQUESTS // 2 and any(lost) and any(cached for _, cached in alone.values())
