"""Pages of other origins, keys on sockets, aliases, and what plugins add."""

import importlib.metadata
import json
import re
import sys
import types
from pathlib import Path

import openai
import pytest
from fastapi import WebSocket
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import msr_server

CHAT = "/v1/chat/completions"
PAGE, OTHER = "http://localhost:5173", "http://localhost:5174"
QUESTION = {"model": "plain", "messages": [{"role": "user", "content": "hello"}]}
MANUAL = Path(__file__).parents[3] / "docs" / "serving.md"


class Greeter(msr_server.Extension):
    def add_options(self, parser):
        parser.add_argument("--greeting", default="hello")

    def add_routes(self, server):
        @server.router.websocket("/v1/greet")
        async def greet(socket: WebSocket):
            await socket.accept()
            await socket.send_text(server.options["greeting"])
            await socket.close()


@pytest.fixture
def install(monkeypatch):
    """Makes these the only extensions of the server."""
    real = importlib.metadata.entry_points

    def install(**extensions):
        monkeypatch.setitem(sys.modules, "added", types.SimpleNamespace(**extensions))
        ours = [importlib.metadata.EntryPoint(name, f"added:{name}", "msr.serve") for name in extensions]
        monkeypatch.setattr(
            importlib.metadata,
            "entry_points",
            lambda group: ours if group == "msr.serve" else real(group=group),
        )

    install(Greeter=Greeter)
    return install


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-any"}
    with server.connect() as connection:
        connection.request("OPTIONS", CHAT, headers={"Origin": origin, **asked})
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def greeting(server, **options):
    """What the socket says, or the status with which it is refused."""
    try:
        with connect(f"ws://127.0.0.1:{server.port}/v1/greet", proxy=None, **options) as socket:
            return socket.recv(30)
    except InvalidStatus as refusal:
        return refusal.response.status_code


@pytest.mark.parametrize("key", [None, "k"])
def test_an_allowed_page_needs_no_key_for_its_preflight_and_can_read_answers_and_errors(start, key):
    server = start("plain", api_key=key, allow_origins=["HTTP://localhost:5173/"])
    status, headers, _ = preflight(server, PAGE)
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert headers["Access-Control-Allow-Headers"] == "authorization,x-any"
    for body, sent, status in [
        (QUESTION, "k", 200),
        (QUESTION | {"stream": True}, "k", 200),
        (QUESTION | {"model": "none"}, "k", 404),
        (QUESTION, "wrong", 401 if key else 200),
    ]:
        answer = server.fetch(CHAT, body, {"Origin": PAGE, "Authorization": f"Bearer {sent}"})
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("allowed", [[], [PAGE]])
def test_any_other_page_is_refused_and_told_of_the_option(start, key, allowed):
    server = start("plain", api_key=key, allow_origins=allowed)
    status, headers, body = preflight(server, OTHER)
    assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
    assert "--allow-origin" in body
    answer = server.fetch(CHAT, QUESTION, {"Origin": OTHER, "Authorization": "Bearer k"})
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200 if key else 403, None)


def test_with_a_key_all_origins_can_be_allowed(start):
    assert preflight(start("plain", api_key="k", allow_origins=["*"]), OTHER)[0] == 200


@pytest.mark.parametrize("key", [None, "k"])
def test_a_socket_is_open_to_programs_our_own_page_and_allowed_pages_only(start, install, key):
    server = start("plain", api_key=key, allow_origins=[PAGE])
    outcomes = [
        greeting(server, origin=origin, additional_headers={"Authorization": "Bearer k"})
        for origin in (None, server.url, PAGE, OTHER, "null")
    ]
    assert outcomes == ["hello", "hello", "hello", 403, 403]


def test_a_sockets_key_comes_in_a_header_or_a_subprotocol(start, install):
    plain, odd = start("plain", api_key="secret"), start("plain", api_key="a/b=")
    assert greeting(plain) == greeting(plain, additional_headers={"Authorization": "Bearer no"}) == 401
    assert greeting(plain, subprotocols=["realtime", "openai-insecure-api-key.no"]) == 401
    assert greeting(plain, subprotocols=["realtime", "openai-insecure-api-key.secret"]) == "hello"
    assert greeting(odd, subprotocols=["openai-insecure-api-key.a%2Fb%3D"]) == "hello"


def test_a_socket_that_holds_a_stopping_server_gets_its_grace_and_a_last_word(start, install, monkeypatch):
    class Lingers(msr_server.Extension):
        def add_routes(self, server):
            @server.router.websocket("/v1/linger")
            async def linger(socket: WebSocket):
                with server.shutdown.hold():
                    await socket.accept()
                    for moment in ("begun", "overdue"):
                        await getattr(server.shutdown, moment).wait()
                        await socket.send_text(moment)
                    await socket.close()

    install(Lingers=Lingers)
    monkeypatch.setattr("msr_server._limits.DRAIN_SECONDS", 0.1)
    server = start("plain")
    with connect(f"ws://127.0.0.1:{server.port}/v1/linger", proxy=None) as socket:
        server.listener.should_exit = True
        assert list(socket) == ["begun", "overdue"]


def test_openais_names_mean_the_one_model_that_fits_the_route(start, media):
    server = start("plain", "say", "hear")
    assert server.chat("hello", "gpt-4o-mini").choices[0].message.content == "hello"
    assert server.client.audio.speech.create(model="tts-1-hd", voice="alloy", input="Hi").content
    assert server.client.audio.transcriptions.create(model="whisper-1", file=("a.wav", media.wav(1))).text
    with pytest.raises(openai.NotFoundError):
        server.chat("hello", "plane")


