"""Which pieces share a step."""

import math
import random

import pytest

from msr_transformers._batching import Budget, Piece


@pytest.mark.parametrize("padding", [None, 0.1, math.inf])
def test_a_batch_has_the_first_piece_and_keeps_to_its_budget(padding):
    chance = random.Random(0)
    for _ in range(200):
        pieces = [
            Piece(None, chance.randint(1, 300), chance.choice("aab")) for _ in range(chance.randint(1, 40))
        ]
        batch = Budget(256, padding).batch_of(pieces)
        sizes = [piece.size for piece in batch]
        taken = sum(sizes) if padding is None else max(sizes) * len(sizes)
        assert batch[0] is pieces[0] and len(set(batch)) == len(batch)
        assert {piece.shape for piece in batch} == {pieces[0].shape}
        assert len(batch) == 1 or taken <= min(256, sum(sizes) * (1 + (padding or 0)))


def test_where_padding_costs_pieces_of_like_length_go_together():
    pieces = [Piece(None, size) for size in (20, 100, 3, 21, 90, 19)]
    assert sorted(piece.size for piece in Budget(500, 0.1).batch_of(pieces)) == [19, 20, 21]
    assert Budget(500).batch_of(pieces) == pieces


def test_a_long_text_does_not_hold_up_short_ones(checkpoint, stage, monkeypatch):
    embed, batches = stage("embed", checkpoint("bert"), long_text="pieces"), []
    run = embed.stage.run
    monkeypatch.setattr(
        embed.stage, "run", lambda batch: batches.append([it.size for it in batch]) or run(batch)
    )
    embed.run_many([{"text": "dog " * 6200}, {"text": "a"}, {"text": "a cat"}])
    assert batches[0][:4] == [64, 3, 4, 64] and len(batches) > 5 and sum(map(len, batches)) == 102
