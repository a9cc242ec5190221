"""`chat` beside llama.cpp on one GGUF file: decoding, prompt reading, perplexity, a second start and memory.

Rates are measured as in `llm_cpu.py`, with no torch in llama.cpp's process. A start is a fresh process, from
its first import to the first token, with the files in the system's cache. There llama.cpp's process imports
torch too, and it is given the better of its figures with and without mapping the file.

A `--model` of `seeded.MODELS` has that model's shape, with seeded weights. Of a large mixture only some
`--layers` are made, with all their experts, and with the same share of the vocabulary as of the layers.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import seeded
from llm_cpu import QUESTION, WORK, LlamaCpp, Msr, compare, rate_rows, warmed_up
from measure import THREADS, Apart, checkpoint_folder, cold_start, in_turns, report

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROSE = Path(__file__).with_name("prose.txt")
WINDOW = 1024
MSR_START = """
import msr_framework as msr
overrides = {{"stages.llm.artifact": {artifact!r}, "lanes.main.device": "cpu"}}
engine = msr.Engine.load("chat", overrides=overrides)
def ask(count):
    engine.generate(prompt={question!r}, sampling={{"max_tokens": count}}, outputs=["text"])
ask(1)
"""
PEER_START = """
import torch, llama_cpp
llama = llama_cpp.Llama(
    {file!r}, n_ctx=512, n_threads={threads}, n_threads_batch={threads}, flash_attn=True, use_mmap={mapped},
    verbose=False,
)
def ask(count):
    messages = [{{"role": "user", "content": {question!r}}}]
    llama.create_chat_completion(messages, max_tokens=count, temperature=0)
ask(1)
"""


def artifacts_of(model, kind, layers):
    """The forms in which MSR can start the model, by name."""
    import peer_llama

    found = {"GGUF": str(peer_llama.gguf_file(model, kind, layers))}
    if model not in seeded.MODELS:
        found |= {
            "safetensors": str(checkpoint_folder(model)),
            "safetensors, named as on the hub": f"hf:{model}",
        }
    return found


def msr_reader(file):
    """Two functions: from text to tokens, and from tokens to the logits after each."""
    from llm_quality import native_logits

    from msr_kernels import cpu
    from msr_llm._engine.native.backend import NativeBackend
    from msr_llm._engine.native.weights import PackedWeights, pack
    from msr_llm._loading.checkpoint import GgufCheckpoint
    from msr_llm._loading.vocabulary import read_vocabulary

    checkpoint, tokenizer = GgufCheckpoint(Path(file)), read_vocabulary(Path(file)).tokenizer
    llama, source = checkpoint.architecture(), checkpoint.source()
    weights = PackedWeights(llama, pack(llama, source, "int8"), cpu.instruction_sets()[0])

    def logits(tokens):
        return native_logits(
            NativeBackend(weights, WINDOW, NativeBackend.max_feed_tokens, THREADS), tokens
        ).numpy()

    return lambda text: tokenizer.encode(text).ids, logits


def peer_reader(file):
    import peer_llama

    llama = peer_llama.load(Path(file), n_ctx=WINDOW, logits_all=True)

    def logits(tokens):
        llama.reset()
        llama.eval(tokens)
        return llama.scores[: len(tokens)]

    return lambda text: llama.tokenize(text.encode(), add_bos=False), logits


def perplexity(reader, limit):
    tokenize, logits = reader
    tokens, loss = tokenize(PROSE.read_text("utf-8-sig"))[:limit], 0.0
    for first in range(0, len(tokens) - 1, WINDOW):
        window = tokens[first : first + WINDOW + 1]
        for line, following in zip(logits(window[:-1]), window[1:], strict=True):
            loss += math.log(np.exp(line - line.max()).sum()) + float(line.max() - line[following])
    return math.exp(loss / (len(tokens) - 1)), tokens


def perplexity_row(file, limit):
    ours, our_tokens = Apart(msr_reader, file).call(perplexity, limit)
    theirs, their_tokens = Apart(peer_reader, file).call(perplexity, limit)
    assert our_tokens == their_tokens
    return compare(f"perplexity of {len(our_tokens)} tokens", {"msr": ours, "llama.cpp": theirs})


def contenders(file):
    return {"msr": Apart(warmed_up, Msr, None, file), "llama.cpp": Apart(warmed_up, LlamaCpp, Path(file))}


def start_rows(artifacts, rounds):
    file = artifacts["GGUF"]
    programs = {name: MSR_START.format(artifact=it, question=QUESTION) for name, it in artifacts.items()}
    for mapped in (True, False):
        programs[mapped] = PEER_START.format(file=file, threads=THREADS, mapped=mapped, question=QUESTION)
    # The first turn fills the cache of converted weights, and is not counted.
    starts = in_turns({name: partial(cold_start, it, "ask(8)") for name, it in programs.items()}, rounds)

    def row(label, name, key):
        return compare(
            label, {"msr": starts[name][key], "llama.cpp": min(starts[True][key], starts[False][key])}
        )

    return [
        *(row(f"second start from {name}, s (llama.cpp with torch)", name, "load_s") for name in artifacts),
        row("peak resident memory, MB (llama.cpp with torch)", "GGUF", "peak_mb"),
        compare(
            "the same, with llama.cpp mapping the file as it does by default",
            {"msr": starts["GGUF"]["peak_mb"], "llama.cpp": starts[True]["peak_mb"]},
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help=f"a repository, or one of {', '.join(seeded.MODELS)}")
    parser.add_argument("--kind", help="Q4_K_M, unless the model is published in another")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, help="measure perplexity on only this many")
    works = [*WORK, "perplexity", "start"]
    parser.add_argument(
        "--work", nargs="*", choices=works, default=works, help="with none, only make the file"
    )
    args = parser.parse_args()
    shape = seeded.MODELS.get(args.model)
    if args.layers and not (shape and shape.layers):
        parser.error(f"{args.model} is only made whole")
    kind, layers = (shape.kind, args.layers or shape.layers) if shape else ("Q4_K_M", None)
    # Apart, because making the file imports torch and starts llama.cpp's threads.
    artifacts = Apart(artifacts_of, args.model, args.kind or kind, layers).call(dict)
    print(file := artifacts["GGUF"])
    rates = [work for work in args.work if work in WORK]
    rows = rate_rows(contenders(file), rates, args.rounds) if rates else []
    if "perplexity" in args.work and not shape:
        rows.append(perplexity_row(file, args.tokens))
    if "start" in args.work:
        rows += start_rows(artifacts, args.rounds)
    if rows:
        report("llm_gguf" if args.model == MODEL else f"llm_gguf_{Path(args.model).name}", rows)


if __name__ == "__main__":
    main()
