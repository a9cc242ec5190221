"""The form in which a GGUF file's tokenizer is kept in the cache.

The library's own JSON would do, but reading a vocabulary of 262,144 from it takes longer, and leaves the heap
in pieces that hold on to some 40 MB.
"""

import json
import mmap
from array import array

from tokenizers import Tokenizer, models

_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")


def to_bytes(tokenizer: Tokenizer) -> bytes:
    """A line of JSON, and then numbers: each token's id, and each merge's two places among the tokens."""
    shell = json.loads(tokenizer.to_str())
    model, vocab = shell["model"], shell["model"]["vocab"]
    places = {token: place for place, token in enumerate(vocab)}
    numbers = array("i", [*vocab.values(), *(places[token] for merge in model["merges"] for token in merge)])
    # The shell's own model is there only to give the added tokens their ids.
    model |= {"vocab": {it["content"]: it["id"] for it in shell["added_tokens"]}, "merges": []}
    return json.dumps([shell, list(vocab)]).encode() + b"\n" + numbers.tobytes()


def from_bytes(data: memoryview) -> Tokenizer:
    line, _, rest = bytes(data).partition(b"\n")
    if isinstance(data.obj, mmap.mmap):
        data.obj.madvise(mmap.MADV_DONTNEED)
    (shell, tokens), numbers = json.loads(line), memoryview(rest).cast("i")
    halves = map(tokens.__getitem__, numbers[len(tokens) :])
    tokenizer = Tokenizer.from_str(json.dumps(shell))
    tokenizer.model = models.BPE(
        dict(zip(tokens, numbers[: len(tokens)], strict=True)),
        list(zip(halves, halves, strict=True)),
        **{name: shell["model"][name] for name in _OPTIONS if shell["model"][name]},
    )
    return tokenizer
