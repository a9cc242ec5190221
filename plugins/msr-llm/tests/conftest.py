import copy
import functools
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import msr_llm
from msr_llm._engine.draft import Costs
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._model.gpu_weights import GpuWeights
from msr_llm._model.weights import Int8Weights, Weights

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 258,
    "pad_token_id": None,
}
WINDOW = {"sliding_window": 24}
GEMMA3 = WINDOW | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 48,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + n / 10 for n in range(12)],
    "long_factor": [1.5 + n for n in range(12)],
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN3_MOE = EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_interleaved": True}
QWEN3_VL = {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
    "initializer_range": 0.1,
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"intermediate_size": ..., "shared_expert_intermediate_size": 96}
GEMMA4 = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 257,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
GEMMA4_E2B = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *GEMMA4["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 259,
}
GEMMA4_31B = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 128}
MINISTRAL3 = YARN | {"factor": 2.0, "original_max_position_embeddings": 256, "llama_4_scaling_beta": 0.5}
# A model type and its changes to SMALL. Each setting is strong enough to show in the logits of 100 tokens.
FAMILIES = {
    "llama": ("llama", {}),
    "llama with gelu and biases": ("llama", {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gemma2": (
        "gemma2",
        WINDOW | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3, wrapped": ("gemma3", GEMMA3),
    "phi3": ("phi3", WINDOW | {"head_dim": ...}),
    # It has the long factors where max_seq is over 64, and transformers where the text is.
    "phi4-mini": (
        "phi3",
        {
            "head_dim": ...,
            "hidden_size": 128,
            "initializer_range": 0.1,
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 64,
            "rope_parameters": LONGROPE,
        },
    ),
    "granite": (
        "granite",
        {
            "head_dim": ...,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.125,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "initializer_range": 0.1}),
    "smolvlm": ("idefics3", {}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe with dense layers": ("qwen3_moe", QWEN3_MOE | {"initializer_range": 0.1}),
    "qwen3-vl": ("qwen3_vl", QWEN3_VL),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN3_VL | EXPERTS),
    "qwen3.5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5, wrapped": ("qwen3_5", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen3.5-moe, wrapped": ("qwen3_5_moe", QWEN3_5_MOE),
    "gemma4-e2b": ("gemma4_text", GEMMA4_E2B),
    "gemma4-e2b, wrapped": ("gemma4", GEMMA4_E2B),
    "gemma4-31b, wrapped": ("gemma4", GEMMA4_31B | {"use_bidirectional_attention": "vision"}),
    "gemma4, unified": ("gemma4_unified", GEMMA4_31B),
    "gemma4-moe": ("gemma4_text", GEMMA4_31B | GEMMA4_MOE),
    # Its experts are square, as the published ones are.
    "gpt-oss": (
        "gpt_oss",
        WINDOW
        | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "lfm2": (
        "lfm2",
        {
            "head_dim": ...,
            "hidden_size": 128,
            "intermediate_size": 130,
            "block_multiple_of": 32,
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "initializer_range": 0.07,
        },
    ),
    "lfm2 with biases": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    ),
    "mistral3": ("mistral3", {"model_type": "mistral", "sliding_window": None}),
    "ministral3": ("mistral3", {"model_type": "ministral3", "rope_parameters": MINISTRAL3}),
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
# The model types that hold a text model, each with the least encoder that it takes.
WRAPPED = {
    "gemma3": VISION,
    "gemma4": VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 16},
    "gemma4_unified": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 8, "patch_size": 2},
    "idefics3": VISION,
    "mistral3": VISION | {"head_dim": 8},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "qwen3_vl": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": QWEN_VISION | {"deepstack_visual_indexes": [0]},
}


def maker_of(model_type):
    wrapped = model_type in WRAPPED
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def seed_the_rest(model):
    """Fresh norms are all ones and fresh biases all zeros, which would hide a decoder that skips them."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            # A fresh state fades within a token or two, which would hide one that is lost.
            tensor.uniform_(-5, -1)
        elif name.endswith(("conv1d.weight", "conv.conv.weight", "_proj_bias")):
            tensor.normal_(std=0.5)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            # Nothing else scales its scores, and so sharp a softmax would magnify any rounding.
            tensor.mul_(0.25)
        elif name.endswith("sinks"):
            tensor.normal_(2, 1)
        elif tensor.numel() > 1 and tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(0.15 * torch.randn_like(tensor))


def byte_tokenizer(legible=False):
    """A token for each byte, then three control tokens. If `legible`, each decodes as a character."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.Fuse() if legible else decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def untimed_drafts(monkeypatch):
    """Drafts go by their chances alone, and not by how long this machine's passes take."""
    monkeypatch.setattr(Costs, "worth_checking", lambda *_: True)
    monkeypatch.setattr(Costs, "worth_making", lambda _, chance, *rest: chance >= 0.15)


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


@pytest.fixture(scope="session")
def backbone():
    return msr_llm.msr_runners()[0]


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Saves a small seeded model of a family, and gives its folder. A config value of `...` is left out."""

    def make(family="llama", shard_size="1GB", legible=False, outer=(), **changes):
        """`outer` changes the settings around a wrapped text model, such as its `vision_config`."""
        if not {family, changes.get("model_type", family)} <= set(transformers.CONFIG_MAPPING):
            pytest.skip(f"this transformers has no {family}")
        folder = tmp_path_factory.mktemp(family)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            settings = copy.deepcopy({key: it for key, it in (SMALL | changes).items() if it is not ...})
            if family in WRAPPED:
                settings = {"text_config": settings, "vision_config": dict(WRAPPED[family])}
                settings |= {"image_token_id": 256, "pad_token_id": None, "initializer_range": 0.15}
                settings |= copy.deepcopy(dict(outer))
            model = maker_of(family).from_config(transformers.AutoConfig.for_model(family, **settings))
            seed_the_rest(model)
        model.save_pretrained(folder, max_shard_size=shard_size)
        byte_tokenizer(legible).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def families():
    return FAMILIES


@pytest.fixture(scope="session")
def family_checkpoint(make_checkpoint):
    """The folder of a row of FAMILIES."""
    return functools.cache(lambda name: make_checkpoint(FAMILIES[name][0], **FAMILIES[name][1]))


@pytest.fixture(scope="session", params=FAMILIES)
def family_folder(request, family_checkpoint):
    return family_checkpoint(request.param)


@pytest.fixture(scope="session")
def reference_logits():
    """transformers' fp32 logits after each of the tokens."""

    @functools.cache
    def load(folder):
        # Its other kinds of attention leave out a soft cap.
        maker = maker_of(Checkpoint(folder).model_type)
        return maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    return torch.no_grad()(lambda folder, tokens: load(folder)(torch.tensor([tokens])).logits[0])


@pytest.fixture(scope="session")
def tiny(make_checkpoint):
    return make_checkpoint()


@pytest.fixture(scope="session")
def reference():
    """transformers' greedy fp32 reply to a prompt: its text and its tokens."""

    @functools.cache
    def load(source):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(source)

    def reply(source, prompt, max_tokens, **options):
        model, tokenizer = load(source)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **options)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        return tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd"), tokens

    return reply


@pytest.fixture(scope="session")
def rounded_weights():
    """From tensors to fp32 `Weights` whose matrices are rounded to int8 as the native step's are."""

    class Rounded(Weights):
        def product(self, matrix, bias=None):
            step = matrix.float().abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
            return super().product((matrix / step).round() * step, bias)

    return lambda tensors: Rounded(tensors, torch.device("cpu"), torch.float32)


@pytest.fixture(scope="session")
def open_backend():
    """A back end on a folder: `kind` is "cuda", a precision for torch, or an instruction set."""

    def open_backend(folder, kind, max_seq, rows, threads=2):
        llama, tensors = Checkpoint(folder).architecture(), Checkpoint(folder).source()
        if kind == "cuda":
            from msr_llm._engine.cuda.backend import CudaBackend

            weights = GpuWeights(tensors, torch.device("cuda", 0), 16, sliced=True)
            return CudaBackend(llama.load(weights), max_seq, rows)
        if kind in ("fp32", "bf16", "int8"):
            place = torch.device("cpu"), torch.bfloat16 if kind == "bf16" else torch.float32
            model = llama.load((Int8Weights if kind == "int8" else Weights)(tensors, *place))
            return PortableBackend(model, llama.shape, max_seq, rows, *place)
        from msr_llm._engine.native.backend import NativeBackend
        from msr_llm._engine.native.weights import PackedWeights, pack

        weights = PackedWeights(llama, pack(llama, tensors, "int8"), kind)
        return NativeBackend(weights, max_seq, rows, threads)

    return open_backend


@pytest.fixture(params=["this card's kernels", "Triton alone"])
def any_card(request, monkeypatch):
    """So that a Hopper card also tests what the others run."""
    if request.param == "Triton alone":
        monkeypatch.setattr("msr_kernels.cuda.needs.hopper_kernels_run_on", lambda _: False)
