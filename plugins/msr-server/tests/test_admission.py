"""What requests hold together: it is counted first, bounded, and given back."""

import contextlib
import gc
import json
import logging
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from odd_requests import form

import msr_framework as msr
from msr_server import _limits
from msr_server._requests import media as decoding

CHAT, HEAR = "/v1/chat/completions", "/v1/audio/transcriptions"
MIB = 1 << 20
#: The seconds of the test recordings that take a MiB once they are decoded.
SECONDS_PER_MIB = MIB / 32_000


def asking(content, **options):
    return {"model": "omni", "messages": [{"role": "user", "content": content}], **options}


def held(server, kind):
    return server.metric("msr_held_bytes", kind=kind)


def message(answer):
    return json.loads(answer.body)["error"]["message"]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def block(monkeypatch, pool):
    """Makes a stage wait in each step until the event is set."""
    go_on = threading.Event()

    def block(stage):
        step = stage.step
        monkeypatch.setattr(stage, "step", lambda seat: go_on.wait(60) and step(seat))
        return go_on

    yield block
    go_on.set()


@pytest.fixture
def decoded(monkeypatch):
    """Weak references to the samples and the pictures that have been decoded."""
    made, load_audio, load_image = [], msr.Audio.load, msr.load_image

    def note(value):
        made.append(weakref.ref(getattr(value, "samples", value)))
        return value

    monkeypatch.setattr(msr.Audio, "load", lambda *given, **more: note(load_audio(*given, **more)))
    monkeypatch.setattr(msr, "load_image", lambda file: note(load_image(file)))
    return made


@pytest.fixture
def begin():
    """Sends the start of a request, and leaves its socket open."""
    with contextlib.ExitStack() as stack:

        def begin(server, path, body, length=None, kind="application/json"):
            line = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n"
            line.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
            return line

        yield begin


def test_a_full_queue_refuses_a_recording_before_it_is_decoded(
    start, media, block, decoded, pool, eventually
):
    server = start("hear", max_pending=2)
    go_on = block(server.engines["hear"].stage("ears"))
    asked = [pool.submit(server.fetch, HEAR, *form({"model": "hear"}, media.wav(1))) for _ in range(7)]
    eventually(lambda: sum(one.done() for one in asked) >= 4)
    go_on.set()
    statuses = [one.result().status for one in asked]
    assert set(statuses) == {200, 429} and len(decoded) == statuses.count(200)


def test_media_leave_part_of_the_queue_to_plain_chats(start, media, eventually):
    server = start("omni", max_pending=8)
    with contextlib.ExitStack() as streams:
        for _ in range(4):
            streams.enter_context(server.chat("forever", stream=True))
        with pytest.raises(openai.RateLimitError):
            for count in range(1, 9):
                streams.enter_context(server.chat([media.image_part(2, 2)], stream=True))
                eventually(lambda count=count: server.engines["omni"].status().pending == count)
        streams.enter_context(server.chat("hello", stream=True))


@pytest.mark.parametrize("bulky", [False, True])
@pytest.mark.parametrize("kind", ["audio", "image"])
def test_decoded_media_are_bounded_until_their_request_has_ended(
    start, media, block, decoded, pool, eventually, monkeypatch, kind, bulky
):
    monkeypatch.setattr(_limits, "BULKY_MEDIA_BYTES", MIB if bulky else 8 * MIB)
    server = start("omni", "hear", "plain", request_memory=16)
    go_on = block(server.engines["omni"].stage("echo"))
    large = asking(
        [media.audio_part(3 * SECONDS_PER_MIB) if kind == "audio" else media.image_part(1024, 1024)]
    )
    with server.connect() as leaves:
        leaves.request("POST", CHAT, json.dumps(large))
        eventually(lambda: server.metric("msr_slots_held", model="omni", stage="echo"))
    upload = form({"model": "hear"}, media.wav(5 * SECONDS_PER_MIB))
    refused = server.fetch(HEAR, *upload)
    assert (refused.status, refused.headers["Retry-After"], len(decoded)) == (429, "1", 1)
    assert "no more room for recordings and pictures" in message(refused)
    assert held(server, "media") == 3 * MIB
    assert server.fetch(HEAR, *form({"model": "hear"}, media.wav(5))).status == 200
    go_on.set()
    eventually(lambda: held(server, "media") == 0)
    assert server.fetch(HEAR, *upload).status == 200


def test_one_request_alone_may_need_more_than_the_room(start, media):
    server = start("omni", request_memory=1)
    assert server.chat([media.audio_part(60)]).choices[0].message.content == "60.0 seconds of sound"


def test_a_recording_that_outgrows_its_header_is_stopped(start, media, block, pool, eventually, monkeypatch):
    server = start("hear", request_memory=16)
    block(server.engines["hear"].stage("ears"))
    pool.submit(server.fetch, HEAR, *form({"model": "hear"}, media.wav(3 * SECONDS_PER_MIB)))
    eventually(lambda: server.metric("msr_requests_live"))
    sizes = []

    def endless(*_, progress, **__):
        for size in range(0, 100 * MIB, MIB):
            progress(size)
            sizes.append(size)

    monkeypatch.setattr(msr.Audio, "load", endless)
    assert server.fetch(HEAR, *form({"model": "hear"}, b"sound")).status == 429
    assert max(sizes) == 4 * MIB


