"""Which letters a voice cannot say."""

import functools

import regex  # type: ignore[import-untyped]

#: eSpeak changes to a language of their own for these, whatever the voice's.
_SAID_BY_ALL = "Zyyy Zinh Latn Grek Armn Geor Hang Deva Beng Guru Gujr Taml Knda Mlym Sinh"
_PARTS = {"Hans": "Hani", "Hant": "Hani", "Kore": "Hang", "Jpan": "Hani Hira Kana"}
_SECOND_SCRIPTS = {"az": "Cyrl", "bs": "Cyrl", "ku": "Arab", "pa": "Arab", "tk": "Cyrl", "uz": "Cyrl"}
# For an English voice, eSpeak names each Greek letter. That suits a symbol, and not a word.
_GREEK_WORDS = r"\p{Grek}{3,}+(?: \p{Grek}++)*+"


@functools.cache
def foreign_words(language: str) -> regex.Pattern[str]:
    """For a code such as "en". In their place eSpeak would say "Chinese letter" or the like, or nothing."""
    # Not at import, which `msr check` waits for.
    import langcodes

    own = langcodes.get(language).maximize().script if langcodes.tag_is_valid(language) else None
    if own is None:
        return regex.compile("(?!)")
    scripts = f"{_SAID_BY_ALL} {_PARTS.get(own, own)} {_SECOND_SCRIPTS.get(language, '')}".split()
    known = "".join(rf"\p{{sc={script}}}" for script in scripts)
    # The long vowel of Japanese belongs to no script.
    pattern = rf"[^\P{{L}}{known}](?:[^\P{{L}}{known}]|[\p{{M}}\u200cー])*+"
    return regex.compile(f"{pattern}|{_GREEK_WORDS}" if language == "en" else pattern)
