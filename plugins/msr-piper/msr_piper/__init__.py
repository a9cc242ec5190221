"""The `piper.voice` runner: pieces of text in, one audio chunk for each out."""

import os

import msr_framework as msr
from msr_piper._options import PiperOptions

__all__ = ["msr_runners"]


def _build(ctx: msr.StageContext) -> msr.IStage:
    # ONNX Runtime reports to Microsoft by default. Only this, set before it starts, stops every event.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from msr_piper._stage import PiperStage

    return PiperStage(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    return [
        msr.Runner(
            "piper.voice",
            build=_build,
            pure=True,
            inputs={"text": msr.Input("text", streaming=True), "speech": msr.Input("options", optional=True)},
            ports={"audio": msr.Port("audio")},
            config=PiperOptions,
            batches=True,
        )
    ]
