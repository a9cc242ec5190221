"""What `llm.backbone` needs of an architecture, and how another package's is found."""

import importlib.metadata
import logging
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from msr_llm._model.layers import Attend, Shape
from msr_llm._model.weights import Weights

_log = logging.getLogger("msr_llm")
GROUP = "msr_llm.architectures"


class Model(Protocol):
    """Weights and arithmetic, with no state. A pass holds tokens of several requests, one after another."""

    def embed(self, tokens: Tensor) -> Tensor:
        """`[tokens]` ids to `[tokens, hidden]`."""

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Input embeddings to final states. Tokens may affect each other only through `attend`."""

    def logits(self, states: Tensor) -> Tensor:
        """`[tokens, hidden]` to `[tokens, vocab]`."""


@runtime_checkable
class Architecture(Protocol):
    """Made from the contents of `config.json`, before any weights are downloaded."""

    shape: Shape
    max_positions: int

    def load(self, weights: Weights) -> Model: ...


def installed() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=GROUP).names)


def from_plugin(settings: dict[str, Any]) -> Architecture | None:
    """Only the entry point with this model type's name is imported, so a broken one breaks no other."""
    family = settings["model_type"]
    entries = list(importlib.metadata.entry_points(group=GROUP, name=family))
    if not entries:
        return None
    owners = " and ".join(entry.dist.name if entry.dist else entry.value for entry in entries)
    if len(entries) > 1:
        raise ValueError(f"the model type {family!r} is claimed by {owners}; uninstall one")
    try:
        make = entries[0].load()
    except Exception as error:
        raise ValueError(
            f"{owners} adds {family!r}, but loading {entries[0].value} failed: {error}"
        ) from error
    architecture = make(settings)
    if not isinstance(architecture, Architecture):
        raise ValueError(f"{entries[0].value}, of {owners}, must have shape, max_positions and load")
    _log.info("using the architecture %r of %s", family, owners)
    return architecture
