import random

import pytest

from msr_llm._engine.prefix import PrefixCache


class Rows:
    """A backend whose cache holds the keys themselves."""

    def __init__(self, reuse_multiple=1):
        self.reuse_multiple = reuse_multiple
        self.held = {}

    def copy_prefix(self, source, target, length):
        self.held[target] = self.held[source][:length]


def read(cache, rows, keys, release=True):
    row, length = cache.claim(keys)
    assert rows.held.get(row, [])[:length] == keys[:length]
    rows.held[row] = list(keys)
    cache.extend(row, keys[length:])
    if release:
        cache.release(row)
    return row, length


def test_two_conversations_that_take_turns_each_keep_their_history():
    cache = PrefixCache(rows := Rows(), 2)
    first, second = [0, 0] + [1] * 8, [0, 0] + [2] * 8
    prompts = [first, second, [*first, 3], [*second, 4]]
    assert [read(cache, rows, prompt)[1] for prompt in prompts] == [0, 2, 10, 10]


def test_a_live_request_shares_its_prefix_but_not_its_row():
    cache = PrefixCache(rows := Rows(), 2)
    assert read(cache, rows, [1, 2, 3], release=False) == (0, 0)
    assert read(cache, rows, [1, 2, 3]) == (1, 2)


@pytest.mark.parametrize("reuse_multiple", [1, 4])
def test_what_is_reused_is_always_the_prompts_own_start(reuse_multiple):
    rng, cache, live = random.Random(0), PrefixCache(rows := Rows(reuse_multiple), 3), []
    for _ in range(2000):
        if len(live) == 3 or (live and rng.random() < 0.5):
            cache.release(live.pop(rng.randrange(len(live))))
        keys = rng.choices([0, 1], weights=[9, 1], k=rng.randint(1, 12))
        row, length = read(cache, rows, keys, release=False)
        assert row not in live and length < len(keys) and length % reuse_multiple == 0
        live.append(row)
