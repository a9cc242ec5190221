"""The GPU backend and the stage on it, with seeded random weights."""

import numpy as np
import pytest
import torch
import transformers

from msr_framework import LoadError, testing

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed
from msr_llm._engine.cuda import passes as _passes
from msr_llm._engine.cuda.backend import CudaBackend
from msr_llm._engine.portable.cache import Span, TorchCache
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._loading.safetensors import Safetensors
from msr_llm._model.gpu_weights import GpuWeights

DEVICE = torch.device("cuda", 0)
# Wide enough for decoding to cut its products into parts, and long enough for several pieces.
WIDE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "head_dim": 128,
    "initializer_range": 0.04,
    "max_position_embeddings": 1400,
}
FAMILIES = {
    "llama": WIDE | {"head_dim": 64, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3},
    "mistral": WIDE | {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "qwen2": WIDE | {"head_dim": 64, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": WIDE | {"attention_bias": True},
}


@pytest.fixture(scope="module")
def wide(make_checkpoint):
    return make_checkpoint("qwen3", **FAMILIES["qwen3"])


@pytest.fixture
def load(open_backend):
    return lambda folder, max_batch=4: open_backend(folder, "cuda", 1400, max_batch)


@pytest.fixture(autouse=True)
def lane():
    """What the runtime gives a stage: graphs cannot be captured on the default stream."""
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        yield
    torch.cuda.synchronize()


def tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def reply(backend, prompt, row=0, start=0, piece=512, embeds=None, neighbours=0):
    """Eight greedy tokens, and the logits from which the seven after the first were drawn."""
    rows = [row, *range(row + 1, row + 1 + neighbours)]
    for each in rows:
        backend.begin(each, prompt if each == row else tokens(20, each), Sampling(), frozenset())
        assert backend.reserve(each, start if each == row else 0, len(prompt) + 30)
    last = {other: backend.step([Feed(other, 0, tokens(20, other))])[0] for other in rows[1:]}
    for first in range(start, len(prompt), piece):
        own = slice(first, first + piece)
        given = None if embeds is None else embeds[own]
        drawn = backend.step([Feed(row, first, prompt[own], own.stop >= len(prompt), given)])
    logits = []
    for step in range(7):
        # The backend is a token ahead, so these are the logits of the token that the next step gives.
        logits.append(backend._passes.logits[0].clone())
        others = [Feed(other, 20 + step, [token]) for other, token in last.items()]
        token, *rest = backend.step([Feed(row, len(prompt) + step, drawn[-1:]), *others])
        drawn, last = [*drawn, token], dict(zip(last, rest, strict=True))
    return drawn, torch.stack(logits)


def same(one, other):
    return one[0] == other[0] and torch.equal(one[1], other[1])


@pytest.mark.usefixtures("any_card")
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_as_near_to_transformers_in_fp32_as_its_own_bf16(load, make_checkpoint, family):
    folder = make_checkpoint(family, **FAMILIES[family])
    backend = load(folder)
    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for prompt in (tokens(1), tokens(70), tokens(1025)):
        drawn, logits = reply(backend, prompt)
        ids = torch.tensor([prompt + drawn[:-1]], device=DEVICE)
        expected, theirs = exact(ids).logits[0, -8:], rounded(ids).logits[0, -8:]
        assert (logits - expected[1:]).norm() < 1.2 * (theirs - expected)[1:].norm()
        assert drawn[1:] == logits.argmax(1).tolist()
        assert expected[0, drawn[0]] > expected[0].max() - 0.1


def test_replaying_graphs_equals_launching_the_kernels(load, wide, monkeypatch):
    replayed = reply(load(wide), tokens(700), neighbours=2)
    monkeypatch.setattr(_passes, "Graphs", lambda run, sizes, pool: run)
    assert same(reply(load(wide), tokens(700), neighbours=2), replayed)


@pytest.mark.usefixtures("any_card")
def test_no_bit_of_the_logits_depends_on_neighbours_row_cut_or_copied_prefix(load, wide):
    backend, prompt = load(wide, max_batch=200), tokens(700)
    alone = reply(backend, prompt)
    for neighbours in (2, 20, 40, 78, 198):
        assert same(reply(backend, prompt, row=1, neighbours=neighbours), alone)
    assert same(reply(backend, prompt, piece=37), alone)
    backend.keep(5, 0)
    backend.copy_prefix(0, 5, 336)
    assert same(reply(backend, prompt, row=5, start=336), alone)


def test_given_embeddings_take_the_place_of_the_tokens(load, wide):
    backend, prompt = load(wide, max_batch=1), tokens(1100)
    assert same(reply(backend, tokens(1100, seed=1), embeds=backend.embed(prompt)), reply(backend, prompt))


def test_a_row_that_sits_out_some_steps_goes_on_where_it_was(load, wide):
    backend, prompt = load(wide), tokens(30)
    expected, _ = reply(backend, prompt)
    backend.begin(0, prompt, Sampling(), frozenset())
    drawn = backend.step([Feed(0, 0, prompt)])
    for position in range(30, 37):
        reply(backend, tokens(9, position), row=1)
        drawn += backend.step([Feed(0, position, drawn[-1:])])
    assert drawn == expected


def mask(allowed):
    bits = np.zeros(9 * 32, np.uint8)
    bits[list(allowed)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def test_a_constrained_row_obeys_each_mask_and_leaves_its_neighbours_alone(load, wide):
    backend, prompt, sampling = load(wide), tokens(30), Sampling(temperature=1.0, top_k=20, seed=5)

    def write(masks, pause=False):
        """Row 1 is constrained, and row 0 is free."""
        drawn = {0: [], 1: []}
        for row in drawn:
            assert backend.reserve(row, 0, 50)
            backend.begin(row, prompt, sampling, frozenset(), constrained=row == 1)
        for step, allowed in enumerate(masks):
            start = 29 + step if step else 0
            feeds = [
                Feed(0, start, drawn[0][-1:] or prompt),
                Feed(1, start, drawn[1][-1:] or prompt, allowed=allowed),
            ]
            for row, token in enumerate(backend.step(feeds)):
                drawn[row].append(token)
            if pause:
                reply(backend, tokens(9, step), row=2)
        return drawn.values()

    free, unmasked = write([None] * 12)
    assert unmasked == free
    choices = [tokens(5, step) if step % 3 else None for step in range(1, 13)]
    masks = [allowed and mask(allowed) for allowed in choices]
    beside, masked = write(masks)
    assert beside == free != masked
    assert all(allowed is None or token in allowed for token, allowed in zip(masked, choices, strict=True))
    assert list(write(masks, pause=True)) == [free, masked]


def test_a_mask_of_only_end_tokens_wins_over_min_tokens(load, wide):
    backend, prompt = load(wide), tokens(30)
    best = reply(backend, prompt)[0][0]
    for allowed, expected in (([best], best), ([best, best ^ 1], best ^ 1)):
        backend.begin(0, prompt, Sampling(min_tokens=3), frozenset([best]), constrained=True)
        assert backend.step([Feed(0, 0, prompt, allowed=mask(allowed))]) == [expected]


def request(number, length=20, **sampling):
    prompt = "".join(chr(97 + token % 26) for token in tokens(length, number))
    return {"prompt": prompt, "sampling": {"max_tokens": 24, "min_tokens": 12} | sampling}


def test_a_seeded_reply_is_the_same_in_any_company_and_no_memory_is_claimed_after_load(backbone, wide):
    seeded = request(0, 600, seed=2**64 - 1, temperature=0.9, top_k=50, top_p=0.9, repetition_penalty=1.2)
    crowd = [request(n, 1 + 33 * n, temperature=1.0, max_tokens=12 + n) for n in range(1, 40)]
    with testing.Harness(backbone, artifact=wide, device="cuda", max_batch=24) as harness:
        reserved = torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        among = harness.run_many([*crowd[:9], seeded, *crowd[9:]])[9]
        assert harness.run(seeded).values == among.values
        assert harness.run(seeded | {"sampling": seeded["sampling"] | {"seed": 1}}).values != among.values
        assert torch.cuda.memory_reserved() == reserved
        assert torch.cuda.max_memory_allocated() == allocated


def test_a_reply_can_fill_the_cache_to_its_last_position(backbone, wide):
    options = {"artifact": wide, "device": "cuda", "max_batch": 2}
    requests = [request(n, min_tokens=99, max_tokens=99) for n in range(2)]
    with testing.Harness(backbone, config={"max_seq": 50}, **options) as harness:
        cramped = harness.run_many(requests)
    for number, outcome in enumerate(cramped):
        count = outcome.diagnostics["completion_tokens"]
        assert outcome.diagnostics["prompt_tokens"] + count == 50
        roomy = testing.run(backbone, request(number, min_tokens=count, max_tokens=count), **options)
        assert outcome.values == roomy.values


def test_fp32_equals_transformers_token_for_token(backbone, tiny, reference):
    inputs = {"prompt": "Hello there", "sampling": {"max_tokens": 20}}
    outcome = testing.run(backbone, inputs, artifact=tiny, device="cuda", config={"precision": "fp32"})
    assert outcome.values["text"] == reference(tiny, "Hello there", 20)[0]


@pytest.mark.parametrize("family", ["olmo2", "mamba"])
def test_transformers_path_gives_its_text_in_fp32_and_runs_in_bf16(
    backbone, make_checkpoint, reference, family
):
    folder, prompts = (
        make_checkpoint(family, legible=True),
        ["Hi", "A somewhat longer prompt. " * 3],
    )
    inputs = [{"prompt": prompt, "sampling": {"max_tokens": 12, "min_tokens": 12}} for prompt in prompts]
    options = {"artifact": folder, "device": "cuda", "max_batch": 2}
    with testing.Harness(backbone, config={"precision": "fp32"}, **options) as harness:
        texts = [outcome.values["text"] for outcome in harness.run_many(inputs)]
    assert texts == [reference(folder, prompt, 12, min_new_tokens=12)[0] for prompt in prompts]
    with testing.Harness(backbone, **options) as harness:
        assert [outcome.diagnostics["completion_tokens"] for outcome in harness.run_many(inputs)] == [12, 12]


@pytest.mark.parametrize(("bits", "loss"), [(8, 0.05), (4, 0.6)])
def test_quantised_logits_are_those_of_the_widened_weights_in_any_company(make_checkpoint, bits, loss):
    folder, prompt = make_checkpoint("qwen2", **FAMILIES["llama"]), tokens(200)
    llama = Checkpoint(folder).architecture()
    model = llama.load(GpuWeights(Safetensors(folder), DEVICE, bits))
    assert (model.stack.layers[0].qkv.bits, model.head.bits) == (bits, 8)
    backend = CudaBackend(model, 256, 80)
    drawn, logits = alone = reply(backend, prompt)
    assert all(same(reply(backend, prompt, row=1, neighbours=count), alone) for count in (12, 30, 78))
    ids = torch.tensor(prompt + drawn[:-1], device=DEVICE)
    layers = {layer.index: (layer.shape, None) for layer in model.stack.layers}
    attend = TorchCache(layers, 1, 256, torch.bfloat16, DEVICE).attend([Span(0, 0, len(ids))])
    widened = model.logits(model(model.embed(ids), torch.arange(len(ids), device=DEVICE), attend))[-7:]
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)(ids[None]).logits[0, -7:]
    assert (logits - widened).norm() < 0.03 * logits.norm()
    assert (logits - exact).norm() < loss * logits.norm()


def test_a_cache_takes_what_the_card_has_room_for_unless_it_is_told_to_take_more(backbone, wide, monkeypatch):
    # A position takes 2 KiB, so this holds one request of 1,400 and not eight.
    monkeypatch.setattr("msr_llm._engine.cuda.cache._free_bytes", lambda _: 4 * 2**20)
    with testing.Harness(backbone, artifact=wide, device="cuda", max_batch=8) as harness:
        requests = [request(n, 700) for n in range(8)]
        assert [it.values for it in harness.run_many(requests)] == [harness.run(it).values for it in requests]
    with pytest.raises(LoadError, match=r"a cache of 6400 positions takes .* lower cache_tokens"):
        testing.Harness(backbone, artifact=wide, device="cuda", max_batch=8, config={"cache_tokens": 6400})


@pytest.mark.parametrize(
    ("precision", "kernels"),
    [("auto", True), ("int4", True), ("int8", False), ("bf16", False), ("fp32", False)],
)
def test_the_backbone_conforms(backbone, wide, precision, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr("msr_llm._loading.choose.kernels_run_on", lambda *_: False)
    short = {"max_tokens": 4, "min_tokens": 4}
    examples = [request(1, **short), request(2, 90, temperature=0.8, seed=3, **short)]
    testing.check_conformance(
        backbone, examples, artifact=wide, device="cuda", config={"precision": precision}
    )
