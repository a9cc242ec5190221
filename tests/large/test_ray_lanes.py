"""Lanes on two Ray nodes, each in a network namespace with no way out. Needs root."""

import base64
import contextlib
import json
from pathlib import Path

import openai
import psutil
import pytest
from large.ray_cluster import HEAD, MARKS, QUESTION, SMALL, WORKER, end, say, two_nodes, until
from odd_requests import send
from on_ray import begin, eventually, rest, serving, two_replicas
from served import MB, serve
from websockets.sync.client import connect

import msr_framework as msr

pytest.importorskip("msr_ray")
pytestmark = MARKS
WHOAMI = Path(__file__).parents[2] / "plugins/msr-ray/tests/lane/whoami.toml"
MODELS = [f"--set={key}={value}" for key, value in SMALL.items()]


@pytest.fixture(scope="module")
def interruption():
    """This also downloads the models, which the nodes cannot."""
    msr.Engine.load("voice-chat", overrides=SMALL).close()
    with msr.Engine.load("speak") as voice:
        return voice.generate(text="Wait. What is the capital of Italy?").audio


@pytest.fixture(scope="module")
def cluster(interruption, tmp_path_factory):
    # A short name, since Ray makes sockets in it.
    with two_nodes(tmp_path_factory.mktemp("r")) as cluster:
        yield cluster


@pytest.fixture
def launch(cluster, tmp_path, monkeypatch):
    """Starts `msr serve` on the head."""
    monkeypatch.setenv("RAY_ADDRESS", f"{HEAD}:6379")
    with contextlib.ExitStack() as stack:

        def launch(*arguments):
            served = stack.enter_context(serve(tmp_path, *arguments, may_grow=8000 * MB))
            direct = openai.DefaultHttpxClient(trust_env=False)
            url = f"http://127.0.0.1:{served.port}/v1"
            served.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)
            stack.callback(served.client.close)
            return served

        yield launch
    # Its actors end with it.
    eventually(lambda: not actors(cluster.head) and not actors(cluster.worker), 60)


def actors(node):
    found = {}
    for member in node.children(recursive=True) if node.poll() is None else []:
        with contextlib.suppress(psutil.NoSuchProcess):
            if member.name().startswith("ray::Lane"):
                found[member.pid] = member
    return found


def health(served):
    status, *_, body = send(served.port, "GET", "/health")
    return status, json.loads(body)["status"]


def said(events):
    last = {event["type"]: event for event in events}
    sound = [event["delta"] for event in events if event["type"] == "response.output_audio.delta"]
    assert sum(len(base64.b64decode(piece)) for piece in sound) > 48_000
    return last["response.output_audio_transcript.done"]["transcript"]


def test_voice_chat_holds_a_live_talk_with_each_lane_on_a_node_of_its_own(cluster, launch, interruption):
    places = ["--set=lanes.think.ray.resources.head=1", "--set=lanes.speak.ray.resources.worker=1"]
    served = launch("voice-chat", *MODELS, *places)
    [think], [speak] = actors(cluster.head).values(), actors(cluster.worker).values()
    for process in (served.process, think, speak):
        assert any("piper" in part.path for part in process.memory_maps()) == (process is speak)

    with connect(f"ws://127.0.0.1:{served.port}/v1/realtime", proxy=None, max_queue=None) as line:
        line.send(json.dumps({"type": "session.update", "session": {"max_output_tokens": 24}}))
        say(line, msr.Audio.load(QUESTION))
        assert "Paris" in said(until(line, "response.done"))

        story = {"instructions": "Tell a very long story about a dragon.", "max_output_tokens": 1000}
        line.send(json.dumps({"type": "response.create", "response": story}))
        until(line, "response.output_audio.delta")
        say(line, interruption)
        assert until(line, "response.done")[-1]["response"]["status"] == "cancelled"
        assert "Rome" in said(until(line, "response.done"))


def test_when_a_node_ends_only_its_replicas_requests_fail(cluster, launch):
    served = launch(WHOAMI)
    [survivor], [victim] = actors(cluster.head), actors(cluster.worker)
    streams = [begin(served, 250) for _ in range(12)]
    assert {pid for _, pid in streams} == {victim, survivor}
    end(cluster.worker)
    for stream, pid in streams:
        if pid == survivor:
            assert rest(stream) == 249
        else:
            with pytest.raises(openai.APIError, match=r"stage 'who' .* its Ray actor died"):
                rest(stream)
    assert survivor in serving(served)
    # Ray puts the new replica on the node that is left.
    assert two_replicas(served) == set(actors(cluster.head))
    assert health(served) == (200, "ok")


def test_a_lane_whose_only_node_has_ended_is_down_until_one_joins(cluster, launch):
    if cluster.worker.poll() is not None:
        cluster.start_worker()
    served = launch(WHOAMI, "--set=lanes.main.ray={ resources.worker = 1, start_timeout = 30 }")
    assert serving(served) == set(actors(cluster.worker))
    end(cluster.worker)
    eventually(lambda: health(served)[0] == 503)
    with pytest.raises(
        openai.APIError, match=r"Ray started no actor with 1 worker|its Ray actor died"
    ) as failed:
        serving(served)
    assert WORKER not in str(failed.value)
    cluster.start_worker()
    eventually(lambda: health(served) == (200, "ok"), 300)
    assert serving(served) == set(actors(cluster.worker))