def test_where_several_fit_an_alias_chooses(start):
    server = start("omni", "plain", aliases={"gpt-4o": "plain", "team/small": "plain"})
    assert server.chat("hello", "gpt-4o").model == "plain"
    assert server.client.models.retrieve("team/small").msr["aliases"] == ["gpt-4o", "team/small"]
    with pytest.raises(openai.NotFoundError, match=r"omni and plain serve .* --alias"):
        server.chat("hello", "gpt-5")
    with pytest.raises(openai.NotFoundError, match="none of them serves /v1/audio/speech"):
        server.client.audio.speech.create(model="tts-1", voice="alloy", input="Hi")


@pytest.fixture
def shout(install):
    code = next(c for c in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S) if "Extension" in c)
    exec(code, names := {})
    install(Shout=names["Shout"])


def test_the_manuals_extension_adds_a_route_that_has_an_option_a_key_and_models(start, shout):
    server = start("plain", "say", api_key="k", options={"shout_suffix": "!!"})

    def ask(model, key="k"):
        return server.fetch("/v1/shout", {"model": model, "prompt": "hi"}, {"Authorization": f"Bearer {key}"})

    assert json.loads(ask("gpt-4o").body) == {"text": "HI!!"}
    assert (ask("plain", "wrong").status, ask("none").status) == (401, 404)
    assert b"which needs the field prompt" in ask("say").body
    assert [model.id for model in server.client.models.list() if "/v1/shout" in model.msr["routes"]] == [
        "plain"
    ]
    with pytest.raises(ValueError, match="'shout_sufix'; they have shout_suffix"):
        msr_server.create_app({}, options={"shout_sufix": "!"})


def test_an_extensions_route_gets_limits_cancelling_errors_metrics_and_a_line_in_the_log(
    start, shout, eventually, caplog
):
    caplog.set_level("INFO", "msr_server.requests")
    server = start("plain", max_pending=0)

    def ask(**body):
        answer = server.fetch("/v1/shout", {"model": "plain", **body})
        return answer.status, json.loads(answer.body)["error"]["code"]

    with server.connect() as connection:
        connection.request("POST", "/v1/shout", json.dumps({"model": "plain", "prompt": "forever"}))
        eventually(lambda: server.metric("msr_slots_held") == 1)
        assert ask(prompt="hi") == (429, "rate_limit_exceeded")
    eventually(lambda: server.metric("msr_requests_total", outcome="cancelled") == 1)
    assert ask(prompt="crash") == (500, "request_failed")
    assert ask(prompt=1) == (400, "invalid_value")
    assert ask(prompt=[0] * 250_000) == (400, "request_too_large")
    assert "route=/v1/shout model=plain outcome=cancelled" in caplog.text


def test_a_route_that_calls_an_engine_itself_has_its_errors_in_openais_shape(start, install):
    class Direct(msr_server.Extension):
        def add_routes(self, server):
            server.offer("/v1/direct", lambda engine: "prompt" in engine.fields, "the field prompt")

            @server.router.post("/v1/direct")
            def direct(model: str, prompt: str):
                engine = server.engines[server.find("/v1/direct", model)]
                return {"text": engine.generate(prompt=prompt, outputs=["text"]).text, "n": 1 / len(prompt)}

    install(Direct=Direct)
    server = start("plain")
    assert json.loads(server.fetch("/v1/direct?model=gpt-4o&prompt=hi", b"").body)["text"] == "hi"
    for query, status, words in [
        ("model=none&prompt=hi", 404, "there is no model 'none'"),
        ("model=plain", 400, "'prompt' is required"),
        ("model=plain&prompt=crash", 500, "it was told to"),
        ("model=plain&prompt=", 500, "its log has the cause"),
    ]:
        answer = server.fetch(f"/v1/direct?{query}", b"")
        assert answer.status == status and words in json.loads(answer.body)["error"]["message"]
        assert answer.headers["x-request-id"]


def test_a_broken_extension_is_named_and_breaks_no_other(start, install, caplog):
    class Raises(msr_server.Extension):
        def add_routes(self, server):
            raise RuntimeError("out of order")

    class Unguarded(msr_server.Extension):
        def add_routes(self, server):
            server.router.add_route("/v1/open", lambda request: None)

    install(Absent=None, Raises=Raises, Unguarded=Unguarded, Working=Greeter)
    server = start("plain")
    assert (greeting(server), server.fetch("/v1/open").status) == ("hello", 404)
    for words in (
        "added:Absent: loading failed",
        "added:Raises: add_routes failed",
        "would not check the key",
    ):
        assert words in caplog.text


def test_an_extension_can_run_the_server_with_all_that_the_command_was_given(toys, install, monkeypatch):
    launches = []

    class Elsewhere(Greeter):
        def launcher(self, options):
            return launches.append

    install(Elsewhere=Elsewhere)
    monkeypatch.setattr("msr_server._command.serve.start_logging", lambda *_: None)
    options = f"--port 0 --greeting hi --alias a=plain --allow-origin {PAGE} --max-pending 3"
    options += " --stuck-after 7"
    assert msr_server.msr_commands()["serve"]([str(toys / "plain.toml"), *options.split()]) == 0
    assert [launch.app_arguments for launch in launches] == [
        {
            "max_pending": 3,
            "request_memory": 2048,
            "stuck_after": 7,
            "aliases": {"a": "plain"},
            "allow_origins": [PAGE],
            "otlp": None,
            "options": {"greeting": "hi"},
        }
    ]
