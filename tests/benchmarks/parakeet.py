"""`parakeet.transcriber` beside transformers, each in a process of its own.

On a CPU, with the real weights and the peer in fp32: time, word errors, word times, and an hour's memory.
With --gpu, on seeded weights of the real shape: seconds of sound in a second, for 1 and for 64 recordings.
"""

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import clips
import numpy as np
import peer_parakeet
import peer_whisper
import torch
from measure import Apart, in_turns, peak_memory_mb, report
from peer_parakeet import MODEL, Transformers
from transcribe import Msr, read_folder, trial

RUNNER = {"stages.asr.runner": "parakeet.transcriber"}
MANY = 64


def joined(cases, seconds):
    """The cases, round and round, as one that lasts at least so long."""
    chosen, length, following = [], 0, itertools.cycle(cases)
    while length < seconds * clips.RATE:
        chosen.append(case := next(following))
        length += len(case[1])
    return " ".join(text for text, _ in chosen), np.concatenate([samples for _, samples in chosen])


def long_trial(contender, cases, seconds):
    """The recording is made in the contender's process, and counts towards its memory."""
    return trial(contender, [[joined(cases, seconds)]], None) | {"peak memory, MB": peak_memory_mb()}


def rows_of(label, figures):
    units = next(iter(figures.values()))
    return [
        {"work": f"{label}, {unit}", **{name: its[unit] for name, its in figures.items()}} for unit in units
    ]


def footprint(contender):
    return {"MB": peak_memory_mb()}


def on_cpu(cases, args):
    ours, rows = Apart(Msr, MODEL, RUNNER), []
    both = {"msr": ours} | (
        {"transformers": Apart(Transformers, MODEL)} if {"single", "words"} & {*args.work} else {}
    )
    for contender in both.values():
        contender.call(trial, [[min(cases, key=lambda case: len(case[1]))]], None)
    if "single" in args.work:
        runs = {
            name: partial(one.call, trial, [[case] for case in cases], None) for name, one in both.items()
        }
        rows += rows_of("one at a time", in_turns(runs, args.rounds, warmups=0))
        rows[0]["msr / transformers"] = rows[0]["msr"] / rows[0]["transformers"]
        rows += rows_of("peak memory", {name: one.call(footprint) for name, one in both.items()})
    if "together" in args.work:
        runs = {"msr": partial(ours.call, trial, [cases], None)}
        rows += rows_of("all at once", in_turns(runs, args.rounds, warmups=0))
    if "words" in args.work:
        gaps, count = [], 0
        for _, samples in cases:
            words = [word for one in ours.call(Msr.segments, [samples], "word")[0] for word in one["words"]]
            gaps += peer_whisper.time_gaps(words, both["transformers"].call(Transformers.words, samples))
            count += len(words)
        rows.append({"work": "words that transformers writes too, %", "msr": 100 * len(gaps) / 2 / count})
        rows.append(
            {"work": "their starts and ends within 0.1 s, %", "msr": 100 * np.mean(np.array(gaps) <= 0.1)}
        )
    if "hour" in args.work:
        cases = [*cases, ("", np.zeros(args.pause * clips.RATE, np.float32))]
        for label, seconds in (("a minute", 60), ("an hour", 3600)):
            rows += rows_of(label, {"msr": Apart(Msr, MODEL, RUNNER).call(long_trial, cases, seconds)})
    return rows


def rate(contender, groups):
    start = time.perf_counter()
    texts = [text for group in groups for text in contender.transcribe(group, None)]
    elapsed = time.perf_counter() - start
    assert all(texts)
    return sum(len(samples) for group in groups for samples in group) / clips.RATE / elapsed


def save_real_shape(folder):
    return peer_parakeet.save_seeded(
        folder, peer_parakeet.REAL_SHAPE, peer_parakeet.at_a_speakers_pace, "cuda"
    )


def on_gpu(cases, args):
    recordings = [samples for _, samples in cases]
    many = list(itertools.islice(itertools.cycle(recordings), MANY))
    work = {"one at a time": [[samples] for samples in recordings], f"{MANY} at once": [many]}
    with tempfile.TemporaryDirectory() as name:
        folder = save_real_shape(Path(name))
        settings = RUNNER | {
            "stages.asr.artifact": name,
            "lanes.main.device": "cuda",
            "stages.asr.max_batch": MANY,
        }
        contenders = {
            "msr": (Msr, MODEL, settings),
            "transformers bf16": (Transformers, folder, "cuda", torch.bfloat16),
            "transformers fp16": (Transformers, folder, "cuda", torch.float16),
        }
        if args.compile:
            contenders["transformers bf16, compiled"] = Transformers, folder, "cuda", torch.bfloat16, True

        def warmed(made):
            contender = Apart(*made)
            for groups in work.values():
                contender.call(rate, groups)
            return contender

        # Together, since each spends most of a minute compiling.
        with ThreadPoolExecutor(len(contenders)) as pool:
            loaded = dict(zip(contenders, pool.map(warmed, contenders.values()), strict=True))
        rows = []
        for label, groups in work.items():
            runs = {name: partial(one.call, rate, groups) for name, one in loaded.items()}
            rows.append({"work": label, **in_turns(runs, args.rounds)})
        return [*rows, {"work": "an hour", "msr": loaded["msr"].call(rate, [[joined(cases, 3600)[1]]])}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="as for transcribe.py; else Piper speaks")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--compile", action="store_true", help="on a GPU, also compile the peer's encoder")
    work = ["single", "together", "words", "hour"]
    parser.add_argument("--work", nargs="+", choices=work, default=work, help="on a CPU")
    parser.add_argument(
        "--pause", type=int, default=0, help="seconds of silence in the hour, after each round"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cases = read_folder(args.folder, "en") if args.folder else clips.short_clips()
    print(f"{len(cases)} recordings, {sum(len(samples) for _, samples in cases) / clips.RATE:.0f} s")
    report(*(("parakeet_gpu", on_gpu(cases, args)) if args.gpu else ("parakeet", on_cpu(cases, args))))


if __name__ == "__main__":
    main()
