"""`msr cache`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from .._converted import store
from .._converted.entry import stamps_of
from .console import complain


class Action(enum.StrEnum):
    LIST = "list"
    CLEAR = "clear"


def command(action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST) -> None:
    """List or clear the cache of converted models. MSR_CACHE names its folder."""
    if (place := store.folder()) is None:
        print(f"The cache is off. Set {store.VARIABLE} to a folder to use it.")
        return
    try:
        (_list if action is Action.LIST else _clear)(place)
    except OSError as error:
        complain(f"cannot {action} the cache: {error}")
        raise typer.Exit(1) from error


def _list(place: Path) -> None:
    headers, sizes = store.entries(place), _sizes(place)
    rows = []
    for path, size in sizes.items():
        if (header := headers.get(path)) is None:
            rows.append((path.name, "unusable", size))
        else:
            rows.append((header.source + " (changed or gone)" * header.outdated, header.form, size))
    for source, form, size in sorted(rows):
        print(f"{_megabytes(size):>12}  {form:<14}{source if source.isprintable() else ascii(source)}")
    print(f"{_megabytes(sum(sizes.values())):>12}  in {place}")


def _clear(place: Path) -> None:
    sizes = _sizes(place)
    for path in sizes:
        path.unlink(missing_ok=True)
    print(f"Removed {_megabytes(sum(sizes.values()))} from {place}")


def _sizes(place: Path) -> dict[Path, int]:
    return {Path(name): size for name, (size, _) in stamps_of(store.all_files(place)).items()}


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
