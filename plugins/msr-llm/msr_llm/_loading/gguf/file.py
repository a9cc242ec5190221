"""A GGUF file as a checkpoint. Its header is slow to read, so what is made of it is kept in the cache."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from msr_framework.modeling import Extent, WeightsFile, cached, stamps_of
from msr_kernels.blocks import Blocks
from msr_llm._loading.settings import library_versions

# Raise this with any change to what `_describe` gives.
_VERSION = 3
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufFile:
    """A `Source`, with the settings and the tokenizer that belong to it."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, WeightsFile(path)
        notes, self.tokenizer_json = cached(
            path, [path], "header", (_VERSION, library_versions()), self._describe
        )
        self.settings: dict[str, Any] = notes["settings"]
        self.generation: dict[str, Any] = notes["generation"]
        self.vocabulary: dict[str, Any] = notes["vocabulary"]
        self.end_tokens = frozenset[int](notes["end_tokens"])
        self._index: dict[str, list[Any]] = notes["index"]

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def read(self, name: str, *shape: int) -> Tensor:
        stored = self._stored(name, shape)
        return stored.widened().view(shape) if isinstance(stored, Blocks) else stored

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        return self._stored(name, (outputs, inputs))

    def _stored(self, name: str, shape: tuple[int, ...]) -> Tensor | Blocks:
        if name not in self._index:
            raise ValueError(f"{self.path} has no tensor for {name}")
        kind, found, offset, size = self._index[name]
        if tuple(found) != shape:
            raise ValueError(
                f"in {self.path}, {name} has the shape {tuple(found)}, but its keys imply {shape}"
            )
        data = self._file.read(Extent(offset, size))
        if self.settings["model_type"] == "llama" and (".q_proj." in name or ".k_proj." in name):
            # These files turn neighbouring outputs of a head together, where we turn its two halves.
            pairs = data.reshape(-1, self.settings["head_dim"] // 2, 2, size // shape[0])
            data = pairs.swapaxes(1, 2).reshape(-1)
        if kind in _FLOATS:
            return self._file.finite(name, torch.from_numpy(data).view(_FLOATS[kind]).view(shape))
        return Blocks(kind, data.reshape(shape[0] if len(shape) > 1 else 1, -1), shape[-1])

    def _describe(self) -> tuple[dict[str, Any], bytes]:
        from msr_llm._loading.gguf.keys import Keys
        from msr_llm._loading.gguf.reader import read_header
        from msr_llm._loading.gguf.settings import (
            check_supported,
            read_generation,
            read_settings,
            tensor_index,
        )
        from msr_llm._loading.gguf.tokenizer import read_tokenizer

        try:
            values, tensors = read_header(self.path)
            check_supported(keys := Keys(values))
            settings = read_settings(keys, {tensor.name: tensor for tensor in tensors})
            index = tensor_index(tensors, settings["num_hidden_layers"])
            tokenizer, vocabulary, end_tokens = read_tokenizer(keys)
        except ValueError as error:
            raise ValueError(f"cannot use {self.path}: {error}") from error
        self._file.check_filled(
            Extent(it.data_offset, it.n_bytes, math.prod(it.shape[1:].tolist())) for it in tensors
        )
        notes = {"settings": settings, "index": index, "vocabulary": vocabulary, "end_tokens": end_tokens}
        return notes | {"generation": read_generation(keys)}, tokenizer.to_str().encode()


def open_gguf(path: Path) -> GgufFile:
    """One load asks several times, which must be quick without the cache too."""
    return _open_unchanged(path, str(stamps_of([path])))


@functools.lru_cache(2)
def _open_unchanged(path: Path, stamps: str) -> GgufFile:
    return GgufFile(path)
