"""What `llm_gpu.py` does inside msr-llm: it seeds weights on the card, counts experts and times kernels."""

import collections
import contextlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from msr_kernels.blocks import Blocks
from msr_llm._loading.checkpoint import Checkpoint


class Seeded:
    """Stands in for a checkpoint's tensors, of which `names` are transformers' own."""

    def __init__(self, names, config, device="cuda"):
        self._names, self._config, self._generator = names, config, torch.Generator(device).manual_seed(0)
        self._chance = np.random.default_rng(0)
        self._blocks = self._chance.integers(256, size=(2**20, 17), dtype=np.uint8)
        # With these powers of two, MXFP4's values are about as large as the other weights.
        self._blocks[:, 0] = 119 + self._blocks[:, 0] % 2

    def __contains__(self, name):
        stem, expert, rest = name.partition(".experts.")
        if expert:
            return rest.endswith("weight") or f"{stem}.experts.down_proj_bias" in self._names
        return name in self._names

    def read(self, name, *shape):
        # The embedding must outweigh what attention adds, or all tokens would choose the same experts.
        spread = 0.002 if "o_proj" in name else 0.02
        spread = 1 if "embed_tokens" in name and not self._config.tie_word_embeddings else spread
        mean = 1 if len(shape) == 1 and not name.endswith("bias") else 0
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        return tensor.normal_(mean, spread, generator=self._generator)

    def matrix(self, name, outputs, inputs):
        if ".experts." not in name or not hasattr(self._config, "quantization_config"):
            return self.read(name, outputs, inputs)
        count = outputs * inputs // 32
        start = self._chance.integers(len(self._blocks) - count)
        return Blocks("MXFP4", self._blocks[start : start + count].reshape(outputs, -1), inputs)


@contextlib.contextmanager
def weights_from(source):
    """For any folder that is loaded meanwhile, which then needs only its settings and its tokenizer."""
    with mock.patch.multiple(Checkpoint, has_weights=lambda _: True, source=lambda _, mapped: source):
        yield


def share_of_experts(run):
    """Of all layers' experts, those that a decoding step of `run` chooses on average. It slows `run`."""
    from msr_llm._engine.cuda.passes import Passes

    shares, decode = [], Passes.decode

    def counting(passes, count):
        decode(passes, count)
        shares.append((passes._model._mixtures._sizes > 0).float().mean().item())

    with mock.patch.object(Passes, "decode", counting):
        run()
    return sum(shares) / len(shares)


def kernel_times(run, most=16):
    """A row for each kernel and grid. They overlap, so each is timed from the end of the one before it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = [it for it in json.loads(Path(path).read_text())["traceEvents"] if it.get("cat") == "kernel"]
    times, before = collections.defaultdict(list), 0
    for event in sorted(events, key=lambda it: it["ts"] + it["dur"]):
        end, grid = event["ts"] + event["dur"], "x".join(map(str, event["args"].get("grid", ())))
        times[event["name"][:24], grid].append(end - max(before, event["ts"]))
        before = end
    whole = sum(map(sum, times.values()))
    return [
        {
            "kernel": name,
            "grid": grid,
            "calls": len(own),
            "us": sum(own) / len(own),
            "share": sum(own) / whole,
        }
        for (name, grid), own in sorted(times.items(), key=lambda it: -sum(it[1]))[:most]
    ]
