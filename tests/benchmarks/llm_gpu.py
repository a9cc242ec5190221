"""The language model's GPU table: bf16 through `Engine`, on random weights of real models' shapes.

    python tests/benchmarks/llm_gpu.py [SHAPE ...] [--checkpoints DIR]

A rate is all tokens written over the time from the first submit to the last response, so it includes
reading the prompts, sampling and detokenising. No two prompts share a prefix.
"""

import argparse
import gc
import itertools
import json
import random
import statistics
import string
import tempfile
import time
from pathlib import Path

import measure
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import msr_framework as msr

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# Family, vocabulary, whether the embedding is the output matrix, and KEYS.
SHAPES = {
    "llama3-8b": ("llama", 128256, False, (4096, 14336, 32, 32, 8)),
    "qwen3-1.7b": ("qwen3", 151936, True, (2048, 6144, 28, 16, 8)),
    "smollm2-1.7b": ("llama", 49152, True, (2048, 8192, 24, 32, 32)),
}
BATCH, PROMPT, LONG_PROMPT, REPLY = 32, 128, 2000, 256
PEER_REPLY = 64
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 1}
# No reply can finish this list, so each runs to its limit under the constraint.
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}},
}
ITEM |= {"required": ["name", "age"], "additionalProperties": False}
SCHEMA = {"json_schema": {"type": "array", "items": ITEM, "minItems": REPLY}}
RANDOM = random.Random(0)


def config_of(shape):
    family, vocab, tied, sizes = SHAPES[shape]
    settings = dict(zip(KEYS, sizes, strict=True), max_position_embeddings=8192, eos_token_id=vocab - 1)
    return transformers.AutoConfig.for_model(family, vocab_size=vocab, tie_word_embeddings=tied, **settings)


def parameters_of(config):
    with torch.device("meta"):
        return dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())


