"""Each family against transformers, on each back end. The checkpoints are those of FAMILIES in conftest."""

import contextlib
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import msr_framework as msr
from msr_framework import testing
from msr_kernels import cpu
from msr_llm._config import Sampling
from msr_llm._engine.backend import Feed, Paged
from msr_llm._families.gemma4 import Gemma4
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._model.architecture import Unsupported
from msr_llm._model.rope import ropes_of, rotary_of
from msr_llm._model.weights import Weights

# The error in the logits, as a share of their size, that each back end's rounding explains.
ERRORS = {"fp32": 1e-4, "native": 0.07, "cuda": 0.07}
# The first gives back pages behind its window. As they reply, the others leave their window and their page.
LENGTHS, PIECE, STEPS = (150, 20, 60), 32, 8
REQUEST = {"prompt": "A prompt that is longer than the window.", "sampling": {"max_tokens": 6}}


def tokens(count):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(count)).tolist()


def decode(backend, prompts):
    """Replies to the prompts together. Gives each text, and the logits after its last STEPS tokens."""
    texts, found = [list(prompt) for prompt in prompts], []

    def reserved(feeds):
        if isinstance(backend, Paged):
            assert all(backend.reserve(it.row, it.start, it.start + len(it.tokens)) for it in feeds)
        return feeds

    for row, prompt in enumerate(prompts):
        backend.begin(row, prompt, Sampling(), frozenset())
    for left in reversed(range(0, max(map(len, prompts)), PIECE)):
        spans = [(max(len(it) - left - PIECE, 0), len(it) - left) for it in prompts]
        feeds = [Feed(n, a, prompts[n][a:b], left == 0) for n, (a, b) in enumerate(spans) if b > 0]
        drawn = backend.step(reserved(feeds))
    for _ in range(STEPS):
        texts = [[*text, token] for text, token in zip(texts, drawn, strict=True)]
        feeds = reserved([Feed(row, len(text) - 1, text[-1:]) for row, text in enumerate(texts)])
        if backend.name == "cuda":
            # It is a token ahead, so it has read these feeds already.
            found.append(backend._passes.logits[: len(feeds)].float().cpu().clone())
            drawn = backend.step(feeds)
        else:
            found.append(torch.stack(backend.forward(feeds)))
            drawn = found[-1].argmax(1).tolist()
    return zip(texts, torch.stack(found, 1), strict=True)


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def assert_near(ours, theirs, kind, folder):
    """Rounding may tip a token to another expert. So most of a mixture's must be near, and none far."""
    if kind == "fp32" or not any(".experts." in name for name in Checkpoint(folder).source().names()):
        assert error(ours, theirs) < ERRORS[kind]
    else:
        errors = sorted(map(error, ours, theirs))
        assert errors[len(errors) // 2] < ERRORS[kind]
        assert errors[-1] < 0.5


@pytest.fixture(params=ERRORS)
def kind(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # Graphs cannot be captured on the default stream.
    lane = torch.cuda.stream(torch.cuda.Stream()) if request.param == "cuda" else contextlib.nullcontext()
    with lane:
        yield request.param


@pytest.fixture
def load(open_backend, kind):
    name = cpu.instruction_sets()[0] if kind == "native" else kind
    return lambda folder, max_seq: open_backend(folder, name, max_seq, len(LENGTHS))


def test_logits_are_those_of_transformers_alone_and_batched(family_folder, kind, load, reference_logits):
    with torch.inference_mode():
        backend = load(family_folder, 256)
        replies = [*decode(backend, [tokens(101)])]
        if isinstance(backend, Paged):
            backend.keep(0, 0)
        replies += decode(backend, list(map(tokens, LENGTHS)))
    for text, ours in replies:
        # Longer, since transformers chooses longrope's factors by the text's length.
        theirs = reference_logits(family_folder, text + tokens(64))[len(text) - STEPS : len(text)]
        assert_near(ours, theirs, kind, family_folder)


def test_a_max_seq_within_longropes_first_length_has_the_short_factors(
    family_checkpoint, kind, load, reference_logits
):
    folder = family_checkpoint("phi4-mini")
    with torch.inference_mode():
        [(text, ours)] = decode(load(folder, 64), [tokens(40)])
    assert error(ours, reference_logits(folder, text)[-STEPS:]) < ERRORS[kind]


def test_gpt_oss_holds_its_activation_within_the_limit(
    make_checkpoint, families, kind, load, reference_logits
):
    if "swiglu_alpha" not in transformers.GptOssConfig().to_dict():
        pytest.skip("this transformers has a fixed limit, which seeded weights do not reach")
    folder = make_checkpoint("gpt_oss", **families["gpt-oss"][1], swiglu_limit=1.0, swiglu_alpha=3.0)
    with torch.inference_mode():
        [(text, ours)] = decode(load(folder, 64), [tokens(40)])
    assert_near(ours, reference_logits(folder, text)[-STEPS:], kind, folder)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-e2b", "gemma4-moe", "gpt-oss", "lfm2 with biases"])
def test_each_kind_of_part_runs_in_torch_in_bf16(family_checkpoint, open_backend, reference_logits, name):
    folder = family_checkpoint(name)
    with torch.inference_mode():
        [(text, ours)] = decode(open_backend(folder, "bf16", 64, 1), [tokens(40)])
    assert_near(ours, reference_logits(folder, text)[-STEPS:], "cuda", folder)


def test_the_stage_runs_each_family_in_the_kernels(backbone, family_folder, device):
    out = testing.run(backbone, REQUEST, artifact=family_folder, device=device, config={"max_seq": 128})
    assert out.diagnostics["backend"] == {"cpu": "native", "cuda": "cuda"}[device]


@pytest.mark.parametrize("name", ["gemma3", "smollm3"])
def test_layers_own_rotaries_are_loaded_onto_the_device(family_checkpoint, name):
    # The pass that fits int4 calls the model as it was loaded.
    checkpoint, device = Checkpoint(family_checkpoint(name)), torch.device("meta")
    stack = checkpoint.architecture().load(Weights(checkpoint.source(), device, torch.float32)).stack
    assert [it.frequencies.device for it in set(stack.rotaries)] == [device] * 2


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    YARN,
    YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.5},
    YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "partial_rotary_factor": 0.5},
    YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    YARN | {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [4.0] * 32},
]


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_frequencies_are_those_of_transformers_in_either_layout_of_a_config(rope):
    old = {"max_position_embeddings": 512, "rope_theta": 1e3, "rope_scaling": rope}
    config = transformers.LlamaConfig(head_dim=64, **json.loads(json.dumps(old)))
    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    for settings in (old, config.to_dict()):
        ours = rotary_of(ropes_of(settings)[""], 64)
        torch.testing.assert_close((ours.frequencies, ours.gain), (frequencies, gain), rtol=1e-6, atol=0)


