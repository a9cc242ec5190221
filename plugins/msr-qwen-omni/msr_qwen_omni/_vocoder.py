"""The vocoder: frames of codes to a waveform, in windows that join up to what one whole pass gives.

Its transformer looks far back, so each seat keeps that cache. Its convolutions look back only a few
frames, which each window computes again.
"""

import math
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

import msr_framework as msr
from msr_qwen_omni._checkpoint import Checkpoint
from msr_qwen_omni._replay import replayed

SAMPLE_RATE = 24_000


@attrs.define
class _Stream:
    cache: DynamicCache
    codes: Tensor
    """Frames that wait for their window."""
    recent: Tensor
    """The transformer's last outputs, `[hidden, frames]`."""
    window: int
    frames: int = 0
    samples: int = 0


class Vocoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        checkpoint = Checkpoint(ctx)
        checkpoint.require_speech()
        self._config = checkpoint.config.code2wav_config
        self._model = checkpoint.module(modeling.Qwen3OmniMoeCode2Wav, self._config, "code2wav.")
        self._hop = int(self._model.total_upsample)
        self._context, self._shortfall = _reach(self._model)

    def preallocate(self) -> None:
        size = (self._config.hidden_size, self._context + self.ctx.config.max_window)
        self._hidden = torch.zeros(size, dtype=self._model.dtype, device=self.ctx.device)
        self._replay = replayed(lambda: self._convolve(self._hidden), self.ctx.device)
        if self.ctx.device.type == "cuda":
            stream = self._open()
            self._decode(stream, stream.codes.new_zeros(stream.window, self._config.num_quantizers))

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = self._open()

    def step(self, seat: msr.Seat) -> msr.Step:
        stream: _Stream = seat.state
        source, config = seat.inputs["codes"], self._config
        for codes in source.read():
            if codes.shape[1:] != (config.num_quantizers,) or codes.is_floating_point():
                return seat.fail(f"codes must be whole numbers, [frames, {config.num_quantizers}]")
            stream.codes = torch.cat([stream.codes, codes.to(stream.codes)])
        ended = source.ended
        if len(stream.codes) >= (1 if ended else stream.window):
            codes, stream.codes = stream.codes[: stream.window], stream.codes[stream.window :]
            # On a GPU, an index out of range would take the device down for every request.
            if ((codes < 0) | (codes >= config.codebook_size)).any():
                return seat.fail(f"codes must be from 0 to {config.codebook_size - 1}")
            seat.emit("audio", msr.Audio(self._decode(stream, codes), SAMPLE_RATE))
            stream.window = min(2 * stream.window, self.ctx.config.max_window)
        if ended:
            return msr.Step.MORE if len(stream.codes) else msr.Step.DONE
        return msr.Step.MORE if len(stream.codes) >= stream.window else msr.Step.BLOCKED

    def _open(self) -> _Stream:
        return _Stream(
            cache=DynamicCache(config=self._config),
            codes=torch.empty(0, self._config.num_quantizers, dtype=torch.long, device=self.ctx.device),
            recent=self._hidden[:, :0],
            window=min(self.ctx.config.first_window, self.ctx.config.max_window),
        )

    def _decode(self, stream: _Stream, codes: Tensor) -> Tensor:
        """The samples that these frames complete."""
        model = self._model
        embeds = model.code_embedding(codes.T[None] + model.code_offset).mean(1)
        # By position, because the cache's keyword differs between versions of transformers.
        fresh = model.pre_transformer(None, None, None, stream.cache, embeds, use_cache=True)
        hidden = torch.cat([stream.recent, fresh.last_hidden_state[0].T], dim=1)
        origin = (stream.frames - stream.recent.shape[1]) * self._hop
        stream.recent, stream.frames = hidden[:, -self._context :], stream.frames + len(codes)
        start, stream.samples = stream.samples, stream.frames * self._hop - self._shortfall
        return self._waveform(hidden)[start - origin : stream.samples - origin].to("cpu", torch.float32)

    def _waveform(self, hidden: Tensor) -> Tensor:
        if hidden.is_cpu:
            return self._convolve(hidden)
        # What lies to the right in the graph's buffer reaches only samples that are not sent.
        self._hidden.zero_()[:, : hidden.shape[1]] = hidden
        return self._replay()

    def _convolve(self, hidden: Tensor) -> Tensor:
        hidden = hidden[None]
        for block in [*(block for pair in self._model.upsample for block in pair), *self._model.decoder]:
            hidden = block(hidden)
        return hidden[0, 0].clamp(-1, 1)


def _reach(model: Any) -> tuple[int, int]:
    """The frames of context that make a window exact, and the samples at the end that need a later frame."""
    back = ahead = 0
    for part in [*model.upsample.modules(), *model.decoder.modules()]:
        if isinstance(part, modeling.Qwen3OmniMoeCausalConvNet):
            back += part.padding
        elif isinstance(part, modeling.Qwen3OmniMoeCausalTransConvNet):
            stride = part.conv.stride[0]
            back, ahead = back * stride, ahead * stride + part.right_pad
    return math.ceil((back + ahead) / model.total_upsample), ahead
