"""What the engine needs of a model. A backend owns the cache, the forward pass and sampling."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from msr_llm._config import Sampling


class Unfit(Exception):
    """Names the part of a model that a backend's kernels cannot run, so that torch runs the model instead."""


# Not frozen, which would make each step slower by a microsecond for every row.
@attrs.define
class Feed:
    """Tokens to append to one row of the cache: a piece of a prompt, or the token sampled last."""

    row: int
    start: int
    """The position of the first token. The row holds every position before it."""
    tokens: Sequence[int]
    sample: bool = True
    """Whether to choose the token that follows; false for all but the last piece of a prompt."""
    embeds: Tensor | None = None
    """`[len(tokens), hidden]`, in any float dtype: where given, the inputs in place of the tokens' own.

    For a backend with `levels` it may be `[len(tokens), levels, hidden]`: level n is added after n layers.
    """
    allowed: NDArray[np.int32] | None = None
    """A bit for each token, lowest first, in `ceil(vocab / 32)` words: the only ones that may be chosen."""
    guesses: Sequence[int] = ()
    """For a `Speculating` backend: tokens that may follow, which are read in the same pass."""
    positions: Tensor | None = None
    """For a `Rotary` with axes: the rotary positions of a piece of a prompt, `[len(tokens), axes]`."""
    shift: int = 0
    """The rotary position of each token after the prompt lies this far from its place in the row."""
    states: Tensor | None = None
    """For a backend with a `tap`: `[len(tokens), hidden]`, to be filled with the states at that depth."""
    together: Sequence[range] = ()
    """A run of places that see each other in a layer that `sees_ahead`. It is then the whole feed."""


class Backend(Protocol):
    """A cache of `max_batch` rows of `max_seq` positions. Calls come one at a time."""

    name: str
    """What a request's diagnostics call it."""
    max_feed_tokens: int
    """The most tokens in one feed, unless they are `together`."""
    prompt_tokens_per_step: int
    """No further prompt is read in a step that has this many prompt tokens."""
    reuse_multiple: int
    """What a later request may reuse without changing a bit of its result.

    1: any position, since a position's values do not depend on the pass that computed it.
    Otherwise a divisor of `max_feed_tokens`: only prompts' positions, in multiples of it.
    """
    keeps_states: bool
    """Whether it has a `StatePool`, so that a prompt's feeds must end at its marks."""
    longest_run: int
    """The most tokens that may be `together`."""

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """A new tensor of the tokens' input embeddings, on whichever device suits the backend."""

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: frozenset[int],
        constrained: bool = False,
    ) -> None:
        """Resets the row's sampler. `eos` may not be chosen before `sampling.min_tokens` tokens.

        Only a `constrained` row's feeds have `allowed`, and not all of them need to.
        """

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """Copies the first `length` positions of one row to another."""

    def step(self, feeds: Sequence[Feed]) -> list[int]:
        """Runs feeds of different rows, and gives a token for each that samples, in order.

        Past its prompt, a row is fed only the token sampled last, so a backend may run ahead.
        """

    def close(self) -> None: ...


@runtime_checkable
class Paged(Backend, Protocol):
    """Its rows share one store of positions, which may be too small for all of them."""

    def reusable(self, row: int, length: int) -> int:
        """The longest start of the row, up to `length`, for which it holds every layer's window or state."""

    def reserve(self, row: int, start: int, end: int) -> bool:
        """Makes room for the row to write these positions, or takes none and says that there is too little.

        A layer with a window gets room only for the next feed, and gives back what `start` cannot see.
        """

    def mark(self, row: int, lengths: Sequence[int]) -> None:
        """Sets the starts of the row that are to stay `reusable` as it grows past them.

        A window is kept at the first two. A state is kept at each where a feed ends, and longest at the last.
        """

    def keep(self, row: int, length: int) -> None:
        """Gives back the row's room past its first `length` positions."""


@runtime_checkable
class Speculating(Paged, Protocol):
    """It can check a draft's guesses, or be the draft."""

    cheap_tokens: int
    """A pass of this many tokens costs little more than a pass of one."""

    def likeliest(self, feeds: Sequence[Feed]) -> list[tuple[int, float]]:
        """As `step`, but draws nothing. It gives the likeliest tokens, each with its chance."""

    def draw_after(self, row: int, guesses: int, allowed: NDArray[np.int32] | None) -> int:
        """The row's next token, given that this many of the last step's guesses were the tokens drawn."""
