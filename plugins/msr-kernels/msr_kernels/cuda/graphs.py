"""One kind of pass, captured as a CUDA graph for each of several sizes."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msr_framework.modeling import capture_graph


class Graphs:
    """Captures on the current stream. `run(size)` must do no harm when run now.

    What it allocates comes from `pool`, and is gone once another graph of that pool has run.
    """

    def __init__(self, run: Callable[[int], object], sizes: Sequence[int], pool: Any = None) -> None:
        self._sizes = sizes
        # The largest first, in whose memory the others fit.
        self._graphs = [capture_graph(partial(run, size), pool) for size in reversed(sizes)][::-1]

    def __call__(self, count: int) -> None:
        """Replays the smallest graph that holds `count`."""
        self._graphs[bisect.bisect_left(self._sizes, count)]()


def sizes_up_to(most: int, least: int, stride: int) -> list[int]:
    """Doubling from `least` to `stride`, and from there in strides."""
    sizes = [min(least, most)]
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] + min(sizes[-1], stride), most))
    return sizes
