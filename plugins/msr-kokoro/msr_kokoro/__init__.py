"""The `kokoro.voice` runner: pieces of text in, one audio chunk for each out."""

import os

import msr_framework as msr
from msr_kokoro._options import KokoroOptions

__all__ = ["msr_runners"]


def _build(ctx: msr.StageContext) -> msr.IStage:
    # ONNX Runtime reports to Microsoft by default. Only this, set before it starts, stops every event.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from msr_kokoro._stage import KokoroStage

    return KokoroStage(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    return [
        msr.Runner(
            "kokoro.voice",
            build=_build,
            pure=True,
            inputs={"text": msr.Input("text", streaming=True), "speech": msr.Input("options", optional=True)},
            ports={"audio": msr.Port("audio")},
            config=KokoroOptions,
            batches=True,
        )
    ]
