"""The engine on a toy model, whose next token depends on every position that each of its layers sees."""

import random
import zlib

import numpy as np
import pytest
import torch

from msr_llm._engine.backend import Feed
from msr_llm._engine.draft import Draft
from msr_llm._engine.engine import TokenEngine
from msr_llm._engine.pages import Pages, Pool, StatePool, pages_for, pages_wanted, slots_least, slots_wanted
from msr_llm.parts import Prompt, Sampling

VOCAB, PAGE = 50, 8
#: Among a model's windows, it stands for a layer with a state.
STATE = "state"


def follows(seen):
    return zlib.crc32(np.concatenate(seen).astype(np.int64)) % VOCAB


def advanced(state, tokens):
    return zlib.crc32(bytes(tokens), state)


def reply_to(prompt, count, windows):
    text = list(prompt)
    for _ in range(count):
        seen = [text[-(window or len(text)) :] for window in windows if window != STATE]
        text.append(follows([*seen, [advanced(0, text)] * (STATE in windows)]))
    return text[len(prompt) :]


class Toy:
    """Its pages hold the tokens, and its states a checksum. With `ahead` it reads early, as a GPU does."""

    name, max_feed_tokens, prompt_tokens_per_step, cheap_tokens, longest_run = "toy", 24, 40, 12, 60

    def __init__(self, windows, rows, max_seq, positions=None, ahead=False, errs=False, slots=None):
        self.reuse_multiple, self.ahead, self.errs, self.max_seq = 4 if ahead else 1, ahead, errs, max_seq
        self.layers, self.guessed, self.read = [], {}, 0
        self.keeps_states, self.early, self.feeds = STATE in windows, {}, []
        self.states = [None] * (slots or slots_wanted(rows, 1, positions, self.cheap_tokens))
        self.slots = StatePool(len(self.states), rows, self.cheap_tokens, self.reuse_multiple)
        for window in [it for it in windows if it != STATE]:
            count = pages_wanted(rows, max_seq, positions, PAGE, window, self.longest_run)
            store, table = np.full((count, PAGE), -1), np.empty((rows, pages_for(max_seq, PAGE)), np.int32)
            copy = lambda old, new, store=store: np.copyto(store[new], store[old])  # noqa: E731
            self.layers.append((Pool(count, PAGE, table, copy, window, self.longest_run), store))
        self.pages = pages = Pages(
            [pool for pool, _ in self.layers], self.slots if self.keeps_states else None
        )
        self.copy_prefix, self.reusable, self.mark = pages.share, pages.reusable, pages.mark

    def embed(self, tokens): ...
    def begin(self, *request): ...
    def close(self): ...

    def reserve(self, row, start, end):
        return self.pages.reserve(row, start, min(end + self.ahead, self.max_seq))

    def keep(self, row, length):
        self.early.pop(row, None)
        self.pages.keep(row, length)

    def step(self, feeds):
        self.read += sum(len(feed.tokens) for feed in feeds)
        self.feeds += feeds
        self.guessed = self.run([feed for feed in feeds if feed.row not in self.early])
        self.guessed |= {feed.row: self.early.pop(feed.row) for feed in feeds if feed.row in self.early}
        drawn = {it.row: (it.start + len(it.tokens), self.guessed[it.row][:1]) for it in feeds if it.sample}
        if self.ahead:
            self.early |= self.run([Feed(row, *it) for row, it in drawn.items()])
        return [token for _, (token,) in drawn.values()]

    def run(self, feeds):
        """One pass, which gives each row's tokens after its feed and after each guess."""
        found, slots = {}, {}
        if self.keeps_states:
            slots = {
                it.row: self.pages.slots(it.row, it.start, len(it.tokens), len(it.guesses)) for it in feeds
            }
        for row, (_, *written) in slots.items():
            assert not any(set(written) & set(own) for other, own in slots.items() if other != row)
        for feed in feeds:
            source, *written = slots.get(feed.row, [-1])
            state, found[feed.row] = 0 if source < 0 else self.states[source], []
            for n, token in enumerate([*feed.tokens, *feed.guesses], 1 - len(feed.tokens)):
                state, seen = (
                    advanced(state, [token]),
                    self.seen(feed.row, feed.start + len(feed.tokens) - 1 + n, token),
                )
                if n >= 0:
                    found[feed.row].append(follows([*seen, [state] * self.keeps_states]))
                    if written:
                        self.states[written[n]] = state
        return found

    def draw_after(self, row, guesses, allowed):
        return self.guessed[row][guesses]

    def likeliest(self, feeds):
        return [(token - (self.errs and token % 4 == 1), 0.9) for token in self.step(feeds)]

    def seen(self, row, position, token):
        seen = []
        for pool, store in self.layers:
            places = np.arange(max(position + 1 - (pool.window or self.max_seq), 0), position + 1)
            pages = pool.table[row, places // PAGE]
            assert pages.min() >= 0
            store[pages[-1], position % PAGE] = token
            seen.append(store[pages, places % PAGE])
        return seen


def start(engine, prompt, count, **more):
    reply = []
    return engine.start(
        Prompt(prompt, **more), Sampling(max_tokens=count), lambda it: not reply.append(it)
    ), reply


def ask(engine, prompt, count=30, **more):
    """The reply, and how much of the prompt had to be read."""
    generation, reply = start(engine, prompt, count, **more)
    while not generation.ended:
        engine.step([generation])
    engine.release(generation)
    return reply, len(prompt) - generation.cached_tokens


def words(count, seed):
    return random.Random(seed).choices(range(VOCAB), k=count)


@pytest.mark.parametrize("way", ["plain", "ahead", "draft"])
@pytest.mark.parametrize(
    ("windows", "positions", "slots"),
    [
        ((None,), 420, None),
        ((9,), 400, None),
        ((None, 20), 500, None),
        ((1, 30, None), 400, None),
        ((9,), None, None),
        ((STATE,), None, None),
        ((STATE, None), 420, None),
        ((STATE, 20), None, slots_least(Toy.cheap_tokens, 5)),
        ((STATE, None), None, slots_least(Toy.cheap_tokens, 2)),
    ],
)
def test_no_reply_changes_under_arrivals_pauses_cancels_and_a_small_cache(
    windows, positions, slots, way, untimed_drafts
):
    rng, rows, max_seq = random.Random(f"{windows} {way}"), 5, 400
    small = Toy(windows, rows, max_seq, 400, errs=True, slots=slots)
    draft = Draft(small, max_seq, VOCAB) if way == "draft" else None
    toy = Toy(windows, rows, max_seq, positions, ahead=way == "ahead", slots=slots)
    engine, live, texts = TokenEngine(toy, rows, max_seq, VOCAB, (), draft), {}, [words(250, 0)]
    whole = reused = lost = 0
    while whole < 30:
        if len(live) < rows and rng.random() < 0.4:
            old = rng.choice(texts[-6:])
            prompt = old[: rng.choice([len(old), rng.randint(0, len(old))])][:280] + words(
                rng.randint(1, 70), whole
            )
            marks = rng.choices(range(len(prompt) + 1), k=rng.randint(0, 3))
            generation, reply = start(engine, prompt, count := rng.randint(1, 50), marks=marks)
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
    assert reused > 300 and (slots or bool(lost) == (positions is not None))
    for generation in live:
        engine.release(generation)
    for model in (toy, small):
        for row in range(rows):
            model.keep(row, 0)
        assert sorted(model.slots._free) == list(range(len(model.states))) and not model.slots._holders
        assert all(sorted(pool._free) == list(range(len(store))) for pool, store in model.layers)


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


class Chat:
    """Its template writes a past reply without the tokens that ask for one, unless `opening` is empty."""

    def __init__(self, engine, windows, system, opening=(1, 2, 3)):
        self.engine, self.windows, self.opening = engine, windows, list(opening)
        self.system, self.history = len(system), system

    def ask(self, question, count=40):
        text = self.history + question
        marks = self.system, len(self.history), len(text)
        reply, read = ask(self.engine, text + self.opening, count, marks=marks)
        assert reply == reply_to(text + self.opening, count, self.windows)
        return reply, read - len(self.opening)


@pytest.mark.parametrize("windows", [(STATE,), (STATE, None)])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("way", ["plain", "ahead", "draft"])
def test_a_state_is_kept_where_a_chat_goes_on(windows, rows, way, untimed_drafts):
    # As few slots as the largest states get.
    slots = slots_wanted(rows, 2**40, None, Toy.cheap_tokens)
    toy = Toy(windows, rows, 4000, ahead=way == "ahead", slots=slots)
    small = Toy(windows, rows, 4000, errs=True, slots=slots)
    engine = TokenEngine(toy, rows, 4000, VOCAB, (), Draft(small, 4000, VOCAB) if way == "draft" else None)
    chat, slack = Chat(engine, windows, system := words(501, 0)), toy.reuse_multiple
    unread = len(system)
    # Whole replies, and one that was cut short.
    for turn, heard in enumerate((150, 9, 150, 150)):
        question = [turn, *words(70, turn)]
        assert 0 <= chat.ask([*question[:50], VOCAB - 1], 5)[1] - unread - 51 < slack
        # That was a guess at the question, and is discarded.
        reply, read = chat.ask(question, 150)
        assert read < len(question) + slack
        assert chat.ask(question, 3)[1] < slack
        chat.history, unread = [*chat.history, *question, 0, *reply[:heard]], 1 + heard
    assert Chat(engine, windows, system).ask([9, *words(30, 9)])[1] < 31 + slack
    if way == "draft":
        assert sum(len(feed.guesses) for feed in toy.feeds) > 300
        assert sum(feed.start == 0 for feed in small.feeds) <= rows


@pytest.mark.parametrize("heard", [300, 299, 250, 170, 90, 10])
def test_a_history_with_part_of_a_reply_goes_on_from_near_its_end(heard):
    chat = Chat(TokenEngine(Toy([STATE], 1, 4000), 1, 4000, VOCAB, ()), [STATE], words(2000, 0), opening=())
    reply, _ = chat.ask([1], 300)
    chat.history += [1, *reply[:heard]]
    assert chat.ask([VOCAB - 1 - reply[heard % 300]])[1] <= (2 if heard >= 299 else 100)


def test_without_marks_a_state_is_kept_near_a_prompts_end_and_then_where_prompts_part():
    engine, document = TokenEngine(Toy([STATE], 1, 4000), 1, 4000, VOCAB, ()), words(2000, 0)
    first, second, third, again = (ask(engine, document + [token] * 90)[1] for token in (1, 2, 3, 3))
    assert (first, third, again) == (2090, 90, 1) and second < 400


def test_snapshots_give_way_to_a_crowd_which_runs_all_at_once():
    rows = 40
    toy = Toy([STATE], rows, 400, slots=slots_wanted(rows, 2**40, None, Toy.cheap_tokens))
    engine, prompts = TokenEngine(toy, rows, 400, VOCAB, ()), [words(30, n) for n in range(rows)]
    live = [start(engine, prompt, 200, marks=(5, 10, 20)) for prompt in prompts]
    most = 0
    while running := [it for it, _ in live if not it.ended]:
        engine.step(running)
        most = max(most, sum(it.decoding for it in running))
    assert most == rows and toy.read == rows * (30 + 199) and len(toy.states) < 2.5 * rows
    assert [reply for _, reply in live] == [reply_to(prompt, 200, [STATE]) for prompt in prompts]


def test_with_few_slots_each_of_many_chats_keeps_the_state_that_its_next_turn_needs():
    rows, system = 12, words(300, 0)
    toy = Toy([STATE], rows, 1000, slots=slots_wanted(rows, 2**40, None, Toy.cheap_tokens))
    engine = TokenEngine(toy, rows, 1000, VOCAB, ())
    chats = [Chat(engine, [STATE], system) for _ in range(rows)]
    for number, chat in enumerate(chats):
        # Each is a new chat, and not another last turn for the one before.
        reply, read = chat.ask(question := [number, *words(150, number)], 70)
        assert read == len(question) + len(system) * (number == 0)
        chat.history = [*system, *question, 0, *reply]
    assert [chat.ask([7], 1)[1] for chat in chats] == [72] * rows


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("windows", [(None, 9), (STATE, None)])
def test_tokens_that_see_each_other_are_always_a_feed_of_their_own(windows, ahead):
    toy, rng = Toy(windows, 2, 400, 400, ahead=ahead), random.Random(0)
    engine, text, reused = TokenEngine(toy, 2, 400, VOCAB, ()), words(300, 0), 0
    for _ in range(40):
        prompt = text[: rng.choice([65, 130, 160, 300])] + words(rng.randint(0, 9), rng.random())
        runs = [
            it
            for it in (range(5, 65), range(65, rng.choice([90, 99])), range(101, 130))
            if it.stop <= len(prompt)
        ]
        given = {"embeds": torch.zeros(len(prompt), 1), "media": (), "marks": rng.choices(range(65), k=2)}
        toy.feeds.clear()
        reply, read = ask(engine, prompt, 3, together=runs, **given)
        assert reply == reply_to(prompt, 3, windows)
        for feed in toy.feeds:
            own = range(feed.start, feed.start + len(feed.tokens))
            assert list(feed.together) == [run for run in runs if set(run) & set(own)] in ([], [own])
        reused += len(prompt) - read >= 130
    assert reused > 3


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
        ({"tokens": [1], "marks": [2]}, "marks of a prompt of 1 tokens must be from 0 to 1"),
        ({"tokens": [1] * 9, "together": [range(3, 6), range(5, 8)]}, "in order and not empty"),
        ({"tokens": [1] * 9, "together": [range(3, 6)]}, "has no embeds"),
        (
            {"tokens": [1] * 62, "embeds": torch.zeros(62, 1), "together": [range(61)]},
            "61 tokens .* takes 60",
        ),
    ],
)
def test_a_prompt_that_the_model_cannot_read_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        TokenEngine(Toy([None], 1, 64), 1, 64, VOCAB, ()).start(Prompt(**given), Sampling(), bool)
