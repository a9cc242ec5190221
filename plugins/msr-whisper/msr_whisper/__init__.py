"""Speech recognition with Whisper, as a plugin for MSR."""

from pathlib import Path
from typing import Literal

import attrs

import msr_framework as msr

__all__: list[str] = []


@attrs.frozen
class _Config:
    precision: Literal["auto", "fp32"] = attrs.field(
        default="auto",
        metadata={"help": "auto is the fast path for the device; fp32 gives transformers' greedy text."},
    )
    max_seconds: int = attrs.field(
        default=4 * 3600,
        validator=attrs.validators.gt(0),
        metadata={"help": "Longer audio is refused."},
    )
    language: str | None = attrs.field(
        default=None,
        metadata={
            "help": "For a request that names none. auto detects it, even if the checkpoint names one."
        },
    )
    vad: bool = attrs.field(
        default=True,
        metadata={
            "help": "Whether what a speech detector takes for music or noise needs clear words to count."
        },
    )


def _build(ctx: msr.StageContext) -> msr.IStage:
    from msr_whisper._stage import Transcriber

    return Transcriber(ctx)


def _pull(ctx: msr.StageContext) -> None:
    from msr_whisper._checkpoint import fetch

    fetch(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    inputs = {
        "audio": msr.Input("audio"),
        "language": msr.Input("text", optional=True),
        "transcription": msr.Input("options", optional=True),
    }
    ports = {"text": msr.Port("text"), "segments": msr.Port("segments")}
    return [
        msr.Runner(
            "whisper.transcriber",
            build=_build,
            pure=True,
            on_pull=_pull,
            inputs=inputs,
            ports=ports,
            config=_Config,
            batches=True,
        )
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {"transcribe": Path(__file__).with_name("topology.toml")}
