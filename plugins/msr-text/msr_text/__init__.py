"""Text on its way to a voice: the `text.sentences` runner, and what a person would say for a piece."""

import msr_framework as msr
from msr_text._spoken import spoken_form
from msr_text._stage import Sentences

__all__ = ["msr_runners", "spoken_form"]


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    return [
        msr.Runner(
            "text.sentences",
            build=Sentences,
            pure=True,
            inputs={"text": msr.Input("text", streaming=True)},
            ports={"text": msr.Port("text")},
            batches=True,
        )
    ]
