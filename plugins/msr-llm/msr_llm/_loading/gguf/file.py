"""A GGUF file as a checkpoint. Its header is slow to read, so what is made of it is kept in the cache."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from tokenizers import Tokenizer
from torch import Tensor

from msr_framework.modeling import Extent, WeightsFile, cached, stamps_of
from msr_kernels.blocks import Blocks
from msr_llm._loading.gguf import kept_tokenizer
from msr_llm._loading.gguf.places import Place, find_places
from msr_llm._loading.gguf.settings import DIVISORS, find_family, read_generation, read_settings
from msr_llm._loading.settings import library_versions
from msr_llm._model.family import Family
from msr_llm._model.gguf import Keys

# Raise this with any change to what `_describe` gives.
_VERSION = 7
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class GgufFile:
    """A `Source`, with the family and the tokenizer that belong to it. It may lie in several parts."""

    def __init__(self, paths: list[Path]) -> None:
        self.path, self.paths, self._files = paths[0], paths, list(map(WeightsFile, paths))
        # Nothing that a family decides is kept, since its code may change.
        notes, self._tokenizer = cached(
            self.path, paths, "header", (_VERSION, library_versions()), self._describe
        )
        self.vocabulary: dict[str, Any] = notes["vocabulary"]
        self.end_tokens = frozenset[int](notes["end_tokens"])
        self._index: dict[str, list[Any]] = notes["index"]
        shapes = {name: entry[1] for name, entry in self._index.items()}
        keys = Keys(notes["keys"], tensors=shapes, controls=notes["controls"])
        self.generation = read_generation(keys)
        with _named(self.path):
            claim, self.described = find_family(keys)
            settings = read_settings(
                keys, self.described, shapes, lambda it: _wide(self._stored(it, 0, shapes[it])).tolist()
            )
            self.family = cast(Family, claim.make(settings))
            own = keys.under(f"{keys.get('general.architecture', str)}.")
            self._places = find_places(
                {name: shape for name, shape in shapes.items() if name not in DIVISORS},
                self.family,
                self.described,
                own.get("expert_count", int, 0),
                own.get("nextn_predict_layers", int, 0),
            )
        # The outputs of each part that has been read, by the tensor that joins them.
        self._joined: dict[str, dict[int, int]] = {}

    def tokenizer(self) -> Tokenizer:
        """A new one at each call."""
        return kept_tokenizer.from_bytes(self._tokenizer)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shape: int) -> Tensor:
        return _wide(self._restored(name, shape)).view(shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> Tensor | Blocks:
        return self._restored(name, (outputs, inputs))

    def _restored(self, name: str, shape: tuple[int, ...]) -> Tensor | Blocks:
        """As the checkpoint had it that the file was made from."""
        if (place := self._places.get(name)) is None:
            raise ValueError(f"{self.path} has no tensor for {name}")
        first, found = self._part(name, place, shape[0])
        # The converter leaves out axes of one.
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(
                f"in {self.path}, {name} has the shape {tuple(found)}, but its keys imply {shape}"
            )
        stored = self._stored(place.tensor, first, found)
        if place.restore is not None:
            stored = place.restore(_wide(stored).float())
            if stored.isnan().any():
                raise ValueError(f"{self.path} is damaged: {place.tensor} has impossible values")
        elif self.described.paired and (".q_proj." in name or ".k_proj." in name):
            order = torch.arange(shape[0]).view(-1, self.family.shape.head_dim // 2, 2).mT.flatten()
            stored = stored[order.numpy()]
        elif self.described.norm_offset and name.endswith("norm.weight"):
            stored = _wide(stored).float() - self.described.norm_offset
        return stored if tuple(found) == shape else _wide(stored).view(shape)

    def _part(self, name: str, place: Place, outputs: int) -> tuple[int, list[int]]:
        """At which of its tensor's values it starts, and its shape."""
        first, shape = 0, self._index[place.tensor][1]
        if place.expert is not None:
            shape = shape[1:]
            first = place.expert * math.prod(shape)
        if place.parts == 1 or not shape:
            return first, shape
        seen = self._joined.setdefault(place.tensor, {})
        seen[place.part] = outputs
        row = shape[0] - (place.parts - place.part) * outputs if place.part else 0
        spare = shape[0] - sum(seen.values())
        if row < 0 or spare < 0 or (spare and len(seen) == place.parts):
            raise ValueError(
                f"in {self.path}, {place.tensor} has {shape[0]} outputs, which does not fit its keys: "
                f"they imply {outputs} for {name}"
            )
        return first + row * math.prod(shape[1:]), [outputs, *shape[1:]]

    def _stored(self, name: str, first: int, shape: list[int]) -> Tensor | Blocks:
        """Only the bytes of that part of the tensor are read."""
        kind, whole, part, offset, size = self._index[name]
        file: WeightsFile = self._files[part]
        start, length = (count * size // max(math.prod(whole), 1) for count in (first, math.prod(shape)))
        data = file.read(Extent(offset + start, length))
        if kind in _FLOATS:
            return file.finite(name, torch.from_numpy(data).view(_FLOATS[kind]).view(shape))
        blocks = Blocks(kind, data.reshape(math.prod(shape[:-1]), -1), shape[-1])
        return blocks if len(shape) > 1 else blocks.widened().view(shape)

    def _describe(self) -> tuple[dict[str, Any], bytes]:
        from msr_llm._loading.gguf.reader import read_header
        from msr_llm._loading.gguf.tokenizer import read_tokenizer

        index: dict[str, list[Any]] = {}
        for part, file in enumerate(self._files):
            with _named(file.path):
                values, tensors = read_header(file.path)
                _check_part(Keys(values), part, len(self._files))
                if part == 0:
                    # Before the tokenizer, whose complaint would hide the cause.
                    find_family(keys := Keys(values))
                if twice := [it.name for it in tensors if it.name in index]:
                    raise ValueError(f"an earlier part has its tensor {twice[0]!r} too")
            file.check_filled(
                Extent(it.data_offset, it.n_bytes, math.prod(it.shape[1:].tolist())) for it in tensors
            )
            for it in tensors:
                shape = it.shape.tolist()[::-1]
                index[it.name] = [it.tensor_type.name, shape, part, int(it.data_offset), int(it.n_bytes)]
        with _named(self.path):
            if (count := keys.get("split.tensors.count", int, len(index))) != len(index):
                raise ValueError(f"its parts have {len(index)} tensors, and not {count}")
            tokenizer, vocabulary, end_tokens = read_tokenizer(keys)
        kept = {key: value for key, value in keys.values.items() if not key.startswith("tokenizer.")}
        notes = {"keys": kept, "index": index, "vocabulary": vocabulary, "end_tokens": end_tokens}
        notes["controls"] = {it.content: n for n, it in tokenizer.get_added_tokens_decoder().items()}
        return notes, kept_tokenizer.to_bytes(tokenizer)


def part_names(name: str) -> list[str]:
    """Of all the files of the model that this one belongs to, as llama.cpp names them."""
    if (part := _PART.fullmatch(name)) is None or not 1 <= int(part[2]) <= int(part[3]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1)]


def open_gguf(path: Path) -> GgufFile:
    """One load asks several times, which must be quick without the cache too."""
    paths = tuple(map(path.with_name, part_names(path.name)))
    if missing := [it.name for it in paths if not it.is_file()]:
        raise ValueError(f"cannot use {path}: it is one of {len(paths)} parts, and {missing[0]} is missing")
    return _open_unchanged(paths, str(stamps_of(paths)))


@functools.lru_cache(2)
def _open_unchanged(paths: tuple[Path, ...], stamps: str) -> GgufFile:
    return GgufFile(list(paths))


def _check_part(keys: Keys, part: int, parts: int) -> None:
    number, count = keys.get("split.no", int, 0), max(keys.get("split.count", int, 1), 1)
    if (number, count) != (part, parts):
        raise ValueError(
            f"it is one of {count} parts, so its name must end in -{number + 1:05}-of-{count:05}.gguf"
        )


def _wide(stored: Tensor | Blocks) -> Tensor:
    return stored.widened() if isinstance(stored, Blocks) else stored


@contextlib.contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot use {path}: {error}") from error
