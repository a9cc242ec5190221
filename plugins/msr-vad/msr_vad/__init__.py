"""Finds speech in sound, with Silero's model: `Detector` for a stream, `find_speech` for a recording."""

from msr_vad._detector import Detector
from msr_vad._recording import find_speech

__all__ = ["Detector", "find_speech"]
