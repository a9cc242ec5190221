"""From an encoder's states to one vector a text, as the files of sentence-transformers describe it."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import msr_framework as msr
from msr_framework.modeling import Tensors, read_config
from msr_transformers._text.tokens import Tokens

_Function = Callable[[Tensor], Tensor]

#: Each way of pooling, with the flag that older files have for it, in the order in which those are joined.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
#: A file names its activation by a path to import, which is looked up here instead.
_ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}
_OWN_SETTINGS = "config_sentence_transformers.json"
#: Old checkpoints have their family's name in place of `bert`.
ENCODER_SETTINGS = "sentence_*_config.json"
#: Keys of that file which would change what the model reads.
_UNSUPPORTED = (
    *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs"),
    *("query_length", "document_length", "query_expansion"),
)


class Module(NamedTuple):
    kind: str
    #: Within the checkpoint's folder.
    path: str


def fetch_modules(ctx: msr.StageContext) -> tuple[Path, list[Module]]:
    """The checkpoint's folder and its modules, with the files of all but the first. A plain one has none."""
    folder = ctx.fetch("config.json", "modules.json", _OWN_SETTINGS)
    if not (file := folder / "modules.json").is_file():
        return folder, []
    try:
        modules = [_module(entry["type"], entry["path"]) for entry in json.loads(file.read_bytes())]
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is cut off or damaged: {error!r}") from error
    for module in modules[1:]:
        ctx.fetch("modules.json", f"{module.path}/config.json", f"{module.path}/model.safetensors")
    return folder, modules


def _module(name: str, path: str) -> Module:
    if not name.startswith("sentence_transformers."):
        raise ValueError(f"modules.json names {name}, and code that comes with a checkpoint is never run")
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"modules.json names the folder {path}, which is outside the checkpoint")
    return Module(name.rpartition(".")[2], path)


def optional_settings(folder: Path, name: str = _OWN_SETTINGS) -> dict[str, Any]:
    return read_config(folder / name) if (folder / name).is_file() else {}


def encoder_settings(folder: Path) -> dict[str, Any]:
    """Those of the first module. One that cannot be honoured is refused."""
    if (file := min(folder.glob(ENCODER_SETTINGS), default=None)) is None:
        return {}
    settings = read_config(file)
    if key := next(filter(settings.get, _UNSUPPORTED), None):
        raise ValueError(f"{file.name} sets {key}, which is not supported")
    if "message" in settings.get("modality_config", ()):
        raise ValueError(f"{file.name} has texts put into a chat template, which is not supported")
    return settings


def check_modules(modules: Sequence[Module]) -> None:
    kinds = [module.kind for module in modules]
    if kinds and (kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _AFTER_POOLING.keys()):
        raise ValueError(
            f"its modules are {', '.join(kinds)}; "
            f"supported are a Transformer, its Pooling, and then any of {', '.join(_AFTER_POOLING)}"
        )


class Pooling:
    def __init__(self, folder: Path, modules: Sequence[Module], default: str, device: torch.device) -> None:
        """`default` is the way of pooling for a checkpoint with no modules."""
        settings = (
            read_config(folder / modules[1].path / "config.json") if modules else {"pooling_mode": default}
        )
        modes = (
            settings.get("pooling_mode") or [m for m, flag in _MODES.items() if settings.get(flag)] or "mean"
        )
        self._modes = [modes] if isinstance(modes, str) else modes
        if unknown := set(self._modes) - _MODES.keys():
            raise ValueError(f"its pooling_mode is {unknown.pop()}; supported are {', '.join(_MODES)}")
        self._counts_prompt = settings.get("include_prompt", True)
        self._after = [_AFTER_POOLING[kind](folder / path, device) for kind, path in modules[2:]]
        self.normalizes = bool(modules) and modules[-1].kind == "Normalize"

    def __call__(self, states: Tensor, batch: Sequence[Tokens]) -> Tensor:
        """`states` has a row for each token of the batch."""
        lengths = torch.tensor([len(tokens.ids) for tokens in batch])
        skips = [tokens.own.start if tokens.prompted and not self._counts_prompt else 0 for tokens in batch]
        starts, counts = lengths.cumsum(0) - lengths, (lengths - torch.tensor(skips)).clamp_min(1)
        # For each token that counts: its text, and its place in that.
        owners, offsets = torch.repeat_interleave(counts), counts.cumsum(0) - counts
        places = torch.arange(len(owners)) + (lengths - counts - offsets)[owners]
        rows, offsets = (starts[owners] + places).to(states.device), offsets.to(states.device)

        def weighted(weights: Tensor, power: float = 1) -> Tensor:
            totals = torch.zeros(len(batch)).index_add_(0, owners, weights) ** power
            shares = (weights / totals[owners]).to(states.device)
            return F.embedding_bag(rows, states, offsets, mode="sum", per_sample_weights=shares)

        ways: dict[str, Callable[[], Tensor]] = {
            "cls": lambda: states[rows[offsets]],
            "max": lambda: F.embedding_bag(rows, states, offsets, mode="max"),
            "mean": lambda: F.embedding_bag(rows, states, offsets, mode="mean"),
            "mean_sqrt_len_tokens": lambda: weighted(torch.ones(len(rows)), 0.5),
            "weightedmean": lambda: weighted(places + 1.0),
            "lasttoken": lambda: states[starts + lengths - 1],
        }
        vectors = torch.cat([ways[mode]() for mode in self._modes], 1)
        for module in self._after:
            vectors = module(vectors)
        return vectors


def _settings_of(folder: Path, optional: bool = False) -> Mapping[str, Any]:
    settings = optional_settings(folder, "config.json") if optional else read_config(folder / "config.json")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise ValueError(f"the module {folder.name} works on {settings[key]}, and not on a text's vector")
    return settings


def _dense(folder: Path, device: torch.device) -> _Function:
    settings, tensors = _settings_of(folder), Tensors(folder)
    name = settings.get("activation_function", "torch.nn.Tanh")
    if not name.startswith("torch.") or (kind := _ACTIVATIONS.get(name.rpartition(".")[2])) is None:
        raise ValueError(f"{folder.name} has the activation {name}; supported are {', '.join(_ACTIVATIONS)}")
    if settings.get("use_residual"):
        raise ValueError(f"{folder.name} has a residual, which is not supported")
    outputs, activation = settings["out_features"], kind()
    weight = tensors.read("linear.weight", outputs, settings["in_features"]).to(device, torch.float32)
    bias = tensors.read("linear.bias", outputs).to(weight) if settings.get("bias", True) else None
    return lambda x: activation(F.linear(x, weight, bias))


def _layer_norm(folder: Path, device: torch.device) -> _Function:
    width, tensors = _settings_of(folder)["dimension"], Tensors(folder)
    weight, bias = (
        tensors.read(f"norm.{name}", width).to(device, torch.float32) for name in ("weight", "bias")
    )
    return partial(F.layer_norm, normalized_shape=[width], weight=weight, bias=bias)


def _normalize(folder: Path, device: torch.device) -> _Function:
    _settings_of(folder, optional=True)
    return F.normalize


_AFTER_POOLING: dict[str, Callable[[Path, torch.device], _Function]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": lambda folder, device: nn.Identity(),
}
