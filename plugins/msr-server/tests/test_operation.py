import json

import openai
import pytest

import msr_server
from msr_server import _limits

CHAT = "/v1/chat/completions"


def asking(words, **options):
    return {"model": "omni", "messages": [{"role": "user", "content": words}], **options}


def test_each_topology_is_a_model_that_lists_its_routes(server):
    # The plugin msr-live, where it is installed, adds a route of its own.
    routes = {
        model.id: [route for route in model.msr["routes"] if route != "/v1/realtime"]
        for model in server.client.models.list()
    }
    assert routes == {
        "omni": [CHAT, "/v1/responses", "/v1/audio/transcriptions", "/v1/run"],
        "plain": [CHAT, "/v1/responses", "/v1/run"],
        "say": ["/v1/audio/speech", "/v1/run"],
        "hear": ["/v1/audio/transcriptions", "/v1/run"],
    }
    assert server.client.models.retrieve("say").msr["stages"]["tone"]["runner"] == "toy.tone"


@pytest.mark.parametrize(("path", "status"), [("/v1/files", 404), ("/docs", 404), (CHAT, 405)])
def test_other_paths_and_methods_get_openais_error_shape(server, path, status):
    answer = server.fetch(path)
    assert answer.status == status
    assert path in json.loads(answer.body)["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_cancels_its_request(start, eventually, stream):
    server = start("omni")
    with server.connect() as connection:
        connection.request("POST", CHAT, json.dumps(asking("forever", stream=stream)))
        eventually(lambda: server.metric("msr_slots_held", stage="echo") == 1)
    eventually(lambda: server.metric("msr_requests_total", outcome="cancelled") == 1)
    assert server.idle()


def test_clients_that_leave_at_once_or_while_queued_leave_nothing_behind(start, eventually):
    server = start("omni")
    spoken = {"modalities": ["audio"], "audio": {"format": "mp3"}, "stream": True}
    holders = [server.chat("forever", **spoken) for _ in range(4)]
    for _ in range(40):
        with server.connect() as connection:
            connection.request("POST", CHAT, json.dumps(asking("forever")))
    with server.chat("forever", stream=True):
        eventually(lambda: server.metric("msr_requests_pending") == 1)
    eventually(lambda: server.metric("msr_requests_live") == 4)
    for holder in holders:
        holder.close()
    eventually(server.idle)
    assert server.chat("next").choices[0].message.content == "next"


def test_a_client_that_does_not_read_delays_no_slot(start, eventually):
    server = start("omni")
    with server.chat("flood", stream=True, max_tokens=100) as stream:
        eventually(server.idle)
        assert sum(len(chunk.choices[0].delta.content or "") for chunk in stream) == 100 * 200_001 - 1


def test_a_client_that_stops_reading_is_dropped(start, eventually, monkeypatch):
    monkeypatch.setattr(_limits, "STALL_SECONDS", 0.3)
    server = start("omni")
    with server.chat("flood", stream=True, max_tokens=5000):
        eventually(lambda: server.metric("msr_requests_total", outcome="cancelled") == 1)
        assert server.idle()


def test_a_client_that_stops_sending_gets_408(server, monkeypatch):
    monkeypatch.setattr(_limits, "STALL_SECONDS", 0.1)
    assert server.fetch(CHAT, b"{", {"Content-Length": "100"}).status == 408
    assert server.chat("pause pause").choices[0].finish_reason == "stop"


def test_a_full_queue_is_429_until_there_is_room(start, eventually):
    server = start("plain", max_pending=1)
    with server.chat("forever", "plain", stream=True), server.chat("forever", "plain", stream=True):
        with pytest.raises(openai.RateLimitError) as caught:
            server.chat("hello", "plain", stream=True)
        assert caught.value.response.headers["Retry-After"] == "1"
    eventually(server.idle)
    assert server.chat("hello", "plain").choices[0].message.content == "hello"
    assert server.metric("msr_requests_total", outcome="full") == 1


def test_the_queue_fills_behind_a_quick_first_stage_too(start, eventually, media):
    server = start("omni", max_pending=1)
    streams = [server.chat("forever", stream=True) for _ in range(4)]
    # It leaves `ears` at once, and waits for `echo`.
    streams.append(server.chat([media.audio_part(0.1)], stream=True))
    eventually(lambda: server.engines["omni"].status().pending == 1)
    with pytest.raises(openai.RateLimitError):
        server.chat([media.audio_part(0.1)], stream=True)
    for stream in streams:
        stream.close()
    eventually(lambda: server.fetch(CHAT, asking("hello")).status == 200)


def test_a_stated_length_past_the_limit_is_413_before_any_body_is_sent(server):
    answer = server.fetch(CHAT, b"", {"Content-Length": str(_limits.BODY_BYTES + 1)})
    assert answer.status == 413
    assert "100 MiB" in json.loads(answer.body)["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/audio/transcriptions"])
