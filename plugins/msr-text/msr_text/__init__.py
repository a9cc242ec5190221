"""The `text.sentences` runner: streamed text in, speakable pieces out."""

import msr_framework as msr
from msr_text._stage import Sentences

__all__ = ["msr_runners"]


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    return [
        msr.Runner(
            "text.sentences",
            build=Sentences,
            inputs={"text": msr.Input("text", streaming=True)},
            ports={"text": msr.Port("text")},
            batches=True,
        )
    ]
