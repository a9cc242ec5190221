"""Text in the alphabet that Kokoro was trained on: IPA with one letter for each phoneme, and punctuation."""

import re

from msr_kokoro._espeak import to_ipa

# A "^" ties the letters of one of eSpeak's phonemes.
_EVERYWHERE = {"a^ɪ": "I", "a^ʊ": "W", "e^ɪ": "A", "ɔ^ɪ": "Y", "o^ʊ": "O", "ə^ʊ": "Q", "d^ʒ": "ʤ", "t^ʃ": "ʧ"}
_ENGLISH = {"ə^l": "ᵊl", "ɚ": "əɹ", "ɚɹ": "əɹ", "ɹɹ": "ɹ", "r": "ɹ", "x": "k", "ç": "k", "ɬ": "l", "ɐ": "ə"}
_ENGLISH |= {"ʲ": "", "\u0303": ""}
_AMERICAN = {"ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ː": "", "ɾ": "T", "ʔ": "t", "n\u0329": "n", "o": "ɔ", "ɪə": "iə"}
_BRITISH = {"e^ə": "ɛː", "i^ə": "ɪə", "n\u0329": "ᵊn"}
_OTHERS = {"d^z": "ʣ", "t^s": "ʦ", "s^s": "S", "-": ""}
_SPELLINGS = {"en-us": _EVERYWHERE | _ENGLISH | _AMERICAN, "en-gb": _EVERYWHERE | _ENGLISH | _BRITISH}
_ESPEAK_NAMES = {"en-gb": "en", "fr-fr": "fr"}

_PLAIN_MARKS = str.maketrans(dict(zip("«»[]{}。，、！？：；।–", "“”()().,,!?:;.—", strict=True)))
# eSpeak drops punctuation, so it gets the words between. The marks in "3,5" and "J. Lee" are part of those.
_PUNCTUATION = re.compile(r"((?: ?(?:[—…\"“”()]|(?!(?<=\b[A-HJ-Z])\. \w)[;:,.!?](?![^\W_])))+ ?)")


class Phonemizer:
    def __init__(self, language: str) -> None:
        self._espeak_name = _ESPEAK_NAMES.get(language, language)
        self._is_english = language in _SPELLINGS
        self._spelling = _SPELLINGS.get(language, _EVERYWHERE | _OTHERS) | {"^": ""}
        longest_first = sorted(self._spelling, key=len, reverse=True)
        self._sounds = re.compile("|".join(map(re.escape, longest_first)))

    def __call__(self, text: str) -> str:
        text = " ".join(text.translate(_PLAIN_MARKS).split()).replace(" - ", " — ")
        parts = _PUNCTUATION.split(text)
        parts[::2] = [
            " ".join(map(self._word, to_ipa(words, self._espeak_name).split())) for words in parts[::2]
        ]
        return "".join(parts).strip()

    def _word(self, ipa: str) -> str:
        # The article alone keeps this vowel.
        if self._is_english and ipa in ("ɐ", "ɐn"):
            return ipa
        return self._sounds.sub(lambda sound: self._spelling[sound[0]], ipa)
