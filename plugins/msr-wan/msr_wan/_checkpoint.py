"""Checks that an artifact is a Wan 2.1 text-to-video checkpoint, and loads its parts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

import msr_framework as msr
from msr_framework.modeling import Tensors, own_weights, read_config
from msr_wan._options import Precision

_SUPPORTED = (
    "msr-wan runs Wan 2.1 text-to-video in diffusers' layout, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
)
_CLASSES = {
    "text_encoder": ("UMT5EncoderModel",),
    "transformer": ("WanTransformer3DModel",),
    "vae": ("AutoencoderKLWan",),
    "scheduler": ("UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"),
}


def _unsupported(index: dict[str, Any]) -> str | None:
    if index.get("_class_name") != "WanPipeline":
        return f"a {index.get('_class_name')} checkpoint"
    if index.get("boundary_ratio") is not None:
        return "Wan 2.2 A14B, with its two denoisers (boundary_ratio),"
    if index.get("expand_timesteps"):
        return "Wan 2.2 TI2V (expand_timesteps)"
    for part, classes in _CLASSES.items():
        _, name = index.get(part, (None, None))
        if name not in classes:
            return f"a {part} of class {name}"
    return None


def fetch_part(ctx: msr.StageContext, part: str) -> Path:
    """The folder of one part. Nothing large is downloaded for a checkpoint that would be refused."""
    # Wan's original layout has only config.json; asking for it too lets that layout be refused by name.
    file = ctx.fetch("model_index.json", "config.json") / "model_index.json"
    if not file.is_file():
        raise ValueError(f"there is no model_index.json in {file.parent}; {_SUPPORTED}")
    if what := _unsupported(read_config(file)):
        raise ValueError(f"{what} is not supported; {_SUPPORTED}")
    return ctx.fetch(f"{part}/*.json", f"{part}/*.safetensors") / part


def load_scheduler(ctx: msr.StageContext) -> Any:
    folder = fetch_part(ctx, "scheduler")
    _, name = read_config(folder.parent / "model_index.json")["scheduler"]
    classes: list[Any] = [diffusers.UniPCMultistepScheduler, diffusers.FlowMatchEulerDiscreteScheduler]
    return {cls.__name__: cls for cls in classes}[name].from_pretrained(folder)


def load_model(ctx: msr.StageContext, part: str, cls: Any, precision: Precision) -> Any:
    """One part's weights on the stage's device, shared with any other stage that has the same."""
    half = precision == "bf16" or (precision == "auto" and ctx.device.type == "cuda")
    dtype = torch.bfloat16 if half else torch.float32
    folder = fetch_part(ctx, part)

    # transformers warns of the old name, and diffusers knows the new one only from 0.40.
    typed = {"dtype" if part == "text_encoder" else "torch_dtype": dtype}

    def load() -> Any:
        _check_files(folder)
        with _no_progress_bars():
            model, report = cls.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True, **typed
            )
        # The libraries only warn, and go on with weights that were never set.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{folder} lacks {len(missing)} of its weights, such as {missing[0]}")
        return own_weights(model, ctx.device).requires_grad_(False)

    return ctx.shared.get(("wan", folder, dtype, ctx.device), load)


def _check_files(folder: Path) -> None:
    """The libraries would load damaged settings and weights without a word."""
    read_config(folder / "config.json")
    for file in folder.glob("*.safetensors"):
        tensors = Tensors(file, mapped=True)
        for name in tensors.names():
            tensors.stored(name)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    with ExitStack() as restore:
        for bars in (diffusers.utils.logging, transformers.utils.logging):
            if bars.is_progress_bar_enabled():
                bars.disable_progress_bar()
                restore.callback(bars.enable_progress_bar)
        yield
