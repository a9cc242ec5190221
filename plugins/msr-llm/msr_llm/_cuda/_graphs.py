"""One kind of pass, captured as a CUDA graph for each of several sizes."""

import bisect
from collections.abc import Callable, Sequence

import torch


class Graphs:
    """Captures on the current stream. `run(size)` must allocate nothing, and do no harm when run now."""

    def __init__(self, run: Callable[[int], None], sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._graphs = [_capture(run, size) for size in sizes]

    def __call__(self, count: int) -> None:
        """Replays the smallest graph that holds `count`."""
        self._graphs[bisect.bisect_left(self._sizes, count)].replay()


def sizes_up_to(most: int, least: int, stride: int) -> list[int]:
    """Doubling from `least` to `stride`, and from there in strides."""
    sizes = [min(least, most)]
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] + min(sizes[-1], stride), most))
    return sizes


def _capture(run: Callable[[int], None], size: int) -> torch.cuda.CUDAGraph:
    # Kernels are compiled and loaded at their first launch, which a capture does not allow.
    run(size)
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which waits for the whole device and so for other engines' lanes.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        run(size)
    finally:
        graph.capture_end()
    # The first replay uploads the graph, which no request should wait for.
    graph.replay()
    return graph
