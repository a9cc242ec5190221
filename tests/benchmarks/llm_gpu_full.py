"""A full GPU, and quantised weights, on the 8B shape of `llm_gpu.py`.

A decoding rate is the tokens after each reply's first, over the time that they add to replies of one token.
The whole rate includes reading the prompts. The mixed stream arrives at random, and one event loop reads it.
"""

import argparse
import asyncio
import gc
import itertools
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import llm_gpu
import measure
import torch
from llm_gpu import LONG_PROMPT, PROMPT, REPLY

import msr_framework as msr

SHAPE = "llama3-8b"
REQUESTS = {"bf16": (1, 32, 64, 128, 256), "int8": (1, 32), "int4": (1, 32)}
#: The tokens of a prompt and of its reply. One request in five is long.
MIX = [(64, 64)] * 4 + [(LONG_PROMPT, 512)]


def answer(engine, requests, reply):
    running = [llm_gpu.submit(engine, reply=reply) for _ in range(requests)]
    assert llm_gpu.written([request.result() for request in running]) == requests * reply


def rates(engine, requests):
    first, whole = (measure.seconds(partial(answer, engine, requests, reply)) for reply in (1, REPLY))
    return {"decoding": requests * (REPLY - 1) / (whole - first), "whole": requests * REPLY / whole}


def rate_row(engine, precision, requests, speed, rounds):
    row = measure.in_turns({"": partial(rates, engine, requests)}, rounds, warmups=0)[""]
    if precision == "bf16":
        limit = requests * speed / llm_gpu.step_bytes(SHAPE, requests, PROMPT)
        row |= {"limit": limit, "decoding / limit": row["decoding"] / limit}
    return {"weights": precision, "requests": requests, **row}


async def arrive(engine, due, prompt, reply):
    """The wait for the first text, and the gaps between later ones."""
    await asyncio.sleep(due - time.perf_counter())
    request = llm_gpu.submit(engine, prompt, reply, channel := msr.StreamChannel())
    times = [time.perf_counter() async for _ in channel]
    assert llm_gpu.written([await request]) == reply
    return times[0] - due, [later - earlier for earlier, later in itertools.pairwise(times)]


async def mixed_rows(engine, per_second, count=200):
    chance = random.Random(0)
    kinds, start = chance.choices(MIX, k=count), time.perf_counter()
    dues = itertools.accumulate(chance.expovariate(per_second) for _ in kinds)
    served = await asyncio.gather(
        *(arrive(engine, start + due, *kind) for due, kind in zip(dues, kinds, strict=True))
    )
    rows = []
    for kind in sorted(set(MIX)):
        own = [it for it, other in zip(served, kinds, strict=True) if other == kind]
        row = {"requests/s": per_second, "prompt": kind[0], "reply": kind[1]}
        for label, times in (
            ("first", [it[0] for it in own]),
            ("between", [gap for it in own for gap in it[1]]),
        ):
            cuts = statistics.quantiles(times, n=100, method="inclusive")
            row |= {f"{label}, ms": 1000 * cuts[49], f"{label} p99": 1000 * cuts[98]}
        rows.append(row)
    return rows


def rows_for(folder, precision, speed, rounds):
    gc.collect()
    torch.cuda.empty_cache()
    overrides = {
        "artifact": str(folder),
        "max_batch": max(REQUESTS[precision]),
        "config.precision": precision,
    }
    start = time.perf_counter()
    with msr.Engine.load(
        "chat", overrides={f"stages.llm.{key}": it for key, it in overrides.items()}
    ) as engine:
        loaded = {"load, s": time.perf_counter() - start, "GiB": torch.cuda.memory_allocated() / 2**30}
        rows = [rate_row(engine, precision, count, speed, rounds) for count in REQUESTS[precision]]
        if precision == "bf16":
            measure.report("llm_gpu_mixed", asyncio.run(mixed_rows(engine, 30)))
    return [rows[0] | loaded, *rows[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, help="where to keep the weights (16 GB) between runs")
    parser.add_argument("--precisions", nargs="+", choices=REQUESTS, default=list(REQUESTS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    speed = llm_gpu.bandwidth()
    print(f"{torch.cuda.get_device_name()}, {speed / 1e12:.2f} TB/s")
    with tempfile.TemporaryDirectory() as scratch:
        llm_gpu.write_checkpoint(SHAPE, folder := (options.checkpoints or Path(scratch)).resolve() / SHAPE)
        for precision in options.precisions:
            measure.report(f"llm_gpu_{precision}", rows_for(folder, precision, speed, options.rounds))


if __name__ == "__main__":
    main()
