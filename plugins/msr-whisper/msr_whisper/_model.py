"""A loaded checkpoint. It is read-only, so stages may share it."""

from pathlib import Path

import torch

from msr_whisper._checkpoint import Weights, read_alignment_heads, read_shape
from msr_whisper._decoder import Decoder
from msr_whisper._encoder import Encoder
from msr_whisper._layers import can_pack, half_linear, plain_linear
from msr_whisper._vocabulary import Vocabulary


class Model:
    def __init__(self, folder: Path, device: torch.device, exact: bool) -> None:
        self.device = device
        #: A GPU encodes a whole window in a few milliseconds, and its graph needs one fixed size.
        self.thins = device.type != "cuda" and not exact
        self.dtype = torch.float16 if device.type == "cuda" and not exact else torch.float32
        self.shape = read_shape(folder)
        self.vocabulary = Vocabulary(folder, self.shape.max_target_positions)
        self.alignment_heads = read_alignment_heads(folder, self.shape)
        weights = Weights(folder, device, self.dtype)
        make = half_linear if device.type == "cpu" and not exact and can_pack() else plain_linear
        self.encoder = Encoder(self.shape, weights, make)
        self.decoder = Decoder(self.shape, weights, make, self.vocabulary)
