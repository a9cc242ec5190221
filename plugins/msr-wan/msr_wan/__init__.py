"""Wan 2.1 text-to-video as three runners, and the `text-to-video` topology."""

from collections.abc import Callable
from pathlib import Path

import msr_framework as msr
from msr_wan._options import DecoderConfig, DenoiserConfig, EncoderConfig

__all__ = ["msr_runners", "msr_topologies"]


def _build_encoder(ctx: msr.StageContext) -> msr.IStage:
    from msr_wan._encoder import TextEncoder

    return TextEncoder(ctx)


def _build_denoiser(ctx: msr.StageContext) -> msr.IStage:
    from msr_wan._denoiser import Denoiser

    return Denoiser(ctx)


def _build_decoder(ctx: msr.StageContext) -> msr.IStage:
    from msr_wan._decoder import Decoder

    return Decoder(ctx)


def _pulling(*parts: str) -> Callable[[msr.StageContext], None]:
    def pull(ctx: msr.StageContext) -> None:
        from msr_wan._checkpoint import fetch_part

        for part in parts:
            fetch_part(ctx, part)

    return pull


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    sampling = msr.Input("options", optional=True)
    return [
        msr.Runner(
            "wan.text_encoder",
            build=_build_encoder,
            pure=True,
            on_pull=_pulling("tokenizer", "text_encoder"),
            inputs={"prompt": msr.Input("text"), "sampling": sampling},
            ports={"positive": msr.Port("embeds"), "negative": msr.Port("embeds")},
            config=EncoderConfig,
            batches=True,
        ),
        msr.Runner(
            "wan.denoiser",
            build=_build_denoiser,
            pure=True,
            on_pull=_pulling("scheduler", "transformer"),
            inputs={"positive": msr.Input("embeds"), "negative": msr.Input("embeds"), "sampling": sampling},
            ports={"latents": msr.Port("hidden")},
            config=DenoiserConfig,
            batches=True,
        ),
        msr.Runner(
            "wan.decoder",
            build=_build_decoder,
            pure=True,
            on_pull=_pulling("vae"),
            inputs={"latents": msr.Input("hidden")},
            ports={"video": msr.Port("video")},
            config=DecoderConfig,
            batches=True,
        ),
    ]


@msr.hookimpl
def msr_topologies() -> dict[str, Path]:
    return {"text-to-video": Path(__file__).with_name("text-to-video.toml")}
