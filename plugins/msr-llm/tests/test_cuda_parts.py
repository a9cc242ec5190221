"""The GPU backend against the parts' own torch code, on a seeded model whose layers all differ."""

import logging

import attrs
import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_kernels.products import Linear
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed, Unfit
from msr_llm._engine.cuda.backend import CudaBackend
from msr_llm._engine.cuda.cache import Held, PagedCache
from msr_llm._engine.cuda.opaque import Design
from msr_llm._engine.portable.cache import Span, TorchCache
from msr_llm._model.experts import Experts, Mixture
from msr_llm._model.family import Transformer
from msr_llm._model.layers import GatedMlp, Layer, Norm, Rotary, Shape
from msr_llm._model.stack import Stack

DEVICE, CPU = torch.device("cuda", 0), torch.device("cpu")
SHAPE = Shape(vocab=300, hidden=64, intermediate=64, layers=3, heads=2, kv_heads=1, head_dim=64, eps=1e-5)
MAX_SEQ = 256
PROMPT = list(range(5, 145))


@pytest.fixture(autouse=True)
def _lane():
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        yield
    torch.cuda.synchronize()


def seeded(device, alike=False):
    """In bf16 on the GPU, or with the same values in fp32 on the CPU. `alike` layers have no options."""
    generator, dtype = torch.Generator().manual_seed(0), torch.float32 if device == CPU else torch.bfloat16

    def noise(*size, spread=0.2):
        return (torch.randn(size, generator=generator) * spread).bfloat16().to(device, dtype)

    def product(outputs, inputs):
        return Linear(noise(outputs, inputs, spread=inputs**-0.5), noise(outputs))

    def norm(size=SHAPE.hidden):
        return Norm(noise(size), 0.01, offset=1.0)

    def layer(index, sizes, activation, **options):
        shape = SHAPE if alike else attrs.evolve(SHAPE, **sizes)
        hidden, width, inner = shape.hidden, shape.head_dim, shape.intermediate
        qkv = product((shape.heads + 2 * shape.kv_heads) * width, hidden)
        attention = norm(), qkv, norm(width), norm(width), product(hidden, shape.heads * width)
        mlp = GatedMlp(product(2 * inner, hidden), product(hidden, inner), activation)
        return Layer(index, shape, *attention, norm(), mlp, **{} if alike else options)

    turns = Rotary.plain(32, 100.0).frequencies
    far = Rotary(turns, gain=1.2, far=(MAX_SEQ - 1, turns / 3))
    layers = [
        layer(0, {"head_dim": 256}, "gelu_tanh", window=20, rotary=far, scale=0.1, after_attention=norm()),
        layer(1, {"heads": 3, "kv_heads": 3, "head_dim": 80}, "gelu", cap=1.5, after_mlp=norm(), gain=0.6),
        layer(2, {"intermediate": 128}, "silu", window=70, rotary=Rotary(torch.zeros(0))),
    ]
    axes = torch.arange(32) % 3 if alike else None
    stack = Stack(SHAPE, layers, norm(), attrs.evolve(Rotary.plain(64, 1e3), axes=axes))
    return Transformer(
        noise(SHAPE.vocab, SHAPE.hidden), stack, product(SHAPE.vocab, SHAPE.hidden), 4.0, 2.0, 3.0
    )


def exact_logits(model, x, positions, visit=None):
    layers = {layer.index: (layer.shape, None) for layer in model.stack.layers}
    attend = TorchCache(layers, 1, MAX_SEQ, torch.float32, CPU).attend([Span(0, 0, len(x))])
    return model.logits(model.stack.reaching(MAX_SEQ, CPU)(x, positions, attend, visit))


def reply(backend, feeds, row=0):
    """Four greedy tokens after a prompt's pieces, and the logits of the last three."""
    prompt = [token for feed in feeds for token in feed.tokens]
    backend.begin(row, prompt, Sampling(), frozenset())
    for feed in feeds:
        assert backend.reserve(row, feed.start, feed.start + len(feed.tokens))
        drawn = backend.step([feed])
    logits = []
    for place in range(len(prompt), len(prompt) + 3):
        logits.append(backend._passes.logits[0].cpu())
        assert backend.reserve(row, place, place + 1)
        drawn += backend.step([Feed(row, place, drawn[-1:], shift=feeds[-1].shift)])
    return drawn, torch.stack(logits)


def error(result, expected):
    return (result - expected).norm() / expected.norm()


def assert_near_the_parts(drawn, logits):
    model, ids = seeded(CPU), torch.tensor(PROMPT + drawn[:-1])
    assert error(logits, exact_logits(model, model.embed(ids), torch.arange(len(ids)))[-3:]) < 0.02


@pytest.mark.usefixtures("any_card")
def test_every_part_of_the_description_runs_and_the_cut_of_a_prompt_changes_no_bit():
    backend = CudaBackend(seeded(DEVICE), MAX_SEQ, 2)
    drawn, logits = reply(backend, [Feed(0, 0, PROMPT)])
    assert_near_the_parts(drawn, logits)
    pieces = [Feed(1, 0, PROMPT[:131], sample=False), Feed(1, 131, PROMPT[131:])]
    assert torch.equal(reply(backend, pieces, row=1)[1], logits)


