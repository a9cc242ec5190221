"""A draft changes how many passes a reply takes, and not one of its tokens."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing
from msr_llm._engine.draft import Costs
from msr_llm._engine.engine import TokenEngine

SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"maxLength": 9, "type": "string"}},
}
SWITCH["required"] = ["on", "room"]
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}]
#: The fewest requests for which a device takes no guesses.
CROWD = {"cpu": 4, "cuda": 9}
LONG = {"min_tokens": 60, "max_tokens": 60}
REQUESTS = [
    {"prompt": "Hi", "sampling": LONG},
    {"prompt": "A long one. " * 30, "sampling": LONG | {"repetition_penalty": 1.2, "presence_penalty": 0.5}},
    {"prompt": "Hi", "sampling": LONG | {"temperature": 0.5, "seed": 3}},
    {"prompt": "Hi", "sampling": {"max_tokens": 200, "stop": list("aeiou")}},
    {"prompt": "Hi", "sampling": {"max_tokens": 2}},
    {"prompt": "Hi", "sampling": {"json_schema": SWITCH}},
    {"prompt": "Hi", "tools": TOOLS, "sampling": {"tool_choice": "lamp", "parallel_tool_calls": False}},
    {"prompt": "x" * 1770, "sampling": LONG},
]


def changed(folder, to, change):
    folder = shutil.copytree(folder, to)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        weights = {name: change(name, it) for name, it in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def models(make_checkpoint, tmp_path_factory):
    """A model that is sure of its tokens, and a good and a useless draft for it."""
    root, plain = tmp_path_factory.mktemp("drafts"), make_checkpoint(max_position_embeddings=1800)
    large = changed(plain, root / "large", lambda name, it: it * (5 if "lm_head" in name else 1))
    return {
        "large": large,
        "good": changed(large, root / "good", lambda _, it: it + 0.004 * torch.randn_like(it)),
        "useless": changed(large, root / "useless", lambda _, it: it.roll(1, 0)),
    }


@pytest.fixture
def load(backbone, models, device):
    def load(draft=None, **config):
        config |= {"draft": str(models.get(draft, draft))} if draft else {}
        return testing.Harness(
            backbone, config=config, artifact=models["large"], max_batch=CROWD[device], device=device
        )

    return load


@pytest.fixture
def passes(monkeypatch, untimed_drafts):
    passes, run = [], TokenEngine._run

    def noted(engine, feeds):
        if engine._draft is not None:
            passes.append(feeds)
        return run(engine, feeds)

    monkeypatch.setattr(TokenEngine, "_run", noted)
    return passes


def said(out):
    calls = [call["function"] for call in out.values["tool_calls"] or ()]
    return out.values["text"], calls, {**out.diagnostics, "cached_tokens": None}


@pytest.mark.parametrize(("draft", "timed"), [("good", False), ("useless", False), ("good", True)])
def test_replies_are_the_same_alone_and_together(load, draft, timed, request):
    if not timed:
        request.getfixturevalue("untimed_drafts")
    with load() as harness:
        expected = [said(harness.run(it)) for it in REQUESTS]
    assert {it[2]["stop_reason"] for it in expected} == {"stop", "length", "tool_calls"}
    with load(draft) as harness:
        assert [said(harness.run(it)) for it in REQUESTS] == expected
        assert list(map(said, harness.run_many(REQUESTS))) == expected
        assert list(map(said, harness.run_many(REQUESTS * 2))) == expected * 2


def test_a_good_draft_saves_passes_until_the_batch_is_full(load, passes, device):
    with load("good") as harness:
        harness.run(REQUESTS[0])
        assert len(passes) < 30
        passes.clear()
        harness.run_many([REQUESTS[0]] * CROWD[device])
    full = [feeds for feeds in passes if len(feeds) == CROWD[device]]
    assert len(full) > {"cpu": 50, "cuda": 40}[device]
    assert not any(feed.guesses for feeds in full for feed in feeds)


def test_a_useless_draft_is_soon_asked_only_now_and_then(load, passes):
    with load("useless") as harness:
        harness.run({"prompt": "Hi", "sampling": {"min_tokens": 200, "max_tokens": 200}})
    assert 5 < sum(bool(feed.guesses) for feeds in passes for feed in feeds) < 25


def test_guesses_are_taken_while_arithmetic_is_free_and_then_only_sure_ones():
    costs = Costs()
    # Sixty to read the weights, and fifteen for each token. One pass was disturbed.
    for tokens, seconds in ((40, 600), (1, 60), (2, 200), (3, 60)):
        costs.note_pass(tokens, seconds)
    costs.note_guess(6)
    assert [costs.worth_checking(0.1, tokens, 1) for tokens in (1, 3, 4)] == [True, True, False]
    assert costs.worth_checking(0.9, 4, 1) and not costs.worth_checking(0.9, 4, 3)
    assert costs.worth_making(0.5, 2, 1) and not costs.worth_making(0.2, 2, 1)


def test_a_draft_with_another_vocabulary_is_refused(load, models, tmp_path):
    folder = shutil.copytree(models["good"], tmp_path / "other")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(msr.LoadError, match="the model's vocabulary, but 2 of its tokens differ"):
        load(folder)


def test_a_reply_goes_on_past_the_end_of_a_shorter_draft(load, models, passes, tmp_path):
    folder = shutil.copytree(models["good"], tmp_path / "short")
    settings = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 50}))
    with load(max_seq=100) as plain, load(folder, max_seq=100) as helped:
        assert said(helped.run(REQUESTS[0])) == said(plain.run(REQUESTS[0]))
    assert 30 < max(feed.start + len(feed.guesses) for [feed] in passes if feed.guesses) < 50


def test_a_mistake_in_the_draft_is_not_blamed_on_the_model(load, tmp_path):
    with pytest.raises(msr.LoadError, match=r"config\.draft: .* has no config\.json"):
        load(tmp_path)


def test_a_back_end_that_takes_no_draft_says_so_and_leaves_it_unread(load, tmp_path, caplog):
    with load(tmp_path, precision="fp32") as harness:
        assert harness.run(REQUESTS[4]).diagnostics["completion_tokens"] == 2
    assert "draft is not used" in caplog.text


def test_a_draft_that_cannot_guess_is_refused_before_its_weights_are_read(load, make_checkpoint):
    folder = make_checkpoint("gemma")
    (folder / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(msr.LoadError, match="the draft must be of a family and a width"):
        load(folder)