def changed(folder, target, **changes):
    settings = json.loads((shutil.copytree(folder, target) / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(settings | changes))
    return target


def family_of(folder, **settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return Checkpoint(folder).architecture()


@pytest.mark.parametrize("name", ["gemma4-e2b", "gemma4-moe"])
def test_gemma4s_heads_are_read_from_the_published_keys_and_from_per_layer_config(
    families, family_checkpoint, name
):
    checkpoint, given = Checkpoint(family_checkpoint(name)), families[name][1]
    keys = "per_layer_config", "global_head_dim", "num_global_key_value_heads"
    rest = {key: it for key, it in checkpoint.config().items() if key not in keys}
    wide = {"head_dim": 64, "num_key_value_heads": given.get(keys[2], 2)}
    newer = {f"0{n}": wide for n, it in enumerate(given["layer_types"]) if it == "full_attention"}
    for form in ({key: given.get(key) for key in keys[1:]}, {keys[0]: newer}):
        weights = Weights(checkpoint.source(), torch.device("cpu"), torch.float32)
        stack = Gemma4(rest | form).load(weights).stack
        assert (stack.layers[-1].shape.head_dim, stack.layers[-1].shape.kv_heads) == tuple(wide.values())
        assert [len(stack.rotaries[n].frequencies) for n in (0, -1)] == [16, 32]
    with pytest.raises(Unsupported, match="per_layer_config with sliding_window"):
        Gemma4(rest | {keys[0]: {"0": {"sliding_window": 8}}})


def test_lfm2_as_published_gets_its_true_width_and_its_layer_types(tmp_path):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16, "block_ff_dim": 6656}
    family = family_of(tmp_path, model_type="lfm2", full_attn_idxs=[2], rope_theta=1e6, **sizes)
    assert (family.shape.intermediate, family.shape.head_dim) == (4608, 64)
    assert family.layer_types == ["conv", "conv", "full_attention", "conv"]


@pytest.mark.parametrize(
    ("model_type", "key", "sections"),
    [("qwen3_vl", "rope_scaling", [24, 20, 20]), ("qwen3_5_moe", "rope_parameters", [11, 11, 10])],
)
def test_qwens_axes_as_published_take_turns(tmp_path, model_type, key, sections):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections}
    axes = family_of(tmp_path, model_type=model_type, text_config={key: rope}).rotary().axes
    assert (axes.bincount().tolist(), axes[:6].tolist()) == (sections, [0, 1, 2] * 2)


