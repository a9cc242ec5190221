from typing import Any, NewType

from numpy.typing import NDArray
from torch import Tensor

Session = NewType("Session", object)

PANEL: int
TILE: int
BLOCK: int
MAX_HEAD_DIM: int
MAX_PARTS: int
MAX_AXES: int
SCORED: int
MAP_NORESERVE: int

def instruction_sets() -> list[str]:
    """Those that this processor has, the fastest first."""

def pack(
    instructions: str,
    rows: NDArray[Any],
    rows_format: int,
    outputs: int,
    inputs: int,
    weights: NDArray[Any],
    scale: NDArray[Any],
    /,
) -> None: ...
def repack(encoding: int, rows: NDArray[Any], outputs: int, inputs: int, tiles: NDArray[Any], /) -> None: ...
def widen(encoding: int, tiles: NDArray[Any], output: int, inputs: int, /) -> bytes:
    """One output's weights in fp32, from the tiles that `repack` made."""

def widen_line(encoding: int, line: NDArray[Any], inputs: int, /) -> bytes:
    """The same from one output's blocks, as GGUF holds them."""

def open(
    instructions: str,
    vocab_hidden_logit_gain_logit_cap: tuple[int, int, float, float],
    rows_max_seq_max_tokens_max_wanted_threads: tuple[int, int, int, int, int],
    weights: NDArray[Any],
    layout: bytes,
    layers: tuple[tuple[Any, ...], ...],
    input_width_product_gain_gain: tuple[int, float, float],
    ropes: tuple[tuple[NDArray[Any], bytes, float], ...],
    caches: tuple[tuple[int, int, NDArray[Any], NDArray[Any]], ...],
    slots_states: tuple[int, NDArray[Any]],
    /,
) -> Session:
    """Starts the threads, which end when the session is dropped.

    A layer is the fields of `Plan` in csrc/decoder.h, and a rope is its fp32 frequencies, their axes
    and its gain.
    Each window has a cache: that window, its number of blocks, their memory, and the rows' int32 table.
    """

def begin(
    session: Session,
    row: int,
    prompt: bytes,
    eos: bytes,
    temperature: float,
    top_k: int,
    top_p: float,
    penalty: float,
    presence_penalty: float,
    frequency_penalty: float,
    min_tokens: int,
    seed: int,
    /,
) -> None: ...
def allow(session: Session, row: int, mask: bytes, /) -> None:
    """Limits the row's next draw to the tokens whose bits are set."""

def step(
    session: Session, entries: bytes, levels: int, embeds: bytes, listed: bytes, choices: bytes, /
) -> bytes:
    """Runs a pass if there are entries, and draws an int32 token for each line of logits and row chosen.

    The arguments from `entries` to `listed` are `Inputs` in csrc/decoder.h.
    """

def logits(session: Session, /) -> bytearray:
    """A line of fp32 logits, in whole tiles, for each wanted entry of the last pass."""

# The rest is for `linear` and `attention`. The caller checks the tensors' types and sizes.
Matrix = NewType("Matrix", object)

def encodings() -> list[str]:
    """Their names, by number: int8, and GGUF's."""

def use_openmp(gomp_parallel: int, /) -> None: ...
def matrix(
    instructions: str, encoding: int, outputs: int, inputs: int, tiles: NDArray[Any], scale: NDArray[Any], /
) -> Matrix: ...
def multiply(
    matrix: Matrix, x: Tensor, tokens: int, bias: Tensor | None, y: Tensor, threads: int, /
) -> None: ...
def norm(
    instructions: str, x: Tensor, tokens: int, width: int, weight: Tensor, eps: float, y: Tensor, /
) -> None: ...
def context_bytes(positions: int, width: int, /) -> int:
    """Of one head."""

#: The instruction set, the positions, heads and width, and the memory.
_Context = tuple[str, int, int, int, Tensor]

def remember(
    context: _Context, keys: Tensor, key_stride: int, values: Tensor, value_stride: int, threads: int, /
) -> None: ...
def recall(
    context: _Context,
    queries: Tensor,
    stride: int,
    count: int,
    bias: Tensor | None,
    bias_stride: int,
    out: Tensor,
    threads: int,
    /,
) -> None: ...
