"""Builds the tokenizer that a GGUF file describes.

transformers' converters choose by the architecture, and so split text by the wrong rule for most files.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from msr_llm._model.gguf import Keys

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
# A file only names the patterns that split text into words, in its key tokenizer.ggml.pre.
_PATTERNS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact", "starcoder")},
    **{name: [_LLAMA3] for name in ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx", "lfm2")},
    **{name: [_QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
    "qwen35": [_QWEN35],
    **{name: [_TEKKEN] for name in ("tekken", "pixtral")},
    "gpt-4o": [_GPT4O],
}
# These take a word that is a token as it is, without merging, and start a prompt with their first token.
_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken", "pixtral")
# Files often name only one of the tokens that end a reply, and some mark the others as plain text.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|return|>"),
    *("<|call|>", "<|tool_response>", "<|endoftext|>", "<|end_of_text|>", "<eos>"),
)
# Where there are tokens to end a reply and a call, this one only ends one of a reply's messages.
_BETWEEN_MESSAGES, _AFTER_MESSAGES = "<|end|>", {"<|return|>", "<|call|>"}
# Where it is no control token, it is HTML's.
_END_IF_CONTROL = "</s>"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def read_tokenizer(all_keys: Keys) -> tuple[Tokenizer, dict[str, Any], list[int]]:
    """Also gives the other fields of a `Vocabulary`, and the tokens that end a reply."""
    keys = all_keys.under("tokenizer.ggml.")
    if (model := keys.get("model", str)) not in ("gpt2", "llama", "gemma4"):
        raise ValueError(
            f"its tokenizer {model!r} is not gpt2 (byte-level BPE), llama (SentencePiece) or gemma4 (BPE)"
        )
    tokens = keys.items("tokens", str)
    types = keys.items("token_type", int, len(tokens))
    # Tokens that only fill the embedding's last rows have no text.
    used = max((n + 1 for n, kind in enumerate(types) if kind != TokenType.UNUSED), default=0)
    vocab = {token: number for number, token in enumerate(tokens[:used])}
    if model == "gpt2":
        tokenizer = _byte_level(keys, vocab)
    else:
        merges = _scored_merges(keys, vocab, types) if model == "llama" else _listed_merges(keys, vocab)
        unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
        tokenizer = _of_characters(
            vocab, merges, unknown, keys.get("add_space_prefix", bool, model == "llama")
        )
    controls: list[str] = []
    added: list[str] = []
    for token, kind in zip(tokens, types, strict=True):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN) or (token in _ENDS and kind != TokenType.UNUSED):
            controls.append(token)
        elif kind == TokenType.USER_DEFINED:
            added.append(token)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in controls])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])

    roles = ("bos", "eos", "eot", "eom", "unknown", "padding")
    named = {role: tokens[n] for role in roles if 0 <= (n := keys.get(f"{role}_token_id", int, -1)) < used}
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    opens = keys.get("add_bos_token", bool, model == "llama" or keys.get("pre", str, "") in _WHOLE_WORDS)
    # Early files of this kind say no, and their models then write nonsense.
    opens |= model == "gemma4"
    fields = {
        "template": _template(all_keys),
        "special_tokens": {name: named[role] for role, name in names.items() if role in named},
        "opening": named.get("bos", "") if opens else "",
    }
    ends = {named[role] for role in ("eos", "eot", "eom") if role in named}
    ends |= {*_ENDS, _END_IF_CONTROL}.intersection(controls)
    if ends >= _AFTER_MESSAGES:
        ends.discard(_BETWEEN_MESSAGES)
    return tokenizer, fields, sorted(vocab[token] for token in ends)


def _template(keys: Keys) -> str | dict[str, str]:
    default = keys.get("tokenizer.chat_template", str, "")
    with_tools = keys.get("tokenizer.chat_template.tool_use", str, "")
    return {"default": default, "tool_use": with_tools} if default and with_tools else default


def _listed_merges(keys: Keys, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in keys.items("merges", str)]
    for left, right in merges:
        if left not in vocab or right not in vocab or left + right not in vocab:
            raise ValueError(f"it is damaged: it merges {left!r} and {right!r}, but lacks a token for that")
    return merges


def _byte_level(keys: Keys, vocab: dict[str, int]) -> Tokenizer:
    if (rule := keys.get("pre", str)) not in _PATTERNS:
        raise ValueError(f"its pre-tokenizer {rule!r} is not one of {', '.join(_PATTERNS)}")
    tokenizer = Tokenizer(models.BPE(vocab, _listed_merges(keys, vocab), ignore_merges=rule in _WHOLE_WORDS))
    if rule in ("qwen2", "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[rule]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _reachable(merges: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """In any text, a piece comes about as it does alone. So half of the merges only cost memory and time."""
    ranks, never = {merge: rank for rank, merge in enumerate(merges)}, len(merges)
    last = []
    for piece in {left + right for left, right in merges}:
        parts, best = list(piece), never
        while len(parts) > 1:
            found = [ranks.get(pair, never) for pair in itertools.pairwise(parts)]
            if (best := min(found)) == never:
                break
            at = found.index(best)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        last.append(best)
    return [merges[rank] for rank in sorted(last) if rank != never]


def _scored_merges(keys: Keys, vocab: dict[str, int], types: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score, which ranks the merges."""
    scores = keys.items("scores", float, len(types))
    pieces = [token for token, number in vocab.items() if types[number] == TokenType.NORMAL]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocab[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]


def _of_characters(
    vocab: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, spaced: bool
) -> Tokenizer:
    """It merges across words, and spells in bytes the characters that it lacks."""
    model = models.BPE(vocab, _reachable(merges), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * spaced, normalizers.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *[decoders.Strip(" ", 1)] * spaced,
        ]
    )
    return tokenizer
