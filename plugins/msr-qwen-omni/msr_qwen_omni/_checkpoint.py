"""One stage's part of the checkpoint: only the shards that hold it are downloaded, and only it is read."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Qwen3OmniMoeConfig

import msr_framework as msr
from msr_framework.modeling import Tensors, read_config
from msr_llm import parts

T = TypeVar("T")
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, ctx: msr.StageContext) -> None:
        self._ctx = ctx
        self.folder = ctx.fetch("*.json", "merges.txt", "*.jinja")
        self.device = ctx.device
        narrow = ctx.config.precision == "bf16" or (
            ctx.config.precision == "auto" and ctx.device.type == "cuda"
        )
        self.dtype = torch.bfloat16 if narrow else torch.float32
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"{self.folder} has no config.json, so it is not a Qwen3-Omni checkpoint")
        raw = self.json("config.json")
        if (family := raw.get("model_type")) != "qwen3_omni_moe":
            raise ValueError(f"the model type is {family!r}, but this stage runs only 'qwen3_omni_moe'")
        if "quantization_config" in raw:
            raise ValueError("quantised checkpoints are not supported; use the original weights")
        with no_false_warning():
            self.config: Any = Qwen3OmniMoeConfig.from_dict(raw)

    def json(self, name: str) -> Any:
        return read_config(self.folder / name)

    def require_speech(self) -> None:
        if not self.config.enable_audio_output:
            raise ValueError("this checkpoint cannot speak: take the talker and vocoder out of the topology")

    def fetch(self, prefixes: tuple[str, ...]) -> None:
        """The shards that hold the tensors under these prefixes."""
        self._ctx.fetch(*self._files(prefixes))

    def load(self, make: Callable[["Weights"], T], *prefixes: str) -> T:
        """What `make` builds from the tensors under these prefixes. Stages and runtimes share it."""

        def first_use() -> T:
            self.fetch(prefixes)
            mapped = self._ctx.device.type == "cuda"
            key = "qwen-omni", self.folder, mapped
            tensors = self._ctx.shared.get(key, lambda: Tensors(self.folder, mapped=mapped))
            made = make(Weights(tensors, self.device, self.dtype))
            if self.device.type == "cuda":
                # Whoever shares these reads them on another stream.
                torch.cuda.current_stream().synchronize()
            return made

        return self._ctx.shared.get(("qwen-omni", self.folder, prefixes, self.device, self.dtype), first_use)

    def module(self, cls: Any, config: Any, prefix: str) -> Any:
        """One of transformers' models, with the weights under `prefix`."""
        return self.load(lambda weights: weights.module(cls, config, prefix), prefix)

    def _files(self, prefixes: tuple[str, ...]) -> list[str]:
        if not (self.folder / _INDEX).is_file():
            return ["model.safetensors"]
        shards = self.json(_INDEX)["weight_map"]
        if files := sorted({file for name, file in shards.items() if name.startswith(prefixes)}):
            return files
        raise ValueError(f"the checkpoint has no tensors under {prefixes[0]}")


@contextlib.contextmanager
def no_false_warning() -> Iterator[None]:
    """transformers warns of the talker's `mrope_section`, which the published model has and needs."""

    def keep(record: logging.LogRecord) -> bool:
        return "mrope_section" not in record.getMessage()

    log = logging.getLogger("transformers.modeling_rope_utils")
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


class Weights(parts.Weights):
    """Tensors by their published names, on a stage's device and in its precision."""

    def stacked(self, prefix: str, kinds: tuple[str, ...], count: int, outputs: int, inputs: int) -> Tensor:
        """`[count, len(kinds) * outputs, inputs]`, from each expert's matrices or transformers' stack."""
        if (stacked := f"{prefix}{'_'.join(kinds)}_proj") in self:
            return self.read(stacked, count, len(kinds) * outputs, inputs)
        stack = torch.empty(count, len(kinds), outputs, inputs, device=self.device, dtype=self.dtype)
        for expert in range(count):
            for place, kind in enumerate(kinds):
                stack[expert, place] = self.tensors.read(
                    f"{prefix}{expert}.{kind}_proj.weight", outputs, inputs
                )
        return stack.flatten(1, 2)

    def module(self, cls: Any, config: Any, prefix: str) -> Any:
        with torch.device("meta"):
            model = cls(config)
        state = {name: self.read(prefix + name, *tensor.shape) for name, tensor in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        # Tables that no checkpoint holds, such as rotary frequencies, come from the model's initialiser.
        for part in model.modules():
            if any(buffer.is_meta for buffer in part.buffers(recurse=False)):
                model._init_weights(part.to_empty(device=self.device, recurse=False))
        return model.eval().requires_grad_(False)
