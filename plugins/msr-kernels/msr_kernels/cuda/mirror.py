"""A device tensor with a pinned twin, through which the host reads and writes it without waiting."""

from types import EllipsisType

import torch


class Mirror:
    """A copy happens in stream order, so `host` must stay as it is until the stream has passed it."""

    def __init__(self, size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.device = torch.zeros(size, dtype=dtype, device=device)
        self._pinned = torch.zeros(size, dtype=dtype, pin_memory=device.type == "cuda")
        self.host = self._pinned.numpy()

    def send(self, index: int | slice | EllipsisType = ...) -> None:
        self.device[index].copy_(self._pinned[index], non_blocking=True)

    def fetch(self) -> None:
        self._pinned.copy_(self.device, non_blocking=True)
