"""Sentences in capitals. eSpeak reads their words as usual, but for two that it takes for initials."""

import re

from msr_text._english.rules import Match, after, before, rule, words

_COMMON = words(
    """THE AND OR BUT NOT NO YES TO OF FOR WITH FROM IS ARE WAS WERE BE DO DID HAS HAVE WILL CAN I YOU WE THEY
    HE SHE THIS THAT PLEASE"""
)
_PRONOUN = re.compile(r"(?<!\bTHE )(?<!\bAN )(?<!\bA )(?<!-)\b(?:IT|(?<!\A)US)\b(?!-)")


def _pronouns(match: Match) -> str:
    """Among small letters, a few words in capitals may all be initialisms: "the US IT industry"."""
    run, found = match[0], re.findall("[A-Z]+", match[0])
    around = re.split(r"[.!?\n]", before(match))[-1] + re.split(r"[.!?\n]", after(match))[0]
    has_common_word = not _COMMON.isdisjoint(found)
    if any(map(str.islower, around)):
        is_sentence = has_common_word and len(found) > 2
    else:
        is_sentence = has_common_word or re.search("[A-Z] [A-Z]", run) is not None
    return _PRONOUN.sub(lambda word: word[0].lower(), run) if is_sentence else run


SENTENCES = [rule(r"\b[A-Z]++\b(?:[^A-Za-z.!?\n]++[A-Z]++\b)++", _pronouns)]
