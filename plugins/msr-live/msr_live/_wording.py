"""What a transcript's wording says about its turn: whether it is finished, and whether it is a turn at all.

These are rules, which cost no time and fit any transcriber. Those of grammar are for English only.
"""

import functools
import itertools
import re
from collections.abc import Sequence


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


#: What a listener says to show that they follow.
LISTENER_WORDS = (
    *("okay", "ok", "yeah", "yes", "yep", "yup", "yea", "right", "alright", "all right", "sure", "true"),
    *("i see", "got it", "gotcha", "go on", "good", "great", "nice", "cool", "wow", "yay", "exactly"),
    *("interesting", "that's right", "makes sense"),
    # Whisper also writes these for a noise, such as what is left of an echo.
    *("thanks", "thank you"),
)
# Sounds that are no word in any language, as transcribers spell them.
_HUM = re.compile(
    r"[ua]+h+|h[ua]+h*|[ua]+h+[ua]+h*|u*m+|m*h+u*m+|o+h+|ahem|[嗯啊哦哈好]+|うん+|угу|ага|응|음"
)
# Alone these say nothing, and they are what a transcriber makes of a grunt.
_SCRAP = re.compile(r"[a-z]|an|and|at|him|it|the|well|you")
# Transcribers take a few short words for the letters that sound the same, and a hum for nonsense.
_RESPELT = [
    (re.compile(r"^[or] ?i ?c$"), "oh i see"),
    (re.compile(r"^(?:are|r)(?!\S| you)"), "ah"),
    (re.compile(r"^(?:[au]m|u[np]|i'm(?! home)) ?h[aou]m+e?$"), "mhm"),
    (re.compile(r"^a ?ha+r$"), "aha"),
]
_STOP_WORDS = _set("""
    wait stop sorry pardon excuse hold hang actually enough quiet cancel skip never but don't let's please
    what why how when where who which can could would
""")
_WORD = re.compile(r"\w+(?:'\w+)*")
# A transcriber's remark, such as "(coughs)".
_REMARK = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\*[^*]*\*")
_TRAILS_OFF = ("...", "…", ",", ";", ":", "-", "\u2013", "—", "\uff0c", "、", "\u060c")
# Only the end of a long turn matters.
_TAIL = 400

# Words that few other languages have, and words that some do.
_ENGLISH = _set("""
    the and you your i'd i'm i'll it's that's don't what when where which who why how would could should this
    that with has are does did it she they can please about from there any some something think know like
    need tell turn play been were their his him very much many if might said
""")
_MAYBE_ENGLISH = _set("i my me to is of for have he we be do a an at on in not want will was")
_NEVER_LAST = _set("""
    the a an and but or nor my your our their its very than because if whether although whose every into i'd
    i'm i'll i've we'd we're we'll you're they're it's he's she's what's that's there's let's um uh er as
    between during without having
""")
_ASKS = "what|which|who|where|when|why|how"
_HELPS = "do|does|did|can|could|would|should|will|shall|might"
_OPEN_ENDS = re.compile(
    # A question that has not come to its subject or its verb.
    rf"^(?:{_ASKS})(?: \w+)? (?:is|are|was|were|{_HELPS})$"
    rf"|^(?:(?:{_ASKS})(?: \w+)? )?(?:{_HELPS}) (?:you|anyone|the \w+)$"
    r"|(?<! am)(?<! is)(?<! are)(?<! was)(?<! were)(?<! so do) (?:i|we|they|he|she)$"
    # A preposition, unless a question or an infinitive has stranded it.
    rf"|^(?!.*\b(?:what|which|who|where|to \w+ \w+$)).*\b(?:for|with|at|from|about|of)$"
    r"|^(?!.*\b(?:what|which|who|where|to \w+ to$)).*(?<!love)(?<!like)(?<!want)(?<!have)(?<!need) to$"
    r"|\b(?:the|a|an) \w+ of$"
)
_SENTENCE_END = re.compile(r"[.?!]\s+")


def _words(text: str) -> list[str]:
    return _WORD.findall(_REMARK.sub(" ", text[-_TAIL:]).replace("\u2019", "'").lower())


def is_english(text: str, language: str) -> bool:
    if language and language.lower() != "auto":
        return language.lower().partition("-")[0] in ("en", "eng", "english")
    words = set(_words(text))
    return 3 * len(words & _ENGLISH) + len(words & _MAYBE_ENGLISH) >= 3 and all(map(str.isascii, words))


def is_unfinished(text: str, language: str, earlier: Sequence[str] = ()) -> bool:
    """`earlier` are the talk's transcripts so far, which show whether this transcriber writes full stops."""
    text = text.rstrip(" \n\"'\u201d\u2019")
    if text.endswith(_TRAILS_OFF):
        return True
    words = _words(_SENTENCE_END.split(text[-_TAIL:])[-1])
    if len(words) < 2:
        return False
    mixed_case = text.lower() != text != text.upper()
    writes_stops = len(earlier) < 2 or not all(each[-1].isalnum() for each in earlier)
    # A script without capitals may have no full stops either, though a name in it has capitals.
    if text[0].isupper() and text[-1].isalnum() and mixed_case and writes_stops:
        return True
    if not is_english(text, language) or (mixed_case and text.rstrip(".?!").endswith(" A")):
        return False
    return words[-1] in _NEVER_LAST or bool(_OPEN_ENDS.search(" ".join(words)))


def says_nothing(text: str, listener_words: Sequence[str] | None) -> bool:
    """Whether it has only a listener's sounds and words. With None, whether it has none of any kind."""
    if listener_words is None:
        return not _words(text)
    return not _own_words(text, listener_words) or bool(_SCRAP.fullmatch(" ".join(_words(text))))


def surely_interrupts(text: str, earlier: str, listener_words: Sequence[str]) -> bool:
    """For speech that goes on. A transcriber makes up the rest of half a word, and of its sentence too.

    So past the first word, only what it also wrote for less of the speech, in `earlier`, is believed.
    """
    own = _own_words(text, listener_words)
    pairs = zip(own, _own_words(earlier, listener_words), strict=False)
    agreed = [word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    first = [word for word in _words(text)[:1] if word in own]
    return len(agreed) > 1 or not _STOP_WORDS.isdisjoint(first + agreed)


def _own_words(text: str, listener_words: Sequence[str]) -> list[str]:
    said = " ".join(_words(text))
    for written, meant in _RESPELT:
        said = written.sub(meant, said)
    rest = _phrases(tuple(listener_words)).sub(" ", said)
    return [word for word in rest.split() if not _HUM.fullmatch(word)]


@functools.lru_cache(16)
def _phrases(phrases: tuple[str, ...]) -> re.Pattern[str]:
    spelled = sorted((" ".join(_words(phrase)) for phrase in phrases), key=len, reverse=True)
    return re.compile(rf"(?<!\S)(?:{'|'.join(map(re.escape, spelled))})(?!\S)")
