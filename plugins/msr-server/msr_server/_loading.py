"""From what a user names to one engine a model, with all that can be checked before a download."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msr_framework as msr
from msr_server import _limits

_FILE_IN_FOLDER = "topology.toml"


def load_engines(
    topologies: Iterable[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    max_pending: int = _limits.MAX_PENDING,
) -> dict[str, msr.Engine]:
    """Engines that share weights, by model name. An override applies wherever its stage or lane exists."""
    return engines_of(check_topologies(topologies, overrides or {}), msr.SharedResources(), max_pending)


def engines_of(
    configs: Mapping[str, msr.MultiStageConfig], shared: msr.SharedResources, max_pending: int
) -> dict[str, msr.Engine]:
    with contextlib.ExitStack() as loaded:
        engines = {
            name: loaded.enter_context(msr.Engine.load(config, shared, max_pending=max_pending))
            for name, config in configs.items()
        }
        loaded.pop_all()
    return engines


def check_topologies(sources: Iterable[str], overrides: Mapping[str, Any]) -> dict[str, msr.MultiStageConfig]:
    """Everything that can be checked before a download, for all of them at once."""
    files = _locate(sources)
    shares = _share_out(overrides, files)
    configs = {}
    problems: list[str] = []
    for name, file in files.items():
        try:
            configs[name] = config = msr.MultiStageConfig.load(file, shares[name])
            msr.MultiStageRuntime.check_loadable(config)
        except msr.TopologyError as error:
            problems += error.problems
    if problems:
        raise msr.TopologyError(problems)
    return configs


def check_aliases(aliases: Mapping[str, str], models: list[str]) -> None:
    for alias, name in aliases.items():
        if alias in models:
            raise ValueError(f"the alias '{alias}' is a model's own name")
        if name not in models:
            raise ValueError(f"the alias '{alias}' is for '{name}', but the models are {', '.join(models)}")


def check_otlp(url: str) -> None:
    """The exporter would take an address from the environment in place of an empty one."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(
            f"spans go to a collector's HTTP address, like http://localhost:4318, and not {url!r}"
        )


def _locate(sources: Iterable[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for source in sources:
        file = Path(source)
        if file.name == source and file.suffix.lower() != ".toml" and not (file / _FILE_IN_FOLDER).is_file():
            name, file = source, msr.find_topology(source)
        elif file.is_dir():
            name = file.resolve().name
        else:
            name = file.resolve().parent.name if file.name == _FILE_IN_FOLDER else file.stem
        if name in files:
            raise msr.TopologyError([f"{files[name]} and {file} would both be the model '{name}'"])
        files[name] = file
    if not files:
        raise msr.TopologyError(["there is no topology to serve"])
    return files


def _share_out(overrides: Mapping[str, Any], files: Mapping[str, Path]) -> dict[str, dict[str, Any]]:
    if len(files) == 1:
        # Nothing to choose, so an override may also add a stage, as it may for `msr run`.
        return {name: dict(overrides) for name in files}
    tables = {name: _tables(msr.MultiStageConfig.load(file), overrides) for name, file in files.items()}
    shares = {
        name: {key: value for key, value in overrides.items() if _applies(key, own)}
        for name, own in tables.items()
    }
    if unused := [key for key in overrides if not any(key in share for share in shares.values())]:
        known = ", ".join(sorted(set().union(*tables.values())))
        raise msr.TopologyError(
            f"the override '{key}' applies to none of {', '.join(files)}; they have {known}" for key in unused
        )
    return shares


def _tables(config: msr.MultiStageConfig, overrides: Mapping[str, Any]) -> set[str]:
    """A topology's stages and lanes, with the lanes that overrides move its stages to."""
    moved_to = [overrides[key] for stage in config.stages if (key := f"stages.{stage}.lane") in overrides]
    lanes = {f"lanes.{lane}" for lane in [*config.lanes, *moved_to]}
    return lanes | {f"stages.{stage}" for stage in config.stages}


def _applies(key: str, tables: set[str]) -> bool:
    parts = key.split(".")
    return parts[0] not in ("stages", "lanes") or ".".join(parts[:2]) in tables
