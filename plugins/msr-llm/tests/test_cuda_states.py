"""The GPU's kernels for a `StateLayer`, against each mixer's own torch code."""

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from msr_kernels.cuda.attention import cut_tiles
from msr_kernels.cuda.convolution import Runs
from msr_llm._engine.cuda.states import fused_mixers, sizes_of, slot_size
from msr_llm._model.layers import Norm
from msr_llm._model.states import DeltaRule, ShortConv

DEVICE = torch.device("cuda", 0)
PROMPT, REPLY, PADDING = 130, 4, 3


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def delta_rule(key_heads, key_dim, heads, value_dim, taps, tiled=False):
    rates = -torch.logspace(-3, 1, heads, device=DEVICE), noise(heads, seed=2)
    norm = Norm((1 + noise(value_dim, seed=3) / 4).bfloat16(), 1e-6)
    weights = noise(2 * key_heads * key_dim + heads * value_dim, taps, seed=1) / 2
    rule = DeltaRule(None, weights, *rates, norm, None, key_heads, key_dim, heads, value_dim, tiled)
    return rule, sizes_of(rule).width, heads * value_dim


MIXERS = {
    "delta rule": lambda: delta_rule(2, 128, 4, 128, 4),
    "uneven delta rule": lambda: delta_rule(2, 24, 6, 40, 3, tiled=True),
    "convolution": lambda: (ShortConv(None, noise(200, 3, seed=1), None, noise(200, seed=2)), 600, 200),
}


class Case:
    """Its slots hold no numbers until they are written."""

    def __init__(self, name):
        self.mixer, width, self.inner = MIXERS[name]()
        slots = torch.full((8, slot_size(self.mixer)), torch.nan, device=DEVICE)
        (self.fused,) = fused_mixers([self.mixer], [slots], 2 * PROMPT + PADDING)
        self.y = noise(PROMPT + REPLY, width).bfloat16()
        # Keys that repeat are the hardest for a tile to solve.
        self.y[70:120] = self.y[70]

    def run(self, *runs, decoding=False):
        """Each is its tokens' start and end, its source, and its targets. Gives each one's result."""
        pieces = [self.y[start:end] for start, end, *_ in runs]
        y = torch.cat([*pieces, torch.full_like(self.y[:PADDING], torch.nan)])
        lines, tiles, first = torch.zeros(3, len(y), dtype=torch.int32), [(0, 0, 0, 0)], 0
        for start, end, source, *targets in runs:
            lines[0, first], lines[1, first] = end - start, source
            lines[2, first : first + len(targets)] = torch.tensor(targets)
            tiles += cut_tiles(first, 0, start, end - start)
            first += end - start
        given, out = Runs(*(it.to(DEVICE, copy=True) for it in lines)), y.new_empty(len(y), self.inner)
        if decoding:
            self.fused.decode(torch.stack([y.float() / 2] * 2), given, out)
        else:
            self.fused.read(y, given, torch.tensor(tiles, dtype=torch.int32, device=DEVICE), out)
        return out[:-PADDING].split(list(map(len, pieces)))

    def worst(self, result):
        """The largest error of any token, from the first on."""
        exact, _ = self.mixer.advance(self.y.float(), torch.zeros(self.mixer.state_size, device=DEVICE))
        exact = exact[: len(result)]
        return ((result - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(9).max()


@pytest.mark.parametrize("name", MIXERS)
def test_a_prompt_and_its_reply_follow_torch_and_no_cut_or_neighbour_changes_a_bit(name):
    case, end = Case(name), PROMPT + REPLY
    whole, first = case.run((0, PROMPT, -1, 0), (0, 64, -1, 1))
    # From a snapshot, which stays, and then in place, by fewer tokens than the convolution keeps.
    _, second = case.run((64, 69, 1, 3), (64, 128, 1, 2))
    (third,) = case.run((128, PROMPT, 2, 2))
    assert torch.equal(torch.cat([first, second, third]), whole)

    (guessed,) = case.run((PROMPT, end, 0, 4, 5, 6, 7), decoding=True)
    assert case.worst(torch.cat([whole, guessed])) < 0.025
    single = [case.run((n, n + 1, 2, 2), decoding=True)[0] for n in range(PROMPT, end)]
    assert torch.equal(torch.cat(single), guessed)
    fresh, rewound = case.run((0, 3, -1, 0, 0, 0), (PROMPT + 2, end, 5, 5, 5), decoding=True)
    assert torch.equal(rewound, guessed[2:])
    assert case.worst(torch.cat([fresh, *case.run((3, 4, 0, 0)), *case.run((4, 9, 0, 1))])) < 0.025
