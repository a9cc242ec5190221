"""Models that msr-llm has not ported, on small seeded checkpoints."""

import contextlib
import functools
import json
import pkgutil
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import msr_framework as msr
from msr_framework import testing
from msr_framework.modeling import Tensors
from msr_llm._engine.backend import Feed, Unfit
from msr_llm._engine.portable.cache import TorchCache
from msr_llm._engine.through_transformers import backends as _backends
from msr_llm._engine.through_transformers.open import open_model
from msr_llm._engine.through_transformers.operators import OnlyStaticOperators

pytestmark = pytest.mark.slow

PROMPTS = ["Hi", "A prompt that is read in several pieces. " * 3, "Grüße, 世界"]
TOKENS = torch.randint(259, (28,), generator=torch.Generator().manual_seed(0)).tolist()
EXACT = {"precision": "fp32"}
OWN_HEADS = {"head_dim": ..., "num_key_value_heads": ...}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
#: Each with the reason in the log, if it does not get our attention.
BATCHED = {
    "olmo2": ("olmo2", {}, None),
    "gpt_neox": ("gpt_neox", OWN_HEADS, None),
    "gpt2": ("gpt2", OWN_HEADS, None),
    "scaled logits, pairs that turn, and a window": ("cohere2", WINDOWS | {"head_dim": ...}, None),
    "norms with an offset, soft caps and a window": (
        "vaultgemma",
        WINDOWS | {"attn_logit_softcapping": 2.0},
        None,
    ),
    "bloom": ("bloom", OWN_HEADS | {"initializer_range": 0.5}, "does not take our attention"),
    "experts": ("olmoe", EXPERTS | {"head_dim": ...}, "the shape of a step may depend on its values"),
    # Its family lacks this activation, which the model never uses.
    "sinks": (
        "gpt_oss",
        WINDOWS | {"num_local_experts": 4, "hidden_act": "relu"},
        "its attention takes s_aux",
    ),
    "dynamic rope": ("llama", {"rope_parameters": DYNAMIC}, "it reads a tensor's value"),
}
UNBATCHED = {
    "mamba": ("mamba", OWN_HEADS | {"initializer_range": 1.0}, "more state than keys and values"),
    "convolutions": (
        "lfm2_moe",
        {"layer_types": ["conv", "full_attention"], "head_dim": ..., "num_dense_layers": 2},
        "more state than keys and values",
    ),
}


@pytest.fixture(scope="module")
def neox(make_checkpoint):
    return make_checkpoint("gpt_neox", legible=True, **OWN_HEADS)


