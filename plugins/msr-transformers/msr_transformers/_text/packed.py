"""BERT and its near relatives, run on texts laid end to end, so that no work goes into padding."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import msr_kernels
from msr_framework.modeling import Tensors
from msr_transformers._labels import label_names
from msr_transformers._text.tokens import Tokens

#: What an encoder gives: a state for each token, logits for each token, or logits for each text.
Head = Literal["states", "tokens", "text"]
_Function = Callable[[Tensor], Tensor]

#: Raise it whenever `_parts` would give others, since they are kept on disk.
_VERSION = 1
_ACTIVATIONS: dict[str, _Function] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "relu": torch.relu_,
}
_GPU_HEAD_UNIT = 8


class _Layer(NamedTuple):
    """The parts of a layer, or their names in a checkpoint."""

    qkv: Any
    out: Any
    attention_norm: Any
    up: Any
    down: Any
    final_norm: Any


_BERT_KEYS = ("num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size", "hidden_act")
_BERT_NAMES = _Layer(
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)


@attrs.frozen
class _Family:
    prefix: str
    #: The two products of the head that classifies a text, and the function between them.
    head: tuple[str, _Function, str]
    layers: str = "encoder.layer"
    names: _Layer = _BERT_NAMES
    #: The keys of `config.json` for the layers, the heads, the width, the inner width and the activation.
    keys: tuple[str, ...] = _BERT_KEYS
    #: Its positions count from the id after the padding's.
    offsets_positions: bool = False
    has_types: bool = True


_ROBERTA = _Family(
    "roberta.", ("classifier.dense", torch.tanh, "classifier.out_proj"), offsets_positions=True
)
_FAMILIES = {
    "bert": _Family("bert.", ("pooler.dense", torch.tanh, "classifier")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _Family(
        "distilbert.",
        ("pre_classifier", torch.relu, "classifier"),
        "transformer.layer",
        _Layer(
            ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ),
        ("n_layers", "n_heads", "dim", "hidden_dim", "activation"),
        has_types=False,
    ),
}


def runs_packed(settings: Mapping[str, Any]) -> bool:
    if (family := _FAMILIES.get(settings["model_type"])) is None or settings.get("auto_map"):
        return False
    if (kind := settings.get("position_embedding_type") or "absolute") != "absolute":
        # transformers no longer has the others either, and would run the model without its positions.
        raise ValueError(f"its position_embedding_type is {kind}, and only absolute is supported")
    stated = all(key in settings for key in (*family.keys, "vocab_size", "max_position_embeddings"))
    return stated and settings[family.keys[-1]] in _ACTIVATIONS and not settings.get("is_decoder")


class Packed:
    """It never changes, so stages may share it."""

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], head: Head, device: torch.device, exact: bool
    ) -> None:
        self._family = family = _FAMILIES[settings["model_type"]]
        layers, self._heads, self.width, _, activation = (settings[key] for key in family.keys)
        self._head, self._device, self._activation = head, device, _ACTIVATIONS[activation]
        self._first_position = settings.get("pad_token_id", 1) + 1 if family.offsets_positions else 0
        self.positions: int | None = settings["max_position_embeddings"] - self._first_position
        self.words: int = settings["vocab_size"]
        # Not bf16, whose eight bits show in a reranker's order. These models' states are small enough.
        self._dtype = torch.float32 if exact or device.type == "cpu" else torch.float16
        parts = self._read(folder, settings, rounds=device.type == "cpu" and not exact)
        self._tables = parts["words"], parts["positions"], parts.get("types")
        eps = settings.get("layer_norm_eps", 1e-12)

        def part(name: str) -> Any:
            if name in parts:
                return parts[name]
            weight, bias = parts[f"{name}.weight"], parts[f"{name}.bias"]
            if weight.dim() == 2:
                return partial(F.linear, weight=weight, bias=bias)
            return lambda x: torch.layer_norm(x, weight.shape, weight, bias, eps)

        self._norm = part("norm")
        self._layers = [_Layer(*(part(f"{n}.{name}") for name in _Layer._fields)) for n in range(layers)]
        self._dense = part("dense") if head == "text" else None
        self._classifier = part("classifier") if head != "states" else None

    def _read(self, folder: Path, settings: Mapping[str, Any], rounds: bool) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            return _parts(_Weights(folder, self._family), settings, self._family, self._head, rounds)

        if rounds:
            files = [folder / "config.json", *folder.glob("*.safetensors*")]
            return msr_kernels.converted(folder, files, f"hf {self._head} int8", _VERSION, make)
        return {name: torch.as_tensor(part).to(self._device, self._dtype) for name, part in make().items()}

    def shape_of(self, tokens: Tokens) -> int:
        """Texts can share a batch if this is the same for them."""
        return 0

    def __call__(self, batch: Sequence[Tokens]) -> Tensor:
        """In fp32, with a row for each token, or for each text."""
        lengths = [len(tokens.ids) for tokens in batch]
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(self._device)
        x = self._norm(self._embedded(batch, lengths))
        for layer in self._layers:
            mixed = self._attend(layer.qkv(x).view(len(x), 3, self._heads, -1), lengths, starts)
            if self._dense and layer is self._layers[-1]:
                # The head reads only each text's first token.
                x, mixed = x[starts[:-1]], mixed[starts[:-1]]
            x = layer.attention_norm(layer.out(mixed).add_(x))
            x = layer.final_norm(layer.down(self._activation(layer.up(x))).add_(x))
        if self._dense:
            x = self._family.head[1](self._dense(x))
        y: Tensor = self._classifier(x) if self._classifier else x
        return y.float()

    def _embedded(self, batch: Sequence[Tokens], lengths: list[int]) -> Tensor:
        words, positions, types = self._tables
        ids = np.fromiter(itertools.chain.from_iterable(tokens.ids for tokens in batch), np.int64)
        places = np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths) + self._first_position
        x = self._rows(words, ids) + self._rows(positions, places)
        if types is None:
            return x
        if len(types) == 1 or batch[0].types is None:
            return x.add_(types[0])
        kinds = np.fromiter(itertools.chain.from_iterable(tokens.types or () for tokens in batch), np.int64)
        return x.add_(self._rows(types, kinds))

    def _rows(self, table: Any, numbers: Any) -> Tensor:
        if isinstance(table, np.ndarray):
            return torch.from_numpy(table[numbers])
        return F.embedding(torch.from_numpy(numbers).to(self._device), table)

    def _attend(self, qkv: Tensor, lengths: list[int], starts: Tensor) -> Tensor:
        """From `[tokens, 3, heads, width]` to `[tokens, heads * width]`. No text sees another."""
        if qkv.is_cuda and qkv.shape[-1] % _GPU_HEAD_UNIT == 0:
            # The kernel behind torch's nested tensors, without the cost of making those.
            longest = max(lengths)
            mixed: Tensor = torch.ops.aten._efficient_attention_forward(
                *qkv[None].unbind(2), None, starts, starts, longest, longest, 0.0, 0
            )[0]
            return mixed.reshape(len(qkv), -1)
        by_text = (part.split(lengths, 2) for part in qkv[None].permute(2, 0, 3, 1, 4))
        each = [F.scaled_dot_product_attention(*text).transpose(1, 2) for text in zip(*by_text, strict=True)]
        return torch.cat(each, 1).reshape(len(qkv), -1)


class _Weights:
    """A checkpoint's tensors in fp32, by names without the family's prefix, and as norms are named today."""

    def __init__(self, folder: Path, family: _Family) -> None:
        self._tensors = Tensors(folder)
        self.names = {
            name.removeprefix(family.prefix).replace(".gamma", ".weight").replace(".beta", ".bias"): name
            for name in self._tensors.names()
        }

    def read(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(self.names.get(name, name), *shape).float()


def _parts(
    weights: _Weights, settings: Mapping[str, Any], family: _Family, head: Head, rounds: bool
) -> dict[str, Any]:
    """Products that are rounded are whole parts. Others, and norms, are a `.weight` and a `.bias`."""
    layers, _, width, inner, _ = (settings[key] for key in family.keys)
    parts: dict[str, Any] = {}

    def add(part: str, names: Sequence[str], *shape: int, rounded: bool = False) -> None:
        weight = torch.cat([weights.read(f"{name}.weight", *shape) for name in names])
        bias = torch.cat([weights.read(f"{name}.bias", shape[0]) for name in names])
        floats = {f"{part}.weight": weight, f"{part}.bias": bias}
        parts.update({part: msr_kernels.linear(weight, bias)} if rounded else floats)

    if any(name.startswith(f"{family.layers}.{layers}.") for name in weights.names):
        raise ValueError(f"the checkpoint is damaged: it has more layers than the {layers} of config.json")
    # As an array it is mapped from the cache, so only the words that are used take memory.
    parts["words"] = weights.read("embeddings.word_embeddings.weight", settings["vocab_size"], width).numpy()
    positions = settings["max_position_embeddings"]
    parts["positions"] = weights.read("embeddings.position_embeddings.weight", positions, width)
    if family.has_types:
        kinds = settings.get("type_vocab_size", 2)
        parts["types"] = weights.read("embeddings.token_type_embeddings.weight", kinds, width)
    add("norm", ["embeddings.LayerNorm"], width)
    shapes = _Layer((width, width), (width, width), (width,), (inner, width), (width, inner), (width,))
    for n in range(layers):
        for part, own, shape in zip(_Layer._fields, family.names, shapes, strict=True):
            names = [f"{family.layers}.{n}.{name}" for name in ([own] if isinstance(own, str) else own)]
            add(f"{n}.{part}", names, *shape, rounded=rounds and len(shape) == 2)
    if head == "text":
        add("dense", [family.head[0]], width, width)
    if head != "states":
        add(
            "classifier",
            [family.head[2] if head == "text" else "classifier"],
            len(label_names(settings)),
            width,
        )
    return parts
