"""Qwen3-Omni for MSR: five runners, and the topology `qwen3-omni` that joins them."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import msr_framework as msr
from msr_qwen_omni._config import AudioConfig, TalkerConfig, ThinkerConfig, VisionConfig, VocoderConfig

__all__: list[str] = []

_IMAGE, _CONTEXT = "qwen_omni.image", "qwen_omni.context"


def _lazily(module: str, name: str) -> Callable[[msr.StageContext], msr.IStage]:
    def build(ctx: msr.StageContext) -> msr.IStage:
        stage: msr.IStage = vars(import_module(f"{__name__}.{module}"))[name](ctx)
        return stage

    return build


def _pulling(*prefixes: str) -> Callable[[msr.StageContext], None]:
    def pull(ctx: msr.StageContext) -> None:
        from msr_qwen_omni._checkpoint import Checkpoint

        Checkpoint(ctx).fetch(prefixes)

    return pull


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    return [
        msr.Runner(
            "qwen_omni.audio_encoder",
            build=_lazily("_encoders", "AudioEncoder"),
            pure=True,
            on_pull=_pulling("thinker.audio_tower."),
            inputs={"audio": msr.Input("audio")},
            ports={"embeds": msr.Port("embeds")},
            config=AudioConfig,
        ),
        msr.Runner(
            "qwen_omni.vision_encoder",
            build=_lazily("_encoders", "VisionEncoder"),
            pure=True,
            on_pull=_pulling("thinker.visual."),
            inputs={"image": msr.Input("image")},
            ports={"features": msr.Port(_IMAGE)},
            config=VisionConfig,
        ),
        msr.Runner(
            "qwen_omni.thinker",
            build=_lazily("_thinker", "Thinker"),
            pure=True,
            on_pull=_pulling("thinker.model.", "thinker.lm_head."),
            inputs={
                "messages": msr.Input("messages", optional=True),
                "image": msr.Input(_IMAGE, optional=True),
                "audio": msr.Input("embeds", optional=True),
                "prompt": msr.Input("text", optional=True),
                "sampling": msr.Input("options", optional=True),
            },
            ports={
                "text": msr.Port("text"),
                "reasoning": msr.Port("text"),
                "context": msr.Port(_CONTEXT),
                "embeds": msr.Port("embeds"),
            },
            config=ThinkerConfig,
            batches=True,
        ),
        msr.Runner(
            "qwen_omni.talker",
            build=_lazily("_talker", "Talker"),
            pure=True,
            on_pull=_pulling("talker."),
            inputs={
                "context": msr.Input(_CONTEXT, streaming=True),
                "embeds": msr.Input("embeds", streaming=True),
                "speech": msr.Input("options", optional=True),
            },
            ports={"codes": msr.Port("codec")},
            config=TalkerConfig,
            batches=True,
        ),
        msr.Runner(
            "qwen_omni.vocoder",
            build=_lazily("_vocoder", "Vocoder"),
            pure=True,
            on_pull=_pulling("code2wav."),
            inputs={"codes": msr.Input("codec", streaming=True)},
            ports={"audio": msr.Port("audio")},
            config=VocoderConfig,
            batches=True,
        ),
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {"qwen3-omni": Path(__file__).with_name("topology.toml")}
