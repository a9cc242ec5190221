"""Who spoke each part of a transcript, as a plugin for MSR."""

import os
from pathlib import Path
from typing import Any

import attrs

import msr_framework as msr

__all__: list[str] = []


@attrs.frozen
class _Config:
    threshold: float = attrs.field(
        # In the tuning talks, two voices were at most 0.32 alike, and one began to fall in two at 0.45.
        default=0.38,
        validator=[attrs.validators.gt(0), attrs.validators.lt(1)],
        metadata={"help": "How alike two voices must be to count as one. A higher one finds more speakers."},
    )


@msr.stage(pure=True)
def word_times(transcription: dict[str, Any] | None = None) -> dict[str, Any]:
    """A request's options for a transcriber, asking for the times of words too."""
    return {**(transcription or {}), "timestamps": "word"}


def _build(ctx: msr.StageContext) -> msr.IStage:
    # The only way to stop all of ONNX Runtime's reports to Microsoft is to set this before it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from msr_speakers._stage import Labeller

    return Labeller(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    inputs = {
        "audio": msr.Input("audio"),
        "segments": msr.Input("segments"),
        "speakers": msr.Input("data", optional=True),
    }
    ports = {"segments": msr.Port("segments"), "text": msr.Port("text")}
    return [
        msr.Runner(
            "speakers.label",
            build=_build,
            pure=True,
            inputs=inputs,
            ports=ports,
            config=_Config,
            batches=True,
        )
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {"meeting": Path(__file__).with_name("topology.toml")}
