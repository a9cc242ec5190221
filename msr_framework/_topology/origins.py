"""Who wrote each key of a topology: its own file, a file that it extends, or a person at a prompt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Origin(NamedTuple):
    #: The extended file that wrote the key. None is the topology's own file, or an override.
    base: Path | None = None
    #: Where a relative path starts, if not at the topology's own folder, and the text that this holds for.
    folder: Path | None = None
    text: str | None = None


#: By dotted key. A table's origin is the last file that changed anything in it.
Origins = Mapping[str, Origin]


def keys_under(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A dotted key and all those below it, each with its value."""
    yield key, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from keys_under(f"{key}.{name}", item)


def base_at_fault(origins: Origins, key: str) -> Path | None:
    """For a key that is absent, it is whoever last changed the table that lacks it."""
    while key and key not in origins:
        key = key.rpartition(".")[0]
    return origins[key].base if key else None


def folder_of_table(origins: Origins, key: str, default: Path) -> Path:
    """Where paths start that stand anywhere in the value at `key`."""
    inside = (origin for inner, origin in origins.items() if f"{inner}.".startswith(f"{key}."))
    return next((origin.folder for origin in inside if origin.folder), default)


def folder_of(origins: Origins, key: str, text: str, default: Path) -> Path:
    """Where the path `text` at `key` starts. Other text than the origin's was put there by the caller."""
    origin = origins.get(key)
    return origin.folder if origin and origin.folder and origin.text == text else default
