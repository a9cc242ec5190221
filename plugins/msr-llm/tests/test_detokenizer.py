import random

import pytest
from tokenizers import Tokenizer, decoders, models

from msr_llm._chat.detokenizer import Detokenizer
from msr_llm._chat.scanner import Scanner


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.from_file(str(tiny / "tokenizer.json"))


def stream(tokenizer, tokens, stop=()):
    detokenizer, stops, pieces = Detokenizer(tokenizer), Scanner(stop), []
    for token in tokens:
        scanned = stops.push(detokenizer.push(token))
        pieces.append(scanned.before)
        if scanned.match:
            break
    return [piece for piece in (*pieces, stops.flush()) if piece]


def test_a_character_split_over_tokens_leaves_whole(tokenizer):
    assert stream(tokenizer, tokenizer.encode("a世🙂é").ids) == ["a", "世", "🙂", "é"]


def test_a_character_left_unfinished_is_not_sent(tokenizer):
    assert stream(tokenizer, tokenizer.encode("a🙂").ids[:-1]) == ["a"]


def test_any_tokens_stream_as_they_decode(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.choices(range(259), k=30)
        assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens).rstrip("\ufffd")


def test_sentencepiece_words_keep_their_spaces_even_after_a_control_token():
    vocab = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "▁"]
    tokenizer = Tokenizer(
        models.BPE({word: index for index, word in enumerate(vocab)}, [], byte_fallback=True)
    )
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert "".join(stream(tokenizer, [0, 5, 1, 4, 4, 2, 3, 2, 3, 1])) == "Hello world  éé world"


def test_text_ends_where_the_first_stop_string_to_be_completed_starts(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab世", k=12))
        stops = ["".join(rng.choices("ab世", k=rng.randint(2, 4))) for _ in range(2)]
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(ends)[1]] if ends else text
        assert "".join(stream(tokenizer, tokenizer.encode(text).ids, stops)) == expected
