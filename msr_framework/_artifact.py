"""The name of a model's files: a path, or a place on the Hugging Face hub."""

from __future__ import annotations

import re
from typing import Self

HUB_ARTIFACT = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<path>[^@]*))?(?:@(?P<revision>.+))?")


class Artifact(str):
    """The type of a config key that is written like a stage's `artifact`. `ctx.fetch` gives its files."""

    __slots__ = ()

    def __new__(cls, name: str) -> Self:
        artifact = super().__new__(cls, name)
        if artifact.startswith("hf:") and not HUB_ARTIFACT.fullmatch(artifact):
            raise ValueError(f"'{name}' is not hf:owner/repo[/folder or file][@revision]")
        return artifact
