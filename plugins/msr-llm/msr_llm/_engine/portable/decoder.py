"""A stack with a cache, for a family whose stage works with embeddings and states rather than tokens."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from msr_llm._config import Sampling
from msr_llm._engine.portable.cache import Span, TorchCache
from msr_llm._engine.sampler import Sampler, Samplers
from msr_llm._model.layers import Layer
from msr_llm._model.stack import Stack, Visit


class Decoder:
    """From `open_decoder`. What a method returns lasts until the decoder's next call.

    A token's place is where it lies in its row of the cache, and its position is its rotary one.
    """

    max_read = 64
    """The most tokens in one `read`."""

    def __init__(self, stack: Stack, rows: int, max_seq: int, levels: int = 1, tap: int = 0) -> None:
        if stack.inputs is not None or not all(isinstance(layer, Layer) for layer in stack.layers):
            raise ValueError(
                "a Decoder has no tokens and may go back to any place, so it cannot run LayerInputs or a "
                "StateLayer; use open_engine"
            )
        self.rows, self.levels, self.tap = rows, levels, tap
        self.device, self.dtype = stack.norm.weight.device, stack.norm.weight.dtype
        self._stack = stack.reaching(max_seq, self.device)
        self._allocate(max_seq)

    def read(self, row: int, start: int, x: Tensor, positions: Tensor) -> Tensor:
        """Appends part of a prompt to a row, and gives its states after `tap` layers.

        `x` is `[tokens, levels, hidden]`: level n is added after n layers. `positions` is `[tokens]`, or
        `[tokens, axes]` for a `Rotary` with axes.
        """
        tapped, visit = tap_and_add(x, self.tap)
        attend = self._cache.attend([Span(row, start, len(x))])
        self._stack(x[:, 0], positions.to(self.device), attend, visit)
        return tapped

    def step(self, x: Tensor, rows: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        """Appends a token to each row, and gives the final states. `x` is `[rows, hidden]`.

        The rest are int32 `[rows]` on the device, with values below `max_seq`. Entry n of `rows` is n, or
        -1 if that row sits this step out, so that every step has one shape.
        """
        spans = [Span(row, place, 1) for row, place in zip(rows.tolist(), places.tolist(), strict=True)]
        return self._stack(x, positions, self._cache.attend(spans))

    def samplers(self, vocab: int) -> Samplers:
        """A new sampler for each row, for use beside `step`."""
        return _TorchSamplers(self.rows, vocab, self.device)

    def repeatable(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """At load, with every row sitting out: the quickest way to call a function of steps and draws.

        On a GPU that is a CUDA graph, so `run` must read only buffers that the caller keeps and fills.
        """
        return run

    def _allocate(self, max_seq: int) -> None:
        # The caller may go back to any place, so no window's pages are given back.
        layers = {
            layer.index: (layer.shape, None)
            for layer in self._stack.layers
            if isinstance(layer, Layer) and layer.shares is None
        }
        # Row -1 is the spare one at the end.
        self._cache = TorchCache(layers, self.rows + 1, max_seq, self.dtype, self.device)


def tap_and_add(x: Tensor, tap: int) -> tuple[Tensor, Visit]:
    """For `[tokens, levels, hidden]`: a visit that adds each level, and where it leaves the tapped states."""
    tapped = x[:, 0].clone()

    def visit(depth: int, states: Tensor) -> None:
        if depth == tap:
            tapped.copy_(states)
        if depth < x.shape[1]:
            states += x[:, depth]

    return tapped, visit


class _TorchSamplers:
    def __init__(self, rows: int, vocab: int, device: torch.device) -> None:
        self._vocab = vocab
        self._samplers: dict[int, Sampler] = {}
        self._tokens = torch.zeros(rows, dtype=torch.int32, device=device)

    def begin(self, row: int, prompt: Sequence[int], sampling: Sampling, eos: Collection[int]) -> None:
        self._samplers[row] = Sampler(sampling, prompt, eos, self._vocab, self._tokens.device)

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        for line, row in enumerate(rows.tolist()):
            if row >= 0:
                self._tokens[row] = self._samplers[row](logits[line].float())[0]
        return self._tokens
