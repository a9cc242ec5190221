"""The denoiser: noise to latent frames, one denoising step a step."""

import copy
import secrets
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import WanTransformer3DModel

import msr_framework as msr
from msr_wan._checkpoint import load_model, load_scheduler
from msr_wan._options import FRAMES_PER_LATENT, PIXELS_PER_LATENT, TEXT_TOKENS, DenoiserConfig, with_sampling


@dataclass
class _Denoising:
    options: DenoiserConfig
    seed: int
    # A multistep scheduler remembers earlier predictions, so each request has its own.
    scheduler: Any
    positive: torch.Tensor
    negative: torch.Tensor
    latents: torch.Tensor
    done: int = 0


class Denoiser(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._scheduler = load_scheduler(ctx)
        self._model = load_model(ctx, "transformer", WanTransformer3DModel, ctx.config.precision)

    def admit(self, seat: msr.Seat) -> None:
        with_sampling(self.ctx.config, seat)

    def prepare(self, seat: msr.Seat) -> msr.Step | None:
        try:
            options = with_sampling(self.ctx.config, seat)
            positive, negative = self._text(seat, "positive"), self._text(seat, "negative")
        except ValueError as error:
            return seat.fail(str(error))
        seed = secrets.randbits(32) if options.seed is None else options.seed
        scheduler = copy.deepcopy(self._scheduler)
        scheduler.set_timesteps(options.steps, device=self.ctx.device)
        scheduler.set_begin_index(0)
        seat.state = _Denoising(options, seed, scheduler, positive, negative, self._noise(options, seed))
        seat.progress(0, options.steps)
        return None

    def step(self, seat: msr.Seat) -> msr.Step:
        state: _Denoising = seat.state
        timestep = state.scheduler.timesteps[state.done]
        flow = self._predict(state.latents, timestep, state.positive)
        if state.options.guidance > 1:
            unguided = self._predict(state.latents, timestep, state.negative)
            flow = unguided + state.options.guidance * (flow - unguided)
        state.latents = state.scheduler.step(flow, timestep, state.latents).prev_sample
        state.done += 1
        # This also waits for the device, so progress is true and a cancel has no queued steps to sit out.
        if not state.latents.isfinite().all():
            return seat.fail(f"the latents stopped being finite at denoising step {state.done}")
        seat.progress(state.done, state.options.steps)
        if state.done < state.options.steps:
            return msr.Step.MORE
        seat.emit("latents", state.latents[0].transpose(0, 1))
        return msr.Step.DONE

    def diagnostics(self, seat: msr.Seat) -> dict[str, int]:
        return {} if seat.state is None else {"seed": seat.state.seed, "steps": seat.state.done}

    def _text(self, seat: msr.Seat, name: str) -> torch.Tensor:
        embeds = seat.inputs[name].value
        width = self._model.config.text_dim
        if embeds is None or embeds.shape[1:] != (width,) or len(embeds) > TEXT_TOKENS:
            found = "nothing" if embeds is None else list(embeds.shape)
            raise ValueError(
                f"'{name}' must be embeddings of shape [up to {TEXT_TOKENS}, {width}], not {found}"
            )
        embeds = embeds.to(self.ctx.device, self._model.dtype)
        return torch.nn.functional.pad(embeds, (0, 0, 0, TEXT_TOKENS - len(embeds)))[None]

    def _noise(self, options: DenoiserConfig, seed: int) -> torch.Tensor:
        frames = (options.frames - 1) // FRAMES_PER_LATENT + 1
        size = (options.height // PIXELS_PER_LATENT, options.width // PIXELS_PER_LATENT)
        shape = (1, self._model.config.in_channels, frames, *size)
        # Drawn on the CPU, so that a seed means the same noise on every device.
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(self.ctx.device)

    def _predict(self, latents: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        flow: torch.Tensor = self._model(latents.to(text.dtype), timestep.expand(1), text).sample
        return flow
