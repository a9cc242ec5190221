"""A checkpoint's settings: what is known of it before any weights are downloaded."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

DEFAULT_MAX_SEQ = 4096


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} has no config.json, so it is not a language model's checkpoint")
        self.folder = folder
        self.settings: dict[str, Any] = _read_json(folder / "config.json")
        if not isinstance(self.settings.get("model_type"), str):
            raise ValueError(f"the config.json in {folder} names no model_type")
        self.family: str = self.settings["model_type"]
        if "quantization_config" in self.settings:
            method = self.settings["quantization_config"].get("quant_method")
            raise ValueError(f"quantised checkpoints ({method}) are not supported; use the original weights")

    def config(self) -> Any:
        """transformers' reading of the settings, with its defaults for those that are left out."""
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False, local_files_only=True)

    def end_tokens(self, configured: int | list[int] | None) -> frozenset[int]:
        """Those of `generation_config.json`, or else those that the config has."""
        generation = self.folder / "generation_config.json"
        eos = _read_json(generation).get("eos_token_id") if generation.is_file() else None
        eos = configured if eos is None else eos
        return frozenset([eos] if isinstance(eos, int) else eos or ())


def choose_max_seq(wanted: int | None, limit: int | None) -> int:
    if wanted is not None and limit is not None and wanted > limit:
        raise ValueError(f"max_seq is {wanted}, but this model's limit is {limit} positions")
    return wanted or min(limit or DEFAULT_MAX_SEQ, DEFAULT_MAX_SEQ)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
