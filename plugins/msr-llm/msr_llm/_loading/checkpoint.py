"""A checkpoint, which is a folder or a GGUF file: its settings, and where its weights are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msr_framework.modeling import cached, read_config
from msr_llm._loading.gguf.file import GgufFile, open_gguf
from msr_llm._loading.safetensors import Safetensors
from msr_llm._loading.schemes import scheme_of
from msr_llm._loading.settings import completed, library_versions, transformers_config
from msr_llm._model.architecture import Architecture, Unsupported, claims, installed
from msr_llm._model.family import Family

DEFAULT_MAX_SEQ = 4096
# One picture may take over a thousand positions.
_IMAGES_MAX_SEQ = 8192
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
# Raise this with any change to what `completed` gives.
_VERSION = 2
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


class Checkpoint:
    """A folder. Only `source` needs its weights to have been downloaded."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} has no config.json and no GGUF file, so it is not a language model")
        self.folder = folder
        self.settings: dict[str, Any] = read_config(folder / "config.json")
        if not isinstance(self.settings.get("model_type"), str):
            raise ValueError(f"the config.json in {folder} names no model_type")
        text = self.settings.get("text_config") or {}
        for settings in (self.settings, text):
            for key in _SIZES:
                if isinstance(size := settings.get(key), int | float) and not 1 <= size < 2**31:
                    raise ValueError(f"{folder / 'config.json'} is damaged: its {key} is {size}")
        self.model_type: str = self.settings["model_type"]
        quantisation = self.settings.get("quantization_config") or text.get("quantization_config")
        self.scheme = None if quantisation is None else scheme_of(quantisation)

    def architecture(self) -> Architecture:
        if not (found := claims(self.model_type)):
            raise Unsupported(f"the model type {self.model_type!r} is not one of {', '.join(installed())}")
        return found[0].make(self.config() if self._family() else self.settings)

    def _family(self) -> type[Family] | None:
        maker = next((it.maker() for it in claims(self.model_type)), None)
        return maker if isinstance(maker, type) and issubclass(maker, Family) else None

    def config(self) -> dict[str, Any]:
        """The settings that a `Family` gets. They are cached: transformers is slow."""
        settings, _ = cached(
            self.folder,
            [self.folder / "config.json"],
            "settings",
            (_VERSION, library_versions()),
            lambda: (completed(self.folder, self.settings), b""),
        )
        return dict(settings)

    def transformers_config(self) -> Any:
        return transformers_config(self.folder)

    def gpu_precision(self) -> str:
        """What `auto` means on a GPU. So stages that ask for the same weights by either name share them."""
        return "bf16" if self.scheme is None else self.scheme.on_gpu

    def has_weights(self) -> bool:
        whole, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if whole.is_file() or not index.is_file():
            return whole.is_file()
        return all(
            (self.folder / shard).is_file() for shard in set(read_config(index)["weight_map"].values())
        )

    def files(self) -> list[Path]:
        """Those that converted weights depend on."""
        return [
            file
            for name in ("config.json", "*.safetensors", "*.index.json")
            for file in self.folder.glob(name)
        ]

    def source(self, *, mapped: bool = False) -> Safetensors:
        family = self._family()
        interleaved = family is not None and family.interleaved_experts
        return Safetensors(self.folder, self.scheme, mapped=mapped, interleaved=interleaved)

    def generation(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        return read_config(file) if file.is_file() else {}

    def end_tokens(self, text_settings: Mapping[str, Any]) -> frozenset[int]:
        """Those of `generation_config.json`, or else of `config.json`, or else of its text model."""
        named = (it.get("eos_token_id") for it in (self.generation(), self.settings, text_settings))
        eos = next((it for it in named if it is not None), None)
        return frozenset([eos] if isinstance(eos, int) else eos or ())


class GgufCheckpoint:
    def __init__(self, path: Path) -> None:
        self._file = open_gguf(path)

    def architecture(self) -> Family:
        return self._file.family

    def generation(self) -> dict[str, Any]:
        return self._file.generation

    def end_tokens(self, text_settings: object) -> frozenset[int]:
        return self._file.end_tokens

    def gpu_precision(self) -> str:
        return "auto"

    def has_weights(self) -> bool:
        return True

    def files(self) -> list[Path]:
        return self._file.paths

    def source(self, *, mapped: bool = False) -> GgufFile:
        return self._file


def checkpoint_at(path: Path) -> Checkpoint | GgufCheckpoint:
    return GgufCheckpoint(path) if path.is_file() else Checkpoint(path)


def choose_max_seq(wanted: int | None, limit: int | None, reads_images: bool) -> int:
    if wanted is not None and limit is not None and wanted > limit:
        raise ValueError(f"max_seq is {wanted}, but this model's limit is {limit} positions")
    usual = _IMAGES_MAX_SEQ if reads_images else DEFAULT_MAX_SEQ
    return wanted or min(limit or usual, usual)
