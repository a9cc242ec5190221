"""Qwen3's dense models."""

from msr_llm.parts import Family, Gguf


class Qwen3(Family):
    gguf = Gguf()
    head_norms = True
