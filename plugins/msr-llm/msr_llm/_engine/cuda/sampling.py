# mypy: disable-error-code="import-not-found, import-untyped"
"""Each row's sampling rules on the device, and the launches that draw by them."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from msr_kernels.cuda.draw import COLUMNS, EOS, SEEN, choose, score, survey_line
from msr_kernels.cuda.mirror import Mirror
from msr_kernels.cuda.overlap import overlap
from msr_llm._config import Sampling
from msr_llm._engine.sampler import seed_of

_BLOCK = 2048


def likeliest(logits: Tensor, out: Tensor) -> None:
    """Writes each line's likeliest token and its chance to `out`, fp32 `[lines, 2]`."""
    count, vocab = logits.shape
    survey_line[(count,)](logits, out, vocab, min(triton.next_power_of_2(vocab), 16384), num_warps=16)


class DeviceSampler:
    """A sampler for each row. `tokens`, int32 `[rows]`, holds what each drew last.

    A constrained row's mask is not known yet when its logits are computed. So a call only keeps those
    logits, and `draw_kept` draws from them later.
    """

    def __init__(self, rows: int, vocab: int, device: torch.device) -> None:
        self.tokens = Mirror((rows,), torch.int32, device)
        self._vocab, self._blocks = vocab, triton.cdiv(vocab, _BLOCK)
        self._marks = Mirror((rows, vocab), torch.uint8, device)
        self._counts = torch.zeros(rows, vocab, dtype=torch.int32, device=device)
        self._integers = Mirror((rows, COLUMNS.value), torch.int64, device)
        self._reals = Mirror((rows, COLUMNS.value), torch.float32, device)
        self._kept, self._scores, self._race = (
            torch.empty(rows, vocab, dtype=torch.float32, device=device) for _ in range(3)
        )
        self._leaders = torch.empty(rows, self._blocks, dtype=torch.int32, device=device)
        self._tops = torch.empty(rows, self._blocks, 2, dtype=torch.float32, device=device)

    def begin(
        self,
        row: int,
        prompt: Sequence[int],
        sampling: Sampling,
        eos: Collection[int],
        constrained: bool = False,
    ) -> None:
        marks = self._marks.host[row]
        marks[:] = 0
        marks[list(prompt)] = SEEN.value
        marks[list(eos)] |= EOS.value
        top_k = sampling.top_k if sampling.top_k < self._vocab else 0
        integers = seed_of(sampling), top_k, sampling.min_tokens, 0, constrained
        self._integers.host[row].view(np.uint64)[: len(integers)] = integers
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        reals = 0 if sampling.greedy else sampling.temperature, sampling.top_p, *penalties
        self._reals.host[row, : len(reals)] = reals
        for mirror in (self._marks, self._integers, self._reals):
            mirror.send(row)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts[row].zero_()

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Draws from each line of `logits`, `[n, vocab]`, for its row. A negative row is skipped."""
        self._launch(logits, rows, None, None)
        return self.tokens.device

    def draw_kept(self, rows: Tensor, must_end: Tensor, masks: Tensor) -> None:
        """Draws for constrained rows. Each has a line of `masks`, and a flag that lifts `min_tokens`."""
        self._launch(None, rows, must_end, masks)

    def _launch(
        self, logits: Tensor | None, rows: Tensor, must_end: Tensor | None, masks: Tensor | None
    ) -> None:
        state = (rows, self._marks.device, self._counts, self._integers.device, self._reals.device)
        work = (self._scores, self._race, self._leaders, self._tops)
        options = overlap(rows.device)
        score[(self._blocks, len(rows))](
            logits, self._kept, masks, must_end, *state, *work, self._vocab, _BLOCK, num_warps=4, **options
        )
        block = min(triton.next_power_of_2(self._vocab), 16384)
        choose[(len(rows),)](
            self.tokens.device,
            *state,
            *work,
            masks is not None,
            self._vocab,
            self._blocks,
            triton.next_power_of_2(self._blocks),
            block,
            num_warps=max(block // 1024, 1),
            **options,
        )
