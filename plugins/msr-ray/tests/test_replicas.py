"""Ray is slow to start, so these share one, with two replicas, until the test of SIGTERM stops it."""

import contextlib
import importlib.util
import os
import re
import signal
import sys
import types
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest
from on_ray import alive, ask, assert_confined, begin, eventually, rest, serving, two_replicas, words
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["ray", "msr_ray"])), reason="needs Ray and msr-ray"
    ),
]
HERE = Path(__file__).parent
PAGE = "http://localhost:5173"


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Starts `msr serve` with the toy installed, and gives the process and its log."""
    folder = tmp_path_factory.mktemp("ray")
    (record := folder / "msr_ray_toy-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: msr-ray-toy\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        "[msr]\ntoy = msr_ray_toy\n[msr.serve]\ntoy = msr_ray_toy:Greeter\n"
    )
    command = [Path(sys.executable).with_name("msr"), "serve", HERE / "whoami.toml", "--port", "0"]
    paths = filter(None, [str(folder), str(HERE), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    processes = []

    def start(*options):
        log = folder / f"{len(processes)}.log"
        with log.open("w") as file:
            processes.append(psutil.Popen([*command, *options], stdout=file, stderr=file, env=environment))
        return processes[-1], log

    yield start
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


@pytest.fixture(scope="module")
def served(launch):
    options = f"--replicas 2 --api-key secret --greeting hi --alias me=whoami --allow-origin {PAGE}"
    process, log = launch(*options.split())
    eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 300)
    ready = re.search(r"Serving whoami at (\S+)", log.read_text())
    assert ready, log.read_text()
    with openai.OpenAI(base_url=f"{ready[1]}/v1", api_key="secret", max_retries=0, timeout=60) as client:
        yield types.SimpleNamespace(process=process, url=ready[1], client=client, log=log)


def test_both_replicas_serve_and_check_the_key(served):
    assert two_replicas(served) < {child.pid for child in served.process.children(recursive=True)}
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="other").models.list()


def test_replicas_have_the_aliases_the_origins_and_what_plugins_add(served):
    def greeting(key, origin):
        url, protocols = f"ws{served.url[4:]}/v1/greet", ["realtime", f"openai-insecure-api-key.{key}"]
        with connect(url, subprotocols=protocols, origin=origin, proxy=None) as socket:
            return socket.recv(30).split()

    word, pid = greeting("secret", PAGE)
    assert word == "hi" and int(pid) in two_replicas(served)
    with pytest.raises(InvalidStatus, match="401"):
        greeting("other", PAGE)
    with pytest.raises(InvalidStatus, match="403"):
        greeting("secret", "http://localhost:1")
    assert served.client.models.retrieve("me").id == "whoami"


def test_ray_stays_on_loopback_and_runs_no_process_for_usage_statistics(served):
    assert_confined(served.process)


def test_a_disconnect_cancels_the_request_in_its_replica(served):
    with ask(served, 100_000, stream=True) as stream:
        next(words(stream))

    scrape = urllib.request.Request(f"{served.url}/metrics", headers={"Authorization": "Bearer secret"})

    def cancelled_and_free():
        with urllib.request.urlopen(scrape) as answer:
            text = answer.read().decode()
        cancelled = re.search(r'msr_requests_total\{.*outcome="cancelled",replica="\w+"\} 1\.0', text)
        return cancelled and re.search(r"msr_slots_held\{.*\} 0\.0", text)

    assert eventually(cancelled_and_free, 30)


def test_when_a_replica_is_ended_only_its_requests_fail_and_it_comes_back(served):
    victim, survivor = two_replicas(served)
    streams = [begin(served, 200) for _ in range(8)]
    assert {pid for _, pid in streams} == {victim, survivor}
    os.kill(victim, signal.SIGKILL)
    assert serving(served) == {survivor}
    for stream, pid in streams:
        if pid == survivor:
            assert rest(stream) == 199
        else:
            with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
                rest(stream)
    assert two_replicas(served) & {victim, survivor} == {survivor}


def test_a_replica_whose_lane_has_died_is_replaced(served):
    before = two_replicas(served)
    with pytest.raises(openai.InternalServerError, match="lane 'main' died"):
        ask(served, "fault")
    eventually(lambda: not all(map(psutil.pid_exists, before)))
    assert len(two_replicas(served) & before) == 1


def test_a_native_crash_in_a_replica_leaves_a_traceback_in_the_log(served):
    with pytest.raises(openai.APIError):
        ask(served, "crash")
    eventually(lambda: re.search(r'msr_ray_toy\.py", line \d+ in step', served.log.read_text()), 30)


def test_sigterm_drains_and_leaves_no_process_behind(served):
    two_replicas(served)
    family = served.process.children(recursive=True)
    stream, _ = begin(served, 250)
    key = {"Authorization": "Bearer secret"}
    with connect(f"ws{served.url[4:]}/v1/linger", additional_headers=key, proxy=None) as socket:
        served.process.terminate()
        assert socket.recv(60) == "goodbye"
    assert rest(stream) == 249
    assert served.process.wait(90) == 0
    eventually(lambda: not any(map(alive, family)), 30)


def test_a_replica_that_cannot_load_gets_a_message_and_status_2(launch):
    process, log = launch("--replicas", "1", "--set", "lanes.main.device=cuda:99")
    assert process.wait(300) == 2
    assert "msr serve: the replicas did not start: lane 'main' asks for device 'cuda:99'" in log.read_text()
    assert "Traceback" not in log.read_text()
