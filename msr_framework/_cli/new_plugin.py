"""`msr new-plugin`."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from .._plugins.catalogue import topology_claims
from .._plugins.discovery import installed_plugins
from .console import UsageError, write

_NAME = re.compile(r"msr-([a-z][a-z0-9]*(?:-[a-z0-9]+)*)")
_FILES = {
    "pyproject.toml": "pyproject",
    "README.md": "readme",
    "$package/__init__.py": "plugin",
    "$package/$name.toml": "topology",
    "$package/py.typed": None,
    "tests/test_$word.py": "tests",
}


def command(
    distribution: Annotated[str, typer.Argument(metavar="msr-NAME", help="The plugin's name and folder.")],
) -> None:
    """Write a working plugin, with a topology and tests, into a new folder."""
    folder = Path(distribution)
    match = _NAME.fullmatch(folder.name)
    if match is None or folder.name == "msr-framework":
        raise UsageError(
            f"'{folder.name}' will not do: use msr- and lower-case words of your own, like msr-shout"
        )
    _check_unused(folder.name, match[1])
    word = match[1].replace("-", "_")
    names = {"name": match[1], "word": word, "package": f"msr_{word}"}
    try:
        folder.mkdir()
        for target, template in _FILES.items():
            text = (
                (Path(__file__).parent / "template" / f"{template}.txt").read_text("utf-8")
                if template
                else ""
            )
            path = folder / Template(target).substitute(names)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(text).substitute(names), "utf-8")
    except OSError as error:
        raise UsageError(f"cannot create {folder}: {error.strerror}") from error
    install = folder if folder.is_absolute() else f"./{folder}"
    steps = [
        f"pip install -e {install}",
        f'msr run {match[1]} --text "hello there"',
        f"python -m pytest {folder}",
    ]
    write(f"wrote {folder}. Next:\n" + "".join(f"  {step}\n" for step in steps), sys.stdout)


def _check_unused(distribution: str, topology: str) -> None:
    plugins = installed_plugins()
    if any(plugin.distribution.replace("_", "-") == distribution for plugin in plugins):
        raise UsageError(f"{distribution} is installed, and yours would replace it; choose another name")
    if topology in topology_claims(plugins):
        raise UsageError(f"its topology would be '{topology}', and there is one already; choose another name")
