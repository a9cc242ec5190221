"""Hybrids and mixtures in the engine: no reply depends on other requests, and a chat reads what is new."""

import contextlib
import random
import shutil

import pytest
import torch

import msr_framework as msr
from msr_framework import testing
from msr_llm._engine.draft import Costs
from msr_llm._engine.portable.backend import TorchBackend
from msr_llm.parts import Prompt, Sampling

ROWS, MAX_SEQ = 4, 256
#: It asks for a reply with words that a past reply lacks.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n(no thoughts)\n{% endif %}"
)


def kernels(device):
    return {"cpu": "native", "cuda": "cuda"}[device]


@contextlib.contextmanager
def token_engine(folder, device, **config):
    """The stage's own, to be stepped by the test, so that each run is the same."""
    settings = {f"config.{key}": value for key, value in (config | {"max_seq": MAX_SEQ}).items()}
    settings |= {"artifact": str(folder), "max_batch": ROWS}
    overrides = {f"stages.llm.{key}": value for key, value in settings.items()}
    overrides["lanes.main.device"] = device
    with msr.Engine.load("chat", overrides=overrides) as engine, torch.inference_mode():
        yield engine.stage("llm")._engine


def start(engine, prompt, sampling):
    reply = []
    return engine.start(prompt, sampling, lambda token: not reply.append(token)), reply


def forget(engine):
    while engine._rows._prefixes.forget_oldest():
        pass


def crowd(engine, rng, count):
    """Generations and their replies, under random arrivals, pauses and cancels, until one has lost room."""
    live, done, texts, lost = {}, [], [rng.choices(range(256), k=140)], 0
    while (wants_more := len(done) + len(live) < count or not lost) or live:
        assert len(done) < 200
        if wants_more and len(live) < ROWS and rng.random() < 0.5:
            old = rng.choice(texts[-3:])
            tokens = old[: rng.choice([len(old), 70, 130])][:170] + rng.choices(
                range(256), k=rng.randint(1, 30)
            )
            marks, length = (min(70, len(tokens)), rng.randrange(len(tokens))), rng.randint(4, 24)
            how = {"temperature": rng.choice([0, 1]), "seed": len(done), "min_tokens": length}
            generation, reply = start(engine, Prompt(tokens, marks=marks), Sampling(max_tokens=length, **how))
            live[generation] = reply
        had_room = [it for it in live if it.has_room]
        engine.step([it for it in live if rng.random() < 0.85])
        lost += sum(not it.has_room for it in had_room)
        for generation in [it for it in live if it.ended or rng.random() < 0.02]:
            engine.release(generation)
            done.append((generation, live.pop(generation)))
            texts.append(generation.keys)
    return done


@pytest.fixture
def same_bits(monkeypatch):
    """In torch: fails if a request is ever given other logits at a place than it was before."""
    seen, prompts, begin, forward = {}, {}, TorchBackend.begin, TorchBackend.forward

    def noting(backend, row, prompt, *rest):
        prompts[row] = id(prompt)
        begin(backend, row, prompt, *rest)

    def checking(backend, feeds):
        found = forward(backend, feeds)
        for feed, logits in zip([it for it in feeds if it.sample], found, strict=True):
            place = prompts[feed.row], feed.start + len(feed.tokens)
            assert torch.equal(seen.setdefault(place, logits.clone()), logits)
        return found

    monkeypatch.setattr(TorchBackend, "begin", noting)
    monkeypatch.setattr(TorchBackend, "forward", checking)


@pytest.mark.parametrize("way", ["torch", "kernels", "draft"])
@pytest.mark.parametrize("family", ["qwen3.5-moe", "lfm2", "gemma4-e2b", "gpt-oss"])
def test_each_reply_of_a_crowd_is_that_of_the_request_alone(
    family_checkpoint, reference_logits, device, family, way, same_bits, monkeypatch
):
    folder, rng, guessed = family_checkpoint(family), random.Random(way), []
    monkeypatch.setattr(Costs, "worth_checking", lambda *_: not guessed.append(1))
    monkeypatch.setattr(Costs, "worth_making", lambda *_: True)
    config = {"torch": {"precision": "fp32"}, "kernels": {}, "draft": {"draft": str(folder)}}[way]
    with token_engine(folder, device, cache_tokens=384, **config) as engine:
        assert engine.backend == ("torch" if way == "torch" else kernels(device))
        done = crowd(engine, rng, 8 if way == "torch" else 30)
        assert bool(guessed) == (way == "draft")
        if engine._backend.reuse_multiple < MAX_SEQ:
            assert sum(it.cached_tokens >= 64 for it, _ in done) > len(done) / 4
        forget(engine)
        for pool in engine._backend._pages._pools:
            assert sorted(pool._free) == list(range(len(pool._users)))
        monkeypatch.setattr(Costs, "worth_checking", lambda *_: False)
        for generation, reply in done:
            alone, expected = start(engine, Prompt(generation.prompt.tokens), generation.sampling)
            while len(expected) < len(reply):
                engine.step([alone])
            engine.release(alone)
            forget(engine)
            assert reply == expected and not alone.cached_tokens
    for generation, reply in done:
        if way == "torch" and generation.sampling.greedy and reply:
            logits = reference_logits(folder, generation.keys)[generation.prompt_end - 1 : -1, :258]
            torch.testing.assert_close(logits[range(len(reply)), reply], logits.amax(1), rtol=0, atol=1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_hybrids_chat_reads_only_what_is_new(backbone, family_checkpoint, device, precision, tmp_path):
    folder = shutil.copytree(family_checkpoint("qwen3.5"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = {"precision": precision, "max_seq": 512, "min_tokens": 9, "max_tokens": 9, "seed": 0}

    def say(role, content):
        return {"role": role, "content": content}

    system = say("system", "Answer as a very old fox would. " * 5)
    first = [system, say("user", "Tell me all about the town by the sea. " * 2)]
    cut_short = [*first, say("assistant", "Once")]
    talks = [
        first,
        # A guess at the next turn, the turn itself, and somebody else's chat.
        [*cut_short, say("user", "No, about the hills behind it, and the")],
        [*cut_short, say("user", "No, about the hills behind it and their wolves.")],
        [system, say("user", "Hello?")],
    ]
    with testing.Harness(backbone, config=config, artifact=folder, device=device) as harness:
        outs = [harness.run({"messages": it}) for it in talks]
    name = outs[0].diagnostics["backend"]
    assert name == ("torch" if precision == "fp32" else kernels(device))
    step = {"native": 1, "cuda": 64, "torch": 64 if device == "cpu" else 512}[name]
    for out, old in zip(outs[1:], (first, cut_short, [system]), strict=True):
        length = sum(len(it["role"]) + len(it["content"]) + 4 for it in old)
        assert out.diagnostics["cached_tokens"] >= length // step * step
    alone = testing.run(backbone, {"messages": talks[2]}, config=config, artifact=folder, device=device)
    assert outs[2].values == alone.values
