"""All that the C step knows of a model but its weights, as csrc/decoder.h has it. JSON can hold it."""

from typing import Any, NamedTuple

import torch

from msr_llm._model.layers import Rotary

NONE = -1


class AttentionPlan(NamedTuple):
    """A window or a cap of 0 is none."""

    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    window: int = 0
    rope: int = 0
    shares: int = NONE
    gated: bool = False
    values_are_keys: bool = False
    sees_ahead: bool = False
    scale: float = 0
    cap: float = 0


class StatePlan(NamedTuple):
    """A `ShortConv` or, with heads, a `DeltaRule`."""

    channels: int = 0
    taps: int = 0
    key_heads: int = 0
    key_dim: int = 0
    value_heads: int = 0
    value_dim: int = 0
    tiled: bool = False

    @property
    def size(self) -> int:
        """In floats."""
        return self.channels * (self.taps - 1) + self.value_heads * self.key_dim * self.value_dim


class MlpPlan(NamedTuple):
    width: int = 0
    activation: int = 0
    slope: float = 0
    limit: float = 0


class MixturePlan(NamedTuple):
    experts: int = 0
    chosen: int = 0
    normalise: bool = False
    gates_shared: bool = False
    format: int = 0


class LayerPlan(NamedTuple):
    """A part that the layer lacks keeps its default. Beside a mixture, `mlp` is the shared expert."""

    attention: AttentionPlan = AttentionPlan()
    state: StatePlan = StatePlan()
    mlp: MlpPlan = MlpPlan()
    mixture: MixturePlan = MixturePlan()
    expert: MlpPlan = MlpPlan()
    input_gate: MlpPlan = MlpPlan()
    gain: float = 1
    stream_gain: float = 1

    @classmethod
    def from_json(cls, *fields: Any) -> "LayerPlan":
        kinds: list[Any] = [type(it) for it in cls()]
        return cls(
            *(
                kind(*it) if isinstance(it, list | tuple) else it
                for kind, it in zip(kinds, fields, strict=True)
            )
        )


class InputsPlan(NamedTuple):
    """`LayerInputs`. `stand_ins` are pairs of tokens."""

    width: int = 0
    product_gain: float = 1
    gain: float = 1
    table_gain: float = 1
    stand_ins: tuple[tuple[int, int], ...] = ()


class Rope(NamedTuple):
    """A `Rotary` in plain numbers."""

    frequencies: list[float]
    axes: list[int]
    gain: float
    far: tuple[int, list[float]] | None

    def reaching(self, max_seq: int) -> Rotary:
        far = self.far and (self.far[0], torch.tensor(self.far[1]))
        return Rotary(torch.tensor(self.frequencies), self.gain, far=far).reaching(max_seq)


class Plan(NamedTuple):
    layers: list[LayerPlan]
    ropes: list[Rope]
    inputs: InputsPlan
    embedding_gain: float
    logit_gain: float
    logit_cap: float

    @classmethod
    def from_json(cls, layers: list[Any], ropes: list[Any], inputs: list[Any], *gains: float) -> "Plan":
        return cls(
            [LayerPlan.from_json(*it) for it in layers],
            [Rope(*it) for it in ropes],
            InputsPlan(*inputs),
            *gains,
        )