def test_a_chunked_body_past_the_limit_is_413_before_it_ends(server, monkeypatch, path):
    monkeypatch.setattr(_limits, "BODY_BYTES" if path == CHAT else "UPLOAD_BYTES", 1000)
    headers = {"Transfer-Encoding": "chunked", "Content-Type": "multipart/form-data; boundary=b"}
    assert server.fetch(path, b"800\r\n" + b"a" * 0x800 + b"\r\n", headers).status == 413


def test_health_fails_and_requests_get_503_once_a_lane_has_died(start):
    server = start("omni", "plain")
    assert server.fetch("/health").status == 200
    with server.chat("forever", stream=True) as stream:
        # Only a device fault kills a lane, and a CPU has none to offer.
        server.engines["omni"]._executor.lanes["speak"].die("the device fell off the bus")
        with pytest.raises(openai.APIError, match="lane 'speak' died"):
            list(stream)
    health = server.fetch("/health")
    assert (health.status, list(json.loads(health.body)["errors"])) == (503, ["omni"])
    assert server.fetch(CHAT, asking("hello")).status == 503
    assert server.chat("hello", "plain").choices[0].message.content == "hello"


def test_a_reply_that_the_engine_cancels_is_not_passed_off_as_whole(start):
    server = start("omni")
    with server.chat("forever", stream=True) as stream:
        server.engines["omni"].close()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_metrics_count_outcomes_by_stage_and_time_the_first_chunks(start):
    server = start("omni", replica="r1")
    spoken = {"modalities": ["text", "audio"], "audio": {"format": "wav"}}
    for body in (asking("one two", **spoken), asking("crash", **spoken), asking("a", top_k=-1)):
        server.fetch(CHAT, body)
    for outcome in ("completed", "failed", "refused"):
        assert server.metric("msr_requests_total", model="omni", outcome=outcome, replica="r1") == 1
    assert server.metric("msr_stage_requests_total", stage="echo", outcome="failed") == 1
    assert server.metric("msr_stage_requests_total", stage="tone", outcome="failed_elsewhere") == 1
    assert server.metric("msr_stage_requests_total", stage="ears") == 0
    assert server.metric("msr_tokens_total", kind="completion") == 2
    assert server.metric("msr_queue_seconds_count") == 2
    for terminal in ("text", "audio"):
        assert server.metric("msr_first_chunk_seconds_count", terminal=terminal) == 1


def test_with_a_key_every_v1_route_and_the_metrics_need_it(start):
    server = start("omni", api_key="secret")
    posts = [
        CHAT,
        "/v1/audio/speech",
        "/v1/audio/transcriptions",
        "/v1/run/omni",
        "/v1/embeddings",
        "/v1/rerank",
    ]
    gets = ["/v1/models", "/v1/models/omni", "/openapi.json", "/metrics"]
    for path, body in (dict.fromkeys(posts, b"{}") | dict.fromkeys(gets)).items():
        for wrong in ("", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer sécret"):
            answer = server.fetch(path, body, {"Authorization": wrong} if wrong else {})
            assert (answer.status, json.loads(answer.body)["error"]["code"]) == (401, "invalid_api_key")
    assert server.chat("hello").choices[0].message.content == "hello"
    assert [server.fetch(path).status for path in ("/", "/health")] == [200] * 2
    assert server.fetch("/metrics", headers={"Authorization": "Bearer secret"}).status == 200


def test_an_empty_key_is_an_error_and_not_an_open_door():
    with pytest.raises(ValueError, match="empty"):
        msr_server.create_app({}, api_key="")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_key_only_loopback_names_and_our_own_page_are_answered(server, headers, status):
    assert server.fetch(CHAT, asking("hello"), headers).status == status


@pytest.mark.slow
def test_a_key_or_a_public_address_allows_any_host_name(start):
    named = {"Host": "site.example", "Authorization": "Bearer k"}
    assert start("omni", api_key="k").fetch("/v1/models", headers=named).status == 200
    public = start("omni", loopback=False)
    assert public.fetch("/v1/models", headers=named).status == 200
    assert public.fetch("/v1/models", headers=named | {"Origin": "http://other.example"}).status == 403


def test_a_branch_shows_what_it_skipped_and_its_held_refusal_is_a_400(start, monkeypatch):
    server = start("branches")
    reply = server.chat("<b>", "branches", extra_body={"msr_details": True})
    assert (reply.choices[0].message.content, reply.msr["skipped"]) == ("not that", ["echo"])
    assert server.metric("msr_stage_requests_total", stage="echo", outcome="skipped") == 1
    monkeypatch.setattr(server.engines["branches"].stage("echo"), "admit", lambda seat: seat.fail("too long"))
    with pytest.raises(openai.BadRequestError, match="refused the request: too long"):
        server.chat("hello", "branches")
    assert server.metric("msr_requests_total", outcome="refused") == 1
