"""Parakeet's tokens: their letters, and which of them belong to which languages."""

import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import langcodes
import torch
from tokenizers import Tokenizer
from torch import Tensor

#: The alphabets of Parakeet's languages beside the Latin one, which names need in any language.
_ALPHABETS = {"Cyrl": "CYRILLIC", "Grek": "GREEK"}


def read_pieces(folder: Path, count: int) -> list[str]:
    """Each token's letters, with a space before those that begin a word. A control token has none."""
    file = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library's errors have no class of their own.
        raise ValueError(f"{file} is missing, cut off or damaged: {error}") from error
    # The blank need not be among them.
    if not count - 1 <= (size := tokenizer.get_vocab_size()) <= count:
        raise ValueError(f"{file} has {size} tokens, and the model has {count}")
    names = (tokenizer.id_to_token(token) or "" for token in range(count))
    return ["" if name.startswith("<") and name.endswith(">") else name.replace("▁", " ") for name in names]


class Alphabets:
    """The model cannot be told a language. All that it can be kept from is the letters of the others."""

    def __init__(self, pieces: Sequence[str], languages: Collection[str], device: torch.device) -> None:
        self._scripts = {code: langcodes.get(code).maximize().script for code in languages}
        names = [" ".join(unicodedata.name(letter, "") for letter in piece) for piece in pieces]
        self._tokens = {
            script: torch.tensor([alphabet in name for name in names], device=device)
            for script, alphabet in _ALPHABETS.items()
        }
        self._none = torch.zeros(len(pieces), dtype=torch.bool, device=device)

    def foreign_to(self, languages: Collection[str]) -> Tensor:
        """For each token, whether none of these languages has it. With no languages, all are allowed."""
        foreign, scripts = self._none, {self._scripts[code] for code in languages}
        for script, tokens in self._tokens.items():
            if languages and script not in scripts:
                foreign = foreign | tokens
        return foreign
