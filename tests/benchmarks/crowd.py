"""`msr serve` under a cap on memory, with 200 clients that upload long recordings, stall or stop reading.

    python tests/benchmarks/crowd.py [stand-in] [whisper] [--seconds N]

It prints the server's memory, and another client's short chat alone and among them. With `stand-in` the
recordings go to a transcriber that only waits, which shows the server's own cost. With `whisper` they go to
the topology that also answers the chat. All of it is on loopback, and needs Linux.
"""

import argparse
import asyncio
import collections
import contextlib
import io
import itertools
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil

MIB = 1 << 20
#: What docs/serving.md states for the defaults: the rooms, and one decoding of a recording beside them.
ROOMS = {"bodies": 512 * MIB, "media": 1024 * MIB, "answers": 512 * MIB, "uploads": 8192 * MIB}
BOUND = (2048 + 600) * MIB
MODELS = {
    "stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "stages.asr.artifact": "hf:openai/whisper-tiny",
}
CHAT, HEAR, SPEAK = "/v1/chat/completions", "/v1/audio/transcriptions", "/v1/audio/speech"
JSON, FORM = "application/json", "multipart/form-data; boundary=cut"

STAND_INS = '''
import asyncio
from collections.abc import AsyncIterator

import numpy as np

import msr_framework as msr


@msr.stage
async def listener(audio: msr.Audio) -> str:
    await asyncio.sleep(10 * (audio.duration > 60))
    return f"{audio.duration:.0f} seconds"


@msr.stage
async def speaker(text: str) -> AsyncIterator[msr.Audio]:
    """Six minutes of sound, at 100 times the speed of speech."""
    for _ in range(36):
        await asyncio.sleep(0.1)
        yield msr.Audio(np.zeros(240_000, np.float32), 24_000)
'''
TOPOLOGY = """schema_version = 1
terminals.{terminal} = "{name}:{port}"
lanes.main.device = "cpu"
stages.{name} = {{ runner = "steps.py:{name}", max_batch = {slots}, inputs.{field} = "request:{field}" }}
"""


def recordings(speech):
    """Two of 30 minutes: one that is slow to decode, and one that is quick and so fills the memory."""
    return repeated(speech, 1800, "ogg", "libopus"), repeated(np.zeros(32_000), 1799, "matroska", "flac")


def repeated(samples, seconds, container_name, codec):
    """A file of samples at 16 kHz, which are encoded only once."""
    with av.open(file := io.BytesIO(), "w", format=container_name) as container:
        stream = container.add_stream(codec, rate=16_000, layout="mono")
        stream.bit_rate = 8_000
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        packets = stream.encode(frame)
        step, tick = packets[0].duration, packets[0].time_base
        for at, model in zip(range(0, int(seconds / tick), step), itertools.cycle(packets)):
            packet = av.Packet(bytes(model))
            packet.stream, packet.time_base, packet.duration = stream, tick, step
            packet.pts = packet.dts = at
            container.mux(packet)
    return file.getvalue()


