"""What holds for every remote call: failures, cancels, timeouts, the key and the config."""

import logging
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import msr_framework as msr

KEY = "sk-test/0123456789"
HELLO = {"prompt": "Hello"}
REQUESTS = {
    "chat": HELLO,
    "transcriber": {"audio": msr.Audio(np.zeros(160), 16_000)},
    "voice": {"text": "Hi"},
}
WAIT = 60


def submit(engine, fields, **sinks):
    sinks = sinks or {name: msr.StreamChannel() for name in engine.terminals}
    return engine.submit({f"request:{name}": value for name, value in fields.items()}, msr.Sinks(**sinks))


def after_a_word(then):
    def answer(call):
        call.begin()
        call.delta("Half")
        then(call)

    return answer


def error(status, **members):
    return lambda call: call.whole({"error": members}, status)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (error(500, message="out of memory"), "answered 500: out of memory"),
        (error(401, message="who?"), "no key was sent: set the stage's config.api_key_env"),
        (error(200, message="busy"), "answered with an error: busy"),
        (lambda call: call.whole(b"x\x1b" * 9000, 502, "text/html"), "answered 502: x?x?"),
        (lambda call: call.whole(b"<html>", kind="text/html"), "not JSON"),
        (lambda call: call.break_off(), "broke off"),
        (lambda call: call.reply({"content": 3}), "sent int as 'content'"),
        (lambda call: call.reply({"refusal": "No."}), "declined to answer: No."),
        (lambda call: call.reply("Half", finish_reason="content_filter"), "content_filter"),
        (after_a_word(lambda call: call.break_off()), "broke off"),
        (after_a_word(lambda call: call.end()), "before the reply was complete"),
        (after_a_word(lambda call: (call.event({"error": {"message": "GPU lost"}}), call.end())), "GPU lost"),
    ],
)
def test_a_remote_failure_names_its_cause_and_fails_that_request_alone(mock, tmp_path, answer, cause):
    mock.answer = lambda call: answer(call) if call.body["messages"][0]["content"] == "bad" else call.usual()
    engine = mock.engine(tmp_path, "chat")
    bad, good = (submit(engine, {"prompt": prompt}) for prompt in ("bad", "good"))
    response = bad.result(WAIT)
    assert cause in response.error and mock.url in response.error
    assert len(response.error) < 800 and not response.refused
    assert good.result(WAIT).ok
    assert engine.generate(**HELLO).text == "You said: Hello"


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (error(400, message="too long", code="context_length_exceeded"), "context_length_exceeded"),
        (error(400, message="too long", code=400), "invalid_value"),
        (
            after_a_word(
                lambda call: call.event({"error": {"message": "too long", "code": "context_length_exceeded"}})
            ),
            "context_length_exceeded",
        ),
    ],
)
def test_a_remote_refusal_is_a_refusal_with_a_code(mock, tmp_path, answer, code):
    mock.answer = answer
    response = submit(mock.engine(tmp_path, "chat"), HELLO).result(WAIT)
    assert (response.refused, response.code) == (True, code) and "too long" in response.error


def test_a_server_that_is_not_running_is_named(mock):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        with pytest.raises(msr.RequestFailed, match=f"{url} could not be reached.*Connection refused"):
            mock.run("chat", HELLO, base_url=url)


def test_a_redirect_is_not_followed(mock):
    mock.answer = lambda call: call.whole(b"", 307, headers={"Location": f"{mock.url}/elsewhere"})
    with pytest.raises(msr.RequestFailed, match=r"redirects to .*elsewhere"):
        mock.run("chat", HELLO)
    assert len(mock.calls) == 1


def test_a_call_is_tried_again_only_if_the_config_says_so(mock):
    def answer(call):
        call.usual() if len(mock.calls) == 3 else call.whole({}, 503, headers={"Retry-After-Ms": "1"})

    mock.answer = answer
    with pytest.raises(msr.RequestFailed, match="503"):
        mock.run("chat", HELLO)
    assert mock.run("chat", HELLO, retries=1).values["text"] == "You said: Hello"


@pytest.mark.parametrize("runner", REQUESTS)
def test_a_waiting_call_holds_up_no_other_and_ends_with_its_request(mock, tmp_path, runner):
    mock.answer = lambda call: call.hang() if len(mock.calls) == 1 else call.usual()
    engine = mock.engine(tmp_path, runner)
    request = submit(engine, REQUESTS[runner])
    assert mock.hanging.acquire(timeout=WAIT)
    assert engine.generate(**REQUESTS[runner]).response.ok
    request.cancel()
    assert mock.hung_up.acquire(timeout=WAIT)


def test_text_arrives_while_the_server_is_still_writing_and_close_hangs_up(mock, tmp_path):
    mock.answer = after_a_word(lambda call: call.hang())
    engine, text = mock.engine(tmp_path, "chat"), msr.StreamChannel()
    submit(engine, HELLO, text=text)
    assert next(iter(text)) == "Half"
    engine.close()
    assert mock.hung_up.acquire(timeout=WAIT)
    for thread in threading.enumerate():
        if thread.name.startswith("msr-openai"):
            thread.join(WAIT)
            assert not thread.is_alive()


