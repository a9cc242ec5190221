"""The token-and-duration transducer, decoded greedily for several windows at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from msr_parakeet._checkpoint import Shape
from msr_parakeet._parts import Layer, Parts


class Token(NamedTuple):
    id: int
    #: In the encoder's positions.
    start: int
    duration: int
    log_probability: float


class Decoder:
    """Has a row for each window. A step never waits for the device, so several fit one CUDA graph."""

    def __init__(self, shape: Shape, parts: Parts, rows: int, positions: int) -> None:
        self._shape = shape
        self._table: Tensor = parts["tokens"]
        self._cells: list[Layer] = [parts[f"lstm{index}"] for index in range(shape.num_decoder_layers)]
        self._predict: Layer = parts["predict"]
        self._head: Layer = parts["head"]
        width, device = shape.decoder_hidden_size, self._table.device
        #: For the caller to fill: the encoder's output, and the tokens that each row may not write.
        self.heard = torch.zeros(rows, positions, width, device=device)
        self.forbidden = torch.zeros(rows, shape.vocab_size, dtype=torch.bool, device=device)
        self._durations = torch.tensor(shape.durations, device=device)
        self._rows = torch.arange(rows, device=device)
        #: Each LSTM layer's output and cell, and then what they predict.
        self._memory = torch.zeros(2 * len(self._cells) + 1, rows, width, device=device)
        #: The position, the tokens written there, the last token, and whether the LSTM has yet to read it.
        self._counters = torch.zeros(4, rows, dtype=torch.long, device=device)
        self.restart()

    def restart(self) -> None:
        self._memory.zero_()
        self._counters[:2], self._counters[2], self._counters[3] = 0, self._shape.blank_token_id, 1

    def step(self, rows: int) -> Tensor:
        """`[rows, 4]`: a `Token` for each of the first rows. One that is past its end gives nonsense."""
        shape, memory = self._shape, self._memory[:, :rows]
        position, written, last, unread = self._counters[:, :rows]
        if memory.is_cuda or unread.any():
            torch.where(unread[:, None].bool(), self._remember(last, memory), memory, out=memory)
        heard = self.heard[self._rows[:rows], position.clamp(max=self.heard.shape[1] - 1)]
        scores, lengths = self._head((heard + memory[-1]).relu_()).tensor_split([shape.vocab_size], 1)
        log_probability, token = scores.masked_fill(self.forbidden[:rows], -torch.inf).log_softmax(1).max(1)
        duration, blank = self._durations[lengths.argmax(1)], token == shape.blank_token_id
        # Time must pass after a blank, which changes nothing else, and after too many tokens in one place.
        duration = duration.maximum(blank | (written >= shape.max_symbols_per_step - 1))
        result = torch.stack([token, position, duration, log_probability], 1)
        self._counters[:, :rows] = torch.stack(
            [position + duration, (written + 1) * (duration == 0), token, ~blank]
        )
        return result

    def _remember(self, tokens: Tensor, memory: Tensor) -> Tensor:
        x, new = self._table[tokens], []
        for index, cell in enumerate(self._cells):
            gates = cell(torch.cat([x, memory[2 * index]], 1))
            (admit, keep, _, show), candidate = gates.sigmoid().chunk(4, 1), gates.chunk(4, 1)[2].tanh()
            state = torch.addcmul(keep * memory[2 * index + 1], admit, candidate)
            x = show * state.tanh()
            new += [x, state]
        return torch.stack([*new, self._predict(x)])


class Written:
    """Collects each row's tokens from the decoder's steps."""

    def __init__(self, lengths: Sequence[int], blank: int) -> None:
        self.tokens: list[list[Token]] = [[] for _ in lengths]
        self._open, self._blank = dict(enumerate(lengths)), blank

    @property
    def rows(self) -> int:
        """How many rows the next step needs: none once all have reached their ends."""
        return max(self._open, default=-1) + 1

    def take(self, step: list[list[float]]) -> None:
        for row, length in list(self._open.items()):
            token, start, duration, log_probability = step[row]
            if token != self._blank:
                self.tokens[row].append(Token(int(token), int(start), int(duration), log_probability))
            if start + duration >= length:
                del self._open[row]
