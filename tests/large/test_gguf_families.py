"""Each family's GGUF file, made by llama.cpp's converter, against llama.cpp's logits and tokens.

It needs the dependency group `bench`, with `llama-cpp-python` built for this machine.
"""

import json
import random
import re
import runpy
import shutil
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import pytest
import torch
from safetensors.torch import load_file, save_file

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
# llama.cpp takes a delta rule's keys and values to be equally wide.
QWEN3_5 = {"linear_value_head_dim": 32}
# These need a `tokenizer.json`, which is made of the first tokens of a real vocabulary.
MIXED = {
    "mixtral": {"sliding_window": None},
    "qwen3-moe": {},
    "qwen3-vl": {},
    "qwen3-vl-moe": {},
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe, wrapped": QWEN3_5,
    "gemma4-e2b, wrapped": {"vocab_size_per_layer_input": 640},
    "gemma4-31b, wrapped": {},
    "gemma4-moe": {},
    # llama.cpp rounds the bounds of yarn's ramp, whatever the file says.
    "gpt-oss": {"rope_parameters": seeded.YARN | {"truncate": True}},
    "lfm2": {},
    "mistral3": {},
    "ministral3": {"rope_parameters": seeded.MINISTRAL3 | {"mscale": 1.0, "mscale_all_dim": 0.5}},
}
JOINED = {"mixtral": ["--fuse-qkv"], "qwen3.5-moe, wrapped": ["--fuse-qkv", "--fuse-gate-up-exps"]}
PIECES = [
    *("It's", "WE'LL", "camelCase", "the", "Grüße", "世界", "привет", "🦙", "½", "٣٤", "12345", "3.14"),
    *("नमस्ते", "น้ำ", "q\u0307", "\n" * 40),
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


@pytest.fixture(scope="module")
def mixed_checkpoint(make_checkpoint):
    def make(name):
        model_type, usual = seeded.FAMILIES[name]
        folder = make_checkpoint(model_type, **usual | MIXED[name] | {"vocab_size": 640})
        vocabulary, end = ("gemma-4", "<turn|>") if "gemma" in name else ("qwen2", "<|im_end|>")
        peer_llama.write_tokenizer(folder, vocabulary, 640, [end], seeded.TEMPLATE)
        return folder

    return make


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def usual_error(ours, theirs):
    """Rounding now and then sends a token to another expert, which changes its logits by far more.

    llama.cpp rounds too, even with fp32 weights: its GELU is a table in fp16.
    """
    return statistics.median(map(error, ours, theirs))


def in_torch(path, max_seq):
    checkpoint, place = GgufCheckpoint(path), (torch.device("cpu"), torch.float32)
    family = checkpoint.architecture()
    return PortableBackend(
        family.load(Weights(checkpoint.source(), *place)), family.shape, max_seq, 1, *place
    )


def in_c(path, max_seq):
    checkpoint = GgufCheckpoint(path)
    family, source = checkpoint.architecture(), checkpoint.source()
    packed = PackedWeights(family, pack(family, source, "int8"), cpu.instruction_sets()[0])
    return NativeBackend(packed, max_seq, 1, 1)


def in_llama_cpp(path, max_seq):
    wide = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    return llama_cpp.Llama(
        str(path), n_ctx=max_seq, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **wide
    )


def logits(path, max_seq, length):
    """The tokens, and the logits after each 16 of them: in torch, in C and in llama.cpp."""
    # From 256 on, they may stand for pictures.
    tokens, peer = random.Random(0).choices(range(256), k=length), in_llama_cpp(path, max_seq)
    peer.eval(tokens)
    feeds = [Feed(0, start, tokens[start : start + 16]) for start in range(0, length, 16)]
    backends = in_torch(path, max_seq), in_c(path, max_seq)
    exact, native = (torch.stack([it.forward([feed])[0] for feed in feeds]) for it in backends)
    return tokens, exact, native, torch.tensor(peer.scores[15:length:16])


def assert_same_logits(path, reference_logits, max_seq=256, length=96):
    tokens, exact, native, theirs = logits(path, max_seq, length)
    original = reference_logits(path.parent, tokens)[15::16]
    rounded = usual_error if any(key.endswith(".expert_count") for key in read_header(path)[0]) else error
    errors = error(exact, original), rounded(exact, theirs), rounded(native, theirs)
    print(f"\nto transformers {errors[0]:.1e}, to llama.cpp {errors[1]:.1e}, int8 {errors[2]:.1e}")
    assert errors[0] < 1e-4 and errors[1] < 3e-3 and errors[2] < 0.07


def assert_same_greedy_reply(path):
    backend, peer = in_torch(path, 256), in_llama_cpp(path, 256)
    tokens = random.Random(1).choices(range(256), k=20)
    peer.eval(tokens)
    [ours] = backend.forward([Feed(0, 0, tokens)])
    for position in range(20, 52):
        token = int(ours.argmax())
        assert token == peer.scores[position - 1].argmax()
        peer.eval([token])
        [ours] = backend.forward([Feed(0, position, [token])])


@pytest.mark.parametrize("name", CHANGES)
def test_logits_are_those_of_llama_cpp_and_of_transformers(convert, reference_logits, name):
    path = convert(name, "phi-3" if "phi" in name else "llama-spm")
    # On each side of longrope's first length.
    for max_seq, length in ((256, 96), (512, 288)):
        assert_same_logits(path, reference_logits, max_seq, length)
    assert_same_greedy_reply(path)


def as_published(folder):
    """transformers saves Qwen3-VL's experts with their outputs first, and the converter expects them last."""
    copy = shutil.copytree(folder, folder / "published")
    tensors = load_file(folder / "model.safetensors")
    turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    save_file(tensors | turned, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize(("name", "joined"), [*((it, False) for it in MIXED), *((it, True) for it in JOINED)])
def test_hybrids_and_mixtures_give_the_logits_of_both(mixed_checkpoint, reference_logits, name, joined):
    folder = mixed_checkpoint(name)
    given = as_published(folder) if name == "qwen3-vl-moe" else folder
    path = peer_llama.convert(given, folder / "model.gguf", "F32", *(JOINED[name] if joined else ()))
    assert_same_logits(path, reference_logits, length=240)
    assert_same_greedy_reply(path)


def test_a_file_with_the_layer_that_guesses_ahead_is_read_without_it(mixed_checkpoint, reference_logits):
    folder = mixed_checkpoint("qwen3.5")
    tensors, settings = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    more = {re.sub(r".*layers\.1\.", "mtp.layers.0.", it): tensors[it] for it in tensors if "layers.1." in it}
    more |= {
        f"mtp.{it}.weight": torch.ones(64) for it in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    save_file(more | {"mtp.fc.weight": torch.ones(64, 128)}, folder / "model-mtp.safetensors")
    (folder / "config.json").write_text(json.dumps(settings | {"mtp_num_hidden_layers": 1}))
    path = peer_llama.convert(folder, folder / "model.gguf", "F32")
    assert read_header(path)[0]["qwen35.nextn_predict_layers"] == 1
    assert_same_logits(path, reference_logits)


@pytest.mark.parametrize(("name", "kind"), [("gpt-oss", "MXFP4_MOE"), ("qwen3.5-moe, wrapped", "Q4_K_M")])
def test_quantised_experts_give_the_logits_of_llama_cpp(mixed_checkpoint, name, kind):
    folder = mixed_checkpoint(name)
    _, exact, native, theirs = logits(peer_llama.convert(folder, folder / "model.gguf", kind), 256, 240)
    errors = usual_error(exact, theirs), usual_error(native, theirs)
    print(f"\nto llama.cpp {errors[0]:.1e}, in C {errors[1]:.1e}")
    assert max(errors) < 0.07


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
        *((it, None) for it in ("qwen35", "gemma-4")),
        # llama.cpp keeps no vocabulary with these rules, so they split for Llama 3's.
        *(("llama-bpe", it) for it in ("dbrx", "smaug-bpe", "gpt-4o", "lfm2", "tekken", "pixtral")),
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


@pytest.mark.parametrize(
    ("name", "vocabulary", "controls", "ends"),
    [
        (
            "gemma4-moe",
            "gemma-4",
            ["<|turn>", "<|channel>", "<turn|>"],
            {"<eos>", "<turn|>", "<|tool_response>"},
        ),
        ("gpt-oss", "qwen2", ["<|start|>", "<|end|>", "<|call|>", "<|return|>"], {"<|call|>", "<|return|>"}),
    ],
)
def test_the_ends_of_a_reply_are_those_of_llama_cpp(mixed_checkpoint, name, vocabulary, controls, ends):
    peer_llama.write_tokenizer(folder := mixed_checkpoint(name), vocabulary, 640, controls, seeded.TEMPLATE)
    path = peer_llama.convert(folder, folder / "model.gguf", "F32")
    tokenizer = read_vocabulary(path).tokenizer
    peer = assert_same_tokens(tokenizer, path, controls)
    theirs = {token for token in range(640) if llama_cpp.llama_vocab_is_eog(peer._model.vocab, token)}
    assert GgufCheckpoint(path).end_tokens({}) == theirs == set(map(tokenizer.token_to_id, ends))
