"""`msr cache`."""

import argparse
import sys
from pathlib import Path

from msr_kernels.converted import store
from msr_kernels.converted.entry import stamps_of


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="msr cache",
        description=f"List or clear the cache of converted models. {store.VARIABLE} names its folder.",
    )
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    action, place = parser.parse_args(arguments).action, store.folder()
    if place is None:
        print(f"The cache is off. Set {store.VARIABLE} to a folder to use it.")
        return 0
    try:
        (_list if action == "list" else _clear)(place)
    except OSError as error:
        print(f"error: cannot {action} the cache: {error}", file=sys.stderr)
        return 1
    return 0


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
