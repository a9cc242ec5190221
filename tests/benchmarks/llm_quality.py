"""Perplexity of the default int8 path beside transformers fp32, on ordinary prose."""

import argparse
import math
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from measure import THREADS, report

from msr_framework.modeling import Tensors
from msr_llm._backend import Feed
from msr_llm._checkpoint import Checkpoint
from msr_llm._cpu import _step
from msr_llm._cpu._native import NativeBackend
from msr_llm._cpu._weights import PackedWeights
from msr_llm._model._llama import Llama

# Written for this benchmark by a language model, so no checkpoint has been trained on it.
PROSE = Path(__file__).with_name("prose.txt")
WINDOW = 1024


def native_logits(backend, tokens):
    """A feed for each token, since a feed gives the logits of its last."""
    feeds = [Feed(0, position, [token]) for position, token in enumerate(tokens)]
    pieces = (
        feeds[first : first + backend.max_feed_tokens]
        for first in range(0, len(feeds), backend.max_feed_tokens)
    )
    return torch.stack([logits for piece in pieces for logits in backend.forward(piece)])


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=PROSE)
    args = parser.parse_args()
    folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(args.text.read_text("utf-8-sig"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights = PackedWeights(Llama(Checkpoint(folder).config()), Tensors(folder), _step.instruction_sets()[0])
    backend = NativeBackend(weights, WINDOW, NativeBackend.max_feed_tokens, THREADS)

    count = fp32_loss = int8_loss = divergence = agreed = 0
    for first in range(0, len(tokens) - 1, WINDOW):
        window = torch.tensor(tokens[first : first + WINDOW + 1])
        fp32 = reference(window[None, :-1]).logits[0].log_softmax(1)
        int8 = native_logits(backend, window[:-1].tolist()).log_softmax(1)
        count += len(fp32)
        fp32_loss -= fp32.gather(1, window[1:, None]).sum().item()
        int8_loss -= int8.gather(1, window[1:, None]).sum().item()
        divergence += (fp32.exp() * (fp32 - int8)).sum().item()
        agreed += (fp32.argmax(1) == int8.argmax(1)).sum().item()
    row = {
        "model": args.model,
        "tokens": count,
        "fp32 perplexity": math.exp(fp32_loss / count),
        "int8 perplexity": math.exp(int8_loss / count),
        "change, %": 100 * math.expm1((int8_loss - fp32_loss) / count),
        "KL divergence": divergence / count,
        "same likeliest token, %": 100 * agreed / count,
    }
    report("llm_quality", [row])


if __name__ == "__main__":
    main()
