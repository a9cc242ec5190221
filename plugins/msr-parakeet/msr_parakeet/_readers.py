"""Takes a batch of windows through the model: with no padding on a CPU, and in CUDA graphs on a GPU."""

import itertools
from collections.abc import Generator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from msr_kernels.cuda.graphs import Graphs, sizes_up_to
from msr_parakeet._checkpoint import STRIDE, Shape
from msr_parakeet._decoder import Decoder, Token, Written
from msr_parakeet._encoder import Encoder
from msr_parakeet._parts import POSITIONS, Parts
from msr_vad.transcriber import HOP

#: It pauses after each piece of work, and gives that piece's share of a step.
Reading = Generator[float, None, list[list[Token]]]

# On a CPU. Past this many positions a batch is no quicker for each, and one layer of them is a step.
_BATCH_POSITIONS = 400
#: A layer takes as long for fewer positions, since its weights must come from memory.
_FEW_POSITIONS = 32
_TOKENS_PER_STEP = 64
# On a GPU.
_SIZES = (64, 128, 192, 256, POSITIONS)
_GRAPH_POSITIONS = 4096
_STEPS_PER_GRAPH = 8


class Sound(NamedTuple):
    samples: Tensor
    #: For each token, whether it may not be written.
    forbidden: Tensor

    @property
    def positions(self) -> int:
        return -(len(self.samples) // HOP // -STRIDE)


class EagerReader:
    """A reading has all its state to itself, so another may overtake it."""

    most_positions = _BATCH_POSITIONS
    quicker_than_detector = False

    def __init__(self, shape: Shape, parts: Parts) -> None:
        self._shape, self._parts, self._encoder = shape, parts, Encoder(shape, parts)

    def read(self, sounds: Sequence[Sound]) -> Reading:
        lengths, device = [sound.positions for sound in sounds], self._parts["tokens"].device
        share = max(sum(lengths), _FEW_POSITIONS) / _BATCH_POSITIONS
        pieces, groups = zip(
            *(self._encoder.embed(one.samples[None].to(device)) for one in sounds), strict=True
        )
        x = torch.cat(pieces)
        for layer in self._encoder.layers:
            yield share
            x = layer(x, groups)
        decoder = Decoder(self._shape, self._parts, len(sounds), max(lengths))
        for row, (sound, heard) in enumerate(
            zip(sounds, self._encoder.project(x).split(lengths), strict=True)
        ):
            decoder.heard[row, : len(heard)], decoder.forbidden[row] = heard, sound.forbidden
        written = Written(lengths, self._shape.blank_token_id)
        while written.rows:
            yield 1 / _TOKENS_PER_STEP
            written.take(decoder.step(written.rows).tolist())
        return written.tokens


class GraphReader:
    """A reading never pauses, since all share the buffers. A window's padding depends only on its length."""

    quicker_than_detector = True

    def __init__(self, shape: Shape, parts: Parts, rows: int) -> None:
        self.most_positions = rows * POSITIONS
        self._blank, self._encoder = shape.blank_token_id, Encoder(shape, parts)
        # The last row takes the output of those that only fill a graph.
        self._decoder, self._spare = Decoder(shape, parts, rows + 1, POSITIONS), rows
        self._most_rows = {size: min(rows, _GRAPH_POSITIONS // size) for size in _SIZES}
        device = self._decoder.heard.device
        self._samples = torch.zeros(_GRAPH_POSITIONS * STRIDE * HOP, device=device)
        #: The number of samples in each row of a graph, and its row of the decoder.
        self._places = torch.tensor([self._filler] * rows, device=device)
        self._steps = torch.zeros(_STEPS_PER_GRAPH, rows, 4, device=device)
        pool = torch.cuda.graph_pool_handle()
        self._encode = {
            size: Graphs(partial(self._run_encoder, size), sizes_up_to(most, 1, 8), pool)
            for size, most in reversed(self._most_rows.items())
        }
        self._decode = Graphs(self._run_decoder, sizes_up_to(rows, 1, 64), pool)

    @property
    def _filler(self) -> tuple[int, int]:
        return STRIDE * HOP, self._spare

    def read(self, sounds: Sequence[Sound]) -> Reading:
        yield from ()
        sizes = [next(size for size in _SIZES if size >= sound.positions) for sound in sounds]
        for size, alike in itertools.groupby(
            sorted(range(len(sounds)), key=sizes.__getitem__), sizes.__getitem__
        ):
            while rows := list(itertools.islice(alike, self._most_rows[size])):
                self._hear(size, {row: sounds[row].samples for row in rows})
        torch.stack([sound.forbidden for sound in sounds], out=self._decoder.forbidden[: len(sounds)])
        self._decoder.restart()
        written = Written([sound.positions for sound in sounds], self._blank)
        while written.rows:
            # Always the same graph: a smaller one may round otherwise.
            self._decode(len(sounds))
            for step in self._steps[:, : written.rows].tolist():
                written.take(step)
        return written.tokens

    def _hear(self, size: int, samples: dict[int, Tensor]) -> None:
        places = [(len(its), row) for row, its in samples.items()]
        places += [self._filler] * (len(self._places) - len(places))
        self._places.copy_(torch.tensor(places), non_blocking=True)
        for line, its in zip(self._lines(size, len(samples)), samples.values(), strict=True):
            line[: len(its)].copy_(its, non_blocking=True)
        self._encode[size](len(samples))

    def _lines(self, size: int, rows: int) -> Tensor:
        return self._samples[: rows * size * STRIDE * HOP].view(rows, -1)

    def _run_encoder(self, size: int, rows: int) -> None:
        lengths, targets = self._places[:rows].T
        x, group = self._encoder.embed(self._lines(size, rows), lengths)
        for layer in self._encoder.layers:
            x = layer(x, [group])
        self._decoder.heard[targets, :size] = self._encoder.project(x.float()).view(rows, size, -1)

    def _run_decoder(self, rows: int) -> None:
        for step in self._steps:
            step[:rows] = self._decoder.step(rows)
