"""Prints pip constraints for `make oldest`: each dependency at the minimum that the packages declare."""

import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: Ray asks for a newer FastAPI, and Omni uses recent parts of transformers.
NEED_NEWER = ("msr-ray", "msr-qwen-omni")


def minimums():
    found = {}
    plugins = sorted(folder for folder in ROOT.glob("plugins/msr-*") if folder.name not in NEED_NEWER)
    for file in [folder / "pyproject.toml" for folder in (ROOT, *plugins)]:
        project = tomllib.loads(file.read_text(encoding="utf-8"))["project"]
        extras = project.get("optional-dependencies", {}).values()
        for requirement in [*project["dependencies"], *(one for extra in extras for one in extra)]:
            parts = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
            if parts is None:
                sys.exit(f"{file}: {requirement} does not start with a name and >=")
            name, version = parts.groups()
            # One environment holds one version, so a second minimum would go untested.
            if found.setdefault(name, version) != version:
                sys.exit(f"{file}: {name} has the minimum {version}, but {found[name]} in another package")
    return {name: version for name, version in found.items() if not name.startswith("msr-")}


if __name__ == "__main__":
    # torch stays the build that the Makefile chose.
    for name, version in (minimums() | {"torch": importlib.metadata.version("torch")}).items():
        print(f"{name}=={version}")
