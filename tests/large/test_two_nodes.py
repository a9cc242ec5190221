"""The manual's cluster config on two Ray nodes, each in a network namespace with no way out. Needs root."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from large.ray_cluster import HEAD, MARKS, QUESTION, SMALL, TOKEN, WORKER, end, say, two_nodes, until
from on_ray import eventually
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import msr_framework as msr
import msr_server

yaml = pytest.importorskip("yaml")
pytest.importorskip("msr_ray")
pytestmark = MARKS
ROOT = Path(__file__).parents[2]
DASHBOARD, KEY = "http://127.0.0.1:8265", "change-me"
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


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
    # A short name, since Ray makes sockets in it.
    folder = tmp_path_factory.mktemp("r")
    with two_nodes(folder) as cluster:
        eventually(serve_status, 400)
        (file := folder / "serve.yaml").write_text(yaml.safe_dump(config))
        deploy = [Path(sys.executable).with_name("serve"), "deploy", file, f"--address={DASHBOARD}"]
        subprocess.run(deploy, check=True)
        eventually(lambda: sorted(replicas().values()) == [HEAD, WORKER], 400)
        for address in (HEAD, WORKER):
            eventually(lambda address=address: fetch(f"http://{address}:8000/health").status == 200, 400)
        yield cluster.worker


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
    with dial(address) as socket:
        socket.send(json.dumps({"type": "session.update", "session": {"max_output_tokens": 16}}))
        say(socket, msr.Audio.load(QUESTION))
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
