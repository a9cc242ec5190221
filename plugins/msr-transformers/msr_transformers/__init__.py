"""Embedders, rerankers, classifiers and other models from the hub, as a plugin for MSR."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import attrs

import msr_framework as msr
from msr_transformers import _config
from msr_transformers._text import rewrite

__all__: list[str] = []

_TEXT = {"text": msr.Input("text"), "options": msr.Input("options", optional=True)}
_IMAGE = {"image": msr.Input("image")}
_SPEECH = {
    "audio": msr.Input("audio"),
    "language": msr.Input("text", optional=True),
    "transcription": msr.Input("options", optional=True),
}


def _runner(name: str, stage: str, config: type, inputs: Mapping[str, msr.Input], **ports: str) -> msr.Runner:
    def imported() -> Any:
        """Only at load, since its module imports torch."""
        return pkgutil.resolve_name(f"{__name__}.{stage}")

    return msr.Runner(
        f"hf.{name}",
        build=lambda ctx: imported()(ctx),
        on_pull=lambda ctx: imported().fetch(ctx),
        inputs=inputs,
        ports={port: msr.Port(kind) for port, kind in ports.items()},
        config=config,
        batches=True,
        pure=True,
    )


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    labels, pair = {"label": "text", "scores": "data"}, {"query": msr.Input("text"), **_TEXT}
    return [
        _runner("embed", "_text.embed:Embed", _config.Embed, _TEXT, embedding="embeds"),
        _runner("rerank", "_text.classify:Rerank", _config.Rerank, pair, score="data"),
        _runner("classify_text", "_text.classify:Classify", _config.ClassifyText, _TEXT, **labels),
        _runner("entities", "_text.entities:Entities", _config.Text, _TEXT, entities="data"),
        attrs.evolve(cast(msr.Runner, rewrite.Rewrite), on_pull=rewrite.fetch),
        _runner("classify_image", "_images:Classify", _config.ClassifyImage, _IMAGE, **labels),
        _runner("detect", "_images:Detect", _config.Detect, _IMAGE, objects="data", crops="images"),
        _runner("transcriber", "_speech:Transcriber", _config.Speech, _SPEECH, text="text"),
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {name: Path(__file__).with_name(f"{name}.toml") for name in ("embed", "rerank")}