def write_checkpoint(shape, folder):
    """Seeded weights in the published layout, unless they are there already."""
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        return
    config, files = config_of(shape), {}
    config.save_pretrained(folder)
    write_tokenizer(config.vocab_size, folder)
    generator = torch.Generator("cuda").manual_seed(0)
    for number, (name, parameter) in enumerate(parameters_of(config).items()):
        tensor = torch.empty(parameter.shape, dtype=torch.bfloat16, device="cuda")
        tensor.normal_(1.0 if tensor.dim() == 1 else 0.0, 0.02, generator=generator)
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: tensor}, folder / files[name], metadata={"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_tokenizer(vocab, folder):
    """Reads a token a letter, and writes a word for every other token."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    symbols += [f"Ġw{number}" for number in range(vocab - len(symbols) - 1)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    wrapper = transformers.PreTrainedTokenizerFast
    wrapper(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template).save_pretrained(folder)


def bandwidth():
    """Bytes a second: the better of a large copy, counting reads and writes, and a large sum."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)

    def rate(work, size):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        start.record()
        for _ in range(10):
            work()
        end.record()
        end.synchronize()
        return 10 * size / start.elapsed_time(end) * 1000

    rates = {
        "copy": lambda: rate(lambda: target.copy_(source), 2 * source.nbytes),
        "sum": lambda: rate(source.sum, source.nbytes),
    }
    return max(measure.in_turns(rates, rounds=3).values())


def step_bytes(config, requests, prompt):
    """What an average step must read: every weight but an input embedding, and each request's cache."""
    weights = sum(parameter.numel() for parameter in parameters_of(config).values())
    weights -= 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    position = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return 2 * (weights + requests * (prompt + REPLY / 2) * position)


def submit(runtime, prompt=PROMPT, reply=REPLY, channel=None, **sampling):
    payload = {
        "request:prompt": "".join(RANDOM.choices(string.ascii_letters, k=prompt)),
        "request:sampling": {"min_tokens": reply, "max_tokens": reply, **sampling},
    }
    return runtime.submit(payload, msr.Sinks(text=channel or msr.StreamChannel()))


def written(responses):
    if errors := [response.error for response in responses if not response.ok]:
        raise RuntimeError(errors[0])
    return sum(response.stage_diagnostics["llm"]["completion_tokens"] for response in responses)


def together(engine, requests, first=None, **options):
    """`first` holds options for the first request alone."""
    start = time.perf_counter()
    running = [submit(engine, **options, **first or {})]
    running += [submit(engine, **options) for _ in range(requests - 1)]
    responses = [request.result() for request in running]
    rate = written(responses) / (time.perf_counter() - start)
    gaps = [(r.timings.total - r.timings.first_chunk["text"]) / (written([r]) - 1) for r in responses]
    return {
        "tokens_s": rate,
        "first_text_ms": 1000 * statistics.median(r.timings.first_chunk["text"] for r in responses),
        "next_token_ms": 1000 * statistics.median(gaps),
    }


def rates(engine, config, speed, rounds):
    cases = {
        "1 request": (1, PROMPT, {}, rounds),
        f"{BATCH} requests": (BATCH, PROMPT, {}, rounds),
        "1 request, sampled": (1, PROMPT, SAMPLED, 1),
        f"{BATCH} requests, sampled": (BATCH, PROMPT, SAMPLED, 1),
        "1 request, to a schema": (1, PROMPT, SCHEMA, rounds),
        f"{BATCH} requests, one to a schema": (BATCH, PROMPT, {"first": SCHEMA}, rounds),
        f"{BATCH} requests, all to a schema": (BATCH, PROMPT, SCHEMA, rounds),
        f"1 request, {LONG_PROMPT}-token prompt": (1, LONG_PROMPT, {}, 1),
        f"{BATCH} requests, {LONG_PROMPT}-token prompts": (BATCH, LONG_PROMPT, {}, 1),
    }
    rows = []
    for name, (requests, prompt, sampling, runs) in cases.items():
        run = {name: lambda n=requests, p=prompt, s=sampling: together(engine, n, prompt=p, **s)}
        row = {"work": name, "runs": runs, **measure.in_turns(run, runs, warmups=0)[name]}
        limit = requests * speed / step_bytes(config, requests, prompt)
        alone = (rows[0] if rows else row)["tokens_s"]
        rows.append(
            row | {"limit": limit, "of_limit": row["tokens_s"] / limit, "x_one": row["tokens_s"] / alone}
        )
    return rows


def beside_transformers(engine, folder, rounds):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()

    def peer():
        ids = torch.randint(256, (1, PROMPT), device="cuda")
        options = {"min_new_tokens": PEER_REPLY, "max_new_tokens": PEER_REPLY, "pad_token_id": 0}
        options |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
        return PEER_REPLY / measure.seconds(lambda: model.generate(ids, **options).tolist())

    contenders = {"msr": lambda: together(engine, 1, reply=PEER_REPLY)["tokens_s"], "transformers": peer}
    row = measure.in_turns(contenders, rounds)
    return {"work": f"1 request, {PEER_REPLY} tokens", **row, "x": row["msr"] / row["transformers"]}


def schedule(tokens_a_second):
    """Arrival times and reply lengths that offer this load, at random."""
    chance = random.Random(1)
    replies = [chance.randint(32, REPLY) for _ in range(2 * BATCH)]
    gaps = [chance.expovariate(tokens_a_second / statistics.mean(replies)) for _ in replies]
    return list(zip(itertools.accumulate(gaps), replies, strict=True))


def serve_continuously(engine, arrivals):
    """Each response, and how long after its arrival its clock started."""
    start, served = time.perf_counter(), []
    for due, reply in arrivals:
        time.sleep(max(start + due - time.perf_counter(), 0))
        request = submit(engine, reply=reply)
        served.append((request, time.perf_counter() - start - due))
    return [(request.result(), late) for request, late in served]


def serve_in_cohorts(runtime, arrivals):
    """Each cohort takes whatever has arrived, without waiting to fill up."""
    start, served = time.perf_counter(), []
    while waiting := arrivals[len(served) :]:
        time.sleep(max(start + waiting[0][0] - time.perf_counter(), 0))
        cohort = [(due, reply) for due, reply in waiting[:BATCH] if start + due <= time.perf_counter()]
        for _, reply in cohort:
            submit(runtime, reply=reply)
        began = time.perf_counter() - start
        served += zip(runtime.run(), [began - due for due, _ in cohort], strict=True)
        runtime.take()
    return served


def waits(name, serve, runtime, arrivals):
    start = time.perf_counter()
    served = serve(runtime, arrivals)
    row = {"runtime": name, "tokens_s": written([r for r, _ in served]) / (time.perf_counter() - start)}
    first = [1000 * (late + response.timings.first_chunk["text"]) for response, late in served]
    whole = [1000 * (late + response.timings.total) for response, late in served]
    for label, times in (("first_text", first), ("reply", whole)):
        row |= {
            f"{label}_ms": statistics.median(times),
            f"{label}_p95": statistics.quantiles(times, n=20)[-1],
        }
    return row


def benchmark(shape, folder, speed, rounds):
    """Rows for each table."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    overrides = {"stages.llm.artifact": str(folder), "stages.llm.max_batch": BATCH}
    shared, start, tables = msr.SharedResources(), time.perf_counter(), {}
    with msr.Engine.load("chat", shared, overrides=overrides) as engine:
        load, reserved = time.perf_counter() - start, torch.cuda.memory_reserved()
        tables["rates"] = rates(engine, config_of(shape), speed, rounds)
        arrivals = schedule(tables["rates"][1]["tokens_s"] / 2)
        tables["arrivals"] = [waits("Engine", serve_continuously, engine, arrivals)]
        peak = torch.cuda.max_memory_reserved()
        growth = torch.cuda.memory_reserved() - reserved
        tables["memory"] = [{"load_s": load, "peak_gib": peak / 2**30, "growth_bytes": growth}]
        if shape.endswith("1.7b"):
            tables["peer"] = [beside_transformers(engine, folder, rounds)]
    with msr.MultiStageRuntime.load("chat", shared, overrides=overrides) as runtime:
        tables["arrivals"].append(waits("MultiStageRuntime", serve_in_cohorts, runtime, arrivals))
    return tables


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--checkpoints", type=Path, help="where to keep the weights (23 GB) between runs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"unknown shape {unknown.pop()}; the choices are {', '.join(SHAPES)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    transformers.logging.disable_progress_bar()
    speed = bandwidth()
    card = {"card": torch.cuda.get_device_name(), "tb_s": speed / 1e12, "torch": torch.__version__}
    measure.report("llm_gpu_card", [card | {"transformers": transformers.__version__}])
    for shape in options.shapes or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.checkpoints or Path(scratch)).resolve() / shape
            write_checkpoint(shape, folder)
            tables = benchmark(shape, folder, speed, options.rounds)
        for name, rows in tables.items():
            measure.report(f"llm_gpu_{shape}_{name}", rows)


if __name__ == "__main__":
    main()
