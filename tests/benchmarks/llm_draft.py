"""`chat` on the CPU with a draft and without, each in its own process, on ordinary questions.

A rate is the tokens after each reply's first over the time that they take. The draft's reading of the prompt
falls within that time.
"""

import argparse
from functools import partial

from measure import Apart, report

QUESTIONS = [
    "Why is the sky blue?",
    "How do I make a good cup of tea?",
    "What is the difference between a virus and a bacterium?",
    "Write a short email that asks a colleague to move our meeting to Friday.",
    "Write a Python function that tells whether a number is prime.",
    "What should I see on a weekend in Rome?",
    "Explain compound interest to a teenager.",
    "Tell me a short story about a lighthouse.",
]


def load(model, draft):
    import msr_framework as msr

    overrides = {"stages.llm.artifact": model, "lanes.main.device": "cpu"}
    engine = msr.Engine.load(
        "chat", overrides=overrides | ({"stages.llm.config.draft": draft} if draft else {})
    )
    engine.generate(prompt="Hello", sampling={"max_tokens": 4})
    return engine


def answer(question, sampling, engine):
    reply = engine.generate(prompt=question, sampling=sampling, outputs=["text"])
    timings, tokens = reply.response.timings, reply.response.stage_diagnostics["llm"]["completion_tokens"]
    return reply.text, tokens - 1, timings.total - timings.first_chunk["text"]


def rate(answers):
    return sum(tokens for _, tokens, _ in answers) / sum(seconds for _, _, seconds in answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    args = parser.parse_args()
    engines, rows = [Apart(load, args.model, draft) for draft in (None, args.draft)], []
    for temperature in args.temperatures:
        sampling = {"max_tokens": args.tokens, "temperature": temperature, "seed": 1}
        pairs = [[engine.call(partial(answer, it, sampling)) for engine in engines] for it in QUESTIONS]
        plain, drafted = zip(*pairs, strict=True)
        gains = [rate([second]) / rate([first]) for first, second in pairs]
        rows.append(
            {
                "temperature": temperature,
                "without, tokens/s": rate(plain),
                "with, tokens/s": rate(drafted),
                "gain": rate(drafted) / rate(plain),
                "least": min(gains),
                "most": max(gains),
                "same text": sum(first[0] == second[0] for first, second in pairs),
            }
        )
    report("llm_draft", rows)


if __name__ == "__main__":
    main()
