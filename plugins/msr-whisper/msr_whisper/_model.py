"""A loaded checkpoint. It is read-only, so stages may share it."""

from pathlib import Path

import torch

from msr_whisper._checkpoint import read_alignment_heads, read_shape
from msr_whisper._decoder import Decoder
from msr_whisper._encoder import Encoder
from msr_whisper._parts import float_parts, rounded_parts
from msr_whisper._vocabulary import Vocabulary


class Model:
    def __init__(self, folder: Path, device: torch.device, exact: bool) -> None:
        self.device = device
        #: A GPU encodes a whole window in a few milliseconds, and its graph needs one fixed size.
        self.thins = device.type != "cuda" and not exact
        #: Whether its weights, and the keys and values of the sound, are held in eight bits.
        self.rounds = device.type == "cpu" and not exact
        self.dtype = torch.float16 if device.type == "cuda" and not exact else torch.float32
        self.shape = read_shape(folder)
        self.vocabulary = Vocabulary(folder, self.shape.max_target_positions)
        self.alignment_heads = read_alignment_heads(folder, self.shape)
        parts = (
            rounded_parts(folder, self.shape)
            if self.rounds
            else float_parts(folder, self.shape, device, self.dtype)
        )
        self.encoder = Encoder(self.shape, parts, self.rounds)
        self.decoder = Decoder(self.shape, parts, self.vocabulary)
