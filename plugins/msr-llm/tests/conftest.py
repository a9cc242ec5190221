import functools

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import msr_llm
from msr_framework.modeling import Tensors
from msr_llm._engine.draft_costs import Costs
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._model.family import Family
from msr_llm._model.weights import GpuWeights, Int8Weights, Weights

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
}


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


@pytest.fixture(scope="session")
def backbone():
    return msr_llm.msr_runners()[0]


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Saves a small seeded model of a family, and gives its folder. A config value of `...` is left out."""

    def make(family="llama", shard_size="1GB", legible=False, **changes):
        folder = tmp_path_factory.mktemp(family)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(
                family, **{key: value for key, value in (SMALL | changes).items() if value is not ...}
            )
            model = transformers.AutoModelForCausalLM.from_config(config)
            # Fresh norms are all ones and fresh biases all zeros, which would hide a decoder that skips them.
            for parameter in model.parameters():
                if parameter.dim() == 1:
                    parameter.add_(0.3 * torch.randn_like(parameter))
        model.save_pretrained(folder, max_shard_size=shard_size)
        byte_tokenizer(legible).save_pretrained(folder)
        return folder

    return make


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
def open_backend():
    """A back end on a folder: `kind` is "cuda", a precision for torch, or an instruction set."""

    def open_backend(folder, kind, max_seq, rows, threads=2):
        llama, tensors = Family(Checkpoint(folder).config()), Tensors(folder)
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
        from msr_llm._loading.safetensors import Safetensors

        source = Safetensors(folder)
        weights = PackedWeights(llama, pack(llama, source, "int8"), kind)
        return NativeBackend(weights, max_seq, rows, threads)

    return open_backend


@pytest.fixture(params=["this card's kernels", "Triton alone"])
def any_card(request, monkeypatch):
    """So that a Hopper card also tests what the others run."""
    if request.param == "Triton alone":
        for module in ("msr_kernels.cuda.product", "msr_llm._engine.cuda.stack"):
            monkeypatch.setattr(f"{module}.hopper_kernels_run_on", lambda _: False)
