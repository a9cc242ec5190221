"""Tokens and limits, where several stages report them."""

import pytest

import msr_framework as msr

TOPOLOGY = """
schema_version = 1
terminals.text = "tidy:text"
lanes.main.device = "cpu"
stages.guard = { runner = "reports", inputs.prompt = "request:prompt" }
stages.writer = { runner = "reports", inputs.prompt = "guard:text" }
stages.tidy = { runner = "tidy", inputs.text = "writer:text" }
"""


class Reports(msr.IStage):
    def __init__(self, ctx):
        super().__init__(ctx)
        ctx.state_limits(msr.Limits(context_tokens={"guard": 512, "writer": 8192}[ctx.stage_id]))

    def step(self, seat):
        seat.emit("text", seat.inputs["prompt"].value)
        return msr.Step.DONE

    def diagnostics(self, seat):
        return self.report


@msr.stage
def tidy(text: str) -> str:
    return text.strip()


@pytest.fixture
def server(serving, tmp_path):
    (file := tmp_path / "guarded.toml").write_text(TOPOLOGY)
    shape = {"inputs": {"prompt": msr.Input("text")}, "ports": {"text": msr.Port("text")}}
    engine = msr.Engine.load(
        file, runners=msr.StageRegistry([msr.Runner("reports", build=Reports, **shape), tidy])
    )
    engine.stage("guard").report = msr.Usage(prompt_tokens=50, completion_tokens=1, stop_reason="stop")
    engine.stage("writer").report = msr.Usage(
        prompt_tokens=9, completion_tokens=20, cached_tokens=4, reasoning_tokens=15, stop_reason="length"
    )
    with serving({"omni": engine}) as server:
        yield server


def test_usage_and_the_ending_are_the_writers_and_metrics_count_every_stage(server):
    reply = server.chat("hello")
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 29)
    assert reply.usage.prompt_tokens_details.cached_tokens == 4
    assert reply.usage.completion_tokens_details.reasoning_tokens == 15
    counted = [server.metric("msr_tokens_total", stage=stage, kind="prompt") for stage in ("guard", "writer")]
    assert counted == [50, 9]
    response = server.client.responses.create(model="omni", input="hello")
    assert (response.status, response.usage.total_tokens) == ("incomplete", 29)


def test_a_model_lists_its_writers_context_and_the_servers_limits(server):
    limits = {"body_bytes": 100 << 20, "upload_bytes": 2 << 30, "context_tokens": 8192}
    assert server.client.models.retrieve("omni").msr["limits"] == limits


@pytest.mark.parametrize("count", ["12", -1, [3], 10**400], ids=["text", "negative", "list", "huge"])
def test_a_reply_is_answered_whatever_its_stage_reports(server, count):
    server.engines["omni"].stage("writer").report = {"completion_tokens": count}
    assert server.chat("hello").choices[0].message.content == "hello"
