"""Speech recognition with NVIDIA's Parakeet TDT, as a plugin for MSR."""

from typing import Literal

import attrs

import msr_framework as msr

__all__: list[str] = []


@attrs.frozen
class _Config:
    precision: Literal["auto", "fp32"] = attrs.field(
        default="auto", metadata={"help": "auto is int8 on a CPU and bf16 on a GPU; fp32 is exact."}
    )
    max_seconds: int = attrs.field(
        default=4 * 3600, validator=attrs.validators.gt(0), metadata={"help": "Longer audio is refused."}
    )
    language: str | None = attrs.field(
        default=None, metadata={"help": "For a request that names none. It rules out other alphabets."}
    )
    languages: tuple[str, ...] = attrs.field(
        default=(), metadata={"help": "The codes that the checkpoint knows, in place of its model card's."}
    )
    vad: bool = attrs.field(
        default=True, metadata={"help": "Whether a speech detector sets long pauses, music and noise apart."}
    )


def _build(ctx: msr.StageContext) -> msr.IStage:
    from msr_parakeet._stage import Transcriber

    return Transcriber(ctx)


def _pull(ctx: msr.StageContext) -> None:
    from msr_parakeet._checkpoint import fetch

    fetch(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    runner = msr.Runner(
        "parakeet.transcriber",
        build=_build,
        on_pull=_pull,
        config=_Config,
        inputs={
            "audio": msr.Input("audio"),
            "language": msr.Input("text", optional=True),
            "transcription": msr.Input("options", optional=True),
        },
        ports={"text": msr.Port("text"), "segments": msr.Port("segments")},
        batches=True,
        pure=True,
    )
    return [runner]
