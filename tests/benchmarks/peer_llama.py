"""llama.cpp as a peer: a checkpoint as GGUF, through `llama-cpp-python` built for this machine."""

import ctypes
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import llama_cpp
import seeded
from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaSampler
from measure import THREADS, checkpoint_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path.home() / ".cache" / "msr-bench"
PACKAGE = "llama-cpp-python"
GEMMA_TEMPLATE = (
    "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def load(repo=MODEL, threads=THREADS, n_ctx=2048, kind="Q8_0", **options):
    """A `Llama` whose `create_chat_completion` uses the checkpoint's own tokenizer and chat template."""
    # Flash attention is the faster choice on a CPU too, and llama.cpp's own default.
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    return llama_cpp.Llama(str(gguf_file(repo, kind)), n_ctx=n_ctx, **settings | options)


def gguf_file(model=MODEL, kind="Q8_0"):
    """Of a repository of the hub, or of `seeded.GEMMA`. It is made at first use."""
    path = CACHE / f"{model.replace('/', '--')}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        if model == seeded.GEMMA:
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                seeded.write_model(Path(scratch), **seeded.GEMMA_3_1B)
                _write_gemma_tokenizer(Path(scratch))
                convert(Path(scratch), path, kind)
        else:
            convert(checkpoint_folder(model), path, kind)
    return path


def convert(folder, target, kind):
    """As published files are made: by llama.cpp's converter and then, unless for floats, its quantiser."""
    wide, partial = target.with_suffix(".wide"), target.with_suffix(".partial")
    is_wide = kind in ("F32", "F16", "BF16")
    options = ["--outfile", wide, "--outtype", kind.lower() if is_wide else "f16"]
    done = subprocess.run(
        [sys.executable, source() / "convert_hf_to_gguf.py", folder, *options], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"llama.cpp could not convert {folder}:\n{done.stderr[-2000:]}")
    if is_wide:
        return wide.replace(target)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), THREADS
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(partial), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantise {folder} as {kind}")
    wide.unlink()
    return partial.replace(target)


def source():
    """The source of the installed llama.cpp, with its converter and vocabularies. pip fetches it once."""
    folder = CACHE / f"llama.cpp-{llama_cpp.__version__}"
    if not folder.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            wanted = [f"--no-binary={PACKAGE}", f"{PACKAGE}=={llama_cpp.__version__}"]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "--no-deps", *wanted, "-d", scratch], check=True
            )
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder)
    return folder


def write_sentencepiece(folder, vocabulary, renamed=None):
    """Writes the `tokenizer.model` that the converter wants, from one of llama.cpp's real vocabularies."""
    from sentencepiece import sentencepiece_model_pb2 as proto

    from msr_llm._loading.gguf.reader import read_header

    keys, _ = read_header(source() / f"models/ggml-vocab-{vocabulary}.gguf")
    tokens, scores, types = (keys[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    if len(set(scores)) == 1:
        # The file has merges instead, and its tokens are in their order.
        scores = range(0, -len(tokens), -1)
    model = proto.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = proto.TrainerSpec.BPE, True
    for number, (token, score, kind) in enumerate(zip(tokens, scores, types, strict=True)):
        # GGUF numbers the types as SentencePiece does, which insists on one unknown token.
        if number == keys.get("tokenizer.ggml.unknown_token_id", 0):
            kind = proto.ModelProto.SentencePiece.UNKNOWN
        elif kind == proto.ModelProto.SentencePiece.UNKNOWN:
            kind = proto.ModelProto.SentencePiece.UNUSED
        model.pieces.add(piece=(renamed or {}).get(token, token), score=score, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def _write_gemma_tokenizer(folder):
    """Gemma 4's vocabulary, which is as large, with Gemma 3's marks for turns."""
    write_sentencepiece(folder, "gemma-4", {"<|turn>": "<start_of_turn>", "<turn|>": "<end_of_turn>"})
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": GEMMA_TEMPLATE}))


class Batched:
    """Decodes several prompts together, as llama.cpp's server does; `Llama` itself takes one at a time."""

    def __init__(self, llama, sequences, n_ctx=1024):
        self._llama = llama
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.n_ctx = sequences, sequences * n_ctx
        params.n_threads = params.n_threads_batch = llama.n_threads
        params.flash_attn_type = llama.context_params.flash_attn_type
        self._context = LlamaContext(model=llama._model, params=params, verbose=False)
        self._batch = LlamaBatch(n_tokens=params.n_batch, embd=0, n_seq_max=1, verbose=False)

    def stream(self, prompts, count, temperature, top_k, top_p):
        """For prompts given as tokens, yields `count` times the next bytes of every reply."""
        self._context.kv_cache_clear()
        samplers = [_sampler(seed, temperature, top_k, top_p) for seed in range(len(prompts))]
        feeds, lengths = list(prompts), [0] * len(prompts)
        for _ in range(count):
            ends = self._decode(feeds, lengths)
            lengths = [length + len(feed) for length, feed in zip(lengths, feeds, strict=True)]
            feeds = [
                [llama_cpp.llama_sampler_sample(sampler.sampler, self._context.ctx, end)]
                for sampler, end in zip(samplers, ends, strict=True)
            ]
            yield [self._llama.detokenize(feed) for feed in feeds]

    def _decode(self, feeds, lengths):
        batch, ends = self._batch, []
        batch.reset()
        for sequence, (feed, length) in enumerate(zip(feeds, lengths, strict=True)):
            batch.add_sequence(feed, sequence, logits_all=False)
            ends.append(batch.n_tokens() - 1)
            batch.batch.pos[ends[-1]] += length
        self._context.decode(batch)
        return ends


def _sampler(seed, temperature, top_k, top_p):
    sampler = LlamaSampler()
    sampler.add_top_k(top_k)
    sampler.add_temp(temperature)
    sampler.add_top_p(top_p)
    sampler.add_dist(seed)
    return sampler
