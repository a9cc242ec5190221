"""From the rope settings of a `config.json` to a `Rotary`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from msr_llm._model.architecture import Unsupported
from msr_llm._model.layers import Rotary

Rope = dict[str, Any]


def ropes_of(settings: Mapping[str, Any]) -> dict[str, Rope]:
    """By layer type, or under "" for all. Each is whole, wherever the config keeps its keys."""
    given = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    by_kind = {kind: rope for kind, rope in given.items() if isinstance(rope, dict)} or {"": given}
    longest = settings["max_position_embeddings"]
    outer = {
        "rope_theta": settings.get("rope_theta"),
        "partial_rotary_factor": settings.get("partial_rotary_factor") or 1,
        "original_max_position_embeddings": settings.get("original_max_position_embeddings") or longest,
    }
    ropes = {}
    for kind, own in sorted(by_kind.items()):
        merged = [*outer.items(), ("rope_type", own.get("type", "default")), *own.items()]
        rope = ropes[kind] = {key: value for key, value in merged if value is not None}
        rope.setdefault("factor", longest / rope["original_max_position_embeddings"])
    return ropes


def reach_of(rope: Rope) -> int:
    """How far yarn stretches a model, which its `max_position_embeddings` often leaves out."""
    return (
        int(rope["factor"] * rope["original_max_position_embeddings"]) if rope["rope_type"] == "yarn" else 0
    )


def rotary_of(rope: Rope, head_dim: int) -> Rotary:
    """A GGUF file may add `divisors` of the frequencies, and a `gain`."""
    # A share that was made by dividing may fall just short.
    turning = int(head_dim * rope["partial_rotary_factor"] + 1e-9)
    # This kind spreads its frequencies over the whole head, and stills those past its share.
    width = max(head_dim, turning) if rope["rope_type"] == "proportional" else turning
    if width > head_dim or width % 2:
        raise Unsupported(f"turning {width} dimensions of a head of {head_dim} is not supported")
    frequencies, gain, far = Rotary.plain(width, rope["rope_theta"]).frequencies, 1.0, None
    factor, first = rope["factor"], rope["original_max_position_embeddings"]
    if "divisors" in rope:
        frequencies = _divided(frequencies, rope, "divisors")
    match rope["rope_type"]:
        case "default":
            pass
        case "linear":
            frequencies = frequencies / factor
        case "proportional":
            frequencies = frequencies / factor * (torch.arange(width // 2) < turning // 2)
        case "llama3":
            turns, low = first * frequencies / (2 * math.pi), rope["low_freq_factor"]
            # Equal bounds make a step, as in Llama 4.
            kept = ((turns - low) / (rope["high_freq_factor"] - low)).nan_to_num().clamp(0, 1)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept)
        case "yarn":
            frequencies = torch.lerp(frequencies, frequencies / factor, _yarn_ramp(rope, width))
            gain = rope.get("attention_factor", _yarn_gain(rope))
        case "longrope":
            far = first, _divided(frequencies, rope, "long_factor")
            frequencies = _divided(frequencies, rope, "short_factor")
            gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), first))
        case other:
            # Such as `dynamic`, which changes with the sequence's length, so that cached keys would go stale.
            raise Unsupported(f"rope scaling {other!r} is not supported")
    return Rotary(frequencies, gain * rope.get("gain", 1.0), far=far)


def _divided(frequencies: Tensor, rope: Rope, key: str) -> Tensor:
    divisors = torch.tensor(rope[key])
    if divisors.shape != frequencies.shape or not (divisors > 0).all():
        raise ValueError(f"the rope's {key} is not {len(frequencies)} positive numbers")
    return frequencies / divisors


def _yarn_ramp(rope: Rope, width: int) -> Tensor:
    """How far each frequency is stretched: not at all if it turns often in the first length."""

    def place(turns: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * turns)
        return width / 2 * math.log(period, rope["rope_theta"])

    start, end = place(rope.get("beta_fast") or 32), place(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, width - 1)
    return ((torch.arange(width // 2) - start) / (end - start or 0.001)).clamp(0, 1)


def _yarn_gain(rope: Rope) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