def upload(model, file):
    head = '--cut\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    text = head.format("model", "") + f"{model}\r\n" + head.format("file", '; filename="a"')
    return text.encode() + file + b"\r\n--cut--\r\n"


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def memory(self, kind):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{kind}:\s+(\d+)", status)[1])

    @contextlib.asynccontextmanager
    async def line(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    @contextlib.asynccontextmanager
    async def sent(self, path, body=b"", kind=JSON, length=None):
        """Sends a request, or the start of one of that `length`, and gives the reader of its answer."""
        async with self.line() as (reader, writer):
            head = (
                f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n"
            )
            writer.write(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode())
            for start in range(0, len(body), MIB // 4):
                writer.write(body[start : start + MIB // 4])
                # At 32 Mbit/s, since the clients share the server's cores.
                if start:
                    await asyncio.sleep(1 / 16)
                await writer.drain()
            yield reader

    async def ask(self, *request):
        async with self.sent(*request) as reader:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        return int(head.split()[1]), body

    async def chat(self):
        """Its seconds, its status and its answer."""
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": "voice-chat", "messages": messages, "temperature": 0}
        start = time.perf_counter()
        status, answer = await self.ask(
            CHAT, json.dumps(body | {"min_tokens": 24, "max_tokens": 24}).encode()
        )
        return time.perf_counter() - start, status, answer.decode()

    async def held(self):
        text = (await self.ask("/metrics"))[1].decode()
        return {kind: float(n) for kind, n in re.findall(r'msr_held_bytes\{kind="(\w+)"\} (\S+)', text)}


@contextlib.contextmanager
def serving():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "steps.py").write_text(STAND_INS)
        shapes = {"listener": ("audio", "text", "transcript", 4), "speaker": ("text", "audio", "audio", 4)}
        for stage, (field, port, terminal, slots) in shapes.items():
            text = TOPOLOGY.format(name=stage, field=field, port=port, terminal=terminal, slots=slots)
            (folder / f"{stage}.toml").write_text(text)
        command = [Path(sys.executable).with_name("msr"), "serve", "voice-chat", *folder.glob("*.toml")]
        command += ["--port=0", *(f"--set={key}={value}" for key, value in MODELS.items())]
        with (log := folder / "log").open("w") as file:
            process = psutil.Popen(command, stderr=file)
        try:
            deadline = time.monotonic() + 600
            while not (ready := re.search(r"Serving .*:(\d+)\n", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield Server(process, int(ready[1]), log)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()


def clients(server, model, files, statuses):
    """200 of them, which go on until they are cancelled."""
    wholes, start = (
        itertools.cycle([upload(model, file) for file in files]),
        upload(model, bytes(12 * MIB))[:-20],
    )
    words = json.dumps({"model": "speaker", "input": "A book.", "response_format": "pcm"}).encode()

    async def uploads():
        whole = next(wholes)
        while True:
            status, _ = await server.ask(HEAR, whole, FORM)
            statuses[status] += 1
            await asyncio.sleep(5 * (status != 200))

    async def stalls(*request):
        with contextlib.suppress(ConnectionError):
            async with server.sent(*request):
                await asyncio.Future()

    async def never_ends_its_headers():
        async with server.line() as (_, writer):
            writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode())
            await asyncio.Future()

    text = b'{"model": "voice-chat", "user": "' + b"a" * 12 * MIB
    kinds = (
        [uploads] * 4 + [lambda: stalls(SPEAK, words)] * 2 + [lambda: stalls(CHAT, text, JSON, 13 * MIB)] * 2
    )
    return [*kinds, lambda: stalls(HEAR, start, FORM, 600 * MIB), never_ends_its_headers] * 20


async def measure(server, model, files, seconds):
    """The chats alone and in the crowd, and what the crowd cost and got."""
    await server.ask(HEAR, upload(model, repeated(np.zeros(16_000), 5, "ogg", "libopus")), FORM)
    alone = [await server.chat() for _ in range(8)][1:]
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = server.memory("VmRSS")
    # Threads' stacks count against this cap, though they take no memory until they are used.
    _, most = server.process.rlimit(psutil.RLIMIT_DATA)
    server.process.rlimit(psutil.RLIMIT_DATA, (server.memory("VmData") + BOUND + 600 * MIB, most))
    statuses, held, crowded, tasks = collections.Counter(), collections.Counter(), [], []

    async def arrive():
        for client in clients(server, model, files, statuses):
            tasks.append(asyncio.create_task(client()))
            await asyncio.sleep(0.02)

    tasks.append(asyncio.create_task(arrive()))
    end = time.monotonic() + seconds
    try:
        async with asyncio.timeout(seconds + 120):
            while time.monotonic() < end:
                crowded.append(await server.chat())
                held |= collections.Counter(await server.held())
                await asyncio.sleep(1)
    finally:
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
    async with asyncio.timeout(120):
        while any((await server.held()).values()):
            await asyncio.sleep(0.2)
    return {
        "alone": alone,
        "crowded": crowded,
        "grown": server.memory("VmHWM") - before,
        "held": held,
        "statuses": statuses,
        "faults": [end for end in ends if isinstance(end, Exception)],
    }


def main():
    import clips
    from measure import report

    models = {"stand-in": "listener", "whisper": "voice-chat"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcribers", nargs="*", metavar="stand-in|whisper", default=list(models))
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    files, rows = recordings(clips.speak(clips.QUESTION)), []
    for name in options.transcribers:
        with serving() as server:
            found = asyncio.run(measure(server, models[name], files, options.seconds))
        alone, crowded = ([seconds for seconds, _, _ in found[key]] for key in ("alone", "crowded"))
        rows.append(
            {
                "transcriber": name,
                "chat alone, s": statistics.median(alone),
                "in the crowd, s": statistics.median(crowded),
                "slowest, s": max(crowded),
                "chats' statuses": str(dict(collections.Counter(chat[1] for chat in found["crowded"]))),
                "memory grew, MiB": found["grown"] / MIB,
                "bound, MiB": BOUND // MIB,
                "most held, MiB": ", ".join(f"{kind} {n / MIB:.0f}" for kind, n in found["held"].items()),
                "uploads' statuses": str(dict(found["statuses"])),
            }
        )
    report("crowd", rows)


if __name__ == "__main__":
    main()
