"""Perplexity of the native step in int8 and int4 beside transformers fp32, on ordinary prose."""

import argparse
import math
import time
from pathlib import Path

import torch
import transformers
from measure import THREADS, checkpoint_folder, report

from msr_kernels import cpu
from msr_llm._engine.backend import Feed
from msr_llm._engine.native.backend import NativeBackend
from msr_llm._engine.native.weights import PackedWeights, pack
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._loading.four_bits import InFourBits
from msr_llm._loading.safetensors import Safetensors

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
    parser.add_argument("--precisions", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    args = parser.parse_args()
    folder = checkpoint_folder(args.model)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(args.text.read_text("utf-8-sig"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    windows = [
        torch.tensor(tokens[first : first + WINDOW + 1]) for first in range(0, len(tokens) - 1, WINDOW)
    ]
    following = torch.cat([window[1:, None] for window in windows])
    fp32 = torch.cat([reference(window[None, :-1]).logits[0] for window in windows]).log_softmax(1)
    fp32_loss = -fp32.gather(1, following).mean().item()
    del reference
    llama, floats, rows = Checkpoint(folder).architecture(), Safetensors(folder), []
    for precision in args.precisions:
        source = InFourBits(floats, llama, torch.device("cpu")) if precision == "int4" else floats
        start = time.perf_counter()
        weights = PackedWeights(llama, pack(llama, source, precision), cpu.instruction_sets()[0])
        rounding = time.perf_counter() - start
        backend = NativeBackend(weights, WINDOW, NativeBackend.max_feed_tokens, THREADS)
        ours = torch.cat([native_logits(backend, window[:-1].tolist()) for window in windows]).log_softmax(1)
        loss = -ours.gather(1, following).mean().item()
        rows.append(
            {
                "precision": precision,
                "tokens": len(following),
                "fp32 perplexity": math.exp(fp32_loss),
                "perplexity": math.exp(loss),
                "change, %": 100 * math.expm1(loss - fp32_loss),
                "KL divergence": (fp32.exp() * (fp32 - ours)).sum(1).mean().item(),
                "same likeliest token, %": 100 * (fp32.argmax(1) == ours.argmax(1)).float().mean().item(),
                "conversion, s": rounding,
            }
        )
    report("llm_quality", rows)


if __name__ == "__main__":
    main()
