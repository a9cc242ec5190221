"""`chat` on the CPU beside llama.cpp Q8_0 and transformers bf16: decoding, prompt reading, load and memory.

Every contender tokenises, samples and detokenises, and no prompt's start has been seen before. A decoding
rate is the tokens after each reply's first, over the time that they add to replies of one token.
"""

import argparse
import itertools
from functools import partial

from measure import THREADS, Apart, cold_start, in_turns, report, seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}
QUESTION = "Tell me a long story."
PASSAGE = "The ferry left at dawn, and the town behind it slowly sank into the mist. " * 14
_openings = itertools.product("ABCDEFGHIJKLMNOPQRSTUVWXYZ", repeat=3)


def conversation(text):
    opening = " ".join(reversed(next(_openings)))
    return [{"role": "system", "content": opening}, {"role": "user", "content": text}]


class Msr:
    name, reply_tokens = "msr int8", 65

    def __init__(self, model, file=None):
        import msr_framework as msr

        overrides = {"stages.llm.artifact": file or f"hf:{model}", "lanes.main.device": "cpu"}
        self._msr, self._engine = msr, msr.Engine.load("chat", overrides=overrides)

    def answer(self, conversations, count):
        """Gives each conversation a reply of exactly `count` tokens, and returns the first's length."""
        sampling = {**SAMPLING, "min_tokens": count, "max_tokens": count}
        channels = [self._msr.StreamChannel() for _ in conversations]
        requests = [
            self._engine.submit(
                {"request:messages": messages, "request:sampling": sampling}, self._msr.Sinks(text=channel)
            )
            for messages, channel in zip(conversations, channels, strict=True)
        ]
        for channel in channels:
            "".join(channel)
        counts = [request.result().stage_diagnostics["llm"] for request in requests]
        assert all(entry["completion_tokens"] == count for entry in counts)
        self.backend = counts[0]["backend"]
        return counts[0]["prompt_tokens"]


class LlamaCpp:
    name, reply_tokens = "llama.cpp Q8_0", 65

    def __init__(self, model, kind="Q8_0"):
        import peer_llama
        from llama_cpp.llama_chat_format import Jinja2ChatFormatter

        self._llama = peer_llama.load(model, n_ctx=256, kind=kind)
        self._render = Jinja2ChatFormatter(self._llama.metadata["tokenizer.chat_template"], "", "")
        self._batched = peer_llama.Batched(self._llama, sequences=8, n_ctx=512)

    def answer(self, conversations, count):
        texts = [self._render(messages=messages).prompt for messages in conversations]
        prompts = [self._llama.tokenize(text.encode(), special=True) for text in texts]
        assert len(list(self._batched.stream(prompts, count, **SAMPLING))) == count
        return len(prompts[0])


class Transformers:
    # Fewer tokens keep the benchmark short, and a shorter context can only help it.
    name, reply_tokens = "transformers bf16", 9

    def __init__(self, model):
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    def answer(self, conversations, count):
        inputs = self._tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        output = self._model.generate(
            **inputs, do_sample=True, min_new_tokens=count, max_new_tokens=count, **SAMPLING
        )
        self._tokenizer.batch_decode(output[:, length:])
        return length


CONTENDERS = {"msr": Msr, "llama.cpp": LlamaCpp, "transformers": Transformers}


def warmed_up(kind, *args):
    contender = kind(*args)
    contender.answer([conversation(QUESTION)], 2)
    return contender


def decoding_rate(contender, requests):
    def run(count):
        return seconds(lambda: contender.answer([conversation(QUESTION) for _ in range(requests)], count))

    return requests * (contender.reply_tokens - 1) / (run(contender.reply_tokens) - run(1))


def reading_rate(contender):
    lengths = []
    elapsed = seconds(lambda: lengths.append(contender.answer([conversation(PASSAGE)], 1)))
    return lengths[0] / elapsed


WORK = {
    "one": ("1 request, tokens/s", partial(decoding_rate, requests=1)),
    "eight": ("8 requests, tokens/s", partial(decoding_rate, requests=8)),
    "prompt": ("reading a prompt, tokens/s", reading_rate),
}


def compare(label, figures):
    [(_, ours), *peers] = figures.items()
    ratios = {f"msr / {name.split()[0]}": ours / figure for name, figure in peers}
    return {"work": label, **figures, **ratios}


def rate_rows(contenders, works, rounds):
    return [
        compare(label, in_turns({name: partial(it.call, rate) for name, it in contenders.items()}, rounds, 0))
        for label, rate in map(WORK.get, works)
    ]


def cold_rows(kinds, model):
    use = "one.answer([llm_cpu.conversation(llm_cpu.QUESTION)], 8)"
    starts = {
        kind.name: cold_start(f"import llm_cpu; one = llm_cpu.{kind.__name__}({model!r})", use)
        for kind in kinds
    }
    labels = {"load_s": "import and load, s", "peak_mb": "peak memory, MB"}
    return [
        compare(label, {name: start[key] for name, start in starts.items()}) for key, label in labels.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    peers = ["llama.cpp", "transformers"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--work", nargs="+", choices=[*WORK, "load"], default=[*WORK, "load"])
    args = parser.parse_args()
    kinds = [CONTENDERS[name] for name in ("msr", *args.peers)]
    contenders = {kind.name: Apart(warmed_up, kind, args.model) for kind in kinds}
    rows = rate_rows(contenders, [work for work in args.work if work in WORK], args.rounds)
    report("llm_cpu", rows + (cold_rows(kinds, args.model) if "load" in args.work else []))


if __name__ == "__main__":
    main()
