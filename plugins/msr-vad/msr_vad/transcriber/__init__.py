"""What transcribers have in common: a request's options, a recording's windows, and sending their words.

It imports torch, so a plugin imports it only when its stage is built.
"""

from msr_vad.transcriber._languages import LANGUAGES, language_code
from msr_vad.transcriber._request import Asked, read_request
from msr_vad.transcriber._spectrum import FRAMES_PER_SECOND, HOP, RATE, WINDOW_FRAMES, mel_filters, mel_power
from msr_vad.transcriber._speech import Span, warm_up
from msr_vad.transcriber._transcript import Transcript, compression_ratio
from msr_vad.transcriber._windows import Window

__all__ = [
    "FRAMES_PER_SECOND",
    "HOP",
    "LANGUAGES",
    "RATE",
    "WINDOW_FRAMES",
    "Asked",
    "Span",
    "Transcript",
    "Window",
    "compression_ratio",
    "language_code",
    "mel_filters",
    "mel_power",
    "read_request",
    "warm_up",
]
