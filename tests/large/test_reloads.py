"""SIGHUP with real models, whose caches and threads are not Python's."""

import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from odd_requests import form_of, send
from served import MB, serve

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.timeout(3000)]
SMALL = [
    "--set=stages.asr.artifact=hf:openai/whisper-tiny",
    "--set=stages.llm.artifact=hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "--set=stages.llm.config.max_tokens=8",
]
QUESTION = Path(__file__).parents[2] / "docs/examples/question.ogg"
REQUESTS = [
    ("/v1/run/voice-chat", *form_of([("audio", QUESTION.read_bytes())])),
    ("/v1/run/voice-chat", json.dumps({"prompt": "Name a colour.", "outputs": ["text"], "stream": True})),
    ("/v1/embeddings", json.dumps({"model": "embed", "input": ["A dog barks."] * 20})),
]


def test_twenty_reloads_under_load_lose_no_request_and_leave_memory_level(tmp_path):
    stop, sizes = threading.Event(), []
    # Each load reserves addresses for a cache, of which it touches little.
    with (
        serve(tmp_path, "voice-chat", "embed", *SMALL, may_grow=6000 * MB) as served,
        ThreadPoolExecutor() as pool,
    ):

        def client(request):
            count = 0
            while not stop.is_set():
                status, answer = send(served.port, "POST", *request)
                assert status == 200 and b'"server_error"' not in answer, answer
                count += 1
            return count

        clients = [pool.submit(client, request) for request in REQUESTS]
        try:
            for count in range(1, 21):
                served.process.send_signal(signal.SIGHUP)
                while (log := (tmp_path / "serve.log").read_text()).count(
                    "reloaded voice-chat, embed"
                ) < count:
                    assert "the reload failed" not in log and served.process.poll() is None, log[-2000:]
                    time.sleep(0.1)
                time.sleep(1)
                sizes.append(served.memory("VmRSS"))
        finally:
            stop.set()
        answered = [one.result() for one in clients]
    print(answered, [size // MB for size in sizes])
    # The least of several, since the old engines may still be at work when one is read.
    assert min(answered) > 5 and min(sizes[-5:]) < min(sizes[3:8]) + 100 * MB
