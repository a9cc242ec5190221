"""`activation(gate) * up` in PTX, which Triton's kernel and Hopper's share, so that both give the same bits.

`$0` is the result, `$1` the gate and `$2` the value that it gates.
"""

import math
import struct
from typing import Protocol

_LOG2_E = math.log2(math.e)
_TANH = -2 * math.sqrt(2 / math.pi) * _LOG2_E
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is right to 1.5e-7: p, and then a5 to a1.
_P, *_TERMS = 0.3275911, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def _real(value: float) -> str:
    return f"0f{struct.pack('>f', value).hex().upper()}"


# From a power of two in $0, the gate times its sigmoid.
_SIGMOID = [
    "ex2.approx.f32 $0, $0",
    f"add.rn.f32 $0, $0, {_real(1)}",
    f"div.full.f32 $0, {_real(1)}, $0",
    "mul.rn.f32 $0, $1, $0",
]
_STEPS = {
    "silu": [f"mul.rn.f32 $0, $1, {_real(-_LOG2_E)}", *_SIGMOID],
    "gelu_tanh": [
        "mul.rn.f32 $0, $1, $1",
        f"fma.rn.f32 $0, $0, {_real(0.044715 * _TANH)}, {_real(_TANH)}",
        "mul.rn.f32 $0, $0, $1",
        *_SIGMOID,
    ],
    # max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2
    "gelu": [
        ".reg .f32 size, t",
        "abs.f32 size, $1",
        f"fma.rn.f32 t, size, {_real(_P / math.sqrt(2))}, {_real(1)}",
        f"div.full.f32 t, {_real(1)}, t",
        f"mov.f32 $0, {_real(-_TERMS[0] / 2)}",
        *(f"fma.rn.f32 $0, $0, t, {_real(-term / 2)}" for term in _TERMS[1:]),
        "mul.rn.f32 $0, $0, t",
        "mul.rn.f32 t, size, size",
        f"mul.rn.f32 t, t, {_real(-_LOG2_E / 2)}",
        "ex2.approx.f32 t, t",
        "mul.rn.f32 $0, $0, t",
        f"max.f32 t, $1, {_real(0)}",
        "fma.rn.f32 $0, $0, size, t",
    ],
}


class Clamp(Protocol):
    """`gate * sigmoid(slope * gate) * (up + 1)`, with the gate held below `limit`, and `up` within it."""

    @property
    def slope(self) -> float: ...

    @property
    def limit(self) -> float: ...


def gate_of(activation: str | Clamp) -> str:
    if isinstance(activation, str):
        return f"{{ {'; '.join(_STEPS[activation])}; mul.rn.f32 $0, $0, $2; }}"
    steps = [
        ".reg .f32 held",
        f"min.NaN.f32 held, $1, {_real(activation.limit)}",
        f"mul.rn.f32 $0, held, {_real(-activation.slope * _LOG2_E)}",
        *(step.replace("$1", "held") for step in _SIGMOID),
        f"min.NaN.f32 held, $2, {_real(activation.limit)}",
        f"max.NaN.f32 held, held, {_real(-activation.limit)}",
        "fma.rn.f32 $0, $0, held, $0",
    ]
    return f"{{ {'; '.join(steps)}; }}"
