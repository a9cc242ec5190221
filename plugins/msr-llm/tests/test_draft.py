"""A draft changes how many passes a reply takes, and not one of its tokens."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing
from msr_llm._cpu._native import NativeBackend

SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"maxLength": 9, "type": "string"}},
}
SWITCH["required"] = ["on", "room"]
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}]
LONG = {"min_tokens": 60, "max_tokens": 60}
REQUESTS = [
    {"prompt": "Hi", "sampling": LONG},
    {"prompt": "A long one. " * 30, "sampling": LONG | {"repetition_penalty": 1.2, "presence_penalty": 0.5}},
    {"prompt": "Hi", "sampling": LONG | {"temperature": 0.5, "seed": 3}},
    {"prompt": "Hi", "sampling": {"max_tokens": 200, "stop": list("aeiou")}},
    {"prompt": "Hi", "sampling": {"max_tokens": 2}},
    {"prompt": "Hi", "sampling": {"json_schema": SWITCH}},
    {"prompt": "Hi", "tools": TOOLS, "sampling": {"tool_choice": "lamp", "parallel_tool_calls": False}},
    {"prompt": "x" * 1170, "sampling": LONG},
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
    root, plain = tmp_path_factory.mktemp("drafts"), make_checkpoint(max_position_embeddings=1200)
    large = changed(plain, root / "large", lambda name, it: it * (5 if "lm_head" in name else 1))
    return {
        "large": large,
        "good": changed(large, root / "good", lambda _, it: it + 0.004 * torch.randn_like(it)),
        "useless": changed(large, root / "useless", lambda _, it: it.roll(1, 0)),
    }


@pytest.fixture
def load(backbone, models):
    def load(draft=None, **config):
        config |= {"draft": str(models.get(draft, draft))} if draft else {}
        return testing.Harness(backbone, config=config, artifact=models["large"], max_batch=4)

    return load


@pytest.fixture
def passes(monkeypatch):
    passes, step = [], NativeBackend.step
    monkeypatch.setattr(NativeBackend, "step", lambda self, feeds: passes.append(feeds) or step(self, feeds))
    return passes


def said(out):
    calls = [call["function"] for call in out.values["tool_calls"] or ()]
    return out.values["text"], calls, out.diagnostics


@pytest.mark.parametrize("draft", ["good", "useless"])
def test_replies_are_the_same_alone_and_together(load, draft):
    with load() as harness:
        expected = [said(harness.run(request)) for request in REQUESTS]
    assert {it[2]["stop_reason"] for it in expected} == {"stop", "length", "tool_calls"}
    with load(draft) as harness:
        assert [said(harness.run(request)) for request in REQUESTS] == expected
        assert list(map(said, harness.run_many(REQUESTS))) == expected


def test_a_good_draft_saves_passes_until_the_batch_is_full(load, passes):
    with load("good") as harness:
        harness.run(REQUESTS[0])
        assert len(passes) < 30
        passes.clear()
        harness.run_many([REQUESTS[0]] * 4)
    full = [feeds for feeds in passes if len(feeds) == 4]
    assert len(full) > 50 and not any(feed.guesses for feeds in full for feed in feeds)


def test_a_useless_draft_is_soon_asked_only_now_and_then(load, passes):
    with load("useless") as harness:
        harness.run({"prompt": "Hi", "sampling": {"min_tokens": 200, "max_tokens": 200}})
    assert 5 < sum(bool(feed.guesses) for feeds in passes for feed in feeds) < 25


def test_a_draft_with_another_vocabulary_is_refused(load, models, tmp_path):
    folder = shutil.copytree(models["good"], tmp_path / "other")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(msr.LoadError, match="the model's vocabulary, but 2 of its tokens differ"):
        load(folder)


def test_a_back_end_that_takes_no_draft_says_so(load, caplog):
    with load("good", precision="fp32") as harness:
        assert harness.run(REQUESTS[4]).diagnostics["completion_tokens"] == 2
    assert "draft is not used" in caplog.text
