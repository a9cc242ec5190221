"""Mixing channels down to one."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import torch

#: Unrelated channels keep all their energy when they are added. With less than this share, they cancel.
_CANCELLED = 0.1
#: Fewer samples than this may oppose each other by chance.
_ENOUGH_SAMPLES = 256


class Mixer:
    """The mean of the channels. If they would cancel, as with a miswired cable, those at fault are inverted.

    A stream's chunks go through one mixer, which judges by all that it has been given. It works in NumPy:
    torch would start a team of threads for each thread that loads sound, which slows the models' own.
    """

    def __init__(self) -> None:
        self._products: np.ndarray | None = None
        self._count = 0

    def mix(self, samples: torch.Tensor) -> torch.Tensor:
        import numpy as np
        import torch

        if samples.ndim == 1:
            return samples
        planes = samples.detach().numpy()
        products = np.einsum("in,jn->ij", planes, planes, dtype=np.float64)
        if self._products is not None and self._products.shape == products.shape:
            products += self._products
        self._products, self._count = products, self._count + samples.shape[1]
        if self._count >= _ENOUGH_SAMPLES and products.sum() < _CANCELLED * products.trace():
            opposed = products[products.diagonal().argmax()] < 0
            # The first channel is never the one inverted, whichever is the loudest so far.
            planes = np.where((opposed != opposed[0])[:, None], -planes, planes)
        return torch.from_numpy(planes.mean(0))
