"""SIGHUP. tests/large reloads real models twenty times."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from websockets.sync.client import connect

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")]
MIB = 1 << 20

TOPOLOGY = """
schema_version = 1
terminals.{terminal} = "say:text"

[stages.say]
runner = "steps.py:Say"
artifact = "model"
max_batch = 8
inputs.prompt = "request:prompt"
"""
# The module, the stage and the weights each hold 20 MiB, which must go when they do.
STEPS = """
import logging, time
from collections.abc import Iterator
import msr_framework as msr
import helper

BALLAST = b"x" * (20 << 20)

@msr.stage
class Say:
    def __init__(self, ctx: msr.StageContext) -> None:
        file = ctx.fetch("*") / "weights"
        self.weights, self.ballast = ctx.shared.get(file, lambda: self.read(file)), b"x" * (20 << 20)

    def read(self, file):
        logging.info("reading the weights")
        return file.read_text(), b"x" * (20 << 20)

    def __call__(self, prompt: str) -> Iterator[str]:
        yield "{version} "
        while prompt == "hold" and not helper.GO.exists():
            time.sleep(0.01)
        time.sleep(0.005)
        yield f"{{helper.WORD}} {{self.weights[0]}}"
"""
HELPER = "import pathlib\nGO, WORD = pathlib.Path(__file__).with_name('go'), '{}'\n"
TALKER = """
import logging
import msr_framework as msr

@msr.stage
class Say:
    def __call__(self, messages: msr.Messages) -> str:
        return "{0}"

    def close(self):
        logging.info("closing {0}")
"""


@pytest.fixture
def served(command, tmp_path, eventually, monkeypatch):
    # Otherwise glibc keeps a freed block of that size for each of its arenas, which would hide a leak's size.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MIB))
    (folder := tmp_path / "mine" / "model").mkdir(parents=True)

    def write(files):
        for name, text in files.items():
            (folder.parent / name).write_text(text)

    def reload(files):
        write(files)
        before = served.metric("msr_reloads_total")
        served.process.send_signal(signal.SIGHUP)
        eventually(lambda: served.metric("msr_reloads_total") > before)

    def ask():
        answer = served.fetch("/v1/run/mine", {"prompt": "hello"})
        assert answer.status == 200, answer.body
        return json.loads(answer.body)["outputs"]

    write({"topology.toml": TOPOLOGY.format(terminal="text"), "steps.py": STEPS.format(version=0)})
    write({"helper.py": HELPER.format("a"), "model/weights": "w0"})
    with command(folder.parent) as served:
        served.write, served.reload, served.ask = write, reload, ask
        yield served


def test_a_reload_sees_each_edit_and_one_that_fails_changes_nothing(served):
    with served.connect() as held:
        held.request("POST", "/v1/run/mine", json.dumps({"prompt": "hold", "stream": True}))
        stream = held.getresponse()
        served.reload({"steps.py": STEPS.format(version=1)})
        assert served.ask() == {"text": "1 a w0"}
        served.reload({"helper.py": HELPER.format("b")})
        assert served.ask() == {"text": "1 b w0"} and served.log().count("reading the weights") == 1
        served.reload({"model/weights": "w1"})
        assert served.ask() == {"text": "1 b w1"}
        for broken, cause in [
            ({"helper.py": HELPER.format("c"), "steps.py": "def ("}, "SyntaxError"),
            (
                {
                    "steps.py": STEPS.format(version="2").replace("file.read_text()", "1 / 0"),
                    "model/weights": "w2",
                },
                "Zero",
            ),
            ({"topology.toml": "schema_version = "}, "topology.toml"),
        ]:
            served.reload(broken)
            assert cause in served.log().rpartition("the reload failed, and the old models go on: ")[2]
            assert served.ask() == {"text": "1 b w1"} and served.fetch("/health").status == 200
        served.reload(
            {"topology.toml": TOPOLOGY.format(terminal="words"), "steps.py": STEPS.format(version=3)}
        )
        assert served.ask() == {"words": "3 c w2"}
        assert served.client.models.retrieve("mine").msr["routes"] == ["/v1/run"]
        assert (
            served.metric("msr_requests_live") == 1
            and served.metric("msr_reloads_total", outcome="failed") == 3
        )
        served.write({"go": ""})
        *chunks, last = [json.loads(line[5:]) for line in stream if line.strip()]
    assert "".join(it["chunk"] for it in chunks) == "0 a w0" and last["ok"]


def test_reloads_under_load_lose_no_request_and_leave_memory_level(served, eventually):
    process, stop = psutil.Process(served.process.pid), threading.Event()

    def client():
        versions = []
        while not stop.is_set():
            versions.append(int(served.ask()["text"].split()[0]))
        return versions

    in_use = []
    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client) for _ in range(6)]
        try:
            eventually(lambda: served.metric("msr_requests_total") > 50)
            memory, threads = process.memory_info().rss, process.num_threads()
            for version in range(1, 9):
                files = {"steps.py": STEPS.format(version=version)}
                served.reload(files | ({"model/weights": f"w{version}"} if version % 4 == 0 else {}))
                assert served.ask()["text"].startswith(f"{version} ")
                in_use.append(served.metric("msr_stage_in_use_seconds_total"))
        finally:
            stop.set()
        seen = [one.result() for one in clients]
    assert all(versions == sorted(versions) and len(set(versions)) > 2 for versions in seen)
    assert served.metric("msr_requests_total", outcome="completed") == sum(map(len, seen)) + 8
    assert served.log().count("reading the weights") == 3 and in_use == sorted(in_use)
    eventually(lambda: process.memory_info().rss < memory + 15 * MIB and process.num_threads() < threads + 10)


def test_an_open_talk_keeps_its_model_which_is_closed_when_it_ends(command, tmp_path, eventually):
    pytest.importorskip("msr_live")
    steps, topology = tmp_path / "steps.py", tmp_path / "talk.toml"
    steps.write_text(TALKER.format("old"))
    lines = ["schema_version = 1", "terminals.text = 'say:text'", "stages.say.runner = 'steps.py:Say'"]
    topology.write_text("\n".join([*lines, "stages.say.inputs.messages = 'request:messages'"]))

    def reply(socket):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        socket.send(json.dumps({"type": "conversation.item.create", "item": item}))
        socket.send(json.dumps({"type": "response.create"}))
        while (event := json.loads(socket.recv(30)))["type"] != "response.output_text.done":
            assert event["type"] != "error", event
        return event["text"]

    with command(topology) as served:
        address = f"ws://127.0.0.1:{served.port}/v1/realtime?model=talk"
        with connect(address, proxy=None) as first:
            steps.write_text(TALKER.format("new"))
            served.process.send_signal(signal.SIGHUP)
            eventually(lambda: served.metric("msr_reloads_total"))
            with connect(address, proxy=None) as second:
                assert (reply(first), reply(second)) == ("old", "new") and "closing" not in served.log()
        eventually(lambda: "closing old" in served.log())
        assert served.log().count("route=/v1/realtime status=101 model=talk outcome=completed") == 2
