"""The torch back end, against one plain pass over a whole text."""

import itertools

import attrs
import pytest
import torch

from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm.parts import (
    GatedMlp,
    InputGate,
    Layer,
    LayerInputs,
    Norm,
    Prompt,
    Rotary,
    Sampling,
    Shape,
    Stack,
    StateLayer,
    Transformer,
    open_decoder,
    open_engine,
)

CPU = torch.device("cpu")
SHAPE = Shape(vocab=40, hidden=16, intermediate=24, layers=3, heads=4, kv_heads=2, head_dim=8, eps=1e-6)


def seeded(seed):
    noise = torch.Generator().manual_seed(seed)

    def linear(outputs, inputs):
        matrix = torch.randn(inputs, outputs, generator=noise) / inputs**0.5
        return lambda x: x @ matrix

    def norm(size=16):
        return Norm(1 + 0.2 * torch.randn(size, generator=noise), 1e-6)

    return noise, linear, norm


@pytest.fixture(scope="module")
def model():
    """Its layers differ in their heads, rotaries and windows."""
    noise, linear, norm = seeded(0)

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


def whole_text(together=()):
    """An `Attend` for one pass over a whole text, with all its options."""
    held = {}

    def attend(layer, q, k, v, window=None, sinks=None, sees_ahead=False):
        k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in held.setdefault(layer, (k, v)))
        distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
        sees = distance >= 0
        for run in together if sees_ahead else ():
            sees[run.start : run.stop, run.start : run.stop] = True
        shares = (torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5).exp()
        shares = shares * (sees & (distance < (window or len(q))))
        total = shares.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("hqk,khd->qhd", shares / total, v)

    return attend


@attrs.frozen
class Fading:
    """A mixer of somebody else's, which changes the state that it is given."""

    into: object
    out: object
    state_size = 16

    def advance(self, y, state):
        return torch.stack([state.mul_(0.9).add_(it).tanh() for it in y]), state


@pytest.fixture(scope="module")
def designs(model):
    noise, linear, norm = seeded(1)
    first, second, third = model.stack.layers
    fading = StateLayer(1, norm(), Fading(linear(16, 16), linear(16, 16)), norm(), second.mlp)
    sharing = [
        attrs.evolve(first, sees_ahead=True, sinks=torch.randn(4, generator=noise)),
        attrs.evolve(second, sees_ahead=True),
        attrs.evolve(third, shares=0, window=10, qkv=linear(32, 16)),
    ]
    gated = [attrs.evolve(it, input_gate=InputGate(linear(4, 16), linear(16, 4), norm())) for it in sharing]
    inputs = LayerInputs(torch.randn(40, 12, generator=noise), linear(12, 16), norm(4))
    stacks = {
        "sinks and a shared cache": {"layers": sharing},
        "inputs for each layer": {"layers": gated, "inputs": inputs},
        "a hybrid": {"layers": [sharing[0], fading, third]},
        "no attention": {"layers": [attrs.evolve(fading, index=n) for n in range(3)]},
    }
    return {name: attrs.evolve(model, stack=attrs.evolve(model.stack, **it)) for name, it in stacks.items()}


def text(count):
    return torch.randint(40, (count,), generator=torch.Generator().manual_seed(1))


def test_layers_keep_their_own_heads_and_hold_only_their_windows(model):
    tokens, backend = text(1000), PortableBackend(model, SHAPE, 8192, 1, CPU, torch.float32)
    expected = model.logits(model(model.embed(tokens), torch.arange(1000), whole_text()))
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


@pytest.mark.parametrize(
    "name", ["sinks and a shared cache", "inputs for each layer", "a hybrid", "no attention"]
)
def test_further_parts_run_in_pieces_and_beside_another_row(designs, name):
    model, tokens, run = designs[name], text(240), range(70, 200)
    backend = PortableBackend(model, SHAPE, 256, 3, CPU, torch.float32, longest_run=len(run))
    expected = [
        model.logits(model(model.embed(it), torch.arange(240), whole_text([run]), tokens=it))
        for it in (tokens, tokens.flip(0))
    ]
    # So that its steps are padded.
    backend.begin(0, [0] * 230, Sampling(seed=0), frozenset())
    for start, end in itertools.pairwise([0, 64, run.start, run.stop, *range(230, 241)]):
        feeds = [
            Feed(row, start, it[start:end].tolist(), together=[run] * (start == run.start))
            for row, it in enumerate((tokens, tokens.flip(0)))
        ]
        torch.testing.assert_close(
            backend.forward(feeds), [it[end - 1] for it in expected], rtol=0, atol=1e-4
        )


def test_a_decoder_runs_sinks_and_shared_caches_and_refuses_what_it_cannot(designs):
    model, last = designs["sinks and a shared cache"], torch.tensor([40], dtype=torch.int32)
    x, decoder = model.embed(text(41)), open_decoder(model.stack, 1, 64)
    decoder.read(0, 0, x[:40, None], torch.arange(40))
    found = decoder.step(x[40:], torch.zeros_like(last), last, last)
    torch.testing.assert_close(found, model(x, torch.arange(41), whole_text())[40:], rtol=0, atol=1e-4)
    for name in ("inputs for each layer", "a hybrid"):
        with pytest.raises(ValueError, match="cannot run LayerInputs or a StateLayer; use open_engine"):
            open_decoder(designs[name].stack, 1, 64)


class Hasty(Rotary):
    def __call__(self, positions):
        return super().__call__(3 * positions)


class Negated(Stack):
    def __call__(self, *given, **named):
        return -super().__call__(*given, **named)


@pytest.mark.parametrize(("stack", "rotary"), [(Stack, Hasty), (Negated, Rotary)])
def test_what_a_subclass_of_a_part_changes_is_run(model, stack, rotary):
    usual, tokens = model.stack, text(20)
    own = attrs.evolve(model, stack=stack(SHAPE, usual.layers, usual.norm, rotary(usual.rotary.frequencies)))
    (logits,) = PortableBackend(own, SHAPE, 32, 1, CPU, torch.float32).forward([Feed(0, 0, tokens.tolist())])
    expected = own.logits(own(own.embed(tokens), torch.arange(20), whole_text()))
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
    torch.testing.assert_close(found, model(x, torch.arange(101), whole_text())[100:], rtol=0, atol=1e-4)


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
    states = model.stack(whole, torch.cat([positions, later]), whole_text(), visit)
    assert model.logits(states[128:]).argmax(1).tolist() * 2 == tokens
    torch.testing.assert_close(generation.states, tapped[0], rtol=0, atol=1e-4)
