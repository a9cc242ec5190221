"""Opens the small model that `config.draft` names."""

import attrs
from tokenizers import Tokenizer

import msr_framework as msr
from msr_llm._engine.backend import Speculating
from msr_llm._engine.draft import Draft
from msr_llm._loading.load import Found, find_draft
from msr_llm._loading.vocabulary import read_vocabulary

# No backend has guesses checked for more replies at once.
_MOST_REPLIES = 8


def open_draft(ctx: msr.StageContext, model: Found, tokenizer: Tokenizer) -> Draft:
    useful = _MOST_REPLIES * model.max_seq
    config = attrs.evolve(ctx.config, cache_tokens=min(useful, ctx.config.cache_tokens or useful))
    small = find_draft(attrs.evolve(ctx, config=config), model)
    _check_vocabulary(small, tokenizer)
    choice = small.choose_backend()
    if not (choice.own_kernels and isinstance(backend := choice.open(), Speculating)):
        raise ValueError("the draft must be of a family and a width that msr-llm's own kernels run")
    return Draft(backend, small.max_seq, min(model.vocab, small.vocab))


def _check_vocabulary(draft: Found, tokenizer: Tokenizer) -> None:
    ours, theirs = (
        it.get_vocab(with_added_tokens=False) for it in (tokenizer, read_vocabulary(draft.folder).tokenizer)
    )
    # A family's sizes, or two files of one model, may differ in a few control tokens at the end.
    if different := sum(ours.get(text) != n for text, n in theirs.items() if n < len(ours)):
        raise ValueError(f"the draft must have the model's vocabulary, but {different} of its tokens differ")
