"""What a JSON schema costs `chat` on the CPU: the same replies' lengths, free and constrained, in turns."""

import argparse
from functools import partial

from measure import in_turns, report, seconds

import msr_framework as msr

TOKENS = 65
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
}
# No reply can finish this list, so each runs to its limit under the constraint.
SCHEMA = {"type": "array", "items": PERSON, "minItems": TOKENS}


def answer(engine, requests, constrained, tokens):
    running = []
    for index in range(requests):
        sampling = {"temperature": 0.7, "min_tokens": tokens, "max_tokens": tokens}
        sampling |= {"json_schema": SCHEMA} if index < constrained else {}
        payload = {"request:prompt": "List some people, in JSON.", "request:sampling": sampling}
        running.append(engine.submit(payload, msr.Sinks(text=msr.StreamChannel())))
    assert all(it.result().stage_diagnostics["llm"]["completion_tokens"] == tokens for it in running)


def rate(engine, requests, constrained):
    run = partial(answer, engine, requests, constrained)
    return requests * (TOKENS - 1) / (seconds(partial(run, TOKENS)) - seconds(partial(run, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    overrides = {"stages.llm.artifact": f"hf:{args.model}", "lanes.main.device": "cpu"}
    with msr.Engine.load("chat", overrides=overrides) as engine:
        answer(engine, 1, 0, 1)
        first = seconds(partial(answer, engine, 1, 1, 1))
        work = [(1, 0), (1, 1), (8, 0), (8, 1), (8, 8)]
        rates = in_turns({counts: partial(rate, engine, *counts) for counts in work}, args.rounds)
    rows = [
        {"requests": n, "constrained": held, "tokens_s": value, "of_free": value / rates[n, 0]}
        for (n, held), value in rates.items()
    ]
    report("llm_schema", rows)
    report("llm_schema_first", [{"first constrained request, s": first}])


if __name__ == "__main__":
    main()
