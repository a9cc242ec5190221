"""Two Ray nodes, each in a network namespace with no way out, and a live talk with what they serve."""

import base64
import contextlib
import ctypes
import json
import os
import secrets
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
from on_ray import eventually

MARKS = [
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs Linux's root"),
    pytest.mark.timeout(1200),
]
QUESTION = Path(__file__).parents[2] / "docs/examples/question.ogg"
HEAD, WORKER = "10.99.0.1", "10.99.0.2"
TOKEN = secrets.token_hex(32)
SMALL = {
    "stages.asr.artifact": "hf:openai/whisper-tiny",
    "stages.llm.artifact": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
}
#: Two nodes start some 25 processes, here on the same few cores.
PATIENCE = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_enable_worker_prestart": "0",
}
NEW_NETWORK = 0x40000000
ENVIRONMENT = PATIENCE | {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": TOKEN,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextlib.contextmanager
def own_network():
    """This thread, and all that it starts, is then in a new namespace: the head's."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(NEW_NETWORK) == 0
        try:
            yield
        finally:
            assert libc.setns(before.fileno(), NEW_NETWORK) == 0


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextlib.contextmanager
def two_nodes(folder):
    """Meanwhile this thread is on the head's network. Each node has a resource named `head` or `worker`."""
    with pytest.MonkeyPatch.context() as patch, own_network(), contextlib.ExitStack() as stack:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)

        def start(*command, **options):
            stack.callback(end, process := psutil.Popen(command, **options))
            return process

        def start_node(*command):
            with (log := folder / "node.log").open("w") as file:
                node = start(*command, stdout=file)
            eventually(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), 400)
            assert node.poll() is None, log.read_text()
            log.unlink()
            return node

        holder = start("unshare", "--net", "sleep", "infinity")
        eventually(lambda: holder.name() == "sleep")
        there = ["nsenter", f"--target={holder.pid}", "--net"]
        subprocess.run(f"ip link add wire type veth peer name wire netns {holder.pid}".split(), check=True)
        for place, address in (([], HEAD), (there, WORKER)):
            for step in ("link set lo up", f"address add {address}/24 dev wire", "link set wire up"):
                subprocess.run([*place, "ip", *step.split()], check=True)
        ray = [sys.executable, Path(__file__).with_name("ray_start.py")]
        # Ray takes these on trust. They are what one replica of the manual's config asks for.
        size = ["--num-cpus=4", "--num-gpus=1", f"--object-store-memory={256 << 20}"]
        head = start_node(*ray, HEAD, "head", "--head", f"--temp-dir={folder}", *size)

        def start_worker():
            cluster.worker = start_node(*there, *ray, WORKER, "worker", f"--address={HEAD}:6379", *size)

        cluster = types.SimpleNamespace(head=head, start_worker=start_worker)
        start_worker()
        yield cluster


def say(line, audio):
    """On a Realtime socket, with the silence that ends the turn."""
    samples = audio.mono(24_000).samples.numpy()
    sound = (samples.clip(-1, 1) * 32767).astype("<i2").tobytes() + bytes(2 * 48_000)
    for start in range(0, len(sound), 4800):
        piece = base64.b64encode(sound[start : start + 4800]).decode()
        line.send(json.dumps({"type": "input_audio_buffer.append", "audio": piece}))


def until(line, kind):
    events = [json.loads(line.recv(120))]
    while events[-1]["type"] != kind:
        assert events[-1]["type"] != "error", events[-1]
        events.append(json.loads(line.recv(120)))
    return events
