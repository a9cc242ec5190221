"""SmolVLM's image encoder for MSR: the runner `smolvlm.encoder`, which feeds `llm.backbone`."""

from typing import Literal

import attrs

import msr_framework as msr

__all__: list[str] = []


@attrs.frozen
class _Config:
    tiles_per_side: int | None = attrs.field(
        default=None,
        # The model's vocabulary names rows and columns up to the sixth.
        validator=attrs.validators.optional([attrs.validators.ge(1), attrs.validators.le(6)]),
        metadata={"help": "Tiles along the longer side, 1 to 6. Unset: the model's own. Fewer are quicker."},
    )
    precision: Literal["auto", "bf16", "fp32"] = attrs.field(
        default="auto", metadata={"help": "The weights' format; auto is int8 on a CPU and bf16 on a GPU."}
    )


def _build(ctx: msr.StageContext) -> msr.IStage:
    from msr_smolvlm._stage import Encoder

    return Encoder(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    inputs = {"image": msr.Input("image", optional=True), "images": msr.Input("images", optional=True)}
    ports = {"placeholder": msr.Port("text"), "embeds": msr.Port("embeds")}
    return [
        msr.Runner(
            "smolvlm.encoder",
            build=_build,
            pure=True,
            inputs=inputs,
            ports=ports,
            config=_Config,
            batches=True,
            one_of=tuple(inputs),
        )
    ]
