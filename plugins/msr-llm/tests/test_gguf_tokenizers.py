import json
import random
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, pre_tokenizers

from msr_llm._loading.gguf import kept_tokenizer
from msr_llm._loading.gguf.tokenizer import read_tokenizer
from msr_llm._model.gguf import Keys

pytestmark = pytest.mark.slow

TEXTS = [
    "It's 12345 o'clock, WE'LL see.\r\n\n  def f(x):\n\t\treturn x+1  ",
    "Grüße, 世界! 🦙 ½ ٣٤ camelCase a/b/\n",
    "<|im_start|>user\n Hi<|im_end|>\n",
]


def read(**keys):
    return read_tokenizer(Keys({f"tokenizer.ggml.{key}": value for key, value in keys.items()}))


def test_smollm2s_tokens_equal_those_of_its_own_tokenizer():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    original, saved = Tokenizer.from_file(path), json.loads(Path(path).read_bytes())["model"]
    tokens = sorted(saved["vocab"], key=saved["vocab"].get)
    added = original.get_added_tokens_decoder()
    types = [3 if number in added else 1 for number in range(len(tokens))]
    ours, _, ends = read(model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=saved["merges"])
    assert ends == [0, 2]
    for text in [*TEXTS, Path(__file__).read_text("utf-8")]:
        assert ours.encode(text).ids == original.encode(text).ids
        assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "WE|'|LL|Ġ12345|ĠaB|./|Ċ"),
        ("smollm", "WE|'|LL|Ġ|1|2|3|4|5|ĠaB|./|Ċ"),
        ("llama-bpe", "WE|'LL|Ġ|123|45|ĠaB|./Ċ"),
        ("qwen2", "WE|'LL|Ġ|1|2|3|4|5|ĠaB|./Ċ"),
        ("refact", "WE|'|LL|Ġ|1|2|3|4|5|ĠaB|./|Ċ"),
        ("gpt-4o", "WE'LL|Ġ|123|45|Ġa|B|./Ċ"),
        ("tekken", "WE|'LL|Ġ|1|2|3|4|5|Ġa|B|./Ċ"),
    ],
)
def test_text_is_split_by_the_rule_that_the_file_names(rule, words):
    tokenizer, _, _ = read(model="gpt2", pre=rule, tokens=["a"], token_type=[1], merges=[])
    assert [
        word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str("WE'LL 12345 aB./\n")
    ] == words.split("|")


def test_qwens_added_tokens_keep_their_roles():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|im_end|>", "<think>", "[PAD258]"]
    tokenizer, _, ends = read(
        model="gpt2", pre="qwen2", tokens=tokens, token_type=[1] * 256 + [3, 4, 5], merges=[]
    )
    assert (tokenizer.encode("<think><|im_end|>").ids, ends) == ([257, 256], [256])
    assert tokenizer.decode([256, 257, 258]) == "<think>"
    theirs = transformers.Qwen2Tokenizer().backend_tokenizer
    for text in TEXTS:
        assert tokenizer.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)


def test_sentencepiece_merges_by_score_and_spells_the_rest_in_bytes():
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁abc": -4.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokenizer, fields, ends = read(
        model="llama",
        tokens=tokens,
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(pieces),
        scores=[0.0] * 259 + list(pieces.values()),
        bos_token_id=1,
    )
    encoded = tokenizer.encode("<s>abc ab cabé")
    assert encoded.tokens == ["<s>", "▁abc", "▁a", "b", "▁", "c", "ab", "<0xC3>", "<0xA9>"]
    assert (tokenizer.decode(encoded.ids), fields["opening"], ends) == ("abc ab cabé", "<s>", [2])


def test_the_merges_that_are_left_out_change_no_text(monkeypatch):
    rng = random.Random(0)
    pieces = [*"abc", *sorted({"".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(300)})]
    keys = {"model": "llama", "tokens": pieces, "token_type": [1] * len(pieces), "add_space_prefix": False}
    keys["scores"] = [float(rng.randrange(50)) for _ in pieces]
    few = read(**keys)[0]
    monkeypatch.setattr("msr_llm._loading.gguf.tokenizer._reachable", list)
    whole = read(**keys)[0]
    assert len(few.to_str()) < 0.8 * len(whole.to_str())
    for text in ("".join(rng.choices("abc", k=40)) for _ in range(500)):
        assert few.encode(text).ids == whole.encode(text).ids


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_a_tokenizer_comes_out_of_the_cache_as_it_went_in(model):
    tokens, types = ["<unk>", "a", "\n", "<s>", "a\n", "<think>", "aa"], [2, 1, 1, 3, 1, 4, 1]
    made, _, _ = read(
        model=model, pre="llama-bpe", tokens=tokens, token_type=types, scores=[0.0] * 7, merges=["a a"]
    )
    kept = kept_tokenizer.from_bytes(memoryview(kept_tokenizer.to_bytes(made)))
    assert (kept.to_str(), kept.get_vocab_size()) == (made.to_str(), 7)


@pytest.mark.parametrize("end_type", [4, 1], ids=["added", "marked as plain text"])
def test_gemmas_added_tokens_keep_their_roles(end_type):
    tokens = ["<eos>", "<end_of_turn>", "</s>", "  ", "▁", "a", "▁a"]
    types = [3, end_type, 4, 4, 1, 1, 1]
    tokenizer, _, ends = read(
        model="llama", tokens=tokens, token_type=types, scores=[0.0] * 7, add_space_prefix=False
    )
    assert (tokenizer.encode("a   a</s><end_of_turn>").ids, ends) == ([5, 3, 6, 2, 1], [0, 1])
    assert tokenizer.decode([5, 3, 6, 2, 1]) == "a   a</s>"


def test_gemma_4_merges_as_listed_and_spells_the_rest_in_bytes():
    pieces = ["▁", "a", "b", "\n", "▁a", "ab", "\n\n"]
    tokens = ["<bos>", "<turn|>", "<|tool_response>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types, merges = [3, 3, 4] + [6] * 256 + [1] * len(pieces), ["a b", "▁ a", "\n \n"]
    tokenizer, fields, ends = read(
        model="gemma4", tokens=tokens, token_type=types, merges=merges, bos_token_id=0, add_bos_token=False
    )
    encoded = tokenizer.encode("a ab a\n\né<turn|>")
    assert encoded.tokens == ["a", "▁", "ab", "▁a", "\n\n", "<0xC3>", "<0xA9>", "<turn|>"]
    assert (tokenizer.decode(encoded.ids), fields["opening"], ends) == ("a ab a\n\né", "<bos>", [1, 2])


@pytest.mark.parametrize(("others", "ends"), [(["<|return|>", "<|call|>"], [1, 2]), (["<|user|>"], [0])])
def test_the_end_of_one_of_a_replys_messages_does_not_end_the_reply(others, ends):
    tokens = ["<|end|>", *others]
    assert read(model="gpt2", pre="gpt-4o", tokens=tokens, token_type=[3] * len(tokens), merges=[])[2] == ends
