"""A model that uses tools: the runner `agent.loop`, and the topologies `agent` and `voice-agent`."""

from pathlib import Path

import msr_framework as msr
from msr_agent._config import Config

__all__: list[str] = []


def _build(ctx: msr.StageContext) -> msr.IStage:
    from msr_agent._loop import Loop

    return Loop(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    inputs = {
        "messages": "messages",
        "transcript": "text",
        "prompt": "text",
        "image_text": "text",
        "image_embeds": "embeds",
        "sampling": "options",
        "tools": "tools",
    }
    ports = {"text": "text", "reasoning": "text", "tool_calls": "tool_calls", "steps": "messages"}
    return [
        msr.Runner(
            "agent.loop",
            build=_build,
            # It has no files, and a download must start no server.
            on_pull=lambda ctx: None,
            # It waits for a guess to be confirmed before it runs any tool.
            pure=True,
            inputs={name: msr.Input(kind, optional=True) for name, kind in inputs.items()},
            ports={name: msr.Port(kind) for name, kind in ports.items()},
            config=Config,
            batches=True,
        )
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {name: Path(__file__).with_name(f"{name}.toml") for name in ("agent", "voice-agent")}
