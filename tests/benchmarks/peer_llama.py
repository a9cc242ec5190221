"""llama.cpp as a peer: a SmolLM2 checkpoint as GGUF, through `llama-cpp-python` built for this machine."""

import ctypes
import json
from pathlib import Path

import llama_cpp
from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaSampler
from measure import THREADS, checkpoint_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path.home() / ".cache" / "msr-bench"


def load(repo=MODEL, threads=THREADS, n_ctx=2048, kind="Q8_0", **options):
    """A `Llama` whose `create_chat_completion` uses the checkpoint's own tokenizer and chat template."""
    # Flash attention is the faster choice on a CPU too, and llama.cpp's own default.
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    return llama_cpp.Llama(str(gguf_file(repo, kind)), n_ctx=n_ctx, **settings | options)


def gguf_file(repo=MODEL, kind="Q8_0"):
    """Made at first use as published files are: written in F16, then quantised by llama.cpp itself."""
    path = CACHE / f"{repo.replace('/', '--')}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        wide, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
        _convert(checkpoint_folder(repo), wide)
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), THREADS
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(partial), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantise {repo} as {kind}")
        wide.unlink()
        partial.replace(path)
    return path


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


def _convert(folder, target):
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config, gguf.TokenType)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring dimensions together, where transformers turns a head's halves.
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        data = tensor.half() if tensor.dim() == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, folder, config, types):
    """SmolLM2's byte-level BPE."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    controls = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([types.CONTROL if token in controls else types.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"])
