"""The GPU path, on seeded random weights."""

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_framework import testing
from msr_llm.parts import Prompt, Sampling, Tensors, Transformer, open_decoder, open_engine
from msr_qwen_omni import _vocoder
from msr_qwen_omni._checkpoint import Weights
from msr_qwen_omni._positions import positions_of
from msr_qwen_omni._stack import read_stack

DEVICE = torch.device("cuda", 0)
SAMPLED = {"stages.talker.config.temperature": 0.9, "stages.thinker.config.temperature": 1.0}


def error(result, expected):
    return ((result.float() - expected).norm() / expected.norm()).item()


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.fixture
def own_stream():
    """As a lane has. No graph can be captured on the default one."""
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        yield


def seeded_requests(requests):
    return [request | {"sampling": {"seed": seed}} for seed, request in enumerate(requests.values())]


@pytest.mark.parametrize("part", ["thinker", "talker"])
def test_the_fused_decoder_follows_the_portable_one(part, seeded, folder):
    config = vars(seeded.make_config())[f"{part}_config"].text_config
    x = torch.randn(340, 2, config.hidden_size, generator=torch.Generator().manual_seed(0))
    positions, states = positions_of(340, 5, (7, 10)), []
    for device, dtype in ((DEVICE, torch.bfloat16), (torch.device("cpu"), torch.float32)):
        decoder = open_decoder(
            read_stack(Weights(Tensors(folder), device, dtype), config, f"{part}.model."),
            8,
            512,
            levels=2,
            tap=2,
        )
        given, tapped = x.to(device, dtype), []
        for piece in (slice(0, 100), slice(100, 300)):
            tapped += decoder.read(2, piece.start, given[piece], positions[piece]).cpu()
        rows, steps = ints([-1, -1, 2, -1, -1, -1, -1, -1]).to(device), []
        for place in range(300, 340):
            at = [((rows >= 0) * n).int() for n in (place, int(positions[place, 0]))]
            steps.append(decoder.step(given[place, 0].repeat(8, 1), rows, *at)[2].cpu())
        states.append((tapped, steps))
    # The median, because rounding now and then tips a token to another expert.
    for fused, portable in zip(*states, strict=True):
        assert torch.tensor(list(map(error, fused, portable))).median() < 0.03


def test_in_fp32_greedy_text_and_codes_equal_generate(seeded, folder, load, together, requests):
    reference = seeded.Reference(seeded.make_model(seeded.make_config()).to(DEVICE), folder)
    stages = ("hearing", "vision", "thinker", "talker", "vocoder")
    with load({f"stages.{stage}.config.precision": "fp32" for stage in stages}, device="cuda") as engine:
        replies = together(engine, requests.values())
    for request, reply in zip(requests.values(), replies, strict=True):
        tokens, codes, waveform = reference.generate(
            reference.inputs(**request), 10, 14, talker_do_sample=False
        )
        assert reply.text == reference.tokenizer.decode(tokens)
        assert reply.codes == codes.tolist()
        # cuDNN's convolutions round to TF32.
        assert error(reply.samples, waveform) < 0.01


@pytest.mark.usefixtures("own_stream")
def test_the_thinker_in_the_kernels_follows_torch_also_from_a_reused_start(seeded, folder):
    config, found = seeded.make_config().thinker_config.text_config, []
    x = torch.randn(530, 3, config.hidden_size, generator=torch.Generator().manual_seed(0))
    for device, dtype in ((DEVICE, torch.bfloat16), (torch.device("cpu"), torch.float32)):
        weights = Weights(Tensors(folder), device, dtype)
        table = weights.read("thinker.model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        head = weights.linear({"thinker.lm_head": config.vocab_size}, config.hidden_size)
        model = Transformer(table, read_stack(weights, config, "thinker.model."), head)
        engine, runs = open_engine(model, 2, 640, (), levels=3, tap=2), []
        for _ in range(2):
            prompt, tokens = (
                Prompt([0] * 530, x.to(device, dtype), positions=positions_of(530, 5, (7, 10))),
                [],
            )
            generation = engine.start(prompt, Sampling(max_tokens=4), lambda it, to=tokens: not to.append(it))
            while not generation.ended:
                engine.step([generation])
            engine.release(generation)
            runs.append((tokens, generation.states.cpu()))
        # Each back end reuses whole multiples of its own step.
        assert generation.cached_tokens == {"cuda": 528, "cpu": 512}[device.type]
        assert runs[0][0] == tokens and torch.equal(runs[0][1], runs[1][1])
        found.append((engine.backend, runs[1][1]))
        engine.close()
    (backend, fused), (_, portable) = found
    assert backend == "cuda" and torch.tensor(list(map(error, fused, portable))).median() < 0.03


def test_graphs_in_a_batch_equal_eager_steps_alone(load, together, requests, monkeypatch):
    with load(SAMPLED, device="cuda") as engine:
        replayed = together(engine, seeded_requests(requests) * 3)
    for module in ("msr_llm._engine.cuda.decoder", "msr_kernels.cuda.graphs", _vocoder.__name__):
        monkeypatch.setattr(f"{module}.capture_graph", lambda run, pool=None: run)
    with load(SAMPLED, device="cuda") as engine:
        eager = [together(engine, [request])[0] for request in seeded_requests(requests)]
    assert len({str(reply.codes) for reply in eager}) == len(eager)
    for got, expected in zip(replayed, eager * 3, strict=True):
        assert (got.text, got.codes) == (expected.text, expected.codes)
        assert len(got.codes) == 14
        torch.testing.assert_close(got.samples, expected.samples, rtol=0, atol=1e-3)


def test_in_bf16_streaming_is_as_near_the_true_waveform_as_one_whole_pass(seeded, runners, folder):
    vocoder = seeded.make_model(seeded.make_config()).code2wav
    codes = torch.randint(256, (100, 4), generator=torch.Generator().manual_seed(0))
    exact = vocoder(codes.T[None]).flatten()
    whole = vocoder.to(DEVICE, torch.bfloat16)(codes.T[None].to(DEVICE)).flatten().cpu()
    outcome = testing.run(runners["vocoder"], {"codes": codes}, artifact=folder, device="cuda")
    assert error(outcome.values["audio"].samples, exact) < 1.5 * error(whole, exact)
