"""From the decoder's attention to a time for each token."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_MEDIAN_WIDTH = 7


def align(attention: Tensor) -> list[int]:
    """For each token of `[heads, tokens, positions]`, the position that the decoder moved on to after it."""
    centred = attention - attention.mean(1, keepdim=True)
    scaled = centred / centred.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
    likeness = torch.stack([_median(head) for head in scaled]).mean(0)
    return cheapest_path(-likeness.cpu().double().numpy())


def focus(attention: Tensor) -> int:
    """The position that these tokens attend to most."""
    return int(attention.mean((0, 1)).argmax())


def _median(rows: Tensor) -> Tensor:
    """Of each position and its neighbours. Sorting whole shifted copies is much faster than torch's sort."""
    reach, length = _MEDIAN_WIDTH // 2, rows.shape[1]
    if length <= reach:
        return rows
    padded = F.pad(rows, (reach, reach), mode="reflect")
    shifted = [padded[:, shift : shift + length] for shift in range(_MEDIAN_WIDTH)]
    for turn in range(_MEDIAN_WIDTH):
        for i in range(turn % 2, _MEDIAN_WIDTH - 1, 2):
            shifted[i : i + 2] = torch.minimum(*shifted[i : i + 2]), torch.maximum(*shifted[i : i + 2])
    return shifted[reach]


def cheapest_path(costs: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping from corner to corner. Gives the column at which the path enters each row."""
    totals = np.empty_like(costs)
    #: What it costs to enter a row at a column, less the sum of the row before that column.
    entries = np.empty_like(costs)
    sums = costs.cumsum(1)
    totals[0] = sums[0]
    for row in range(1, len(costs)):
        above = totals[row - 1]
        entries[row] = np.minimum(above, np.r_[np.inf, above[:-1]]) - sums[row] + costs[row]
        totals[row] = sums[row] + np.minimum.accumulate(entries[row])
    columns, column = [0] * len(costs), costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        columns[row] = column = int(entries[row, : column + 1].argmin())
        if column and totals[row - 1, column - 1] < totals[row - 1, column]:
            column -= 1
    return columns
