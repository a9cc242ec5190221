"""`extends` and `remove`: a file and the files that it builds on, merged into one set of tables."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from .._errors import TopologyError, choices
from .._plugins.code import file_named_by
from .origins import Origin, folder_of, keys_under
from .shape import CONDITIONS, LOADING_KEYS, tables, version_problems
from .strict import Problem, structure
from .toml_file import locate_topology, read_topology


@attrs.frozen(kw_only=True)
class _Extension:
    """The keys that tie a file to its base. Merging uses them up."""

    extends: str | None = None
    remove: tuple[str, ...] = ()


def read_merged(path: Path) -> tuple[Path, dict[str, Any], dict[str, Origin]]:
    """The file, its tables on top of its bases', and who wrote which key."""
    chain = list(_chain(path))
    file, raw, _ = chain[0]
    if len(chain) == 1:
        return file, raw, {}
    merged = _Merged(file)
    for its_file, its_raw, extension in reversed(chain):
        if problems := merged.add(its_file, its_raw, extension.remove):
            raise _error(its_file, problems)
    return file, merged.raw, merged.origins


def _chain(path: Path) -> Iterator[tuple[Path, dict[str, Any], _Extension]]:
    """The file, then its base, and so on."""
    file, raw = read_topology(path)
    seen = [file.resolve()]
    while True:
        if problems := version_problems(raw):
            raise _error(file, problems)
        extension, problems = structure(
            {k: raw.pop(k) for k in ("extends", "remove") if k in raw}, _Extension
        )
        if extension is None:
            raise _error(file, problems)
        if extension.extends is None and extension.remove:
            raise _error(file, [("remove", "there is no base to remove keys from: set 'extends'")])
        if "schema_version" not in raw and (extension.extends is not None or len(seen) > 1):
            raise _error(file, [("schema_version", "this key is required")])
        yield file, raw, extension
        if extension.extends is None:
            return
        try:
            base, raw = read_topology(locate_topology(extension.extends, file.parent))
        except TopologyError as error:
            raise _error(file, [("extends", problem) for problem in error.problems]) from error
        if base.resolve() in seen:
            loop = " -> ".join(map(str, [*seen[seen.index(base.resolve()) :], base.resolve()]))
            raise _error(file, [("extends", f"the files form a loop: {loop}")])
        file = base
        seen.append(base.resolve())


def _error(file: Path, problems: list[Problem]) -> TopologyError:
    return TopologyError(f"{file}: {key}: {text}" for key, text in problems)


class _Merged:
    def __init__(self, own_file: Path) -> None:
        self.raw: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}
        self._own_file = own_file

    def add(self, file: Path, raw: dict[str, Any], remove: tuple[str, ...]) -> list[Problem]:
        base = None if file is self._own_file else file
        problems = [("remove", text) for key in remove if (text := self._absent(key))]
        for key in remove:
            self._remove(key.split("."), base)
        for stage_id, stage in tables(raw.get("stages")).items():
            if self._is_another_runner(stage_id, stage.get("runner"), file.parent):
                for key in ("artifact", "config", "pure"):
                    self._remove(["stages", stage_id, key], base)
            # Each of the two takes the other's place.
            for key in LOADING_KEYS if "uses" in stage else ("uses",) if "runner" in stage else ():
                self._remove(["stages", stage_id, key], base)
        self._merge(self.raw, raw, [], base)
        return problems

    def _absent(self, key: str) -> str:
        value: Any = self.raw
        for name in key.split("."):
            known = value if isinstance(value, dict) else {}
            if name not in known:
                return f"the base has no key '{key}'; for '{name}', {choices(name, known)}"
            value = known[name]
        return ""

    def _remove(self, path: list[str], base: Path | None) -> None:
        if self._absent(".".join(path)):
            return
        table = self.raw
        for depth, name in enumerate(path[:-1], 1):
            table = table[name]
            self.origins[".".join(path[:depth])] = Origin(base)
        self._forget(".".join(path), table.pop(path[-1]))

    def _is_another_runner(self, stage_id: str, runner: object, folder: Path) -> bool:
        old = tables(self.raw.get("stages")).get(stage_id, {}).get("runner")
        if not isinstance(runner, str) or not isinstance(old, str):
            return False
        old_folder = folder_of(self.origins, f"stages.{stage_id}.runner", old, folder)
        return (file_named_by(runner, folder) or runner) != (file_named_by(old, old_folder) or old)

    def _merge(
        self, table: dict[str, Any], changes: dict[str, Any], at: list[str], base: Path | None
    ) -> None:
        for name, value in changes.items():
            path, old = [*at, name], table.get(name)
            key = ".".join(path)
            if isinstance(value, dict) and isinstance(old, dict) and not _is_replaced_whole(path):
                self.origins[key] = Origin(base)
                self._merge(old, value, path, base)
                continue
            self._forget(key, old)
            table[name] = value
            for inner, item in keys_under(key, value):
                self.origins[inner] = Origin(
                    base, base and base.parent, item if isinstance(item, str) else None
                )

    def _forget(self, key: str, value: Any) -> None:
        for inner, _ in keys_under(key, value):
            self.origins.pop(inner, None)


def _is_replaced_whole(path: list[str]) -> bool:
    match path:
        case ["stages", _, "inputs", _] | ["terminals", _]:
            return True
        case ["stages", _, key]:
            return key in CONDITIONS
    return False
