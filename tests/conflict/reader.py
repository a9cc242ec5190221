"""A stage on the question-answering pipeline, which transformers 5.3 removed."""

from transformers import AutoModelForQuestionAnswering, AutoTokenizer, QuestionAnsweringPipeline

import msr_framework as msr


@msr.stage(pure=True)
class Reader:
    """Finds the words of a passage that answer a question."""

    def __init__(self, ctx: msr.StageContext) -> None:
        folder = ctx.fetch("config.json", "model.safetensors", "tokenizer*.json")
        model = AutoModelForQuestionAnswering.from_pretrained(folder, use_safetensors=True)
        self.ask = QuestionAnsweringPipeline(model, AutoTokenizer.from_pretrained(folder), device=ctx.device)

    def __call__(self, question: str, passage: str) -> str:
        # The recogniser writes in capitals, and this model tells them from small letters.
        return self.ask(question=question.capitalize() + "?", context=passage)["answer"]
