"""A model's tokenizer and chat template, from a checkpoint's folder or from a GGUF file."""

from pathlib import Path
from typing import Any

import attrs
from tokenizers import AddedToken, Tokenizer

from msr_framework.modeling import cached
from msr_llm._loading.gguf.file import open_gguf
from msr_llm._loading.settings import library_versions

# Raise this with any change to what `_read_folder` gives.
_VERSION = 1
_FILES = ("*.json", "*.txt", "*.jinja", "additional_chat_templates/*.jinja")


@attrs.frozen
class Vocabulary:
    tokenizer: Tokenizer
    #: Several are given by name.
    template: str | dict[str, str] | None
    #: The variables that templates expect, such as `bos_token`.
    special_tokens: dict[str, str]
    #: What every prompt must start with, whether or not the template writes it.
    opening: str = ""


def read_vocabulary(path: Path) -> Vocabulary:
    if path.is_file():
        file = open_gguf(path)
        tokenizer = file.tokenizer()
        stripping = [it for it in file.described.strips_after if tokenizer.token_to_id(it) is not None]
        tokenizer.add_special_tokens([AddedToken(it, rstrip=True, normalized=False) for it in stripping])
        return Vocabulary(tokenizer, **file.vocabulary)
    files = [file for pattern in _FILES for file in path.glob(pattern)]
    version = _VERSION, library_versions()
    fields, text = cached(path, files, "tokenizer", version, lambda: _read_folder(path))
    return Vocabulary(Tokenizer.from_buffer(bytes(text)), **fields)


def _read_folder(folder: Path) -> tuple[dict[str, Any], bytes]:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt")):
        raise ValueError(f"{folder} has no tokenizer.json")
    # The file is taken as it is. The class that a checkpoint names may rebuild it as another kind.
    reader: Any = PreTrainedTokenizerFast if (folder / "tokenizer.json").is_file() else AutoTokenizer
    read = reader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    fields = {"template": read.chat_template, "special_tokens": read.special_tokens_map}
    return fields, read.backend_tokenizer.to_str().encode()
