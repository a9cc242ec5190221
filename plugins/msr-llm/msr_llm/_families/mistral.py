"""Mistral, whose first models have a window in every layer."""

from msr_llm.parts import Family


class Mistral(Family):
    pass
