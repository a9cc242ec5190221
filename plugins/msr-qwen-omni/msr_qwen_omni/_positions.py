"""Where tokens lie. A rotary position has three axes: time, and an image's rows and columns."""

from collections.abc import Mapping

import torch
from torch import Tensor


def positions_of(length: int, image_at: int = 0, grid: tuple[int, int] = (0, 0)) -> Tensor:
    """`[length, 3]`. Text and audio count up on all axes; an image takes as many as its longer side."""
    rows, columns = grid
    positions = torch.arange(length)[:, None].repeat(1, 3)
    end = image_at + rows * columns
    squares = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
    positions[image_at:end] = image_at + squares
    positions[end:] -= rows * columns - max(grid)
    return positions


class Cursors:
    """Where each slot's next token goes, in a buffer that a graph can read."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._table = torch.empty(3, slots, dtype=torch.int32, device=device)
        self.rows, self.places, self.positions = self._table
        self.set({})

    def set(self, live: Mapping[int, tuple[int, int]]) -> None:
        """Takes the place in its row and the rotary position of each slot that steps."""
        table = [(slot, *live[slot]) if slot in live else (-1, 0, 0) for slot in range(len(self.rows))]
        self._table.copy_(torch.tensor(table, dtype=torch.int32).T)
