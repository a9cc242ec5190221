"""From the names that a family reads tensors under to where they lie in a GGUF file."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msr_llm._model.family import Family
from msr_llm._model.gguf import Gguf, Restore

_OUTER = {"token_embd": "embed_tokens", "output_norm": "norm"}
_QKV = tuple(f"self_attn.{it}_proj" for it in "qkv")
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **dict(zip(("attn_q", "attn_k", "attn_v"), _QKV, strict=True)),
    **{f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")},
}
_HEAD_NORMS = {f"attn_{it}_norm": f"self_attn.{it}_norm" for it in "qk"}
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_ENDING = re.compile(r"(.+)(\.weight|(?<!norm)\.bias)")


class Place(NamedTuple):
    tensor: str
    #: Its index on the tensor's first axis.
    expert: int | None = None
    #: Which of the tensors it is whose outputs the file has joined, and of how many.
    part: int = 0
    parts: int = 1
    restore: Restore | None = None


def find_places(
    shapes: Mapping[str, list[int]], family: Family, described: Gguf, experts: int, unused_layers: int
) -> dict[str, Place]:
    """Each of the file's tensors must have a place, but for those of the `unused_layers` at its end."""
    prefix, outer = family.prefixes[0], {**_OUTER, **described.outer}
    inner = {**_IN_LAYER, **(_HEAD_NORMS if family.head_norms else {}), **described.tensors}
    found = {}
    meanings: list[tuple[str, ...]]
    for tensor, shape in shapes.items():
        if tensor == "output.weight":
            start, own, meanings = "", tensor, [("lm_head.weight",)]
        elif (layer := _LAYER.fullmatch(tensor)) is None:
            start, own, meanings = prefix, tensor, [*_meanings(tensor, outer)]
        elif (beyond := int(layer[1]) - family.shape.layers) < 0:
            start, own = f"{prefix}layers.{layer[1]}.", layer[2]
            # The converter can join any layer's, under a name that a family may also use for another tensor.
            meanings = [*_meanings(own, {"attn_qkv": _QKV}), *_meanings(own, inner)]
        elif beyond < unused_layers:
            continue
        else:
            meanings = []
        if not meanings:
            raise ValueError(f"it has the tensor {tensor!r}, for which its architecture has no place")
        for names in meanings:
            if (stacked := "{}" in names[0]) and (len(shape) < 2 or shape[0] != experts or 0 in shape):
                raise ValueError(
                    f"its {tensor} has the shape {tuple(shape)}, but there are {experts} experts"
                )
            for expert in range(experts) if stacked else [None]:
                for part, name in enumerate(names):
                    place = Place(tensor, expert, part, len(names), described.restore.get(own))
                    found[start + name.format(expert)] = place
    return found


def _meanings(own: str, table: Mapping[str, str | tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    split = _ENDING.fullmatch(own)
    key, ending = (own, "") if own in table or split is None else split.groups()
    if names := table.get(key):
        yield tuple(name + ending for name in ([names] if isinstance(names, str) else names))
