"""Work with static shapes, replayed from a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor


def replayed(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`run` reads buffers that the caller keeps and fills. Its result lasts until the next call."""
    # Kernels are compiled and libraries choose their plans on first use, which a capture forbids.
    run()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = run()
    finally:
        graph.capture_end()

    def replay() -> Tensor:
        graph.replay()
        return result

    # The first replay uploads the graph, which no request should wait for.
    replay()
    return replay