def test_ministral3_ends_where_its_queries_would_grow(backbone, family_checkpoint):
    with pytest.raises(msr.LoadError, match="limit is 256 positions"):
        testing.Harness(backbone, artifact=family_checkpoint("ministral3"), config={"max_seq": 257})


def test_gemma3_as_published_gets_the_settings_that_it_leaves_out(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "model_type": "gemma3_text", "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]})
    )
    family = (checkpoint := Checkpoint(tmp_path)).architecture()
    assert (family.shape.heads, family.shape.kv_heads, family.shape.head_dim) == (8, 4, 256)
    assert [n for n in range(34) if family.window(n) != 1024] == [5, 11, 17, 23, 29]
    assert (family.rotary().frequencies[0], family.max_positions, family.image_token) == (1 / 8, 2**17, 2**18)
    assert checkpoint.end_tokens(family.settings) == {1, 106}


@pytest.mark.parametrize(
    "prefix", ["language_model.model.", "model.language_model.", "model.language_model.model."]
)
def test_wrapped_gemma3_is_read_under_each_name(backbone, family_checkpoint, tmp_path, prefix):
    plain = family_checkpoint("gemma3")
    text = json.loads((plain / "config.json").read_text())
    folder = changed(plain, tmp_path / "m", model_type="gemma3", text_config=text)
    tensors = load_file(plain / "model.safetensors")
    save_file(
        {prefix + name.removeprefix("model."): tensors[name] for name in tensors},
        folder / "model.safetensors",
    )
    ours, expected = (testing.run(backbone, REQUEST, artifact=it).values for it in (folder, plain))
    assert ours == expected


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_a_window_that_the_model_does_not_use_is_left_alone(
    family_checkpoint, open_backend, reference_logits, tmp_path, name
):
    folder = changed(family_checkpoint(name), tmp_path / "m", sliding_window=8)
    [(text, ours)] = decode(open_backend(folder, "fp32", 64, 1), [tokens(30)])
    assert error(ours, reference_logits(folder, text)[-STEPS:]) < ERRORS["fp32"]


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "relu"},
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
        {"partial_rotary_factor": 0.5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_a_family_cannot_run_falls_to_transformers(backbone, tiny, tmp_path, changes):
    out = testing.run(backbone, REQUEST, artifact=changed(tiny, tmp_path / "m", **changes))
    assert out.diagnostics["backend"] == "transformers"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral", "sliding_window", -4),
        ("gemma2", "attn_logit_softcapping", 0.0),
        ("gemma3", "query_pre_attn_scalar", -1),
        ("granite", "logits_scaling", 0.0),
        ("mixtral", "num_experts_per_tok", 0),
        ("qwen3-moe", "decoder_sparse_step", 0),
        ("lfm2", "conv_L_cache", 0),
    ],
)
def test_a_setting_that_cannot_work_is_named(backbone, family_checkpoint, tmp_path, name, key, value):
    with pytest.raises(msr.LoadError, match=f"damaged: its {key} is {value}"):
        testing.Harness(backbone, artifact=changed(family_checkpoint(name), tmp_path / "m", **{key: value}))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "a token cannot choose 5 of 4 experts"),
        ("gpt-oss", {"num_local_experts": 4}, r"router.weight has the shape \(8, 64\)"),
        (
            "lfm2",
            {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
            "more than the 2 layers",
        ),
        ("qwen3.5", {"linear_num_key_heads": 8, "linear_key_head_dim": 8}, "4 value heads cannot share 8"),
        ("gemma4-e2b", {"num_kv_shared_layers": 4}, "no cache to share|layer types"),
    ],
)
def test_settings_that_do_not_fit_the_weights_are_refused(
    backbone, family_checkpoint, tmp_path, name, changes, cause
):
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(backbone, artifact=changed(family_checkpoint(name), tmp_path / "m", **changes))


def test_a_vision_model_is_refused_where_transformers_would_drop_its_images(
    backbone, family_checkpoint, tmp_path
):
    folder = changed(family_checkpoint("smolvlm"), tmp_path / "m", text_config={"model_type": "olmo2"})
    with pytest.raises(msr.LoadError, match="its text model 'olmo2' is not one of"):
        testing.run(backbone, REQUEST, artifact=folder)
