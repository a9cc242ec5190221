"""The manual's cluster config on two Ray nodes, each in a network namespace with no way out. Needs root."""

import base64
import contextlib
import ctypes
import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import msr_framework as msr
import msr_server

yaml = pytest.importorskip("yaml")
pytest.importorskip("msr_ray")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs Linux's root"),
    pytest.mark.timeout(1200),
]
ROOT = Path(__file__).parents[2]
HEAD, WORKER = "10.99.0.1", "10.99.0.2"
DASHBOARD, KEY = "http://127.0.0.1:8265", "change-me"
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
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def eventually(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)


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


def serve_status():
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with fetch(urllib.request.Request(f"{DASHBOARD}/api/serve/applications/", headers=headers)) as answer:
        return json.load(answer)


def replicas():
    """The address of each running replica, by its id."""
    deployments = serve_status()["applications"]["msr"]["deployments"]
    found = deployments.get("msr", {}).get("replicas", [])
    return {one["replica_id"]: one["node_ip"] for one in found if one["state"] == "RUNNING"}


def manuals_config():
    """With small models, and a replica for each node."""
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)[1])
    [application] = config["applications"]
    application["args"]["overrides"] |= SMALL
    application["deployments"][0]["num_replicas"] = 2
    # The nodes cannot download.
    for engine in msr_server.load_engines(application["args"]["topologies"], SMALL).values():
        engine.close()
    return config


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Starts the cluster, and gives the worker node's process."""
    config = manuals_config()
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment["RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING"] = "0"
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
    environment |= PATIENCE
    # A short name, since Ray makes sockets in it.
    folder = tmp_path_factory.mktemp("r")
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_network())

        def start(*command):
            stack.callback(end, process := psutil.Popen(command, env=environment))
            return process

        holder = start("unshare", "--net", "sleep", "infinity")
        eventually(lambda: holder.name() == "sleep")
        there = ["nsenter", f"--target={holder.pid}", "--net"]
        subprocess.run(f"ip link add wire type veth peer name wire netns {holder.pid}".split(), check=True)
        for place, address in (([], HEAD), (there, WORKER)):
            for step in ("link set lo up", f"address add {address}/24 dev wire", "link set wire up"):
                subprocess.run([*place, "ip", *step.split()], check=True)
        ray = [sys.executable, Path(__file__).with_name("ray_start.py")]
        # Ray takes these on trust. They are what one replica asks for.
        size = ["--num-cpus=4", "--num-gpus=1", f"--object-store-memory={256 << 20}"]
        head = start(*ray, HEAD, "--head", f"--temp-dir={folder}", *size)
        eventually(lambda: head.poll() is not None or serve_status())
        assert head.poll() is None
        node = start(*there, *ray, WORKER, f"--address={HEAD}:6379", *size)
        (file := folder / "serve.yaml").write_text(yaml.safe_dump(config))
        deploy = [Path(sys.executable).with_name("serve"), "deploy", file, f"--address={DASHBOARD}"]
        subprocess.run(deploy, env=environment, check=True)
        eventually(lambda: sorted(replicas().values()) == [HEAD, WORKER])
        for address in (HEAD, WORKER):
            eventually(lambda address=address: fetch(f"http://{address}:8000/health").status == 200)
        yield node


def client(address=HEAD):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://{address}:8000/v1", api_key=KEY, max_retries=0, http_client=direct)


def chat(api, tokens, **options):
    return api.chat.completions.create(
        model="voice-chat",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        max_tokens=tokens,
        **options,
    )


def dial(address=HEAD):
    headers = {"Authorization": f"Bearer {KEY}"}
    return connect(f"ws://{address}:8000/v1/realtime", additional_headers=headers, proxy=None, max_queue=None)


def until(socket, kind):
    events = [json.loads(socket.recv(120))]
    while events[-1]["type"] != kind:
        assert events[-1]["type"] != "error", events[-1]
        events.append(json.loads(socket.recv(120)))
    return events


def scrape(metric):
    """The node and the value of the one replica that answers: Ray picks the less busy."""
    asked = urllib.request.Request(f"http://{HEAD}:8000/metrics", headers={"Authorization": f"Bearer {KEY}"})
    text = fetch(asked).read().decode()
    replica, value = re.search(rf'{metric},replica="(\w+)"}} (\S+)', text).groups()
    return replicas()[replica], float(value)


def by_node(metric):
    """Only for replicas that are idle."""
    values = {}
    eventually(lambda: values.update([scrape(metric)]) or len(values) == 2, 30)
    return values


def test_both_nodes_serve_requests_that_come_to_one(worker):
    with client() as api, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: chat(api, 12).choices[0].message.content, range(16)))
        assert all("Paris" in reply for reply in replies)
        assert api.audio.speech.create(model="tts-1", input="Hello.", voice="alloy").content
    done = by_node('msr_requests_total{model="voice-chat",outcome="completed"')
    assert done[HEAD] and done[WORKER] and sum(done.values()) == 16


@pytest.mark.parametrize("address", [HEAD, WORKER])
def test_a_spoken_question_on_a_realtime_socket_gets_a_spoken_answer(worker, address):
    samples = msr.Audio.load(ROOT / "docs/examples/question.ogg").mono(24_000).samples.numpy()
    sound = (samples.clip(-1, 1) * 32767).astype("<i2").tobytes() + bytes(2 * 48_000)
    with dial(address) as socket:
        socket.send(json.dumps({"type": "session.update", "session": {"max_output_tokens": 16}}))
        for start in range(0, len(sound), 4800):
            piece = base64.b64encode(sound[start : start + 4800]).decode()
            socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": piece}))
        events = {event["type"]: event for event in until(socket, "response.done")}
    assert "?" in events["conversation.item.input_audio_transcription.completed"]["transcript"]
    assert events["response.output_audio.delta"]["delta"]


def test_when_the_worker_node_is_ended_only_what_was_in_flight_there_fails(worker):
    def ends_well(stream):
        try:
            return [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        except Exception as error:
            assert re.search("incomplete chunked read|Connection error", str(error))
            return False

    def still_answers(socket):
        try:
            socket.send(json.dumps({"type": "input_audio_buffer.clear"}))
            return bool(until(socket, "input_audio_buffer.cleared"))
        except ConnectionClosed:
            return False

    with client() as api, contextlib.ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        sockets = [stack.enter_context(dial()) for _ in range(12)]
        assert all(map(still_answers, sockets))
        endless = {"stream": True, "extra_body": {"min_tokens": 400, "stop_loops": False}}
        streams = list(pool.map(lambda _: chat(api, 400, **endless), range(12)))
        node, live = scrape('msr_requests_live{model="voice-chat"')
        assert 0 < live < 12
        end(worker)
        # At once, before Ray has noticed.
        replies = list(pool.map(lambda _: chat(api, 12).choices[0].message.content, range(16)))
        assert all("Paris" in reply for reply in replies)
        assert sum(map(ends_well, streams)) == (live if node == HEAD else 12 - live)
        assert 0 < sum(map(still_answers, sockets)) < 12
        with dial() as socket:
            assert still_answers(socket)
