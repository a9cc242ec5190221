"""The language model's GPU table: bf16 through `Engine`, on random weights of real models' shapes.

    python tests/benchmarks/llm_gpu.py [SHAPE ...] [--checkpoints DIR] [--requests 1 32] [--kernels]

A rate is all tokens written over the time from the first submit to the last response, so it includes
reading the prompts, sampling and detokenising. No two prompts share a prefix. The Phi-3 shape runs with the
package in docs/architectures.md, and has the sizes of the Llama shape before it.

The hybrids' and mixtures' weights are seeded on the card, and need no disk. Their replies are sampled, so
that requests choose different experts. A mixture's limit counts the experts that its steps choose, in one
more run that is not timed.
"""

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import json
import random
import re
import statistics
import string
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_probes
import measure
import seeded
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import msr_framework as msr

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# Family, vocabulary, whether the embedding is the output matrix, and KEYS.
SHAPES = {
    "llama3-8b": ("llama", 128256, False, (4096, 14336, 32, 32, 8)),
    "qwen3-1.7b": ("qwen3", 151936, True, (2048, 6144, 28, 16, 8)),
    "smollm2-1.7b": ("llama", 49152, True, (2048, 8192, 24, 32, 32)),
    "phi3-1.7b": ("phi3", 49152, True, (2048, 8192, 24, 32, 32)),
    "gemma3-4b": ("gemma3_text", 262208, True, (2560, 10240, 34, 8, 4)),
    "olmo2-7b": ("olmo2", 100352, False, (4096, 11008, 32, 32, 32)),
}
MORE_SETTINGS = {"gemma3-4b": {"head_dim": 256, "sliding_window": 1024}}
SEEDED_ON_CARD = {
    "qwen3.5-4b": seeded.MODELS["qwen3.5-0.8b"].settings
    | dict(zip(KEYS, (2560, 9216, 32, 16, 4), strict=True), linear_num_value_heads=32),
    "gemma4-31b": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        **dict(zip(KEYS, (5376, 21504, 60, 32, 16), strict=True)),
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    **{shape: seeded.MODELS[shape].settings for shape in ("qwen3-30b-a3b", "gpt-oss-20b")},
}
ALL_SHAPES = [*SHAPES, *SEEDED_ON_CARD]
MANUAL = Path(__file__).resolve().parents[2] / "docs" / "architectures.md"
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
    if settings := SEEDED_ON_CARD.get(shape):
        ends = {"eos_token_id": settings["vocab_size"] - 1, "pad_token_id": None}
        return transformers.AutoConfig.for_model(**copy.deepcopy(settings), **ends)
    family, vocab, tied, sizes = SHAPES[shape]
    settings = dict(
        zip(KEYS, sizes, strict=True), max_position_embeddings=8192, **MORE_SETTINGS.get(shape, {})
    )
    settings |= {"eos_token_id": vocab - 1, "pad_token_id": None}
    return transformers.AutoConfig.for_model(family, vocab_size=vocab, tie_word_embeddings=tied, **settings)


@functools.cache
def parameters_of(shape):
    with torch.device("meta"):
        return dict(transformers.AutoModelForCausalLM.from_config(config_of(shape)).named_parameters())


def write_checkpoint(shape, folder):
    """Seeded weights in the published layout, unless they are there already.

    Each tensor is its own stretch of one run of noise, so that threads can write them all at once.
    """
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        return
    config, parameters, chance = config_of(shape), parameters_of(shape), random.Random(0)
    config.save_pretrained(folder)
    length = max(it.numel() for it in parameters.values()) + 2**24
    noise = torch.empty(length, dtype=torch.bfloat16, device="cuda")
    noise = noise.normal_(0, 0.02, generator=torch.Generator("cuda").manual_seed(0)).cpu()
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(parameters)}

    def write(name, start):
        size = parameters[name].shape
        values = noise[start : start + size.numel()]
        entry = {"dtype": "BF16", "shape": size, "data_offsets": [0, values.nbytes]}
        header = json.dumps({"__metadata__": {"format": "pt"}, name: entry}).encode().ljust(504)
        with (folder / files[name]).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.write((values + 1 if len(size) == 1 else values).view(torch.uint8).numpy())

    with ThreadPoolExecutor() as threads:
        writing = threads.map(
            write, parameters, [chance.randrange(length - it.numel()) for it in parameters.values()]
        )
        write_tokenizer(config.vocab_size, folder)
        list(writing)
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))


def weights_for(shape, folder):
    """A context in which the folder loads."""
    if shape not in SEEDED_ON_CARD:
        write_checkpoint(shape, folder)
        return contextlib.nullcontext()
    (config := config_of(shape)).save_pretrained(folder)
    write_tokenizer(config.vocab_size, folder)
    return gpu_probes.weights_from(gpu_probes.Seeded(parameters_of(shape), config))


