"""For stages that run a model's layers themselves: a reader of safetensors weights, and CUDA graphs.

This module imports torch, so `import msr_framework` leaves it out.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import safe_open
from torch import Tensor

__all__ = ["Tensors", "capture_graph"]

_T = TypeVar("_T")


class Tensors:
    """The tensors of a folder's `model.safetensors`, or of its shards, by name. Each is read when asked for.

    With an index, only the shards that are read need to be there.
    """

    def __init__(self, folder: Path) -> None:
        whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        self._files: dict[str, Path] = {}
        if index.is_file() and not whole.is_file():
            try:
                shards = json.loads(index.read_bytes())["weight_map"]
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{index} is cut off or damaged: {error!r}") from error
            self._files = {name: folder / shard for name, shard in shards.items()}
        elif paths := [whole] if whole.is_file() else sorted(folder.glob("model-*.safetensors")):
            for path in paths:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
        else:
            raise ValueError(f"{folder} has no {whole.name} or {index.name}; only safetensors are read")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names(self) -> list[str]:
        return list(self._files)

    def stored(self, name: str) -> Tensor:
        """The tensor on the CPU, whatever its shape and dtype. Its memory may be a mapping of the file."""
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor {name}")
        # A mapping for each tensor, so that its pages leave the process when the tensor is dropped.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int) -> Tensor:
        """As `stored`, but it must have this shape, and be fp32, bf16 or fp16."""
        tensor = self.stored(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"{name} is {tensor.dtype}; only fp32, bf16 and fp16 weights are supported")
        return tensor


def capture_graph(run: Callable[[], _T]) -> Callable[[], _T]:
    """Records `run` on the current stream, such as a lane's, and gives a function that replays it.

    `run` reads buffers that the caller keeps and fills, and never waits for the device. Its work is done
    twice here, which must do no harm. Every replay writes its result to the same tensors.
    """
    # Kernels are compiled and libraries choose their plans on first use, which a capture does not allow.
    run()
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which waits for the whole device and so for other lanes.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = run()
    finally:
        graph.capture_end()

    def replay() -> _T:
        graph.replay()
        return result

    # The first replay uploads the graph, which no request should wait for.
    replay()
    return replay
