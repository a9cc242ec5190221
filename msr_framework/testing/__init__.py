"""For plugin authors: drive one runner with no TOML and no install, and check it against the contract."""

from ._conformance import ConformanceError, check_conformance
from ._harness import Chunks, Harness, Outcome, run

__all__ = ["Chunks", "ConformanceError", "Harness", "Outcome", "check_conformance", "run"]