def keep_alive(call):
    call.begin()
    while True:
        call.write(b": still here\n\n")
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("runner", "answer"),
    [*((runner, lambda call: call.hang()) for runner in REQUESTS), ("chat", keep_alive)],
)
def test_a_server_that_gives_nothing_times_out(mock, runner, answer):
    mock.answer = answer
    with pytest.raises(msr.RequestFailed, match=r"gave nothing for 0.2 s \(the stage's config.timeout\)"):
        mock.run(runner, REQUESTS[runner], timeout=0.2)


def test_a_long_reply_reaches_a_slow_reader_whole(mock, tmp_path):
    words = [f"{n} " for n in range(500)]
    mock.answer = lambda call: call.reply(*words)
    text = msr.StreamChannel(capacity=1)
    submit(mock.engine(tmp_path, "chat"), HELLO, text=text)
    assert list(text) == words


@pytest.mark.parametrize("runner", REQUESTS)
def test_nothing_is_sent_from_the_environment_but_the_named_key(mock, monkeypatch, runner):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.url}/ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: Bearer ambient")
    monkeypatch.setenv("MY_KEY", f"{KEY}\r\n")
    mock.run(runner, REQUESTS[runner])
    mock.run(runner, REQUESTS[runner], api_key_env="MY_KEY")
    assert [call.headers.get_all("Authorization") for call in mock.calls] == [None, [f"Bearer {KEY}"]]
    for call in mock.calls:
        assert "ambient" not in f"{call.path} {call.headers}" and "stainless" not in str(call.headers).lower()


@pytest.mark.parametrize(
    "answer",
    [
        error(401, message=f"{KEY} is wrong"),
        error(400, message=f"{'x' * 575} {KEY}"),
        lambda call: call.whole(KEY.encode(), 500, "text/plain", {"X-Request-Id": KEY}, reason=KEY),
        lambda call: call.reply("Half", finish_reason=KEY),
        lambda call: call.wfile.write(f"{KEY}\r\n\r\n".encode()),
        after_a_word(lambda call: call.event({"error": {"message": KEY}})),
    ],
)
def test_a_key_that_the_server_repeats_reaches_no_error_or_log(mock, tmp_path, monkeypatch, caplog, answer):
    monkeypatch.setenv("MY_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    mock.answer = answer
    engine = mock.engine(tmp_path, "chat", api_key_env="MY_KEY")
    response = submit(engine, HELLO).result(WAIT)
    assert "[key]" in response.error
    assert KEY[:7] not in f"{response!r} {caplog.text}"


@pytest.mark.slow
def test_the_command_shows_no_key_in_its_output_or_trace(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("OPENAI_LOG", "debug")
    mock.answer = lambda call: call.whole({"error": {"message": KEY}}, 401, headers={"X-Request-Id": KEY})
    mock.engine(tmp_path, "chat")
    settings = [f"--set=stages.far.config.{k}={v}" for k, v in mock.config(api_key_env="MY_KEY").items()]
    trace = tmp_path / "trace.json"
    command = ["run", tmp_path, "--prompt", "Hello", "--json", "--trace", trace, *settings]
    done = subprocess.run([sys.executable, "-m", "msr_framework", *command], capture_output=True, text=True)
    assert done.returncode == 1 and "answered 401: [key]" in done.stdout
    assert KEY not in done.stdout + done.stderr + trace.read_text()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"base_url": ""}, "must look like"),
        ({"base_url": "127.0.0.1:8000/v1"}, "must look like"),
        ({"base_url": "http://me:secret@127.0.0.1/v1"}, "no user name"),
        ({"api_key_env": "sk-secret"}, "not the key"),
        ({"api_key_env": "gsk_secret"}, "that api_key_env names is not set"),
        ({"api_key_env": "MSR_UNSET_KEY"}, "MSR_UNSET_KEY is not set"),
        ({"top_k": 4}, "config.extensions"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_a_bad_config_fails_before_any_call_and_shows_no_secret(mock, config, cause):
    with pytest.raises((msr.TopologyError, msr.LoadError), match=cause) as raised:
        mock.run("chat", HELLO, **config)
    assert "secret" not in str(raised.value)


@pytest.mark.slow
def test_checking_a_topology_needs_an_address_and_does_not_import_openai(tmp_path):
    (tmp_path / "topology.toml").write_text(
        'schema_version = 1\nterminals.text = "far:text"\n'
        'stages.far = { runner = "openai.chat", inputs.prompt = "request:prompt", config.model = "far" }\n'
    )
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "msr_framework", "check", tmp_path],
        capture_output=True,
        text=True,
    )
    assert "stages.far.config.base_url: this key is required" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "msr_openai._config" in imported and not imported & {"openai", "torch"}
