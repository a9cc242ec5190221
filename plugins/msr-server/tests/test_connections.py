"""Connections that hang about, and the server's stop."""

import contextlib
import http.client
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from msr_server import _limits

CHAT = "/v1/chat/completions"
UNFINISHED = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture
def dial():
    with contextlib.ExitStack() as stack:

        def dial(server, data=b""):
            line = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
            line.sendall(data)
            return line

        yield dial


def answer_on(line):
    with http.client.HTTPResponse(line) as answer:
        answer.begin()
        return answer.status, json.loads(answer.read())


def is_closed(line):
    with contextlib.suppress(ConnectionResetError):
        return line.recv(1) == b""
    return True


@pytest.mark.slow
def test_connections_that_bring_no_whole_request_time_out_and_a_slow_answer_does_not(
    start, dial, monkeypatch
):
    server = start("omni")
    used = dial(server, UNFINISHED + b"\r\n")
    assert answer_on(used)[0] == 200
    used.sendall(UNFINISHED)
    silent, unfinished = dial(server), dial(server, UNFINISHED)
    with server.chat("forever", stream=True) as stream:
        monkeypatch.setattr(_limits, "HEAD_SECONDS", 0)
        for line in (used, unfinished):
            status, body = answer_on(line)
            assert status == 408 and "headers did not arrive" in body["error"]["message"]
        assert all(map(is_closed, (used, unfinished, silent)))
        assert server.engines["omni"].status().live == 1 and next(stream)


def test_headers_have_a_limit(server, dial):
    assert server.fetch("/health", headers={"Cookie": "a" * 30_000}).status == 200
    assert answer_on(dial(server, UNFINISHED + b"Cookie: " + b"a" * 66_000))[0] == 431


def test_a_new_connection_takes_the_place_of_the_longest_silent(start, dial, monkeypatch):
    monkeypatch.setattr(_limits, "WAITING_CONNECTIONS", 5)
    monkeypatch.setattr(_limits, "HEAD_SECONDS", 1000)
    server = start("omni")
    with server.chat("forever", stream=True):
        idle = [dial(server) for _ in range(20)]
        assert server.chat("hello").choices[0].message.content == "hello"
        assert all(map(is_closed, idle[:15]))
        assert server.engines["omni"].status().live == 1


@pytest.mark.slow
def test_a_client_that_stopped_reading_does_not_keep_its_connection(start, eventually, monkeypatch):
    monkeypatch.setattr(_limits, "STALL_SECONDS", 0.2)
    server = start("omni")
    with server.chat("flood", stream=True):
        eventually(lambda: not server.listener.server_state.connections)


@pytest.mark.slow
def test_requests_that_outlast_the_grace_get_errors_in_openais_shape(
    start, dial, eventually, monkeypatch, caplog
):
    monkeypatch.setattr(_limits, "DRAIN_SECONDS", 0.2)
    server = start("omni")
    uploading = dial(
        server, f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()
    )
    with (
        ThreadPoolExecutor() as pool,
        server.chat("forever", stream=True) as chat,
        server.client.responses.create(model="omni", input="forever", stream=True) as response,
        server.chat("flood", stream=True, max_tokens=200),
    ):
        eventually(lambda: server.engines["omni"].status().live == 2)
        whole = pool.submit(server.chat, "forever")
        eventually(lambda: server.engines["omni"].status().live == 3)
        server.listener.should_exit = True
        for finish in (whole.result, lambda: list(chat), lambda: list(response)):
            with pytest.raises(openai.APIError, match="shutting down") as caught:
                finish()
            assert (caught.value.code, caught.value.type) == ("server_shutting_down", "server_error")
        status, body = answer_on(uploading)
        assert status == whole.exception().status_code == 503 and body["error"] == whole.exception().body
        eventually(lambda: not server.listener.server_state.tasks)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
