"""Where the time goes, the log, and spans."""

import http.server
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from odd_requests import form_of
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

CHAT, STAGES = "/v1/chat/completions", ("first", "middle", "last")
TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.mark.parametrize("slow", STAGES)
def test_the_metrics_name_a_slow_stage_wherever_it_is_and_count_a_batch_once(serving, engines, slow):
    with serving(engines("chain", overrides={f"stages.{slow}.config.seconds": 0.1})) as server:
        began = time.monotonic()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: server.fetch("/v1/run/chain", {"prompt": "a"}), range(8)))
        seconds = time.monotonic() - began
        sums = {}
        for name in ("in_use", "busy", "wait", "work"):
            sums[name] = {it: server.metric(f"msr_stage_{name}_seconds_total", stage=it) for it in STAGES}
        total = server.metric("msr_request_seconds_sum")
    for name in ("in_use", "busy"):
        assert max(STAGES, key=sums[name].get) == slow and 0.1 <= sums[name][slow] <= seconds
    spent = {stage: sums["wait"][stage] + sums["work"][stage] for stage in STAGES}
    assert max(STAGES, key=spent.get) == slow and sum(spent.values()) == pytest.approx(total, rel=0.05)


@pytest.mark.parametrize("given", ["job-7/a=b", None, "two words", "x" * 201])
def test_a_requests_id_is_echoed_or_else_made(server, given):
    for path, body in [("/v1/run/plain", {"prompt": "a", "stream": True}), ("/nowhere", None)]:
        echoed = server.fetch(path, body, {"X-Request-Id": given} if given else {}).headers["x-request-id"]
        assert echoed == given if given == "job-7/a=b" else re.fullmatch("[0-9a-f]{32}", echoed)


def test_each_request_gets_one_line_with_its_outcome_and_tokens(start, caplog, eventually):
    caplog.set_level("INFO", "msr_server.requests")
    server = start("plain", max_pending=0)

    def lines():
        return {
            it.msr_fields["id"]: it.msr_fields for it in caplog.records if it.name == "msr_server.requests"
        }

    def ask(name, words, **more):
        body = {"model": "plain", "messages": [{"role": "user", "content": words}], **more}
        server.fetch(CHAT, body, {"X-Request-Id": name})

    ask("completed", "one two three")
    ask("refused", "one", n=2)
    ask("failed", "one crash", stream=True)
    with server.chat("forever", "plain", stream=True, extra_headers={"X-Request-Id": "cancelled"}) as stream:
        next(stream), next(stream)
        ask("full", "one")
    assert server.fetch("/health").status == 200
    eventually(lambda: len(lines()) == 5)
    assert all(line["outcome"] == name and line["route"] == CHAT for name, line in lines().items())
    done = lines()["completed"]
    assert [done[key] for key in ("model", "status", "prompt_tokens", "completion_tokens")] == [
        "plain",
        200,
        3,
        3,
    ]
    assert lines()["cancelled"]["completion_tokens"] > 0 and lines()["failed"]["status"] == 200


@pytest.fixture
def collector():
    """Gives its address, and what it was sent."""
    spans, paths = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(
                span for it in sent.resource_spans for scope in it.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}", spans, paths
        server.shutdown()


@pytest.fixture
def tempting(collector, monkeypatch):
    """Variables that would have OpenTelemetry send everything, to paths of their own."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{collector[0]}/unasked")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{collector[0]}/unasked")
    for signal in ("TRACES", "METRICS", "LOGS"):
        monkeypatch.setenv(f"OTEL_{signal}_EXPORTER", "otlp")


@pytest.mark.slow
def test_the_command_logs_json_and_sends_spans_that_join_the_callers(command, toys, collector, tempting):
    address, spans, paths = collector
    with command(
        toys / "chain.toml", "--log-format=json", "--log-level=debug", f"--otlp={address}"
    ) as served:
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "mine"}
        assert served.fetch("/v1/run/chain?q=secret", {"prompt": "secret"}, headers).status == 200
        assert (
            served.fetch("/v1/run/chain", *form_of([("prompt", "secret"), ("nope", "secret")])).status == 400
        )
        assert served.fetch("/health").status == 200
    entries = [json.loads(line) for line in served.log().splitlines()]
    [line] = [entry for entry in entries if entry.get("id") == "mine"]
    assert (line["model"], line["outcome"], line["trace_id"]) == ("chain", "completed", TRACE)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", line["time"]) and line["seconds"] > 0
    assert ("chain", "a step\nof \x1b[31m6") in [(entry["logger"], entry["message"]) for entry in entries]
    assert "secret" not in served.log() + str(spans) and set(paths) == {"/v1/traces"}
    *stages, request = [span for span in spans if span.trace_id.hex() == TRACE]
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/run/{model}", PARENT)
    assert [(span.name, span.parent_span_id) for span in stages] == [(it, request.span_id) for it in STAGES]
    for span in stages:
        assert request.start_time_unix_nano < span.start_time_unix_nano < span.end_time_unix_nano
        assert span.end_time_unix_nano < request.end_time_unix_nano
    assert len(spans) == len(STAGES) + 2


@pytest.mark.slow
def test_without_the_option_nothing_is_sent_and_the_log_is_text(command, toys, collector, tempting):
    with command(toys / "chain.toml") as served:
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": 'a"b'}
        assert served.fetch("/v1/run/chain", {"prompt": "secret"}, headers).status == 200
        assert served.fetch("/%0Aforged%1B").status == 404
    assert collector[2] == []
    assert (
        'request id="a\\"b" method=POST route=/v1/run/{model} status=200 model=chain outcome=' in served.log()
    )
    assert " info chain: a step\n  of \\x1b[31m6\n" in served.log()
    assert not re.search("secret|\x1b|\nforged", served.log())
