import base64
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import odd_requests
import pytest
from odd_requests import form, wav

import msr_framework as msr
from msr_server import _errors, _limits
from msr_server._requests import parsing

CHAT, RESPONSES, HEAR = "/v1/chat/completions", "/v1/responses", "/v1/audio/transcriptions"
HELLO = {"role": "user", "content": "hello"}


def refusal(answer):
    assert answer.status == 400
    return json.loads(answer.body)["error"]


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "most", "make", "cause"),
    [
        ("messages", 10_000, lambda n: [HELLO] * n, "'messages' has 10,001 items, and the limit is 10,000"),
        ("stop", 256, lambda n: ["x"] * n, "'stop' has 257 items, and the limit is 256"),
        ("tools", 1000, lambda n: [{"type": "function", "function": {"name": "f"}}] * n, "limit is 1,000"),
        ("messages", 4_000_000, lambda n: [HELLO | {"content": "x" * n}], "limit is 4,000,000"),
        ("metadata", 250_000 - 6, lambda n: [0] * n, "limit of 250,000 values"),
        ("metadata", 63, nested, "limit of 64 levels"),
        ("seed", 100, lambda n: int("9" * n), "limit of 100 digits"),
    ],
)
def test_a_request_is_served_up_to_each_limit_and_refused_past_it(server, key, most, make, cause):
    def ask(count):
        return server.fetch(CHAT, {"model": "omni", "messages": [HELLO], key: make(count)})

    assert ask(most).status == 200
    assert cause in refusal(ask(most + 1))["message"]


def test_responses_has_the_same_limits(server):
    assert (
        "limit is 10,000"
        in refusal(server.fetch(RESPONSES, {"model": "omni", "input": [HELLO] * 10_001}))["message"]
    )
    error = refusal(server.fetch(RESPONSES, {"model": "omni", "input": "x" * 4_000_001}))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


def test_only_what_lies_outside_strings_is_counted_wherever_the_text_is_cut(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(parsing, "_PIECE_BYTES", rng.randint(1, 9))
        texts = ["".join(rng.choices('\\\\"",[{]é', k=rng.randrange(12))) for _ in range(rng.randint(1, 6))]
        assert parsing.parse(json.dumps(texts), len(texts)) == texts
        with pytest.raises(msr.Refused, match="values"):
            parsing.parse(json.dumps(texts), len(texts) - 1)


@pytest.mark.parametrize("slow", ["msr_server._requests.body.parse", "msr_framework.Audio.load"])
def test_the_server_answers_others_while_it_reads_a_request(server, media, monkeypatch, slow):
    begun, go_on = threading.Event(), threading.Event()

    def wait(*_, **__):
        begun.set()
        go_on.wait(60)
        raise _errors.ApiError("let go")

    monkeypatch.setattr(slow, wait)
    with ThreadPoolExecutor() as pool:
        body = {"model": "omni", "messages": [HELLO | {"content": [media.audio_part(1)]}]}
        asked = pool.submit(server.fetch, CHAT, body)
        assert begun.wait(60) and server.fetch("/health").status == 200 and not asked.done()
        go_on.set()
        assert refusal(asked.result())["message"] == "let go"


def test_pictures_are_measured_before_any_is_decoded(agent_server, media, monkeypatch):
    monkeypatch.setattr(_limits, "PIXELS", 250)
    monkeypatch.delattr(msr, "load_image")
    body = {"model": "agent", "messages": [HELLO | {"content": [media.image_part(10, 10)] * 3}]}
    assert refusal(agent_server.fetch(CHAT, body))["param"] == "messages[0].content[2].image_url"


def test_base64_in_lines_is_read_across_pieces(server, media, monkeypatch):
    monkeypatch.setattr("msr_server._requests.media._PIECE_CHARACTERS", 101)
    part = {"type": "input_audio", "input_audio": {"data": base64.encodebytes(media.wav(2)).decode()}}
    assert server.chat([part]).choices[0].message.content == "2.0 seconds of sound"


def test_an_upload_may_be_larger_than_a_json_body(server, media, monkeypatch):
    monkeypatch.setattr(_limits, "BODY_BYTES", 1000)
    assert server.fetch(HEAR, *form({"model": "hear"}, media.wav(100))).status == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (wav(np.zeros(800), 1), "its sample rate is 1 Hz, and must be from 1,000 to 1,000,000 Hz"),
        (wav(np.zeros(800), 2**31 - 1), "its sample rate is 2,147,483,647 Hz, and must be from 1,000 to"),
        (wav([*np.zeros(4000), np.nan]), "its sample at 0.50 s is NaN (not a number)"),
    ],
    ids=["slow", "fast", "nan"],
)
def test_an_impossible_wav_gets_its_cause_from_the_server_and_the_command(
    server, toys, tmp_path, file, cause
):
    assert cause in refusal(server.fetch(HEAR, *form({"model": "hear"}, file)))["message"]
    (path := tmp_path / "odd.wav").write_bytes(file)
    command = [Path(sys.executable).with_name("msr"), "run", toys / "hear.toml", "--audio", path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr


def test_health_names_a_stuck_stage_until_its_call_returns(start, eventually, monkeypatch):
    go_on = threading.Event()
    strict, patient = start("plain", "say", stuck_after=0.2), start("plain", stuck_after=0)
    with ThreadPoolExecutor() as pool:
        asked = []
        for server in (patient, strict):
            stage = server.engines["plain"].stage("echo")
            monkeypatch.setattr(stage, "step", lambda _: go_on.wait(60) and msr.Step.DONE)
            asked.append(pool.submit(server.chat, "hello", "plain"))
            eventually(lambda server=server: server.engines["plain"].status().busy_for)
        eventually(lambda: strict.fetch("/health").status == 503)
        [(model, cause)] = json.loads(strict.fetch("/health").body)["errors"].items()
        assert model == "plain" and "the stage 'echo' has been in one call for" in cause
        assert patient.fetch("/health").status == 200
        go_on.set()
        assert all(one.result().choices for one in asked)
    assert strict.fetch("/health").status == 200


@pytest.mark.slow
def test_no_input_gives_a_500(start):
    server = start("omni", "say", "timed", "kinds", "vectors")
    names = {"chat": "omni", "vision": "omni", "speak": "say", "hear": "timed"}
    failures, statuses = odd_requests.try_all(
        server.port, 2500, **names, embed="vectors", rerank="vectors", run=["kinds", "timed", "say"]
    )
    assert failures == []
    audio = (HEAR, "/v1/audio/translations", "/v1/audio/speech")
    for route in (CHAT, RESPONSES, *audio, "/v1/embeddings", "/v1/rerank", "/v1/run/kinds", "/v1/run/timed"):
        assert statuses[route][200] > 10 and statuses[route][400] > 10, route
