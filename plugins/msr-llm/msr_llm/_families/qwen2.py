"""Qwen2 and Qwen2.5. Their queries, keys and values have biases."""

from msr_llm.parts import Family, Gguf


class Qwen2(Family):
    gguf = Gguf()
