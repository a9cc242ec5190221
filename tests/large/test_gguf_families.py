"""Each family's GGUF file, made by llama.cpp's converter, against llama.cpp's logits and tokens.

It needs the dependency group `bench`, with `llama-cpp-python` built for this machine.
"""

import json
import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import pytest
import torch

from msr_kernels import cpu
from msr_llm._engine.backend import Feed
from msr_llm._engine.native.backend import NativeBackend
from msr_llm._engine.native.weights import PackedWeights, pack
from msr_llm._engine.portable.backend import PortableBackend
from msr_llm._loading.checkpoint import GgufCheckpoint
from msr_llm._loading.gguf.reader import read_header
from msr_llm._loading.gguf.tokenizer import read_tokenizer
from msr_llm._loading.vocabulary import read_vocabulary
from msr_llm._model.gguf import Keys
from msr_llm._model.weights import Weights

ROOT = Path(__file__).parents[2]
# The benchmarks import each other by their plain names.
sys.path.append(str(ROOT / "tests/benchmarks"))
import peer_llama  # noqa: E402

seeded = SimpleNamespace(**runpy.run_path(str(ROOT / "plugins/msr-llm/tests/conftest.py")))
make_checkpoint, reference_logits = seeded.make_checkpoint, seeded.reference_logits
# What the format has no key for, or llama.cpp leaves out, is as in the published models.
GEMMA3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 7, "layer_types": ..., "initializer_range": 0.1}
PHI = {"vocab_size": 32064, "sliding_window": None}
CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "head_dim": ...},
    "qwen3": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": GEMMA3,
    "gemma3, wrapped": GEMMA3,
    "phi3": PHI,
    "phi4-mini": PHI | {"original_max_position_embeddings": 256},
    "granite": {},
    "smollm3": {},
}
PIECES = [
    *("It's", "WE'LL", "camelCase", "the", "Grüße", "世界", "привет", "🦙", "½", "٣٤", "12345", "3.14"),
    *("a/b/", "x+=1;", "...", "<table>", "<b>", " ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n"),
]


@pytest.fixture(scope="module")
def convert(make_checkpoint):
    def convert(name, vocabulary, added=(), renamed=None, **changes):
        model_type, usual = seeded.FAMILIES[name]
        folder = make_checkpoint(model_type, **usual | CHANGES[name] | changes)
        (folder / "tokenizer.json").unlink()
        peer_llama.write_sentencepiece(folder, vocabulary, renamed)
        settings = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": dict(added)}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return peer_llama.convert(folder, folder / "model.gguf", "F32")

    return convert


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("name", CHANGES)
def test_logits_are_those_of_llama_cpp_and_of_transformers(convert, reference_logits, name):
    path = convert(name, "phi-3" if "phi" in name else "llama-spm")
    checkpoint, place = GgufCheckpoint(path), (torch.device("cpu"), torch.float32)
    family, source = checkpoint.architecture(), checkpoint.source()
    packed = PackedWeights(family, pack(family, source, "int8"), cpu.instruction_sets()[0])
    # On each side of longrope's first length.
    for max_seq, length in ((256, 96), (512, 288)):
        tokens = random.Random(0).choices(range(259), k=length)
        wide = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
        peer = llama_cpp.Llama(str(path), n_ctx=max_seq, logits_all=True, verbose=False, **wide)
        peer.eval(tokens)
        theirs, original = (
            torch.tensor(peer.scores[15:length:16]),
            reference_logits(path.parent, tokens)[15::16],
        )
        backends = (
            PortableBackend(family.load(Weights(source, *place)), family.shape, max_seq, 1, *place),
            NativeBackend(packed, max_seq, 1, 1),
        )
        feeds = [Feed(0, start, tokens[start : start + 16]) for start in range(0, length, 16)]
        exact, native = (torch.stack([it.forward([feed])[0] for feed in feeds]) for it in backends)
        errors = error(exact, original), error(exact, theirs), error(native, theirs)
        print(
            f"\n{name}: to transformers {errors[0]:.1e}, to llama.cpp {errors[1]:.1e}, int8 {errors[2]:.1e}"
        )
        assert errors[0] < 1e-4 and errors[1] < 3e-3 and errors[2] < 0.07


def assert_same_tokens(tokenizer, path, more=(), **options):
    peer, rng = llama_cpp.Llama(str(path), vocab_only=True, verbose=False, **options), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices([*PIECES, *more], k=rng.randrange(1, 16)))
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == peer.tokenize(text.encode(), add_bos=False, special=True), text
        assert more or tokenizer.decode(ids) == text
    return peer


@pytest.mark.parametrize(
    ("vocabulary", "rule"),
    [
        *((it, None) for it in ("llama-spm", "phi-3", "llama-bpe", "qwen2", "gpt-2", "refact", "starcoder")),
        # llama.cpp keeps no vocabulary of Phi-4, SmolLM3 or Phi-4-mini, so their rules split for Llama 3's.
        *(("llama-bpe", it) for it in ("dbrx", "smaug-bpe", "gpt-4o")),
    ],
)
def test_tokens_are_those_of_llama_cpp(vocabulary, rule):
    path = peer_llama.source() / f"models/ggml-vocab-{vocabulary}.gguf"
    changes = {} if rule is None else {"tokenizer.ggml.pre": rule}
    tokenizer, _, _ = read_tokenizer(Keys(read_header(path)[0] | changes))
    assert_same_tokens(tokenizer, path, kv_overrides=changes or None)


def assert_same_chat(path, controls, ends, **options):
    tokenizer = read_vocabulary(path).tokenizer
    peer = assert_same_tokens(tokenizer, path, controls, **options)
    ours = GgufCheckpoint(path).end_tokens({})
    assert ours >= set(map(tokenizer.token_to_id, ends))
    assert all(llama_cpp.llama_vocab_is_eog(peer._model.vocab, token) for token in ours)


def test_phi3s_roles_and_ends_are_those_of_llama_cpp(convert):
    controls = {32000: "<|endoftext|>", 32001: "<|assistant|>", 32007: "<|end|>", 32010: "<|user|>"}
    added = {n: {"content": it, "special": True} for n, it in controls.items()}
    path = convert("phi3", "phi-3", added, eos_token_id=32000)
    # llama.cpp knows by its name that this model's roles take up the white space after them.
    assert_same_chat(
        path, controls.values(), ["<|end|>", "<|endoftext|>"], kv_overrides={"general.name": "Phi3"}
    )


def test_gemmas_roles_spaces_and_ends_are_those_of_llama_cpp(convert):
    """With Gemma 4's vocabulary as SentencePiece, and runs of spaces and tags added as in Gemma 3."""
    tokens = read_header(peer_llama.source() / "models/ggml-vocab-gemma-4.gguf")[0]["tokenizer.ggml.tokens"]
    added = {n: {"content": tokens[n], "special": False} for n in range(107, 238)}
    turns = {"<|turn>": "<start_of_turn>", "<turn|>": "<end_of_turn>"}
    path = convert("gemma3", "gemma-4", added, turns, vocab_size=len(tokens), eos_token_id=1)
    assert_same_chat(path, ["<bos>", *turns.values()], ["<eos>", "<end_of_turn>"])
