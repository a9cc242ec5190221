"""`msr serve chat` under 64 clients on loopback: throughput beside Engine's, and what disconnects leave.

python tests/benchmarks/server_load.py [throughput] [churn] [--rounds N]
"""

import argparse
import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from measure import in_turns, report
from prometheus_client.parser import text_string_to_metric_families

import msr_framework as msr

MODEL = {"stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
CLIENTS = 64
TOKENS = 32
PATIENCE_SECONDS = 180


def prompt(n):
    return f"Tell me about the number {n}."


def exactly(tokens):
    return {"min_tokens": tokens, "max_tokens": tokens}


@contextlib.contextmanager
def serving(topology, overrides):
    """Gives a function that waits for the server's port."""
    command = [Path(sys.executable).with_name("msr"), "serve", topology, "--port", "0"]
    command += [f"--set={key}={value}" for key, value in overrides.items()]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:

        def port():
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (ready := re.search(r"Serving .*:(\d+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not start:\n{text}")
                time.sleep(0.1)
            return int(ready[1])

        try:
            yield port
        finally:
            process.terminate()


async def client(port, n, tokens, leave=False):
    """One streamed request's raw answer. It is parsed later, since clients and server share the cores."""
    messages = [{"role": "user", "content": prompt(n)}]
    body = json.dumps({"model": "chat", "messages": messages, "stream": True, **exactly(tokens)}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    with contextlib.closing(writer):
        return await (reader.readuntil(b'"delta":{"content"') if leave else reader.read())


def all_at_once(clients):
    async def gather():
        return await asyncio.wait_for(asyncio.gather(*clients), PATIENCE_SECONDS)

    return asyncio.run(gather())


def text_of(answer):
    """None for an answer that did not end as it should."""
    if b"data: [DONE]" not in answer:
        return None
    events = [json.loads(line[6:]) for line in answer.splitlines() if line.startswith(b"data: {")]
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


def through_engine(engine, clients, tokens):
    """Engine at its best: nobody reads a token until all have been written."""
    channels = [msr.StreamChannel() for _ in range(clients)]
    payloads = [{"request:prompt": prompt(n), "request:sampling": exactly(tokens)} for n in range(clients)]
    requests = [engine.submit(p, msr.Sinks(text=c)) for p, c in zip(payloads, channels, strict=True)]
    for request in requests:
        request.result(PATIENCE_SECONDS)
    return ["".join(channel) for channel in channels]


def throughput(engine, port, clients, tokens, rounds):
    texts = {}

    def own():
        start = time.perf_counter()
        texts["own"] = through_engine(engine, clients, tokens)
        return clients * tokens / (time.perf_counter() - start)

    def over_http():
        start = time.perf_counter()
        answers = all_at_once([client(port, n, tokens) for n in range(clients)])
        elapsed = time.perf_counter() - start
        if list(map(text_of, answers)) != texts["own"]:
            sys.exit("a reply over HTTP differs from Engine's")
        return clients * tokens / elapsed

    rates = in_turns({"Engine tokens/s": own, "HTTP tokens/s": over_http}, rounds)
    ratio = rates["HTTP tokens/s"] / rates["Engine tokens/s"]
    return {"clients": clients, "tokens each": tokens, **rates, "HTTP / Engine": ratio}


def metric(port, name, **labels):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_SECONDS) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return int(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))


def churn(engine, port, rounds):
    """Every third client asks for a long reply, and leaves at its first token."""
    wanted = through_engine(engine, CLIENTS, TOKENS)
    leaving = set(range(0, CLIENTS, 3))
    for turn in range(1, rounds + 1):
        before = metric(port, "msr_requests_total", outcome="cancelled")
        answers = all_at_once(
            [client(port, n, 1000, True) if n in leaving else client(port, n, TOKENS) for n in range(CLIENTS)]
        )
        time.sleep(0.5)
        yield {
            "round": turn,
            "left": len(leaving),
            "cancelled": metric(port, "msr_requests_total", outcome="cancelled") - before,
            "stayed": CLIENTS - len(leaving),
            "lost or wrong": sum(text_of(answers[n]) != wanted[n] for n in set(range(CLIENTS)) - leaving),
            "slots held": metric(port, "msr_slots_held"),
            "live": metric(port, "msr_requests_live"),
            "resident MB": metric(port, "process_resident_memory_bytes") / 2**20,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["throughput", "churn"], help="throughput, churn")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    with serving("chat", MODEL) as wait_for_port, msr.Engine.load("chat", overrides=MODEL) as engine:
        port = wait_for_port()
        if "throughput" in options.parts:
            loads = [(1, 2 * TOKENS), (CLIENTS, TOKENS)]
            report("server_throughput", [throughput(engine, port, *load, options.rounds) for load in loads])
        if "churn" in options.parts:
            report("server_churn", rows := list(churn(engine, port, options.rounds)))
            if any(row["lost or wrong"] or row["slots held"] or row["live"] for row in rows):
                sys.exit("a request was lost, or a slot was not given back")


if __name__ == "__main__":
    main()
