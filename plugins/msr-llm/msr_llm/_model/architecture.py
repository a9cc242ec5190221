"""What `llm.backbone` needs of an architecture, and how the one for a model type is found."""

import hashlib
import importlib.metadata
import logging
import sys
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import attrs
from torch import Tensor

from msr_llm._model.layers import Attend, Shape
from msr_llm._model.weights import Weights

_log = logging.getLogger("msr_llm")
GROUP = "msr_llm.architectures"
_CODE = (".py", ".so")


class Unsupported(ValueError):
    """A setting that an architecture lacks. The model then runs through transformers, if it can."""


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


@attrs.frozen
class Claim:
    """A package's entry point for a model type."""

    entry: importlib.metadata.EntryPoint

    @property
    def owner(self) -> str:
        return self.entry.dist.name if self.entry.dist else self.entry.value

    def maker(self) -> Any:
        """Only now is it imported, so a broken package breaks no other model type."""
        try:
            return self.entry.load()
        except Exception as error:
            raise ValueError(
                f"{self.owner} adds {self.entry.name!r}, but loading {self.entry.value} failed: {error}"
            ) from error

    def make(self, settings: dict[str, Any]) -> Architecture:
        try:
            architecture = self.maker()(settings)
        except KeyError as error:
            raise ValueError(f"the model's settings lack {error}, which {self.entry.value} needs") from error
        if not isinstance(architecture, Architecture):
            raise ValueError(f"{self.entry.value}, of {self.owner}, must have shape, max_positions and load")
        _log.info("using the architecture %r of %s", self.entry.name, self.owner)
        return architecture


def installed() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=GROUP).names)


def claims(model_type: str) -> list[Claim]:
    """Another package's, and then ours. It goes first, so that it keeps its place when we add its type."""
    found = list(map(Claim, importlib.metadata.entry_points(group=GROUP, name=model_type)))
    ours = [claim for claim in found if _is_ours(claim.entry.module)]
    if len(others := [claim for claim in found if claim not in ours]) > 1:
        owners = " and ".join(claim.owner for claim in others)
        raise ValueError(f"the model type {model_type!r} is claimed by {owners}; uninstall one")
    return others + ours


def code_version(architecture: object) -> str:
    """Changes with the code of its class and its bases, and with that of the packages around them."""
    files: set[Path] = set()
    for name in {kind.__module__ for kind in type(architecture).__mro__}:
        # Of ours, only the folder: the rest has no say in which tensor goes where.
        home = sys.modules.get(name.rpartition(".")[0] if _is_ours(name) else name.partition(".")[0])
        if folders := getattr(home, "__path__", None):
            files.update(file for it in folders for file in Path(it).rglob("*") if file.suffix in _CODE)
        elif file := getattr(home, "__file__", None):
            files.add(Path(file))
    digest = hashlib.sha256(f"{type(architecture).__module__}:{type(architecture).__qualname__}".encode())
    for file in sorted(filter(Path.is_file, files)):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == __name__.partition(".")[0]
