"""A cache that is too small for its requests changes when they are answered, and nothing else."""

import random

import numpy as np
import pytest
from toys import PATIENCE, eventually

import msr_framework as msr
from msr_framework import testing
from msr_llm._engine.pages import Pages, Pool
from msr_llm._engine.rows import Rows

OPENINGS = ["", "Once upon a time, in a town by the sea, there lived a very old fox. "]


def load(folder, device, **config):
    overrides = {f"stages.llm.config.{key}": value for key, value in config.items()}
    overrides |= {"stages.llm.artifact": str(folder), "lanes.main.device": device}
    return msr.Engine.load("chat", overrides=overrides)


def submit(engine, prompt, sampling, channel=None):
    channel = msr.StreamChannel() if channel is None else channel
    return engine.submit(
        {"request:prompt": prompt, "request:sampling": sampling}, msr.Sinks(text=channel)
    ), channel


@pytest.fixture(scope="module")
def legible(make_checkpoint):
    return make_checkpoint(legible=True)


@pytest.fixture(scope="module")
def alone(legible, device):
    with load(legible, device, max_seq=192, cache_tokens=10**9) as engine:
        yield lambda prompt, sampling: engine.generate(prompt=prompt, sampling=sampling).text


def question(rng):
    prompt = rng.choice(OPENINGS) + "".join(rng.choices("abc", k=rng.randint(1, 60)))
    count = rng.randint(1, 120)
    sampling = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(99), "frequency_penalty": 0.2}
    return prompt, sampling | {"min_tokens": count, "max_tokens": count}


@pytest.fixture
def lost(monkeypatch):
    """How many tokens each reply had when it lost its pages."""
    lost, empty = [], Rows._empty
    monkeypatch.setattr(
        Rows, "_empty", lambda rows, it: lost.append(len(it.keys) - it.prompt_end) or empty(rows, it)
    )
    return lost


@pytest.mark.parametrize(
    ("seed", "cache_tokens", "draft"), [(0, 192, False), (1, 320, False), (2, 256, True)]
)
def test_replies_are_the_same_under_random_arrivals_and_cancels(
    legible, device, alone, lost, untimed_drafts, seed, cache_tokens, draft
):
    rng, running = random.Random(seed), []
    config = {"max_seq": 192, "cache_tokens": cache_tokens} | ({"draft": str(legible)} if draft else {})
    with load(legible, device, **config) as engine:
        for _ in range(50):
            asked = question(rng)
            running.append((asked, *submit(engine, *asked)))
            if rng.random() < 0.2:
                running.pop(rng.randrange(len(running)))[1].cancel()
            if running and rng.random() < 0.2:
                rng.choice(running)[1].result(PATIENCE)
        whole = [
            (asked, "".join(channel)) for asked, request, channel in running if request.result(PATIENCE).ok
        ]
    assert len(whole) == len(running) > 30 and any(lost)
    assert [text for _, text in whole] == [alone(*asked) for asked, _ in whole]


@pytest.fixture(scope="module")
def sliding(make_checkpoint):
    kinds = ["sliding_attention", "full_attention"]
    return make_checkpoint(
        "qwen2", legible=True, use_sliding_window=True, sliding_window=24, layer_types=kinds
    )


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "draft"), [("auto", False), ("auto", True), ("fp32", False)])
def test_far_past_a_window_too_small_a_cache_changes_no_reply(
    sliding, device, lost, untimed_drafts, precision, draft
):
    rng, config = random.Random(0), {"max_seq": 512, "precision": precision}
    asked = [
        (rng.choice(["", OPENINGS[1] * 3]) + text, how) for text, how in (question(rng) for _ in range(10))
    ]
    with load(sliding, device, **config) as engine:
        expected = [engine.generate(prompt=text, sampling=how).text for text, how in asked]
    with load(sliding, device, **config, cache_tokens=512, draft=str(sliding) if draft else None) as engine:
        assert ["".join(channel) for _, channel in [submit(engine, *it) for it in asked]] == expected
    assert any(lost)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_far_past_a_window_the_next_turn_reads_about_its_new_tokens(backbone, sliding, device, precision):
    config = {"precision": precision, "min_tokens": 130, "max_tokens": 130, "seed": 0}
    talk = [{"role": "user", "content": OPENINGS[1] * 4}]
    with testing.Harness(backbone, config=config, artifact=sliding, device=device) as harness:
        first = harness.run({"messages": talk})
        talk += [{"role": "assistant", "content": "Cut"}, {"role": "user", "content": "Go on"}]
        later = {"messages": talk, "sampling": {"min_tokens": 9, "max_tokens": 9}}
        second = harness.run(later)
    step = {"native": 1, "cuda": 16, "torch": 64 if device == "cpu" else 512}[second.diagnostics["backend"]]
    assert second.diagnostics["cached_tokens"] >= first.diagnostics["prompt_tokens"] // step * step
    assert (
        second.values == testing.run(backbone, later, config=config, artifact=sliding, device=device).values
    )


def test_a_reply_that_nobody_reads_makes_way_and_goes_on_later(legible, device, alone):
    asked = OPENINGS[1], {"min_tokens": 90, "max_tokens": 90}
    with load(legible, device, max_seq=192, cache_tokens=192) as engine:
        _, unread = submit(engine, *asked, msr.StreamChannel(capacity=2))
        rows = engine.stage("llm")._engine._rows
        eventually(lambda: any(len(it.keys) > it.prompt_end for it in list(rows._seated)))
        other = "x" * 150, {"min_tokens": 20, "max_tokens": 20}
        assert engine.generate(prompt=other[0], sampling=other[1], timeout=PATIENCE).text == alone(*other)
        assert "".join(unread) == alone(*asked)


def test_a_common_start_is_stored_once_and_copied_only_where_rows_part():
    memory = np.zeros(5)
    table = np.empty((3, 4), np.int32)
    pages = Pages([Pool(5, 32, table, lambda old, new: memory.put(new, memory[old]))])
    assert pages.reserve(0, 0, 100)
    memory[table[0]] = 1, 2, 3, 4
    for row in (1, 2):
        pages.share(0, row, 70)
    assert pages.reserve(1, 70, 71) and not pages.reserve(2, 70, 71)
    assert (table[1, :3] == table[0, :3]).tolist() == [True, True, False]
    assert memory[table[1, :3]].tolist() == [1, 2, 3]
    pages.keep(0, 0)
    assert pages.reserve(2, 70, 128)


def test_a_cache_that_holds_no_request_is_refused(backbone, tiny):
    with pytest.raises(msr.LoadError, match=r"cache_tokens \(100\) must be at least max_seq \(512\)"):
        testing.Harness(backbone, config={"cache_tokens": 100}, artifact=tiny)
