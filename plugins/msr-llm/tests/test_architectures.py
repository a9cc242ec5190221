"""Architectures from other packages: the manual's example, and one with a model type of its own."""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

import msr_framework as msr
from msr_framework import testing

PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
PROMPTS = ["Hi", "A prompt that is read in several pieces. " * 3, "Grüße, 世界"]
# GPT-2 under another name, with none of msr-llm's layers.
PLAIN = """
import torch.nn.functional as F
from msr_llm.parts import Shape

PASSES = []


class Plain:
    def __init__(self, config):
        vocab, width, layers, heads = (config[key] for key in ("vocab_size", "n_embd", "n_layer", "n_head"))
        self.shape = Shape(vocab, width, 4 * width, layers, heads, heads, width // heads, 1e-5)
        self.max_positions = config["n_positions"]

    def load(self, weights):
        shapes = {name: weights.tensors.stored(name).shape for name in weights.tensors.names()}
        self.w = {name.removeprefix("transformer."): weights.read(name, *shapes[name]) for name in shapes}
        return self

    def norm(self, x, name):
        return F.layer_norm(x, x.shape[1:], self.w[name + ".weight"], self.w[name + ".bias"])

    def linear(self, x, name):
        return x @ self.w[name + ".weight"] + self.w[name + ".bias"]

    def embed(self, tokens):
        return self.w["wte.weight"][tokens]

    def __call__(self, x, positions, attend):
        PASSES.append(positions.tolist())
        x = x + self.w["wpe.weight"][positions]
        for n in range(self.shape.layers):
            qkv = self.linear(self.norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn")
            mixed = attend(n, *qkv.view(len(x), 3, self.shape.heads, -1).unbind(1))
            x = x + self.linear(mixed.flatten(1), f"h.{n}.attn.c_proj")
            inner = F.gelu(self.linear(self.norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc"), approximate="tanh")
            x = x + self.linear(inner, f"h.{n}.mlp.c_proj")
        return self.norm(x, "ln_f")

    def logits(self, states):
        return states @ self.w["lm_head.weight"].T
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would, in a folder of the test's own."""
    modules = []

    def install(name, code, entries):
        info = tmp_path / "site" / f"{name}-0.1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1\n")
        lines = [f"{key} = {value}" for key, value in entries.items()]
        (info / "entry_points.txt").write_text("\n".join(["[msr_llm.architectures]", *lines]))
        (info.parent / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(info.parent)
        modules.append(name)

    yield install
    for name in modules:
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def gpt2(make_checkpoint):
    return make_checkpoint(
        "gpt2",
        legible=True,
        tie_word_embeddings=False,
        head_dim=...,
        num_key_value_heads=...,
        max_position_embeddings=2048,
    )


@pytest.fixture(scope="module")
def plain(gpt2, tmp_path_factory):
    folder = shutil.copytree(gpt2, tmp_path_factory.mktemp("plain") / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": "plain"}))
    return folder


def request(prompt, **sampling):
    return {"prompt": prompt, "sampling": {"max_tokens": 12, "stop_loops": False} | sampling}


@pytest.mark.slow
def test_the_manuals_example_gives_the_text_of_transformers(
    backbone, make_checkpoint, reference, install, caplog
):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    entries = tomllib.loads(blocks["toml"])["project"]["entry-points"]["msr_llm.architectures"]
    install("msr_phi3", blocks["python"], entries)
    folder = make_checkpoint("phi3", legible=True, head_dim=..., pad_token_id=256, sliding_window=40)
    with testing.Harness(backbone, config={"precision": "fp32"}, artifact=folder, max_batch=3) as harness:
        outs = harness.run_many([request(prompt) for prompt in PROMPTS])
    assert [out.values["text"] for out in outs] == [reference(folder, prompt, 12)[0] for prompt in PROMPTS]
    assert "msr_phi3" in sys.modules and "slower path" not in caplog.text
    examples = [request("Hi", max_tokens=3, seed=1), request("Hello", max_tokens=3, temperature=0.8, seed=3)]
    testing.check_conformance(backbone, examples, artifact=folder)


def test_a_new_model_type_gets_batches_the_prefix_cache_and_stops(backbone, gpt2, plain, reference, install):
    install("msr_plain", PLAIN, {"plain": "msr_plain:Plain"})
    texts = [reference(gpt2, prompt, 12)[0] for prompt in PROMPTS]
    with testing.Harness(backbone, artifact=plain, max_batch=3) as harness:
        passes = sys.modules["msr_plain"].PASSES
        outs = harness.run_many([request(prompt) for prompt in PROMPTS])
        assert [out.values["text"] for out in outs] == texts
        assert any(len(positions) == 3 and max(positions) - min(positions) > 64 for positions in passes)
        passes.clear()
        stopped = harness.run(request(PROMPTS[1], stop=texts[1][-1]))
        assert passes[0][0] == 128
    assert stopped.values.get("text", "") == texts[1].partition(texts[1][-1])[0]
    assert stopped.diagnostics["stop_reason"] == "stop"


def test_a_new_model_type_can_call_a_tool(backbone, plain, tiny, install, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "model")
    # A grammar needs a tokenizer of real bytes.
    shutil.copy(tiny / "tokenizer.json", folder)
    install("msr_plain", PLAIN, {"plain": "msr_plain:Plain"})
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {
        "type": "function",
        "function": {"name": "lamp", "parameters": schema | {"additionalProperties": False}},
    }
    inputs = request("Hi", max_tokens=200, tool_choice="lamp", parallel_tool_calls=False) | {"tools": [tool]}
    (call,) = testing.run(backbone, inputs, artifact=folder).values["tool_calls"]
    assert call["function"]["name"] == "lamp"
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import a_missing_module", "msr_broken adds 'plain', but .* failed: .*a_missing_module"),
        ("Plain = dict", "msr_broken:Plain, of msr_broken, must have shape, max_positions and load"),
    ],
)
def test_a_broken_package_is_named_and_breaks_only_its_own_type(backbone, plain, tiny, install, code, cause):
    install("msr_broken", code, {"plain": "msr_broken:Plain"})
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(backbone, artifact=plain)
    assert testing.run(backbone, request("Hi", max_tokens=1), artifact=tiny).diagnostics["completion_tokens"]


def test_two_packages_may_not_claim_one_type(backbone, plain, install):
    for name in ("msr_one", "msr_two"):
        install(name, PLAIN, {"plain": f"{name}:Plain"})
    with pytest.raises(msr.LoadError, match=r"claimed by msr_(one|two) and msr_(one|two)"):
        testing.Harness(backbone, artifact=plain)
