"""The mel spectrogram in which pauses are found. It is the one that Whisper reads."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

RATE = 16000
HOP = 160
FRAMES_PER_SECOND = RATE // HOP
WINDOW_SECONDS = 30
WINDOW_FRAMES = WINDOW_SECONDS * FRAMES_PER_SECOND
_FFT = 400


@functools.cache
def mel_filters(bands: int, fft: int) -> Tensor:
    """Triangles of equal area on Slaney's mel scale: linear up to 1 kHz (15 mels), then logarithmic."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(RATE / 2000) / log_step, bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 1000 / 15, 1000 * torch.exp((mels - 15) * log_step))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, RATE / 2, fft // 2 + 1, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


def mel_power(samples: Tensor, bands: int) -> Tensor:
    """`[bands, frames]` for up to 30 s of samples. The frames that only padding would fill are left out."""
    padded = F.pad(samples, (0, min(_FFT, WINDOW_SECONDS * RATE - len(samples))))
    spectrum = torch.stft(padded, _FFT, HOP, window=torch.hann_window(_FFT), return_complex=True)[:, :-1]
    return mel_filters(bands, _FFT) @ (spectrum.real.square() + spectrum.imag.square())
