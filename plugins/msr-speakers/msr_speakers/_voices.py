"""Which voices a recording has: its windows' vectors, grouped by average linkage."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch

from msr_speakers._windows import Window

MOST_SPEAKERS = 64
#: Grouping takes the square of this in time. Spread evenly, they still cover most of four hours.
_MOST_WINDOWS = 6000
# In seconds.
#: A shorter window says too little about its voice to found a group.
_SHORTEST_WINDOW = 1.0
#: A group with less speech is taken for an odd moment of someone else's.
_LEAST_SPEECH = 2.0


class _Join(NamedTuple):
    """Two groups became one. Each is named by one of its windows."""

    likeness: float
    kept: int
    gone: int


def find_voices(
    windows: Sequence[Window], vectors: torch.Tensor, count: int | None, threshold: float
) -> Generator[None, None, torch.Tensor]:
    """Returns a unit vector for each voice, and yields now and then. `count` is None if unknown."""
    chosen = [at for at, window in enumerate(windows) if window.end - window.start >= _SHORTEST_WINDOW]
    if len(chosen) < (count or 1):
        chosen = list(range(len(windows)))
    stride = max(1, len(chosen) / _MOST_WINDOWS)
    chosen = [chosen[int(at * stride)] for at in range(min(len(chosen), _MOST_WINDOWS))]
    vectors, seconds = vectors[chosen], [stride * windows[at].seconds for at in chosen]
    joins = sorted((yield from _joins(vectors, seconds)), reverse=True)
    if count is None:
        made = sum(join.likeness >= threshold for join in joins)
    else:
        made = _joins_that_leave(count, joins, seconds)
    groups = _Groups(seconds)
    for join in joins[:made]:
        groups.join(join)
    largest = sorted(groups.members, key=lambda name: -groups.seconds[name])
    kept = largest[: count or min(max(groups.count_of_large, 1), MOST_SPEAKERS)]
    weighted = vectors * torch.tensor(seconds)[:, None]
    return torch.nn.functional.normalize(
        torch.stack([weighted[groups.members[name]].sum(0) for name in kept])
    )


def _joins(vectors: torch.Tensor, seconds: list[float]) -> Generator[None, None, list[_Join]]:
    """All joins, down to one group, by following chains of nearest neighbours.

    The mean cosine between two groups is the product of their means, so no table of all pairs is needed.
    """
    means, weights = vectors.clone(), list(seconds)
    gone = torch.zeros(len(means), dtype=torch.bool)
    joins: list[_Join] = []
    chain: list[int] = []
    while len(joins) < len(means) - 1:
        chain = chain or [joins[-1].kept if joins else 0]
        last = chain[-1]
        likeness = (means @ means[last]).masked_fill_(gone, -torch.inf)
        likeness[last] = -torch.inf
        if (nearest := int(likeness.argmax())) not in chain:
            chain.append(nearest)
            continue
        # It is the one before the last, but for a tie.
        *chain, kept, last = chain
        joins.append(_Join(float(likeness[kept]), kept, last))
        weights[kept] += weights[last]
        means[kept].lerp_(means[last], weights[last] / weights[kept])
        gone[last] = True
        if len(joins) % 100 == 0:
            yield
    return joins


def _joins_that_leave(count: int, joins: list[_Join], seconds: list[float]) -> int:
    """The most joins after which there are `count` large groups, or else that many of any size."""
    groups, made = _Groups(seconds), max(len(seconds) - count, 0)
    for number, join in enumerate(joins, 1):
        groups.join(join)
        if groups.count_of_large >= count:
            made = number
    return made


class _Groups:
    def __init__(self, seconds: list[float]) -> None:
        self.members = {name: [name] for name in range(len(seconds))}
        self.seconds = list(seconds)
        self.count_of_large = sum(one >= _LEAST_SPEECH for one in seconds)
        self._group_of = list(range(len(seconds)))

    def join(self, join: _Join) -> None:
        pair = self._group_of[join.kept], self._group_of[join.gone]
        gone, kept = sorted(pair, key=lambda name: len(self.members[name]))
        self.count_of_large -= sum(self.seconds[name] >= _LEAST_SPEECH for name in pair)
        self.seconds[kept] += self.seconds[gone]
        self.count_of_large += self.seconds[kept] >= _LEAST_SPEECH
        for member in self.members.pop(gone):
            self._group_of[member] = kept
            self.members[kept].append(member)
