"""Mixing channels down to one."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

#: Unrelated channels keep all their energy when they are added. With less than this share, they cancel.
_CANCELLED = 0.1
#: Fewer samples than this may oppose each other by chance.
_ENOUGH_SAMPLES = 256


class Mixer:
    """The mean of the channels. If they would cancel, as with a miswired cable, those at fault are inverted.

    A stream's chunks go through one mixer, which judges by all that it has been given.
    """

    def __init__(self) -> None:
        self._products: torch.Tensor | None = None
        self._count = 0

    def mix(self, samples: torch.Tensor) -> torch.Tensor:
        if samples.ndim == 1:
            return samples
        products = (samples @ samples.T).detach().double()
        if self._products is not None and self._products.shape == products.shape:
            products += self._products
        self._products, self._count = products, self._count + samples.shape[1]
        if self._count >= _ENOUGH_SAMPLES and products.sum() < _CANCELLED * products.trace():
            opposed = products[products.diagonal().argmax()] < 0
            # The first channel is never the one inverted, whichever is the loudest so far.
            signs = 1 - 2 * (opposed != opposed[0]).float()
            return signs @ samples / len(samples)
        return samples.mean(0)
