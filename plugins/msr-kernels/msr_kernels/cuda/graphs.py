"""One kind of pass, captured as a CUDA graph for each of several sizes."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

from msr_framework.modeling import capture_graph


class Graphs:
    """Captures on the current stream. `run(size)` must allocate nothing, and do no harm when run now."""

    def __init__(self, run: Callable[[int], object], sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._graphs = [capture_graph(partial(run, size)) for size in sizes]

    def __call__(self, count: int) -> None:
        """Replays the smallest graph that holds `count`."""
        self._graphs[bisect.bisect_left(self._sizes, count)]()


def sizes_up_to(most: int, least: int, stride: int) -> list[int]:
    """Doubling from `least` to `stride`, and from there in strides."""
    sizes = [min(least, most)]
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] + min(sizes[-1], stride), most))
    return sizes
