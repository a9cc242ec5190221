"""`msr serve` with real models, under a cap on memory: oversized inputs, an hour of speech, odd requests."""

import base64
import io
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import odd_requests
import pytest
from benchmarks import clips
from odd_requests import form, send, wav
from PIL import Image
from served import MB, serve
from websockets.sync.client import connect

import msr_framework as msr

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.timeout(3000)]
CHAT, HEAR = "/v1/chat/completions", "/v1/audio/transcriptions"
WHISPER = "--set=stages.asr.artifact=hf:openai/whisper-tiny"
LLM = "--set=stages.llm.artifact=hf:HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("serve"), "voice-chat", "vision-chat", "speak", WHISPER) as served:
        yield served


def chat(content='"Hello."', more="", model="voice-chat", count=1):
    messages = ",".join([f'{{"role":"user","content":{content}}}'] * count)
    return CHAT, f'{{"model":"{model}","messages":[{messages}]{more}}}'.encode()


def pictures(count, side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return chat(json.dumps([{"type": "image_url", "image_url": url}] * count), model="vision-chat")


def silence(hours, container_name, codec, **options):
    """One encoded packet, over and over."""
    with av.open(file := io.BytesIO(), "w", format=container_name, container_options=options) as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        model = stream.encode(frame)[2]
        for at in range(0, int(hours * 3600 * 48_000), model.duration):
            packet = av.Packet(bytes(model))
            packet.stream, packet.time_base, packet.duration = stream, model.time_base, model.duration
            packet.pts = packet.dts = at
            container.mux(packet)
    return upload(file.getvalue())


def upload(file):
    return HEAR, *form({"model": "whisper-1"}, file)


OVERSIZED = {
    "a million messages": lambda: chat('"a"', count=MB),
    "too many messages": lambda: chat('"a"', count=80_000),
    "a million parts": lambda: chat(json.dumps([{"type": "text", "text": "a"}] * MB)),
    "wrong parts": lambda: chat(json.dumps([0] * 240_000)),
    "empty lists": lambda: chat(more=f',"metadata":[{"[]," * 33 * MB}0]'),
    "unknown keys": lambda: chat(more="".join(f',"k{n}":0' for n in range(240_000))),
    "wrong metadata": lambda: ("/v1/responses", json.dumps({"metadata": dict.fromkeys(range(240_000), 0)})),
    "fewer escapes": lambda: chat('"' + '\\"' * 9 * MB + '"'),
    "nesting": lambda: (CHAT, b"[" * 99 * MB),
    "long numbers": lambda: chat(more=f',"metadata":[{("9" * 4000 + ",") * 24_000}0]'),
    "a long text": lambda: chat(f'"{"a, " * 33 * MB}"'),
    "a text too long for the model": lambda: chat(f'"{"a, " * MB}"'),
    "escapes": lambda: chat('"' + '\\"' * 49 * MB + '"'),
    "a long name": lambda: chat(model="a" * 99 * MB),
    "a long body": lambda: chat(f'"{"a" * 110 * MB}"'),
    "a million items": lambda: (
        "/v1/responses",
        b'{"input":[%b{}]}' % (b'{"role":"user","content":"a"},' * MB),
    ),
    "a long speech": lambda: ("/v1/audio/speech", b'{"model":"speak","input":"%b"}' % (b"a " * 49 * MB)),
    "spaced base64": lambda: chat(
        json.dumps([{"type": "input_audio", "input_audio": {"data": "A " * 49 * MB}}])
    ),
    "many pictures": lambda: pictures(65, 8),
    "large pictures": lambda: pictures(64, 8900),
    "a huge picture": lambda: pictures(1, 20_000),
    "ten hours": lambda: silence(10, "matroska", "flac"),
    "just over two hours": lambda: silence(2.01, "matroska", "flac"),
    "three hours with no length": lambda: silence(3, "webm", "libopus", live="1"),
    "1 Hz": lambda: upload(wav(np.zeros(7000), 1)),
    "form fields": lambda: (HEAR, *form(dict.fromkeys(range(MB), "a"), b"")),
    "a form that is no upload": lambda: (
        HEAR,
        b"&" * 99 * MB,
        {"Content-Type": "application/x-www-form-urlencoded"},
    ),
}


def check_times(served, name, attempt):
    """The best of three, since other programs may have the cores."""
    for _ in range(3):
        with served.watched() as waits:
            start = time.monotonic()
            cause = attempt()
            seconds = time.monotonic() - start
        print(f"\n{name}: refused in {seconds:.2f} s, /health in {max(waits):.2f} s: {cause[:120]}")
        if seconds < 2 and max(waits) < 1:
            return
    pytest.fail("too slow")


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_request_is_refused_within_2_s_while_health_answers_within_1(served, name):
    request = OVERSIZED[name]()

    def attempt():
        status, answer = send(served.port, "POST", *request)
        assert status in (400, 404, 413) and len(answer) < 1000
        return json.loads(answer)["error"]["message"]

    check_times(served, name, attempt)


EVENTS = {
    "empty lists": lambda: {"type": "session.update", "session": {"tracing": [[]] * 4 * MB}},
    "wrong tools": lambda: {"type": "session.update", "session": {"tools": [0] * 49_000}},
    "many items": lambda: {"type": "response.create", "response": {"input": [{"role": "user"}] * 500_000}},
    "long instructions": lambda: {"type": "session.update", "session": {"instructions": "a " * 8 * MB}},
}


@pytest.mark.parametrize("name", EVENTS)
def test_so_is_an_oversized_realtime_event(served, name):
    text = json.dumps(EVENTS[name](), separators=(",", ":"))
    with connect(f"ws://127.0.0.1:{served.port}/v1/realtime?model=voice-chat", proxy=None) as socket:
        socket.recv(60)

        def attempt():
            socket.send(text)
            return json.loads(socket.recv(60))["error"]["message"]

        check_times(served, name, attempt)


def test_no_input_makes_a_real_model_fail(tmp_path):
    with serve(
        tmp_path,
        "voice-chat",
        "speak",
        "embed",
        "rerank",
        WHISPER,
        LLM,
        "--set=stages.llm.config.max_tokens=4",
    ) as served:
        names = {"chat": "voice-chat", "vision": "voice-chat", "speak": "speak", "hear": "voice-chat"}
        names |= {"embed": "embed", "rerank": "rerank", "run": ["voice-chat", "speak", "embed", "rerank"]}
        failures, statuses = odd_requests.try_all(served.port, 1800, **names)
    assert failures == [] and statuses[CHAT][200] > 10 and statuses[HEAR][200] > 10


def test_an_hour_of_speech_takes_under_1_gb_more_than_a_minute(tmp_path):
    """As a recorder saves it: a WAV file at 44.1 kHz in stereo, of 635 MB."""
    texts = [*clips.SENTENCES[:12], "Good night to everyone."]
    spoken = np.concatenate(
        [part for text in texts for part in (clips.speak(text), np.zeros(4000, np.float32))]
    )
    samples = msr.Audio(np.pad(spoken, (0, 60 * clips.RATE - len(spoken))), clips.RATE).mono(44_100).samples
    peaks = []
    for minutes in (1, 60):
        msr.Audio(samples.repeat(minutes).expand(2, -1), 44_100).save(file := tmp_path / "talk.wav")
        with serve(tmp_path, "transcribe", WHISPER) as served, served.watched() as waits:
            status, answer = send(served.port, "POST", *upload(file.read_bytes()))
            peaks.append(served.memory("VmHWM"))
        print(f"\n{minutes} min: {peaks[-1] / MB:.0f} MB at most, /health in {max(waits):.2f} s")
        assert status == 200
        assert 0.9 * minutes <= json.loads(answer)["text"].lower().count("to everyone") <= minutes
    file.unlink()
    assert peaks[1] - peaks[0] < 1000 * MB


def test_a_large_pictures_decoding_leaves_no_memory_behind(tmp_path):
    """The stage is a function, since a vision model would take memory of its own."""
    (tmp_path / "steps.py").write_text(
        "from typing import Annotated\nimport msr_framework as msr\n\n@msr.stage\n"
        "def size(image: Annotated[object, msr.Kind('image')]) -> str:\n    return str(len(image))\n"
    )
    (topology := tmp_path / "vision-chat.toml").write_text(
        'schema_version = 1\nterminals.text = "size:text"\nlanes.main.device = "cpu"\n'
        'stages.size = { runner = "steps.py:size", inputs.image = "request:image" }\n'
    )
    with serve(tmp_path, topology) as served, ThreadPoolExecutor() as pool:
        before, request = served.memory("VmRSS"), pictures(1, 4000)
        assert set(pool.map(lambda _: send(served.port, "POST", *request)[0], range(4))) == {200}
        assert served.memory("VmRSS") - before < 150 * MB
