"""A step with static shapes: called as it is on a CPU, and replayed from a CUDA graph on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor


def replayed(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`step` reads buffers that the caller fills. Its result lasts until the next call."""
    if device.type != "cuda":
        return step
    # Kernels are compiled and libraries choose their plans on first use, which a capture forbids.
    step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = step()
    finally:
        graph.capture_end()

    def replay() -> Tensor:
        graph.replay()
        return result

    # The first replay uploads the graph, which no request should wait for.
    replay()
    return replay
