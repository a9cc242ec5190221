"""A language model's runs beside plain requests: eight prompts by `each`, and a reply through a caller."""

import sys
import time
from collections.abc import AsyncIterator

import attrs
from measure import in_turns, report

import msr_framework as msr

MODEL = sys.argv[1] if len(sys.argv) > 1 else "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("rivers", "bread", "the moon", "chess", "wool", "trains", "bees", "glass")
PROMPTS = [f"Write a long essay about {topic}." for topic in TOPICS]
SAMPLING = {"max_tokens": 48, "temperature": 0}


@msr.stage
async def relay(prompt: str, sampling: dict, *, llm: msr.Callee) -> AsyncIterator[str]:
    async for piece in llm(prompt=prompt, sampling=sampling).stream("text"):
        yield piece


@attrs.frozen
class Config:
    llm: msr.Callee


class Relay(msr.IStage):
    def prepare(self, seat):
        seat.state = self.ctx.config.llm(**{name: source.value for name, source in seat.inputs.items()})

    def step(self, seat):
        done = seat.state.done()
        for piece in seat.state.read("text"):
            seat.emit("text", piece)
        return msr.Step.DONE if done else seat.wait()


RELAY = msr.Runner("stepped", build=Relay, inputs=relay.inputs, ports=relay.ports, config=Config)


def timed(engine, terminal, payloads):
    start = time.perf_counter()
    requests = [
        engine.submit(payload | {"request:sampling": SAMPLING}, msr.Sinks(**{terminal: msr.StreamChannel()}))
        for payload in payloads
    ]
    responses = [request.result() for request in requests]
    tokens = sum(response.usage_of(terminal).completion_tokens for response in responses)
    return tokens / (time.perf_counter() - start), responses[0].timings.first_chunk[terminal] * 1000


if __name__ == "__main__":
    sampling = {"sampling": "request:sampling"}
    calling = {"inputs": {"prompt": "request:prompt", **sampling}, "config": {"llm": "llm"}}
    stages = {
        "mapped": {"uses": "llm", "inputs": {"prompt": {"each": "request:prompts"}, **sampling}},
        "stepped": {"runner": "stepped", **calling},
        "function": {"runner": "relay", **calling},
        "apart": {"runner": "relay", "lane": "own", **calling},
    }
    overrides = {"stages.llm.artifact": MODEL, "lanes.main": {}, "lanes.own": {"device": "cpu", "threads": 1}}
    for name, stage in stages.items():
        overrides |= {f"stages.{name}": stage, f"terminals.{name}": f"{name}:text"}
    runners = msr.StageRegistry.discover()
    runners.add(relay)
    runners.add(RELAY)
    alone = [{"request:prompt": prompt} for prompt in PROMPTS]
    with msr.Engine.load("chat", runners=runners, overrides=overrides) as engine:
        cases = {
            "tokens/s, eight requests": lambda: timed(engine, "text", alone)[0],
            "tokens/s, eight items": lambda: timed(engine, "mapped", [{"request:prompts": PROMPTS}])[0],
            "ms to the first text": lambda: timed(engine, "text", alone[:1])[1],
            "  through an IStage": lambda: timed(engine, "stepped", alone[:1])[1],
            "  through a function": lambda: timed(engine, "function", alone[:1])[1],
            "  through a function on its own lane": lambda: timed(engine, "apart", alone[:1])[1],
        }
        figures = in_turns(cases, rounds=5, warmups=1)
    report("llm_runs", [{"case": name, "value": value} for name, value in figures.items()])
