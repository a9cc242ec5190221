"""The torch back end, against one plain pass over a whole text."""

import itertools

import attrs
import pytest
import torch

from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm.parts import (
    GatedMlp,
    Layer,
    Norm,
    Prompt,
    Rotary,
    Sampling,
    Shape,
    Stack,
    Transformer,
    open_decoder,
    open_engine,
)

CPU = torch.device("cpu")
SHAPE = Shape(vocab=40, hidden=16, intermediate=24, layers=3, heads=4, kv_heads=2, head_dim=8, eps=1e-6)


@pytest.fixture(scope="module")
def model():
    """Its layers differ in their heads, rotaries and windows."""
    noise = torch.Generator().manual_seed(0)

    def linear(outputs, inputs):
        matrix = torch.randn(inputs, outputs, generator=noise) / inputs**0.5
        return lambda x: x @ matrix

    def norm():
        return Norm(1 + 0.2 * torch.randn(16, generator=noise), 1e-6)

    def layer(index, shape, **more):
        qkv = linear((shape.heads + 2 * shape.kv_heads) * shape.head_dim, 16)
        out, mlp = linear(16, shape.heads * shape.head_dim), GatedMlp(linear(48, 16), linear(16, 24))
        return Layer(index, shape, norm(), qkv, None, None, out, norm(), mlp, **more)

    def turning(width, theta):
        return attrs.evolve(Rotary.plain(width, theta), axes=torch.arange(width // 2) % 3)

    wide = attrs.evolve(SHAPE, heads=2, kv_heads=1, head_dim=20)
    layers = [
        layer(0, SHAPE, window=10),
        layer(1, wide, rotary=turning(12, 50.0)),
        layer(2, SHAPE, window=70),
    ]
    return Transformer(
        torch.randn(40, 16, generator=noise), Stack(SHAPE, layers, norm(), turning(8, 1e4)), linear(40, 16)
    )


def plainly(layer, q, k, v, window=None):
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = (distance >= 0) & (distance < (window or len(q)))
    q, k, v = (it.transpose(0, 1) for it in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)


def text(count):
    return torch.randint(40, (count,), generator=torch.Generator().manual_seed(1))


def test_layers_keep_their_own_heads_and_hold_only_their_windows(model):
    tokens, backend = text(1000), PortableBackend(model, SHAPE, 8192, 1, CPU, torch.float32)
    expected = model.logits(model(model.embed(tokens), torch.arange(1000), plainly))
    cuts = [*range(0, 960, 64), *range(960, 1001)]
    for start, end in itertools.pairwise(cuts):
        (logits,) = backend.forward([Feed(0, start, tokens[start:end].tolist())])
        torch.testing.assert_close(logits, expected[end - 1], rtol=0, atol=1e-4)
    held = {
        index: it[0, 0, ..., 0].numel()
        for store in backend._cache._stores.values()
        for index, it in store.layers.items()
    }
    assert held == {0: 640, 1: 8192, 2: 832}


class Hasty(Rotary):
    def __call__(self, positions):
        return super().__call__(3 * positions)


class Negated(Stack):
    def __call__(self, *given):
        return -super().__call__(*given)


@pytest.mark.parametrize(("stack", "rotary"), [(Stack, Hasty), (Negated, Rotary)])
def test_what_a_subclass_of_a_part_changes_is_run(model, stack, rotary):
    usual, tokens = model.stack, text(20)
    own = attrs.evolve(model, stack=stack(SHAPE, usual.layers, usual.norm, rotary(usual.rotary.frequencies)))
    (logits,) = PortableBackend(own, SHAPE, 32, 1, CPU, torch.float32).forward([Feed(0, 0, tokens.tolist())])
    expected = own.logits(own(own.embed(tokens), torch.arange(20), plainly))
    torch.testing.assert_close(logits, expected[-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["q_norm", "k_norm"])
def test_a_norm_of_only_queries_or_keys_is_refused_and_not_left_out(model, name):
    with pytest.raises(ValueError, match="layer 0 must have both q_norm and k_norm"):
        attrs.evolve(model.stack.layers[0], **{name: Norm(torch.ones(8), 1e-6)})


def test_a_decoder_runs_such_layers_too(model):
    x, decoder = model.embed(text(101)), open_decoder(model.stack, 1, 128)
    for piece in (slice(0, 64), slice(64, 100)):
        decoder.read(0, piece.start, x[piece, None], torch.arange(101)[piece])
    last = torch.tensor([100], dtype=torch.int32)
    found = decoder.step(x[100:], torch.zeros_like(last), last, last)
    torch.testing.assert_close(found, model(x, torch.arange(101), plainly)[100:], rtol=0, atol=1e-4)


def test_an_engine_adds_levels_follows_positions_and_gives_the_states_of_a_reused_start(model):
    x = torch.randn(129, 2, 16, generator=torch.Generator().manual_seed(2))
    positions = torch.arange(129)[:, None] // torch.tensor([2, 3, 4])
    engine, tokens, tapped = open_engine(model, 2, 256, (), levels=2, tap=1), [], []
    for cached in (0, 128):
        prompt = Prompt([0] * 129, x, positions=positions)
        generation = engine.start(prompt, Sampling(max_tokens=6), lambda it: not tokens.append(it))
        while not generation.ended:
            engine.step([generation])
        engine.release(generation)
        assert generation.cached_tokens == cached

    def visit(depth, states):
        if depth == 1:
            tapped.append(states[:129].clone())
            states[:129] += x[:, 1]

    whole = torch.cat([x[:, 0], model.embed(torch.tensor(tokens[:5]))])
    later = torch.arange(65, 70)[:, None].repeat(1, 3)
    states = model.stack(whole, torch.cat([positions, later]), plainly, visit)
    assert model.logits(states[128:]).argmax(1).tolist() * 2 == tokens
    torch.testing.assert_close(generation.states, tapped[0], rtol=0, atol=1e-4)
