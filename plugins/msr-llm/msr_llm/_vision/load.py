"""From a stage's artifact to its family's image encoder, and to that one's weights."""

import functools
import glob
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

import msr_framework as msr
import msr_kernels
from msr_framework.modeling import read_config
from msr_llm._loading.checkpoint import WEIGHT_FILES, Checkpoint
from msr_llm._model.architecture import Unsupported, code_version
from msr_llm._model.family import Family
from msr_llm._model.tower import Tower, TowerWeights
from msr_llm._model.vision import Vision


@attrs.frozen
class FoundVision:
    """What is known of an encoder without its weights."""

    vision: Vision
    path: Path
    fetch: Callable[[], list[Path]]
    """Downloads the weights, and gives the files that they depend on."""
    read: Callable[..., Tensor]
    """From a tensor's name within the encoder, and its shape."""


def find_vision(ctx: msr.StageContext) -> FoundVision:
    name = _only_mmproj(ctx.list_files())
    path = ctx.fetch("*config.json") if name is None else ctx.fetch(glob.escape(name)) / name
    try:
        return _in_mmproj(ctx, path) if path.is_file() else _in_checkpoint(ctx, Checkpoint(path))
    except KeyError as error:
        raise ValueError(f"the settings of the image encoder in {path} lack {error}") from error


def open_tower(ctx: msr.StageContext, found: FoundVision, precision: str) -> Tower:
    """It is read once for all the stages and runtimes that share resources."""
    vision, weights = found.vision, partial(TowerWeights, found.read, ctx.device, precision)

    def convert() -> dict[str, Any]:
        vision.load(first := weights({}))
        return first.parts

    def first_use() -> Tower:
        files, parts = found.fetch(), {}
        if precision == "int8":
            parts = msr_kernels.converted(found.path, files, "vision int8", code_version(vision), convert)
        tower = vision.load(weights(parts))
        if ctx.device.type == "cuda":
            # Whoever shares it reads it on another stream.
            torch.cuda.current_stream().synchronize()
        return tower

    return ctx.shared.get(
        ("msr-llm", str(found.path.resolve()), f"vision {precision}", str(ctx.device)), first_use
    )


def _only_mmproj(names: list[str]) -> str | None:
    """The encoder of a folder of GGUF files."""
    files = [name for name in names if name.lower().endswith(".gguf") and not name.startswith("._")]
    if not files or any(name.startswith("model") and ".safetensors" in name for name in names):
        return None
    if not (found := [name for name in files if "mmproj" in name.lower()]):
        raise ValueError("the artifact's GGUF files have no mmproj file beside them, and so no image encoder")
    if len(found) > 1:
        raise ValueError(
            f"the artifact has {len(found)} mmproj files; add /NAME to it for one of: {', '.join(found)}"
        )
    return found[0]


def _in_mmproj(ctx: msr.StageContext, path: Path) -> FoundVision:
    from msr_llm._loading.gguf.mmproj import open_mmproj

    try:
        kind, file = open_mmproj(path)
        settings = {"vision_config": file.settings(), "text_config": {"hidden_size": file.width}}
        return FoundVision(_made(ctx, kind, settings, file.processor()), path, lambda: [path], file.read)
    except ValueError as error:
        raise ValueError(f"cannot use {path}: {error}") from error


def _in_checkpoint(ctx: msr.StageContext, checkpoint: Checkpoint) -> FoundVision:
    try:
        family = checkpoint.architecture()
    except Unsupported as reason:
        raise ValueError(f"the model type {checkpoint.model_type!r} is not supported: {reason}") from None
    if not isinstance(family, Family) or family.vision is None or family.image_token is None:
        raise ValueError(f"this {checkpoint.model_type!r} checkpoint has no image encoder that can be run")
    vision = _made(ctx, family.vision, checkpoint.config(), _processor(checkpoint.folder))
    source, prefixes = functools.cache(checkpoint.source), vision.prefixes

    def fetch() -> list[Path]:
        # Asking the hub again would cost a round trip.
        if not checkpoint.has_weights():
            ctx.fetch(*WEIGHT_FILES)
        return checkpoint.files()

    def read(name: str, *shape: int) -> Tensor:
        # A checkpoint that was saved without its head has no `model.` before its names.
        for whole in (outer + prefix + name for prefix in prefixes for outer in ("model.", "")):
            if whole in source():
                return source().read(whole, *shape)
        raise ValueError(f"{checkpoint.folder} has no tensor {name} under {' or '.join(prefixes)}")

    return FoundVision(vision, checkpoint.folder, fetch, read)


def _made(
    ctx: msr.StageContext, kind: type[Vision], settings: Mapping[str, Any], processor: Mapping[str, Any]
) -> Vision:
    sizes = {"tiles_per_side": ctx.config.tiles_per_side, "max_tokens": ctx.config.max_tokens}
    for key, value in sizes.items():
        if value is not None and key != kind.sized_by:
            instead = f"set config.{kind.sized_by}" if kind.sized_by else "it reads every image at one size"
            raise ValueError(f"config.{key} does not apply to this model: {instead}")
    return kind(settings, processor, sizes.get(kind.sized_by or ""))


def _processor(folder: Path) -> dict[str, Any]:
    """transformers saves its settings within the whole processor's, or else in a file of their own."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    given = read_config(whole).get("image_processor") if whole.is_file() else None
    if given is None and not own.is_file():
        raise ValueError(f"{folder} has no {own.name}, which says how images are cut")
    return given or read_config(own)
