"""Llama 2 and 3, and what has their form, such as SmolLM2. Mistral's and Mixtral's GGUF files say so too."""

from msr_llm.parts import Family, Gguf


class Llama(Family):
    gguf = Gguf(paired=True, with_experts="mixtral")

    def window(self, index: int) -> None:
        """Configs that were copied from Mistral's name a window that the model does not use."""
