"""The engine on a toy model, whose next token depends on every position that each of its layers sees."""

import random
import zlib

import numpy as np
import pytest
import torch

from msr_llm._engine.draft import Draft
from msr_llm._engine.engine import TokenEngine
from msr_llm._engine.pages import Pages, Pool, pages_for, pages_wanted
from msr_llm.parts import Prompt, Sampling

VOCAB, PAGE = 50, 8


def follows(seen):
    return zlib.crc32(np.concatenate(seen).astype(np.int64)) % VOCAB


def reply_to(prompt, count, windows):
    text = list(prompt)
    for _ in range(count):
        text.append(follows([text[-(window or len(text)) :] for window in windows]))
    return text[len(prompt) :]


class Toy:
    """Its pages hold the tokens themselves. With `ahead` it writes a position early, as a GPU does."""

    name, max_feed_tokens, prompt_tokens_per_step, cheap_tokens = "toy", 24, 40, 12

    def __init__(self, windows, rows, max_seq, positions=None, ahead=False, errs=False):
        self.reuse_multiple, self.ahead, self.errs, self.max_seq = 4 if ahead else 1, ahead, errs, max_seq
        self.layers, self.guessed, self.read = [], {}, 0
        for window in windows:
            count = pages_wanted(rows, max_seq, positions, PAGE, window, self.max_feed_tokens)
            store, table = np.full((count, PAGE), -1), np.empty((rows, pages_for(max_seq, PAGE)), np.int32)
            copy = lambda old, new, store=store: np.copyto(store[new], store[old])  # noqa: E731
            self.layers.append((Pool(count, PAGE, table, copy, window, self.max_feed_tokens), store))
        self.pages = pages = Pages([pool for pool, _ in self.layers])
        self.copy_prefix, self.reusable, self.mark, self.keep = (
            pages.share,
            pages.reusable,
            pages.mark,
            pages.keep,
        )

    def embed(self, tokens): ...
    def begin(self, *request): ...
    def close(self): ...

    def reserve(self, row, start, end):
        return self.pages.reserve(row, start, min(end + self.ahead, self.max_seq))

    def step(self, feeds):
        drawn = []
        for feed in feeds:
            self.read += len(feed.tokens)
            tokens = [
                self.after(feed.row, *it) for it in enumerate([*feed.tokens, *feed.guesses], feed.start)
            ]
            self.guessed[feed.row] = tokens[len(feed.tokens) - 1 :]
            drawn += self.guessed[feed.row][: feed.sample]
            if self.ahead and feed.sample and not feed.guesses:
                self.after(feed.row, feed.start + len(feed.tokens), drawn[-1])
        return drawn

    def draw_after(self, row, guesses, allowed):
        return self.guessed[row][guesses]

    def likeliest(self, feeds):
        return [(token - (self.errs and token % 4 == 1), 0.9) for token in self.step(feeds)]

    def after(self, row, position, token):
        seen = []
        for pool, store in self.layers:
            places = np.arange(max(position + 1 - (pool.window or self.max_seq), 0), position + 1)
            pages = pool.table[row, places // PAGE]
            assert pages.min() >= 0
            store[pages[-1], position % PAGE] = token
            seen.append(store[pages, places % PAGE])
        return follows(seen)


def start(engine, prompt, count):
    reply = []
    return engine.start(Prompt(prompt), Sampling(max_tokens=count), lambda it: not reply.append(it)), reply


def ask(engine, prompt, count=30):
    """The reply, and how much of the prompt had to be read."""
    generation, reply = start(engine, prompt, count)
    while not generation.ended:
        engine.step([generation])
    engine.release(generation)
    return reply, len(prompt) - generation.cached_tokens


def words(count, seed):
    return random.Random(seed).choices(range(VOCAB), k=count)


@pytest.mark.parametrize("way", ["plain", "ahead", "draft"])
@pytest.mark.parametrize(
    ("windows", "positions"),
    [((None,), 420), ((9,), 400), ((None, 20), 500), ((1, 30, None), 400), ((9,), None)],
)
def test_no_reply_changes_under_arrivals_pauses_cancels_and_a_small_cache(
    windows, positions, way, untimed_drafts
):
    rng, rows, max_seq = random.Random(f"{windows} {way}"), 5, 400
    draft = Draft(Toy(windows, rows, max_seq, 400, errs=True), max_seq, VOCAB) if way == "draft" else None
    toy = Toy(windows, rows, max_seq, positions, ahead=way == "ahead")
    engine, live, texts = TokenEngine(toy, rows, max_seq, VOCAB, (), draft), {}, [words(250, 0)]
    whole = reused = lost = 0
    while whole < 30:
        if len(live) < rows and rng.random() < 0.4:
            old = rng.choice(texts[-6:])
            prompt = old[: rng.choice([len(old), rng.randint(0, len(old))])][:280] + words(
                rng.randint(1, 70), whole
            )
            generation, reply = start(engine, prompt, count := rng.randint(1, 50))
            live[generation] = prompt, reply, count
        running = [it for it in live if rng.random() < 0.9]
        had_room, read = [it for it in live if it.has_room], toy.read
        engine.step(running)
        assert toy.read > read or not running
        lost += sum(not it.has_room for it in had_room)
        for generation in [it for it in live if it.ended or rng.random() < 0.005]:
            prompt, reply, count = live.pop(generation)
            assert reply == reply_to(prompt, count if generation.ended else len(reply), windows)
            whole, reused = whole + generation.ended, reused + generation.cached_tokens
            engine.release(generation)
            texts.append(prompt + reply)
    assert reused > 300 and bool(lost) == (positions is not None)


def test_a_long_prompt_is_not_starved_by_short_ones_that_keep_coming():
    engine = TokenEngine(Toy([40], 8, 400, 400), 8, 400, VOCAB, ())
    live = [start(engine, words(90, n), 60)[0] for n in range(3)]
    live.append(long := start(engine, words(390, 9), 5)[0])
    for step in range(150):
        if len(live) < 8:
            live.append(start(engine, words(60, step), 60)[0])
        engine.step(live)
        for generation in [it for it in live if it.ended]:
            live.remove(generation)
            engine.release(generation)
    assert long.ended


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("ahead", [False, True])
def test_far_past_the_window_a_chat_reads_only_what_is_new(rows, ahead):
    windows, toy = (None, 16), Toy((None, 16), rows, 4000, ahead=ahead)
    engine, prompt = TokenEngine(toy, rows, 4000, VOCAB, ()), words(600, 0)

    def read(prompt, count=200):
        reply, read = ask(engine, prompt, count)
        assert reply == reply_to(prompt, count, windows)
        return reply, read

    assert read(prompt)[1] == 600
    reply, again = read(prompt)
    assert again <= 4
    # The whole reply, one that was cut short or tokenised otherwise, and one whose opening tags are dropped.
    for kept, dropped in ((200, 0), (40, 0), (0, 6)):
        new = [*reply[:kept], VOCAB - 1 - reply[kept - 200], *words(20, kept)]
        prompt = prompt[: len(prompt) - dropped] + new
        reply, count = read(prompt)
        # The last token of a reply is never fed. Only a GPU reads a whole reply afresh.
        assert count <= (1 + 21 if kept == 200 and not ahead else len(new) + 4)
    # A long last turn is replaced, as when a guess at it is discarded.
    read(prompt + words(300, 1))
    assert read(prompt + words(300, 2))[1] <= 304
    # What is gone is read again, and then stays for the next that parts there.
    assert [read(prompt[:300] + [token] * 200)[1] for token in (3, 4)] == [500, 200]
    full, windowed = (len(store) for _, store in toy.layers)
    assert windowed < full / 10


def test_two_conversations_that_take_turns_each_keep_their_history():
    engine = TokenEngine(Toy([None], 2, 64), 2, 64, VOCAB, ())
    first, second = [0, 0] + [1] * 8, [0, 0] + [2] * 8
    assert [ask(engine, it, 1)[1] for it in (first, second, [*first, 3], [*second, 4])] == [10, 8, 1, 1]


def test_a_live_request_shares_its_prefix_but_not_its_row():
    engine = TokenEngine(Toy([None], 2, 64), 2, 64, VOCAB, ())
    (first, _), (second, _) = (start(engine, [1, 2, 3], 9) for _ in range(2))
    engine.step([first])
    engine.step([first, second])
    assert (first.row, second.row, second.cached_tokens) == (0, 1, 2)
    with pytest.raises(RuntimeError, match="all 2 rows are taken"):
        engine.step([start(engine, [4], 1)[0]])


def test_no_pool_gives_pages_unless_all_can():
    tables = [np.empty((1, 4), np.int32) for _ in range(2)]
    pages = Pages([Pool(count, 8, table, None) for count, table in zip((4, 2), tables, strict=True)])
    assert not pages.reserve(0, 0, 17) and np.max(tables) == -1
    assert pages.reserve(0, 0, 16)


def test_an_error_in_one_generations_callback_ends_only_that_one():
    engine = TokenEngine(Toy([None], 3, 64), 3, 64, VOCAB, ())
    bad = [engine.start(Prompt([1]), Sampling(), lambda _: int("x"))]
    bad.append(engine.start(Prompt([1]), Sampling(), bool, allowed=lambda: int("x")))
    good, reply = start(engine, [2], 3)
    while not good.ended:
        engine.step([*bad, good])
    assert all(it.ended and "'x'" in str(it.error) for it in bad) and reply == reply_to([2], 3, [None])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tokens": []}, "not 0"),
        ({"tokens": [1] * 64}, "not 64"),
        ({"tokens": [VOCAB]}, "from 0 to 49"),
        ({"tokens": [1], "embeds": torch.zeros(2, 8)}, "1 tokens, but 2 embeds"),
        ({"tokens": [1], "embeds": torch.zeros(1, 2, 8)}, "but levels is 1"),
        ({"tokens": [1], "positions": torch.tensor([[0, 1]])}, "must be from 0 to 0"),
    ],
)
def test_a_prompt_that_the_model_cannot_read_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        TokenEngine(Toy([None], 1, 64), 1, 64, VOCAB, ()).start(Prompt(**given), Sampling(), bool)