def test_media_are_freed_with_their_request_and_not_by_the_collector(start, media, decoded, eventually):
    server = start("omni")
    gc.disable()
    try:
        for words, status in ("fine", 200), ("crash", 500):
            parts = [media.audio_part(1), media.image_part(9, 9), {"type": "text", "text": words}]
            assert server.fetch(CHAT, asking(parts)).status == status
        assert server.fetch(CHAT, asking(parts, top_k=-1)).status == 400
        assert server.fetch(HEAR, *form({"model": "omni"}, media.wav(1))).status == 200
        server.chat("and one with no media")
        eventually(lambda: len(decoded) == 7 and all(value() is None for value in decoded))
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_long_decoding_gives_way_to_a_shorter_and_ends_with_its_client(
    start, begin, eventually, monkeypatch, caplog
):
    monkeypatch.setattr(decoding, "_turns", decoding._Turns(1))
    server, going = start("hear"), threading.Event()

    def load(file, *, progress, **_):
        size = int(file.read()) * MIB
        progress(size)
        while size > 100 * MIB:
            going.set()
            progress(size)
        return msr.Audio(np.zeros(8000), 8000)

    monkeypatch.setattr(msr.Audio, "load", load)
    body, headers = form({"model": "hear"}, b"200")
    with begin(server, HEAR, body, kind=headers["Content-Type"]):
        assert going.wait(30)
        assert server.fetch(HEAR, *form({"model": "hear"}, b"20")).status == 200
    eventually(lambda: held(server, "media") == held(server, "uploads") == 0)
    gc.collect()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("room", ["bodies", "uploads"])
def test_stalled_bodies_shut_out_no_short_chat_and_give_way_once_they_are_slow(
    start, media, begin, eventually, monkeypatch, room
):
    monkeypatch.setattr(_limits, "DISK_BYTES", 2 * MIB)
    monkeypatch.setattr(_limits, "SLOW_SECONDS", 1000)
    server = start("omni", request_memory=16)
    if room == "bodies":
        path, body, headers = CHAT, json.dumps(asking("hi", user="x" * MIB)).encode(), {}
    else:
        path, body, headers = HEAR, *form({"model": "omni"}, media.wav(MIB / 16_000))
    stalled = begin(server, path, body[:-9], len(body), headers.get("Content-Type"))
    eventually(lambda: held(server, room) >= MIB * (2 if room == "bodies" else 1))
    assert server.fetch(path, b"", headers | {"Content-Length": len(body)}).status == 429
    assert server.chat("hello").choices[0].message.content == "hello"
    monkeypatch.setattr(_limits, "SLOW_SECONDS", 0)
    assert server.fetch(path, body, headers).status == 200
    assert stalled.recv(1000).startswith(b"HTTP/1.1 408")
    eventually(lambda: held(server, room) == 0)


def test_a_bodys_values_and_a_forms_fields_count_as_memory(start, begin, eventually):
    server = start("omni")
    body, headers = form({"prompt": "a" * 500_000}, b"")
    begin(server, HEAR, body[:-9], len(body), headers["Content-Type"])
    eventually(lambda: held(server, "bodies") == 500_000)
    begin(server, CHAT, b"[" + b"[]," * 10_000, 10**6)
    eventually(lambda: held(server, "bodies") > 4_000_000)
    many = form({f"field{n}": "a" * 900_000 for n in range(5)}, b"")
    assert "more than 4,000,000 bytes" in message(server.fetch(HEAR, *many))


def test_an_answer_that_outgrows_the_room_ends_with_an_error(start, eventually):
    server = start("omni", request_memory=16)
    with server.chat("flood", stream=True) as stream:
        eventually(server.idle)
        assert held(server, "answers") <= 4 * MIB
        assert server.chat("hello").choices[0].message.content == "hello"
        with pytest.raises(openai.APIError, match="no more room for unread answers"):
            list(stream)
    eventually(lambda: held(server, "answers") == 0)


@pytest.mark.slow
def test_a_client_that_does_not_read_loses_its_room_to_one_that_does(start, eventually, monkeypatch):
    server = start("omni", request_memory=160)
    with server.chat("flood", stream=True) as stream:
        eventually(server.idle)
        monkeypatch.setattr(_limits, "SLOW_SECONDS", 0)
        assert len(server.chat("flood", max_tokens=130).choices[0].message.content) > 24 * MIB
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            list(stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        "_requests.run._was_cancelled",
        "_requests.run._size",
        "_requests.run._with_text_joined",
        "_routes.conversations.chat._usage",
    ],
)
def test_a_fault_as_a_request_ends_is_an_error_that_quotes_nothing(
    start, eventually, monkeypatch, broken, stream
):
    def fail(*_):
        raise KeyError("another client's words")

    monkeypatch.setattr(f"msr_server.{broken}", fail)
    server = start("omni")
    answer = server.fetch(CHAT, asking("hello", stream=stream, stream_options={"include_usage": True}))
    assert b"its log has the cause" in answer.body and b"words" not in answer.body
    eventually(lambda: server.idle() and held(server, "bodies") == 0)