def install_manuals_package(folder):
    """As pip would leave it. Its claim of a model type takes the place of msr-llm's own."""
    toml, code = (
        re.search(rf"```{kind}\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1] for kind in ("toml", "python")
    )
    entries = tomllib.loads(toml)["project"]["entry-points"]["msr_llm.architectures"]
    (about := folder / "msr_phi3-0.1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: msr-phi3\nVersion: 0.1.0\n")
    (about / "entry_points.txt").write_text(f"[msr_llm.architectures]\nphi3 = {entries['phi3']}\n")
    (folder / "msr_phi3.py").write_text(code)
    sys.path.append(str(folder))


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


def step_bytes(shape, requests, prompt, chosen=1.0):
    """What an average step must read: each request's cache and states, and every weight but an input
    embedding and the experts outside the share that is `chosen`."""
    config, length, parameters = config_of(shape), prompt + REPLY / 2, parameters_of(shape)
    settings, total = config.to_dict(), 0
    for name, parameter in parameters.items():
        if ".experts." in name:
            in_fp4 = "quantization_config" in settings and not name.endswith("bias")
            total += chosen * parameter.numel() * (17 / 32 if in_fp4 else 2)
        elif config.tie_word_embeddings or "embed_tokens" not in name:
            total += 2 * parameter.numel()
    for index, kind in enumerate(settings.get("layer_types") or [None] * config.num_hidden_layers):
        own = f"model.layers.{index}."
        if kind == "linear_attention":
            matrices = (
                config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            )
            total += (
                requests * 4 * (matrices + parameters[f"{own}linear_attn.conv1d.weight"][..., 1:].numel())
            )
            continue
        keys = parameters.get(f"{own}self_attn.k_proj.weight")
        width = (
            config.hidden_size * config.num_key_value_heads // config.num_attention_heads
            if keys is None
            else len(keys)
        )
        total += (
            requests
            * 4
            * width
            * (min(length, config.sliding_window) if kind == "sliding_attention" else length)
        )
    return total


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


def all_cases(rounds):
    """Each has its requests, their prompts' length, their options and its number of runs."""
    return {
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


def usual_sampling(shape):
    return {"temperature": 1.0} if shape in SEEDED_ON_CARD else {}


def kernel_tables(engine, shape, counts):
    """Where the card's time goes: while so many requests decode, and while it reads a long prompt."""
    work = {f"kernels_{count}": (count, 8, 48) for count in counts} | {"kernels_prompt": (1, LONG_PROMPT, 2)}
    run = functools.partial(together, engine, **usual_sampling(shape))
    return {
        name: gpu_probes.kernel_times(functools.partial(run, count, prompt=prompt, reply=reply))
        for name, (count, prompt, reply) in work.items()
    }


def rates(engine, shape, speed, cases):
    backend, rows = submit(engine, reply=2).result().stage_diagnostics["llm"]["backend"], []
    for name, (requests, prompt, sampling, runs) in cases.items():
        run = functools.partial(together, engine, requests, prompt=prompt, **usual_sampling(shape) | sampling)
        row = {"work": name, "backend": backend, "runs": runs}
        row |= measure.in_turns({name: run}, runs, warmups=0)[name]
        if any(".experts." in it for it in parameters_of(shape)):
            row["experts"] = gpu_probes.share_of_experts(run)
        limit = requests * speed / step_bytes(shape, requests, prompt, row.get("experts", 1))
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


def benchmark(shape, folder, speed, options):
    """Rows for each table."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    overrides = {"stages.llm.artifact": str(folder), "stages.llm.max_batch": BATCH}
    if options.cache_tokens:
        overrides["stages.llm.config.cache_tokens"] = options.cache_tokens
    rounds = options.rounds
    shared, start, tables = msr.SharedResources(), time.perf_counter(), {}
    with msr.Engine.load("chat", shared, overrides=overrides) as engine:
        load, reserved = time.perf_counter() - start, torch.cuda.memory_reserved()
        if options.requests is not None:
            cases = {f"{count} at once": (count, PROMPT, {}, rounds) for count in options.requests}
            if options.sampled:
                cases |= {f"{n} at once, sampled": (n, PROMPT, SAMPLED, 1) for n in options.requests}
            print(f"{shape} loaded in {load:.1f} s", flush=True)
            tables["rates"] = rates(engine, shape, speed, cases)
            return tables | (kernel_tables(engine, shape, options.requests) if options.kernels else {})
        tables["rates"] = rates(engine, shape, speed, all_cases(rounds))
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
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(ALL_SHAPES))
    parser.add_argument(
        "--checkpoints", type=Path, help="where to keep the weights (49 GB for all) between runs"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--requests", type=int, nargs="*", metavar="N", help="only the rates of so many requests at once"
    )
    parser.add_argument("--sampled", action="store_true", help="with --requests: also with top-k and top-p")
    parser.add_argument("--kernels", action="store_true", help="with --requests: also each kernel's time")
    parser.add_argument("--layers", type=int, help="fewer, for the hybrids and mixtures")
    parser.add_argument("--cache-tokens", type=int, help="a smaller cache, for a card that others use too")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(ALL_SHAPES):
        parser.error(f"unknown shape {unknown.pop()}; the choices are {', '.join(ALL_SHAPES)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    transformers.logging.disable_progress_bar()
    speed = bandwidth()
    card = {"card": torch.cuda.get_device_name(), "tb_s": speed / 1e12, "torch": torch.__version__}
    measure.report("llm_gpu_card", [card | {"transformers": transformers.__version__}])
    for shape in options.shapes or ALL_SHAPES:
        if options.layers and shape in SEEDED_ON_CARD:
            SEEDED_ON_CARD[shape] = SEEDED_ON_CARD[shape] | {"num_hidden_layers": options.layers}
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.checkpoints or Path(scratch)).resolve() / shape
            if config_of(shape).model_type == "phi3":
                install_manuals_package(Path(scratch))
            with weights_for(shape, folder):
                tables = benchmark(shape, folder, speed, options)
        for name, rows in tables.items():
            measure.report(f"llm_gpu_{shape}_{name}", rows)


if __name__ == "__main__":
    main()
