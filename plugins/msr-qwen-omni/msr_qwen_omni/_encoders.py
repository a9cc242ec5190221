"""The audio and vision encoders: transformers' own preprocessing and models, one request a step.

Lengths stay on the CPU. Every layer reads them, and on a busy GPU each such read would take milliseconds.
"""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

import msr_framework as msr
from msr_qwen_omni._checkpoint import Checkpoint

# The image processor's own limit.
MAX_ASPECT_RATIO = 200


class AudioEncoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        checkpoint = Checkpoint(ctx)
        config = checkpoint.config.thinker_config.audio_config
        # Its windows are short, and cuDNN's attention would plan anew for each length of the last one.
        config._attn_implementation = "eager"
        self._features: Any = WhisperFeatureExtractor.from_dict(checkpoint.json("preprocessor_config.json"))
        self._model = checkpoint.module(modeling.Qwen3OmniMoeAudioEncoder, config, "thinker.audio_tower.")

    def preallocate(self) -> None:
        if self.ctx.device.type == "cuda":
            self._encode(msr.Audio(torch.zeros(16000), 16000))

    def admit(self, seat: msr.Seat) -> None:
        if seat.inputs["audio"].ended and (fault := self._fault(seat.inputs["audio"].value)):
            raise ValueError(fault)

    def step(self, seat: msr.Seat) -> msr.Step:
        audio = seat.inputs["audio"].value
        if fault := self._fault(audio):
            return seat.refuse(fault)
        seat.emit("embeds", self._encode(audio))
        return msr.Step.DONE

    def _fault(self, audio: msr.Audio | None) -> str:
        shortest, longest = self._features.n_fft / self._features.sampling_rate, self.ctx.config.max_seconds
        seconds = 0 if audio is None else audio.duration
        if shortest <= seconds <= longest:
            return ""
        return f"the audio lasts {seconds:g} s; it must last from {shortest:g} s to max_seconds ({longest:g})"

    def _encode(self, audio: msr.Audio) -> Tensor:
        rate = self._features.sampling_rate
        # Left to its defaults, the extractor pads or cuts to 30 s.
        features = self._features(
            audio.mono(rate).samples.numpy(),
            sampling_rate=rate,
            padding=True,
            truncation=False,
            return_tensors="pt",
        ).input_features[0]
        length, window = torch.tensor([features.shape[1]]), self._model.n_window
        _, chunks = modeling.chunk_and_pad_features(features, length, window)
        valid = modeling.get_valid_indices(chunks, window).to(self.ctx.device)
        embeds: Tensor = self._model(
            features.to(self.ctx.device), length, valid_indices=valid
        ).last_hidden_state
        return embeds


class VisionEncoder(msr.IStage):
    """Emits `[rows, columns, levels, hidden]`: a square's embedding, then what the first layers add to it."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        checkpoint = Checkpoint(ctx)
        config = checkpoint.config.thinker_config.vision_config
        self._merge = config.spatial_merge_size
        most = ctx.config.max_tokens * (config.patch_size * self._merge) ** 2
        settings = checkpoint.json("preprocessor_config.json") | {"max_pixels": most}
        self._patches = Qwen2VLImageProcessorPil.from_dict(settings)
        self._model = checkpoint.module(modeling.Qwen3OmniMoeVisionEncoder, config, "thinker.visual.")

    def preallocate(self) -> None:
        if self.ctx.device.type == "cuda":
            self._encode(torch.zeros(64, 64, 3, dtype=torch.uint8))

    def admit(self, seat: msr.Seat) -> None:
        if seat.inputs["image"].ended and (fault := _image_fault(seat.inputs["image"].value)):
            raise ValueError(fault)

    def step(self, seat: msr.Seat) -> msr.Step:
        image = seat.inputs["image"].value
        if fault := _image_fault(image):
            return seat.refuse(fault)
        seat.emit("features", self._encode(image))
        return msr.Step.DONE

    def _encode(self, image: Tensor) -> Tensor:
        patches = self._patches(Image.fromarray(image.numpy()), return_tensors="pt")
        _, height, width = patches.image_grid_thw[0].tolist()
        patches = patches.to(self.ctx.device)
        bounds = torch.tensor([0, height * width], dtype=torch.int32)
        output = self._model(patches.pixel_values, patches.image_grid_thw, cu_seqlens=bounds)
        levels = torch.stack([output.pooler_output, *output.deepstack_features], dim=1)
        return levels.view(height // self._merge, width // self._merge, *levels.shape[1:])


def _image_fault(image: Tensor | None) -> str:
    if image is None or not image.numel():
        return "the image is empty"
    height, width = image.shape[:2]
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        return f"the image is {width} x {height}; one side may be at most {MAX_ASPECT_RATIO} times the other"
    return ""