def test_a_model_of_torch_code_runs_in_graphs_over_the_same_cache():
    model = seeded(DEVICE)
    model = attrs.evolve(model, stack=model.stack.reaching(MAX_SEQ, DEVICE))
    held = [
        Held(it.shape.heads, it.shape.kv_heads, it.shape.head_dim, it.window) for it in model.stack.layers
    ]
    backend = CudaBackend(model, MAX_SEQ, 2, design=Design(SHAPE.vocab, SHAPE.hidden, held, DEVICE))
    given = Feed(0, 100, [0] * 40, embeds=backend.embed(PROMPT[100:]))
    assert_near_the_parts(*reply(backend, [Feed(0, 0, PROMPT[:100], sample=False), given]))
    with pytest.raises(ValueError, match="layer 0 attends as"):
        CudaBackend(model, MAX_SEQ, 2, design=Design(SHAPE.vocab, SHAPE.hidden, held[::-1], DEVICE))


@attrs.frozen
class Stepped:
    mlp: GatedMlp

    def __call__(self, x):
        return self.mlp(x)

    def step(self, x, rows):
        return (self.mlp(x) / 2).expand(2, -1, -1)


def with_layer(model, **changes):
    layers = [*model.stack.layers[:2], attrs.evolve(model.stack.layers[2], **changes)]
    return attrs.evolve(model, stack=attrs.evolve(model.stack, layers=layers))


def test_a_prompt_may_bring_its_positions_and_levels_and_take_its_states(caplog):
    model, exact = seeded(DEVICE, alike=True), seeded(CPU, alike=True)
    with caplog.at_level(logging.INFO, "msr_llm"):
        stepped = with_layer(model, mlp=Stepped(model.stack.layers[2].mlp))
        backend = CudaBackend(stepped, MAX_SEQ, 2, levels=3, tap=1)
    assert "Stepped" in caplog.text
    x = torch.randn(20, 3, SHAPE.hidden, generator=torch.Generator().manual_seed(1)).bfloat16()
    places, states = torch.arange(33)[:, None], torch.zeros_like(x[:, 0], device=DEVICE)
    positions = torch.where(places < 20, places // torch.tensor([20, 5, 2]), places - 10)
    first = Feed(0, 0, [0] * 20, False, x.to(DEVICE), positions=positions[:20], shift=-10, states=states)
    drawn, logits = reply(backend, [first, Feed(0, 20, PROMPT[:10], shift=-10)])

    def visit(depth, stream):
        if depth == 1:
            assert error(states.cpu(), stream[:20]) < 0.01
        if depth < 3:
            stream[:20] += x[:, depth]

    embeds = torch.cat([x[:, 0], exact.embed(torch.tensor(PROMPT[:10] + drawn[:-1]))])
    assert error(logits, exact_logits(exact, embeds, positions, visit)[-3:]) < 0.02


class OtherNorm(Norm):
    pass


def test_a_part_that_no_kernel_knows_is_named():
    model = seeded(DEVICE)
    layer = model.stack.layers[2]
    unlike = Mixture(model.embedding[:2], Experts([it.mlp for it in model.stack.layers[1:]]), 1)
    for reason, changes in {
        "layer 2's mlp is of the type Identity": {"mlp": torch.nn.Identity()},
        "layer 2's after_mlp is of the type OtherNorm": {"after_mlp": OtherNorm(layer.mlp_norm.weight, 0.1)},
        "layer 2's q_norm and k_norm differ": {"k_norm": attrs.evolve(layer.k_norm, offset=0.0)},
        "layer 2's out has the shape": {"out": layer.qkv},
        "layer 2's experts 0 and 1 differ": {"mlp": unlike},
        "layer 2's sinks is no contiguous": {"sinks": model.embedding[0]},
    }.items():
        with pytest.raises(Unfit, match=reason):
            CudaBackend(with_layer(model, **changes), MAX_SEQ, 2)


def test_a_cache_that_is_short_of_memory_counts_its_windows(monkeypatch):
    # A page of a layer takes 16 KiB. A request takes 512 pages of the last layer, and 14 of each other.
    layers = [Held(1, 1, 64, window=100)] * 9 + [Held(1, 1, 64)]
    monkeypatch.setattr("msr_llm._engine.cuda.cache._free_bytes", lambda _: 12 * 2**20)
    cache = PagedCache(layers, 8, 32768, None, 128, DEVICE)
    assert len(cache.layers[0].keys) < 20
    assert all(cache.pages.reserve(0, start, start + 128) for start in range(0, 32768, 128))
    both = r"65536 positions and \d+ positions for the layers with a window of 100"
    with pytest.raises(ValueError, match=f"a cache of {both} takes .* lower cache_tokens"):
        PagedCache(layers, 8, 32768, 65536, 128, DEVICE)
    with pytest.raises(ValueError, match="lower max_seq"):
        PagedCache(layers, 8, 65536, None, 128, DEVICE)
