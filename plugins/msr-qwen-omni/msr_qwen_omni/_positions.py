"""Rotary positions, which have three axes: time, and an image's rows and columns."""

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
