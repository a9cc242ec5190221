from typing import Any, NewType

from numpy.typing import NDArray

Session = NewType("Session", object)

PANEL: int
TILE: int
BLOCK: int
MAX_HEAD_DIM: int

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
def open(
    instructions: str,
    shape: tuple[Any, ...],
    head_norms: bool,
    rows_max_seq_max_tokens_threads: tuple[int, int, int, int],
    weights: NDArray[Any],
    embedding: NDArray[Any],
    embedding_format: int,
    rope: NDArray[Any],
    cache: NDArray[Any],
    /,
) -> Session:
    """Starts the threads, which end when the session is dropped."""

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

def step(session: Session, entries: bytes, embeds: bytes, sample: bool, /) -> bytearray:
    """For each wanted entry, an int32 token or else fp32 logits in whole tiles."""
