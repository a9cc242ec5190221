"""The video decoder: one latent frame a step, streamed as the frames it stands for."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

import msr_framework as msr
from msr_wan._checkpoint import load_model


@dataclass
class _Decoding:
    latents: torch.Tensor
    # Each causal convolution's last inputs, which `AutoencoderKLWan.decode` would keep on the shared model.
    history: list[Any]
    done: int = 0


class Decoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        # Wan's decoder loses visible quality in half precision.
        self._vae = load_model(ctx, "vae", AutoencoderKLWan, "fp32")
        self._convolutions = sum(isinstance(part, WanCausalConv3d) for part in self._vae.decoder.modules())
        self._mean = torch.tensor(self._vae.config.latents_mean, device=ctx.device).view(-1, 1, 1, 1)
        self._scale = 1 / torch.tensor(self._vae.config.latents_std, device=ctx.device).view(-1, 1, 1, 1)

    def prepare(self, seat: msr.Seat) -> None:
        latents = seat.inputs["latents"].value
        if latents is None or not len(latents):
            return
        channels = self._vae.config.z_dim
        if latents.ndim != 4 or latents.shape[1] != channels:
            raise ValueError(
                f"latents must have shape [time, {channels}, height, width], not {list(latents.shape)}"
            )
        latents = latents.to(self.ctx.device, torch.float32).transpose(0, 1).contiguous()[None]
        latents = self._vae.post_quant_conv(latents / self._scale + self._mean)
        seat.state = _Decoding(latents, [None] * self._convolutions)

    def step(self, seat: msr.Seat) -> msr.Step:
        state: _Decoding | None = seat.state
        if state is None:
            return msr.Step.DONE
        latent = state.latents[:, :, state.done : state.done + 1]
        pixels = self._vae.decoder(latent, feat_cache=state.history, feat_idx=[0], first_chunk=not state.done)
        frames = ((pixels[0] * 0.5 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)
        seat.emit("video", msr.Video(frames.permute(1, 2, 3, 0).contiguous().cpu(), self.ctx.config.fps))
        state.done += 1
        total = state.latents.shape[2]
        seat.progress(state.done, total)
        return msr.Step.MORE if state.done < total else msr.Step.DONE
