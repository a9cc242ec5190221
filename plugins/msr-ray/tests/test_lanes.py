"""A lane in two actors, on the Ray that `msr serve` starts for it. The last test ends that server."""

import contextlib
import importlib.util
import json
import os
import signal
from pathlib import Path

import openai
import psutil
import pytest
from odd_requests import send
from on_ray import alive, ask, assert_confined, begin, eventually, rest, serving, two_replicas, words
from served import MB, serve

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["ray", "msr_ray"])), reason="needs Ray and msr-ray"
    ),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")
    with pytest.MonkeyPatch.context() as patch:
        # This must not get round the safe defaults.
        patch.setenv("RAY_ADDRESS", "local")
        with serve(folder, Path(__file__).with_name("lane") / "whoami.toml", may_grow=8000 * MB) as served:
            url = f"http://127.0.0.1:{served.port}/v1"
            served.log = folder / "serve.log"
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as served.client:
                yield served


def health(served):
    return json.loads(send(served.port, "GET", "/health")[-1])["status"]


def test_both_actors_serve_and_their_ray_stays_on_loopback(served):
    assert all(psutil.Process(pid).name().startswith("ray::") for pid in two_replicas(served))
    assert_confined(served.process)


def test_a_disconnect_frees_the_slot_in_the_actor(served):
    # Twice as many as there are slots.
    for _ in range(32):
        with ask(served, 1_000_000, stream=True) as stream:
            next(words(stream))
    assert rest(words(ask(served, 3, stream=True))) == 3


def test_when_an_actor_crashes_only_its_requests_fail_and_another_takes_its_place(served):
    victim, survivor = two_replicas(served)
    streams = [begin(served, 100) for _ in range(8)]
    assert {pid for _, pid in streams} == {victim, survivor}
    os.kill(victim, signal.SIGSEGV)
    for stream, pid in streams:
        if pid == survivor:
            assert rest(stream) == 99
        else:
            with pytest.raises(openai.APIError, match=r"stage 'who' .* its Ray actor died"):
                rest(stream)
    assert survivor in serving(served)
    assert two_replicas(served) & {victim, survivor} == {survivor}
    assert health(served) == "ok"
    # The log is the standard error.
    for words_of_ray in ("Segmentation fault", "A worker died"):
        eventually(lambda said=words_of_ray: said in served.log.read_text(), 30)


def test_the_actors_and_their_ray_end_with_a_server_that_is_killed(served):
    family = served.process.children(recursive=True)
    # These try for a minute to report the end, and then exit.
    agents = {it for it in family if it.name() in ("ray::DashboardAgent", "ray::RuntimeEnvAgent")}
    served.process.kill()
    eventually(lambda: set(filter(alive, family)) <= agents, 45)
    for agent in agents:
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()
