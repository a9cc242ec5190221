"""Language models for MSR: the runners `llm.backbone` and `llm.vision`, and the topology `chat`."""

from pathlib import Path

import msr_framework as msr
from msr_llm._config import Config
from msr_llm._vision.config import VisionConfig

__all__: list[str] = []


def _build(ctx: msr.StageContext) -> msr.IStage:
    from msr_llm._stage import Backbone

    return Backbone(ctx)


def _pull_files(ctx: msr.StageContext) -> None:
    from msr_llm._loading.pull import pull

    pull(ctx)


def _build_vision(ctx: msr.StageContext) -> msr.IStage:
    from msr_llm._vision.stage import Encoder

    return Encoder(ctx)


def _pull_vision(ctx: msr.StageContext) -> None:
    from msr_llm._vision.load import find_vision

    find_vision(ctx).fetch()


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
        ),
        msr.Runner(
            "llm.vision",
            build=_build_vision,
            pure=True,
            on_pull=_pull_vision,
            inputs={"image": msr.Input("image", optional=True), "images": msr.Input("images", optional=True)},
            ports={"placeholder": msr.Port("text"), "embeds": msr.Port("embeds")},
            config=VisionConfig,
            batches=True,
            one_of=("image", "images"),
        ),
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {"chat": Path(__file__).with_name("chat.toml")}
