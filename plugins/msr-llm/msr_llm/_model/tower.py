"""The parts of an image encoder: a transformer in which all patches of a tile see each other."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import msr_kernels
from msr_kernels.attention import Context
from msr_kernels.products import Linear
from msr_llm._model.layers import Rotary, rotate

Call = Callable[[Tensor], Tensor]
# On a CPU, a piece of work is so many patches of one layer, and fewer if they would see over so many pairs.
_BAND, _PAIRS = 1024, 2**22
# A GPU takes up to so many patches through all layers without a pause.
_GPU_PATCHES = 8192


def chain(*calls: Call) -> Call:
    return lambda x: reduce(lambda y, call: call(y), calls, x)


def squares(x: Tensor, side: int) -> Tensor:
    """From `[tiles, rows, columns, width]` to `[tiles, rows / side, columns / side, side * side, width]`."""
    return x.reshape(len(x), -1, side, x.shape[2] // side, side, x.shape[3]).transpose(2, 3).flatten(3, 4)


@attrs.frozen
class Block:
    """A layer. Its calls hold their own norms, and treat each patch alone."""

    heads: int
    qkv: Call
    """From the stream to all queries, then keys, then values."""
    out: Call
    mlp: Call
    scale: float | None = None
    """Multiplies the scores, in place of one over the root of a head's width."""


@attrs.frozen
class Tower:
    """It keeps no state, so stages may share it."""

    embed: Call
    """From `[tiles, height, width, 3]` to `[tiles, rows, columns, hidden]`."""
    blocks: Sequence[Block]
    project: Call
    """From what the last block gives to `[tiles, rows, columns, width]`: the language model's tokens."""
    rotary: Rotary | None = None
    """Its axes are a patch's row and its column."""
    levels: Mapping[int, Call] = attrs.field(factory=dict)
    """By a block's index: as `project`, for a further level of each token."""

    def run(
        self, tiles: Tensor, rounds: bool, progress: Callable[[int], None]
    ) -> Generator[None, None, Tensor]:
        """Gives `[tokens, width]`, or `[tokens, levels, width]`, and yields between pieces of the work.

        `rounds` lets attention use eight bits. Before a pause, `progress` is told how many blocks are done.
        """
        grid = self.embed(tiles).contiguous()
        x, turns, levels = grid.flatten(1, 2), None, []
        count, patches, _ = x.shape
        if self.rotary is not None:
            places = torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in grid.shape[1:3]))
            turns = self.rotary.to(x.device)(places)
        band = max(1, min(_BAND, _PAIRS // patches)) if x.is_cpu else patches
        bands = [slice(first, first + band) for first in range(0, patches, band)]
        for index, block in enumerate(self.blocks):
            if index and (x.is_cpu or count * patches > _GPU_PATCHES):
                progress(index)
                yield
            yield from _run_block(block, x, bands, turns, rounds)
            if index in self.levels:
                levels.append(self.levels[index](grid))
        tokens = self.project(grid)
        return (torch.stack([tokens, *levels], 3) if levels else tokens).flatten(0, 2)


def _run_block(
    block: Block, x: Tensor, bands: Sequence[slice], turns: tuple[Tensor, Tensor] | None, rounds: bool
) -> Generator[None, None, None]:
    """Changes `x`, which is `[tiles, patches, hidden]`, in place."""
    parts = []
    for band in bands:
        parts.append(block.qkv(x[:, band]).unflatten(2, (3 * block.heads, -1)))
        if turns is not None:
            turned = parts[-1][:, :, : 2 * block.heads]
            turned.copy_(rotate(turned, turns[0][band], turns[1][band]))
        if len(bands) > 1:
            yield
    queries, keys, values = (parts.pop() if len(parts) == 1 else torch.cat(parts, 1)).chunk(3, 2)
    del parts
    attend = _attention(keys, values, block.scale, rounds)
    for band in bands:
        if band.start:
            yield
        stream = x[:, band]
        stream += block.out(attend(queries[:, band]).flatten(2))
        stream += block.mlp(stream)


def _attention(keys: Tensor, values: Tensor, scale: float | None, rounds: bool) -> Call:
    """All are `[tiles, patches, heads, width]`, as the queries and the result are."""
    if not rounds:
        by_head = keys.transpose(1, 2), values.transpose(1, 2)
        return lambda q: F.scaled_dot_product_attention(q.transpose(1, 2), *by_head, scale=scale).transpose(
            1, 2
        )
    contexts = list(map(Context, keys, values))

    def attend(queries: Tensor) -> Tensor:
        if scale is not None:
            queries = queries * (scale * queries.shape[-1] ** 0.5)
        return torch.stack(list(map(Context.attend, contexts, queries)))

    return attend


class TowerWeights:
    """A checkpoint's tensors as an encoder asks for them, in int8 (on a CPU), bf16 or fp32."""

    def __init__(
        self, read: Callable[..., Tensor], device: torch.device, precision: str, parts: Mapping[str, Any]
    ) -> None:
        """`parts` are those of an earlier reading. Only what they lack is `read`."""
        self.parts, self._read = dict(parts), read
        self._device, self._rounds = device, precision == "int8"
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self.parts:
            self.parts[name] = self._stored(name, *shape)
        tensor: Tensor = self.parts[name]
        return tensor

    def linear(
        self, *names: str, shape: Sequence[int], bias: bool = True, change: Call | None = None
    ) -> Call:
        """One product for these weights, each stored in `shape`. `change` makes each `[outputs, inputs]`."""
        if (key := "+".join(names)) not in self.parts:
            stored = [self._stored(name, *shape) for name in names]
            weights = stored if change is None else list(map(change, stored))
            stems = [name.removesuffix("weight") for name in names if bias]
            biases = [self._stored(f"{stem}bias", len(weights[0])) for stem in stems]
            make = msr_kernels.linear if self._rounds else Linear
            self.parts[key] = make(torch.cat(weights), torch.cat(biases) if bias else None)
        product: Call = self.parts[key]
        return product

    def layer_norm(self, name: str, size: int, eps: float) -> Call:
        weight, bias = self.read(f"{name}.weight", size), self.read(f"{name}.bias", size)
        return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)

    def _stored(self, name: str, *shape: int) -> Tensor:
        return self._read(name, *shape).to(self._device, self._dtype)
