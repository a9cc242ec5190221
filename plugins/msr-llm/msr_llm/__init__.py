"""Language models for MSR: the runner `llm.backbone` and the topology `chat`."""

from pathlib import Path

import msr_framework as msr
from msr_llm._config import Config

__all__: list[str] = []


def _build(ctx: msr.StageContext) -> msr.IStage:
    from msr_llm._stage import Backbone

    return Backbone(ctx)


def _pull_files(ctx: msr.StageContext) -> None:
    from msr_llm._loading.pull import pull

    pull(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    inputs = {
        "messages": msr.Input("messages", optional=True),
        "transcript": msr.Input("text", optional=True),
        "prompt": msr.Input("text", optional=True),
        "image_text": msr.Input("text", optional=True),
        "image_embeds": msr.Input("embeds", optional=True),
        "sampling": msr.Input("options", optional=True),
        "tools": msr.Input("tools", optional=True),
    }
    ports = {"text": msr.Port("text"), "reasoning": msr.Port("text"), "tool_calls": msr.Port("tool_calls")}
    return [
        msr.Runner(
            "llm.backbone",
            build=_build,
            pure=True,
            on_pull=_pull_files,
            inputs=inputs,
            ports=ports,
            config=Config,
            batches=True,
        )
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {"chat": Path(__file__).with_name("chat.toml")}
