"""msr-agent with SmolLM2-1.7B: tasks that need two tools in a row, and how soon a plain reply starts."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import agent_tasks
from measure import report

import msr_framework as msr

MODEL = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct", "stages.llm.config.max_seq": 2048}
TOOLS = {"stages.agent.config.tools": [f"{agent_tasks.__file__}:{it.__name__}" for it in agent_tasks.TOOLS]}
QUESTIONS = [
    "What is the capital of France?",
    "Who wrote Hamlet?",
    "How many legs does a spider have?",
    "Name the largest planet.",
    "Why is the sky blue?",
    "Which gas do plants take in?",
    "Explain what a noun is.",
    "Is the moon a star?",
    "When did the Second World War end?",
    "Tell me a fact about cats.",
    "Can penguins fly?",
    "Give me another word for happy.",
]


def is_done(task, reply):
    """The second tool got the first one's result and succeeded, and the answer tells what it gave."""
    _, tool, argument, answer = task
    steps = reply.steps or []
    results = {it["tool_call_id"]: it["content"] for it in steps if it["role"] == "tool"}
    calls = [(call["function"], results[call["id"]]) for it in steps for call in it.get("tool_calls", ())]
    used = any(
        function["name"] == tool and argument in function["arguments"] and not result.startswith("Error")
        for function, result in calls[1:]
    )
    return used and bool(reply.text.strip()) and answer in reply.text


def rate(tasks, shared, overrides, show):
    with msr.Engine.load(
        "agent", shared, overrides=MODEL | TOOLS | {"stages.llm.max_batch": 10} | overrides
    ) as engine:
        # So that the tools' part of the prompt is read once.
        engine.generate(prompt="Hello.", sampling={"max_tokens": 1})
        with ThreadPoolExecutor(len(tasks)) as pool:
            replies = list(
                pool.map(lambda it: engine.generate(prompt=it[0], sampling={"max_tokens": 100}), tasks)
            )
    done = [is_done(task, reply) for task, reply in zip(tasks, replies, strict=True)]
    for task, reply, ok in zip(tasks, replies, done, strict=True) if show else ():
        steps = [it["content"] or [call["function"] for call in it["tool_calls"]] for it in reply.steps or ()]
        print("done  " if ok else "FAILED", task[0], *steps, repr(reply.text), sep="\n    ", flush=True)
    half = len(done) // 2
    parts = {"first half": sum(done[:half]), "second half": sum(done[half:])}
    report("agent_tasks", [{"tasks": len(done), "done": sum(done), **parts}])


def start(shared, overrides):
    """The two take turns at each question. Each has read what stands before a question, as in a talk."""
    with msr.Engine.load("speak", shared) as voice:
        sounds = [voice.generate(text=question).audio for question in QUESTIONS[6:]]
    works = {"typed": [{"prompt": it} for it in QUESTIONS[:6]], "spoken": [{"audio": it} for it in sounds]}
    with (
        msr.Engine.load("voice-chat", shared, overrides=MODEL | {"stages.llm.max_batch": 4}) as chat,
        msr.Engine.load("voice-agent", shared, overrides=MODEL | TOOLS | overrides) as agent,
    ):

        def first_word(engine, fields):
            reply = engine.generate(**fields, sampling={"max_tokens": 2}, outputs=["text", "audio"])
            return reply.response.timings.first_chunk.get("text")

        for engine in (chat, agent):
            first_word(engine, {"prompt": "Hello."})
            first_word(engine, {"audio": msr.Audio(sounds[0].samples[:8000], sounds[0].sample_rate)})
        rows = []
        for name, requests in works.items():
            pairs = [(first_word(chat, fields), first_word(agent, fields)) for fields in requests]
            # A reply that begins with a call has no words yet.
            pairs = [pair for pair in pairs if pair[1] is not None]
            theirs, ours = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(one / other for other, one in pairs)
            row = {"voice-chat ms": 1000 * theirs, "voice-agent ms": 1000 * ours, "median ratio": ratio}
            rows.append({"question": name, "with no call": f"{len(pairs)} of {len(requests)}", **row})
    report("agent_start", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=["rate", "practice", "start"], default=["rate", "start"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the agent")
    parser.add_argument("--show", action="store_true", help="print each task's calls and answer")
    given = parser.parse_args()
    resources, settings = msr.SharedResources(), msr.parse_overrides(given.set)
    for work in given.work:
        if work == "start":
            start(resources, settings)
        else:
            rate(
                agent_tasks.TASKS if work == "rate" else agent_tasks.PRACTICE, resources, settings, given.show
            )
