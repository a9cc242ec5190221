"""What voice stages have in common, for a plugin that adds one. Importing it imports no model library."""

from msr_text.voice._options import Choice, VoiceConfig
from msr_text.voice._stage import Speaker, VoiceStage

__all__ = ["Choice", "Speaker", "VoiceConfig", "VoiceStage"]
