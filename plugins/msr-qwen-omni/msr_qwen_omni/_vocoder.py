"""The vocoder: frames of codes to a waveform, in windows that join up to what one whole pass gives.

Its transformer looks back some hundreds of frames and its convolutions about ten. Each window computes
both again, which a GPU does in one graph more quickly than a cache could be kept.
"""

import math
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

import msr_framework as msr
from msr_framework.modeling import capture_graph
from msr_qwen_omni._checkpoint import Checkpoint

SAMPLE_RATE = 24_000


@attrs.define
class _Stream:
    window: int
    codes: Tensor
    frames: int = 0
    """How many of the codes have been decoded."""
    samples: int = 0


class Vocoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        checkpoint = Checkpoint(ctx)
        checkpoint.require_speech()
        config = self._config = checkpoint.config.code2wav_config
        self._model = checkpoint.module(modeling.Qwen3OmniMoeCode2Wav, config, "code2wav.")
        self._hop = int(self._model.total_upsample)
        self._near, self._shortfall = _reach(self._model)
        self._far = self._near + config.num_hidden_layers * (config.sliding_window - 1)

    def preallocate(self) -> None:
        window, device = self.ctx.config.max_window, self.ctx.device
        places = torch.arange(self._far + window, device=device)
        distance = places[:, None] - places
        self._visible = (distance >= 0) & (distance < self._config.sliding_window)
        codes = self._codes = places.new_zeros(len(places), self._config.num_quantizers)
        chosen = self._chosen = places[: self._near + window]
        if device.type == "cuda":
            self._replay = capture_graph(lambda: self._forward(codes, chosen))

    def prepare(self, seat: msr.Seat) -> None:
        window = min(self.ctx.config.first_window, self.ctx.config.max_window)
        seat.state = _Stream(window, torch.empty(0, self._config.num_quantizers, dtype=torch.long))

    def step(self, seat: msr.Seat) -> msr.Step:
        stream: _Stream = seat.state
        source, count, size = seat.inputs["codes"], self._config.num_quantizers, self._config.codebook_size
        for chunk in source.read():
            # On a GPU, an index out of range would take the device down for every request.
            codes = chunk.cpu()
            if (
                codes.shape[1:] != (count,)
                or codes.is_floating_point()
                or ((codes < 0) | (codes >= size)).any()
            ):
                return seat.fail(f"codes must be whole numbers from 0 to {size - 1}, as [frames, {count}]")
            stream.codes = torch.cat([stream.codes, codes])
        ended, end = source.ended, stream.frames + stream.window
        if len(stream.codes) >= (stream.frames + 1 if ended else end):
            seat.emit("audio", msr.Audio(self._decode(stream, min(end, len(stream.codes))), SAMPLE_RATE))
            stream.window = min(2 * stream.window, self.ctx.config.max_window)
        waiting = len(stream.codes) - stream.frames
        if ended:
            return msr.Step.MORE if waiting else msr.Step.DONE
        return msr.Step.MORE if waiting >= stream.window else msr.Step.BLOCKED

    def _decode(self, stream: _Stream, end: int) -> Tensor:
        """The samples that the frames up to `end` complete."""
        far, near = (max(stream.frames - reach, 0) for reach in (self._far, self._near))
        codes = stream.codes[far:end]
        if self.ctx.device.type == "cuda":
            # What lies to the right in the graph's buffers reaches only samples that are not sent.
            self._codes.zero_()[: len(codes)] = codes
            torch.arange(near - far, near - far + len(self._chosen), out=self._chosen)
            waveform = self._replay()
        else:
            waveform = self._forward(codes, torch.arange(near - far, end - far))
        start, origin = stream.samples, near * self._hop
        stream.frames, stream.samples = end, end * self._hop - self._shortfall
        return waveform[start - origin : stream.samples - origin].to("cpu", torch.float32)

    def _forward(self, codes: Tensor, chosen: Tensor) -> Tensor:
        """The model's own pass, but with the convolutions over only the chosen frames."""
        model = self._model
        embeds = model.code_embedding(codes.T[None] + model.code_offset).mean(1)
        masks = {"sliding_attention": self._visible[None, None, : len(codes), : len(codes)]}
        states = model.pre_transformer(inputs_embeds=embeds, attention_mask=masks, use_cache=False)
        hidden: Tensor = states.last_hidden_state[:, chosen].mT
        for block in [*(block for pair in model.upsample for block in pair), *model.decoder]:
            hidden = block(hidden)
        return hidden[0, 0].clamp(-1, 1)


def _reach(model: Any) -> tuple[int, int]:
    """The frames that the convolutions look back, and the samples at the end that need a later frame."""
    back = ahead = 0
    for part in [*model.upsample.modules(), *model.decoder.modules()]:
        if isinstance(part, modeling.Qwen3OmniMoeCausalConvNet):
            back += part.padding
        elif isinstance(part, modeling.Qwen3OmniMoeCausalTransConvNet):
            stride = part.conv.stride[0]
            back, ahead = back * stride, ahead * stride + part.right_pad
    return math.ceil((back + ahead) / model.total_upsample), ahead
