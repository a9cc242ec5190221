"""Architectures from other packages: the manual's example, and one with a model type of its own."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import msr_framework as msr
from msr_framework import testing
from msr_llm._loading.checkpoint import Checkpoint

PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
PLAIN_PHI3 = Path(__file__).with_name("plain_phi3.py").read_text()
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
    return renamed(gpt2, tmp_path_factory.mktemp("plain"), "plain")


def renamed(folder, place, model_type, without=None):
    folder = shutil.copytree(folder, place / "model")
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": model_type}
    (folder / "config.json").write_text(
        json.dumps({key: settings[key] for key in settings.keys() - {without}})
    )
    return folder


def request(prompt, **sampling):
    return {"prompt": prompt, "sampling": {"max_tokens": 12, "stop_loops": False} | sampling}


@pytest.fixture(scope="module")
def phi3(make_checkpoint):
    return make_checkpoint("phi3", legible=True, head_dim=..., sliding_window=40)


@pytest.fixture(scope="module")
def manual():
    """The code and the entry points of the manual's package."""
    text = PAGE.read_text("utf-8")
    toml, code = (re.search(rf"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("toml", "python"))
    return code, tomllib.loads(toml)["project"]["entry-points"]["msr_llm.architectures"]


def texts_of(backbone, folder):
    with testing.Harness(backbone, config={"precision": "fp32"}, artifact=folder, max_batch=3) as harness:
        return [out.values["text"] for out in harness.run_many([request(prompt) for prompt in PROMPTS])]


def test_the_manuals_package_runs_in_the_kernels(backbone, phi3, manual, install, device, caplog):
    ours = testing.run(backbone, request(PROMPTS[1]), artifact=phi3, device=device)
    install("msr_phi3", *manual)
    with caplog.at_level("INFO", "msr_llm"):
        out = testing.run(backbone, request(PROMPTS[1]), artifact=phi3, device=device)
    assert "the architecture 'phi3' of msr_phi3" in caplog.text
    assert (out.values, out.diagnostics["backend"]) == (
        ours.values,
        {"cpu": "native", "cuda": "cuda"}[device],
    )


@pytest.mark.slow
@pytest.mark.parametrize("package", ["the manual's", "one that is no family"])
def test_a_phi3_package_gives_the_text_of_transformers(backbone, phi3, manual, reference, install, package):
    install("msr_phi3", manual[0] if package == "the manual's" else PLAIN_PHI3, manual[1])
    assert texts_of(backbone, phi3) == [reference(phi3, prompt, 12)[0] for prompt in PROMPTS]
    assert "msr_phi3" in sys.modules
    examples = [request("Hi", max_tokens=3, seed=1), request("Hello", max_tokens=3, temperature=0.8, seed=3)]
    testing.check_conformance(backbone, examples, artifact=phi3)


def test_a_package_that_is_no_family_gets_the_file_as_it_is_and_runs_in_torch(
    backbone, phi3, install, tmp_path
):
    folder = renamed(phi3, tmp_path, "phi3", without="hidden_act")
    spy = "\nGIVEN = []\ndef make(config):\n    GIVEN.append(config)\n    return Phi3(config)\n"
    install("msr_phi3", PLAIN_PHI3 + spy, {"phi3": "msr_phi3:make"})
    assert testing.run(backbone, request("Hi"), artifact=folder).diagnostics["backend"] == "torch"
    assert sys.modules["msr_phi3"].GIVEN[0] == json.loads((folder / "config.json").read_text())


def test_a_family_may_have_a_type_that_transformers_does_not_know(
    backbone, phi3, manual, reference, install, tmp_path
):
    install("msr_phi3", manual[0], {"novel": "msr_phi3:Phi3"})
    folder = renamed(phi3, tmp_path / "whole", "novel")
    assert texts_of(backbone, folder) == [reference(phi3, prompt, 12)[0] for prompt in PROMPTS]
    assert testing.run(backbone, request("Hi"), artifact=folder).diagnostics["backend"] == "native"
    with pytest.raises(msr.LoadError, match="settings lack 'rms_norm_eps', which msr_phi3:Phi3 needs"):
        testing.Harness(backbone, artifact=renamed(phi3, tmp_path / "cut", "novel", without="rms_norm_eps"))


def test_an_edited_family_does_not_get_the_weights_that_it_packed_before(backbone, tiny, install, tmp_path):
    code = "from msr_llm.parts import Family\nclass Own(Family):\n    def layer(self, weights, index):\n"
    install("msr_own", code + "        return super().layer(weights, index)\n", {"llama": "msr_own:Own"})
    before = testing.run(backbone, request("Hi"), artifact=tiny).values
    edit = "        import attrs\n        return attrs.evolve(super().layer(weights, 0), index=index)\n"
    Path(sys.modules.pop("msr_own").__file__).write_text(code + edit)
    after = testing.run(backbone, request("Hi"), artifact=tiny)
    assert after.diagnostics["backend"] == "native" and after.values != before


@pytest.mark.slow
def test_a_second_start_finds_a_family_without_transformers(phi3):
    Checkpoint(phi3).architecture()
    code = (
        "from msr_llm._loading.checkpoint import *; import sys; Checkpoint(Path(sys.argv[1])).architecture()"
    )
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'transformers' not in sys.modules", phi3], check=True
    )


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
    inputs = request("Hi", max_tokens=600, tool_choice="lamp", parallel_tool_calls=False) | {"tools": [tool]}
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