@pytest.fixture(scope="module")
def checkpoint(make_checkpoint):
    @functools.cache
    def made(name):
        family, changes, _ = (BATCHED | UNBATCHED)[name]
        return make_checkpoint(family, legible=True, tie_word_embeddings=False, **changes)

    return made


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens of each row, for each pass on a CPU."""
    passes = []

    def recording(call):
        def record(self, rows, *rest, **inputs):
            passes.append([len(it.tokens) if isinstance(it, Feed) else it.length for it in rows])
            return call(self, rows, *rest, **inputs)

        return record

    for kind, name in ((_backends._ModelBackend, "_call"), (TorchCache, "attend")):
        monkeypatch.setattr(kind, name, recording(getattr(kind, name)))
    return passes


def request(prompt, **sampling):
    return {"prompt": prompt, "sampling": {"max_tokens": 12, "stop_loops": False} | sampling}


def opened(folder, precision, device="cpu"):
    config = transformers.AutoConfig.from_pretrained(folder)
    return open_model(config, Tensors(folder, mapped=True), torch.device(device), precision, 512)


def error_of(backend, expected):
    """In the logits of `TOKENS`, relative. The median, as a token may tip to another expert."""
    found = backend.forward([Feed(0, 0, TOKENS[:20])])
    for position in range(20, len(TOKENS)):
        found += backend.forward([Feed(0, position, [TOKENS[position]])])
    return ((torch.stack(found) - expected[19:]).norm(dim=1) / expected[19:].norm(dim=1)).median()


@pytest.mark.parametrize("name", BATCHED | UNBATCHED)
def test_greedy_text_equals_transformers_alone_and_in_a_batch(backbone, checkpoint, passes, caplog, name):
    folder, config = checkpoint(name), {"max_seq": 200, "precision": "fp32"}
    with testing.Harness(backbone, config=config, artifact=folder, max_batch=3) as harness:
        passes.clear()
        together = harness.run_many([request(prompt) for prompt in PROMPTS])
        alone = [harness.run(request(prompt)) for prompt in PROMPTS]
    assert [out.values for out in together] == [out.values for out in alone]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for prompt, out in zip(PROMPTS, alone, strict=True):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert out.values["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        assert (out.diagnostics["completion_tokens"], out.diagnostics["backend"]) == (
            len(tokens),
            "transformers",
        )
    # A model that took no notice of its prompt would prove nothing.
    assert len({out.values["text"] for out in alone}) > 1
    reason = (BATCHED | UNBATCHED)[name][2]
    assert reason in caplog.text if reason else "its own attention" not in caplog.text
    assert any(len(rows) > 1 for rows in passes) == (name in BATCHED) == ("take turns" not in caplog.text)


@pytest.mark.parametrize(("precision", "least", "most"), [("auto", 1e-3, 0.08), ("int4", 0.03, 0.5)])
@pytest.mark.parametrize("name", ["olmo2", "gpt2", "experts", "sinks", "convolutions"])
@torch.inference_mode()
def test_rounded_weights_give_logits_near_the_exact_ones(
    checkpoint, reference_logits, caplog, name, precision, least, most
):
    model = opened(checkpoint(name), precision)
    assert least < error_of(model.backend(64, 1, None), reference_logits(checkpoint(name), TOKENS)) < most
    assert ("its own attention" in caplog.text) == (name not in ("olmo2", "gpt2"))


@torch.inference_mode()
def test_a_large_mean_in_the_final_states_costs_int8_nothing(checkpoint, reference_logits, tmp_path):
    folder = changed(checkpoint("gpt2"), tmp_path)
    weights = load_file(checkpoint("gpt2") / "model.safetensors")
    weights["transformer.ln_f.bias"][7], weights["lm_head.weight"][:, 7] = 300, 0.002
    save_file(weights, folder / "model.safetensors")
    assert error_of(opened(folder, "int8").backend(64, 1, None), reference_logits(folder, TOKENS)) < 0.08


@pytest.mark.parametrize("family", ["olmo2", "experts"])
@torch.inference_mode()
def test_at_most_one_matrix_is_in_fp32_on_the_way_to_int8(checkpoint, tmp_path, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    shapes, wide, counts = (
        {it.shape for it in model.parameters() if it.numel() > 1000},
        weakref.WeakSet(),
        [0],
    )

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            plain = type(result) is torch.Tensor and not result.is_meta
            if plain and result.dtype == torch.float32 and result.shape in shapes:
                wide.add(result.untyped_storage())
                counts.append(len(wide))
            return result

    with Watch():
        opened(tmp_path, "int8")
        # A matrix, and the result of one operator on it.
        assert max(counts) <= 2
        opened(tmp_path, "fp32")
        assert max(counts) > 2


@torch.inference_mode()
def test_a_model_that_changes_its_weights_runs_in_fp32_unless_int8_is_asked_for(
    make_checkpoint, reference_logits, caplog
):
    folder = make_checkpoint("rwkv", attention_hidden_size=64, **OWN_HEADS)
    assert error_of(opened(folder, "auto").backend(64, 1, None), reference_logits(folder, TOKENS)) < 1e-3
    assert "so it runs in fp32" in caplog.text
    with pytest.raises(ValueError, match="'rwkv' model fails in int8"):
        opened(folder, "int8")


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize("name", ["gpt2", "sinks"])
@torch.inference_mode()
def test_a_loaded_model_needs_its_file_no_more(checkpoint, tmp_path, monkeypatch, name, precision):
    monkeypatch.setattr("msr_llm._engine.through_transformers.open._LEAST_MAPPED_BYTES", 0)
    file = changed(checkpoint(name), tmp_path) / "model.safetensors"
    backend = opened(file.parent, precision).backend(64, 1, None)
    [before] = backend.forward([Feed(0, 0, TOKENS)])
    with file.open("r+b") as opened_file:
        opened_file.write(bytes(file.stat().st_size))
    assert torch.equal(backend.forward([Feed(0, 0, TOKENS)])[0], before)


def test_cache_tokens_counts_only_with_our_attention(backbone, checkpoint, caplog):
    for name in ("olmo2", "bloom"):
        testing.run(
            backbone, request("Hi"), config={"max_seq": 64, "cache_tokens": 64}, artifact=checkpoint(name)
        )
        assert ("cache_tokens is not used" in caplog.text) == (name == "bloom")


def stretched_by_the_cache(forward):
    def changed(self, hidden_states, *rest, **options):
        cache = options.get("cache", options.get("past_key_values"))
        far = cache is not None and cache.get_seq_length(self.layer_idx) > 100
        return forward(self, hidden_states * (1 + far), *rest, **options)

    return changed


def in_chunks(_):
    return lambda batch, head, query, key: (key <= query) & (key // 100 == query // 100)


def shifted_on_the_host(forward):
    return lambda self, x: forward(self, x) + float(x.sum() * 0)


@pytest.mark.parametrize(
    ("target", "change", "reason"),
    [
        ("models.olmo2.modeling_olmo2.Olmo2Attention.forward", stretched_by_the_cache, "from its own cache"),
        ("masking_utils.causal_mask_function", in_chunks, "neither causal nor a sliding window"),
        ("models.olmo2.modeling_olmo2.Olmo2MLP.forward", shifted_on_the_host, "reads a tensor's value"),
    ],
)
@torch.inference_mode()
def test_what_a_short_text_would_not_show_is_found_at_load(
    checkpoint, reference_logits, monkeypatch, caplog, device, target, change, reason
):
    expected = reference_logits(checkpoint("olmo2"), TOKENS)
    monkeypatch.setattr(f"transformers.{target}", change(pkgutil.resolve_name(f"transformers.{target}")))
    backend = opened(checkpoint("olmo2"), "auto", device).backend(64, 1, None)
    assert reason in caplog.text
    assert error_of(backend, expected.to(device)) < 0.08


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x * torch.tensor(2.0) + x[x.long()], None),
        (lambda x: x + torch.ones(2).to(x.device), "between the host and the device"),
        (lambda x: x[torch.tensor([1])], "between the host and the device"),
        (lambda x: x[x > 0], "the operator index"),
        (lambda x: x.nonzero(), "the operator nonzero"),
        (lambda x: x if x[0] > 0 else -x, "reads a tensor's value"),
    ],
)
@torch.inference_mode()
def test_what_would_spoil_a_capture_is_noticed_without_one(step, reason):
    x = torch.ones(2, device="meta")
    with pytest.raises(Unfit, match=reason) if reason else contextlib.nullcontext(), OnlyStaticOperators():
        assert step(x).shape == x.shape


@torch.inference_mode()
def test_in_int8_the_check_still_notices_attention_that_is_a_little_wrong(checkpoint, monkeypatch, caplog):
    attend = TorchCache._attend
    monkeypatch.setattr(TorchCache, "_attend", lambda *given, **_: attend(*given, scale=1.25 * 32**-0.5))
    opened(checkpoint("olmo2"), "int8")
    assert "its own attention, which is slower: its logits then differ" in caplog.text


def test_a_prefix_is_read_once(backbone, neox, passes):
    with testing.Harness(backbone, artifact=neox, max_batch=2) as harness:
        first = harness.run(request(PROMPTS[1]))
        passes.clear()
        again = harness.run_many([request(PROMPTS[1])] * 2)
    assert [out.values for out in again] == [first.values] * 2
    assert [count for counts in passes for count in counts if count > 1] == [
        first.diagnostics["prompt_tokens"] % 64
    ] * 2


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_the_stage_conforms(backbone, neox, precision):
    examples = [
        request("Hi", max_tokens=3, seed=1),
        request("Hello there", max_tokens=3, temperature=0.8, seed=3),
    ]
    testing.check_conformance(backbone, examples, artifact=neox, config={"precision": precision})


def changed(folder, tmp_path, **changes):
    folder = shutil.copytree(folder, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"num_hidden_layers": 3}, {}, "no tensor gpt_neox.layers.2"),
        ({"intermediate_size": 128}, {}, r"dense_4h_to_h.weight has the shape \(64, 96\)"),
        ({"is_encoder_decoder": True}, {}, "has an encoder"),
        ({}, {"max_seq": 513}, "limit is 512"),
    ],
)
def test_what_cannot_run_is_refused_by_name(backbone, neox, tmp_path, changes, config, cause):
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(backbone, config=config, artifact=changed(neox, tmp_path, **changes))


def test_longrope_runs_only_to_the_length_at_which_it_changes(backbone, make_checkpoint, reference):
    rope = LONGROPE | {"original_max_position_embeddings": 64}
    folder = make_checkpoint("olmo2", legible=True, head_dim=16, rope_parameters=rope)
    out = testing.run(backbone, request("Hi"), config=EXACT, artifact=folder)
    assert out.values["text"] == reference(folder, "Hi", 12)[0]
    with pytest.raises(msr.LoadError, match="limit is 64"):
        testing.Harness(backbone, config={"max_seq": 65}, artifact=folder)


def test_a_model_that_looks_ahead_is_refused_by_name(backbone, make_checkpoint):
    with pytest.raises(msr.LoadError, match="'bert' model cannot be run a token at a time"):
        testing.Harness(backbone, artifact=make_checkpoint("bert", **OWN_HEADS))


def test_pickled_weights_are_not_read(backbone, neox, tmp_path):
    folder = changed(neox, tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(msr.LoadError, match="only safetensors"):
        testing.Harness(backbone, artifact=folder)


def test_a_missing_head_is_not_made_up(backbone, neox, tmp_path):
    folder, weights = changed(neox, tmp_path), load_file(neox / "model.safetensors")
    save_file({k: v for k, v in weights.items() if k.startswith("gpt_neox.")}, folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"no tensor (embed_out|lm_head)\.weight"):
        testing.Harness(backbone, artifact=folder)


@pytest.mark.parametrize("family", ["gpt_neox", "novel"])
def test_code_that_a_checkpoint_brings_or_names_is_not_run(backbone, neox, reference, tmp_path, family):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    code |= {"attn_implementation": "someone/kernel", "experts_implementation": "deepgemm"}
    folder = changed(neox, tmp_path, model_type=family, **code)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if family == "novel":
        with pytest.raises(msr.LoadError, match="own code is never run"):
            testing.Harness(backbone, artifact=folder)
    else:
        out = testing.run(backbone, request("Hi"), config=EXACT, artifact=folder)
        assert out.values["text"] == reference(neox, "Hi", 12)[0]
    assert not (tmp_path / "ran").exists()
