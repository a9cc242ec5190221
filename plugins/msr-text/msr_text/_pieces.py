"""Decides between which words a piece ends."""

import re
from collections.abc import Iterator

from msr_text._words import Word, spoken_size

# A sentence's end always ends a piece. A weaker pause does so once the piece has reached a wanted size, which
# starts small, for early audio, and grows with the speech already sent, whose playing hides the wait.
_FIRST_SIZE = 10
_GROWTH = 3
_SETTLED_SIZE = 120
# How far past the wanted size a piece must be to end at each kind of place.
_AT_CLAUSE_MARK = 0
_BEFORE_CONJUNCTION = 20
_BEFORE_PREPOSITION = 50
_IN_BRACKETS = 50
_ANYWHERE = 90
#: In words, such as those of a sum.
_LONGEST_FORM = 16

_OPENERS = "([{（【「『《"
_CLOSERS = ")]}）】」』》"
_QUOTES = "\"'“”‘’«»"
_SENTENCE_MARKS = tuple(".!?…。！？｡؟۔।॥")
_CLAUSE_MARKS = tuple(",;:—，、；：،؛")
_DOTTED = re.compile(r"(?:[^\W\d_]{1,2}\.){2,}")
_NUMBER = re.compile(r"\d{1,3}\.")
# A word that is read together with its neighbours: a figure, an operator or a Roman numeral.
_FIGURE = re.compile(r".*[\d¼-¾⅐-⅞]|[-–−+*/x×÷=<>≤≥≠≈±$€£]{1,2}\Z|[IVXLC]+(?!\w)")
_OPERAND = re.compile(r"[-−(]*[$€£]?\.?\d|\(?[b-z](?!\w)")
_DAY = re.compile(r"\d(?:st|nd|rd|th)?.\Z")
_DASHES = ("-", "–", "--")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NEVER_LAST = _words(
    "Mr. Mrs. Ms. Mx. Dr. Prof. St. Mt. Ft. Gen. Col. Capt. Lt. Sgt. Rev. Hon. Gov. Sen. Rep. Pres. Fr. "
    "Mme. Mlle. Sra. e.g. E.g. i.e. I.e. vs. v. cf. viz. approx. ca. bzw. z.B. d.h."
)
_TITLES_IN_CAPITALS = _words("MR. MRS. DR. PROF. VS.")
_SOMETIMES_LAST = _words(
    "etc. al. inc. ltd. co. corp. jr. sr. ave. blvd. rd. dept. univ. est. ed. eds. ft. in. lb. lbs. oz. sq. "
    "tsp. tbsp. hr. hrs. min. max. sec. mi. fig. figs. eq. vol. ch. pp. nr. nos. tel. ext. usw. "
    "apt. ln. fl. cu. yd. gal. qt. yr. yrs. wed. thur. "
    "jan. feb. mar. apr. jun. jul. aug. sep. sept. oct. nov. dec. mon. tue. tues. thu. thurs. fri."
) | {"no."}
_SENTENCE_OPENERS = _words(
    "A An The This That These Those It Its I We You He She They There Here But And So Then However If In On "
    "At For As When What Why How Who Do Is Are My Our Your His Her Their"
)
_CONJUNCTIONS = _words(
    "and but or because although though while whereas which who where when unless until if"
)
_PREPOSITIONS = _words("that to in on at for with from by into about after before through between during")


def _ending(word: str) -> str:
    return word.rstrip(_CLOSERS + _QUOTES)


def has_sentence_mark(text: str) -> bool:
    return _ending(text.rstrip()).endswith(_SENTENCE_MARKS)


def _ends_sentence(word: str, following: str | None) -> bool | None:
    """None when only the following word can tell."""
    bare = _ending(word).lstrip(_OPENERS + _QUOTES)
    if not bare.endswith(_SENTENCE_MARKS) or bare in _NEVER_LAST or bare in _TITLES_IN_CAPITALS:
        return False
    initials = _DOTTED.fullmatch(bare) or (len(bare) == 2 and bare[0].isascii() and bare[0].isalpha())
    shortened = bare.lower() in _SOMETIMES_LAST or (initials and bare.endswith("."))
    if not (shortened or bare.endswith(("..", "…")) or word != _ending(word)):
        return True
    if following is None:
        return None
    following = following.lstrip(_OPENERS + _QUOTES)
    if shortened and initials and bare[0].isupper():
        # "J. Smith" and "U.S. Army" go on with a capital too.
        return following in _SENTENCE_OPENERS
    # A Japanese quotation is tied to its sentence by the particle after it.
    return not (
        following[:1].islower()
        or following.startswith(("と", "っ"))
        or (shortened and following[:1].isdigit())
    )


def _belong_together(word: str, following: str) -> bool:
    """Whether a voice may need both to say either, as with "$2.5 million", "Edward III" and "Dr. Lee"."""
    is_shortened = word in _NEVER_LAST or word.lower() in _SOMETIMES_LAST
    is_street = word.istitle() and following.startswith(("St.", "Dr.", "Ave.", "Blvd.", "Rd.", "Ln."))
    # Alone, the last word of "COME WITH US" would be the country.
    in_capitals = word.isupper() and following.isupper() and len(following) <= 3
    return bool(is_shortened or is_street or in_capitals or _FIGURE.match(word) or _FIGURE.match(following))


class Cutter:
    def __init__(self, hurried: bool) -> None:
        self._wanted = _FIRST_SIZE if hurried else _SETTLED_SIZE
        #: The line ends since the last piece. A sentence leaves before they come, so they open the next.
        self._opening: str | None = None
        self._start_piece()

    def feed(self, word: Word) -> Iterator[str]:
        """A word with no text ends the piece."""
        if self._words and (not word.text or self._ends_here(word.text)):
            yield from self._cut()
        elif self._words and self._is_full(word.text):
            yield from self._cut_between_forms(word)
        if word.text:
            self._add(word)
            if self._ends_here(None):
                yield from self._cut()
        elif self._opening is not None:
            self._opening = max(self._opening, word.gap, key=len)

    def _start_piece(self) -> None:
        self._words: list[Word] = []
        self._size = 0
        self._depth = 0
        self._speakable = False

    def _add(self, word: Word) -> None:
        self._words.append(word)
        self._size += spoken_size(word.text) + len(word.gap)
        if word.text.isalnum():
            self._speakable = True
            return
        self._speakable = self._speakable or any(map(str.isalnum, word.text))
        opened = sum((char in _OPENERS) - (char in _CLOSERS) for char in word.text)
        self._depth = max(0, self._depth + opened)

    def _ends_here(self, following: str | None) -> bool:
        """Asked as soon as a word is whole, and again with the following word."""
        excess = self._size - self._wanted
        if not self._speakable or (self._depth and excess < _IN_BRACKETS) or self._is_item_number():
            return False
        last = self._words[-1].text
        if _ends_sentence(last, following):
            return True
        if last in _DASHES and len(self._words) > 1 and self._may_subtract(following):
            return False
        if _ending(last).endswith(_CLAUSE_MARKS) or last in _DASHES:
            # "May 5, 2020" is said in one breath.
            in_date = _DAY.search(last) and (following is None or following[0].isdigit())
            return excess >= _AT_CLAUSE_MARK and not in_date
        if last in _CONJUNCTIONS or last in _PREPOSITIONS:
            return False
        if following in ("to", "in", "and", "by") and _FIGURE.match(last):
            # "10 to 15 km" and "from 1066 to 1087".
            return False
        if following in _CONJUNCTIONS:
            return excess >= _BEFORE_CONJUNCTION
        return following in _PREPOSITIONS and excess >= _BEFORE_PREPOSITION

    def _is_full(self, following: str) -> bool:
        return len(self._opening or "") + self._size - self._wanted + spoken_size(following) > _ANYWHERE

    def _may_subtract(self, following: str | None) -> bool:
        """Whether the dash that came last may be that of "9 - 4" or "10 - 15 km"."""
        left = self._words[-2].text
        is_operand = _FIGURE.match(left) or len(left) == 1 or left.lower() in ("am", "pm", "a.m.", "p.m.")
        return bool(is_operand and (following is None or _OPERAND.match(following)))

    def _cut_between_forms(self, following: Word) -> Iterator[str]:
        """Cut a full piece, and keep for the next one the last words if they belong with `following`."""
        words = [*self._words, following]
        places = range(len(words) - 1, max(0, len(words) - _LONGEST_FORM), -1)
        at = next((at for at in places if not _belong_together(words[at - 1].text, words[at].text)), None)
        if at is None or sum(spoken_size(word.text) + 1 for word in words[at:]) > _ANYWHERE:
            at = len(words) - 1
        self._start_piece()
        for word in words[:at]:
            self._add(word)
        yield from self._cut()
        for word in words[at:-1]:
            self._add(word)

    def _is_item_number(self) -> bool:
        starts_item = len(self._words) == 1 or self._words[-2].text.endswith(":")
        return starts_item and _NUMBER.fullmatch(self._words[-1].text) is not None

    def _cut(self) -> Iterator[str]:
        if self._speakable:
            yield (self._opening or "") + "".join(word.text + word.gap for word in self._words)
            self._opening = ""
            self._wanted = min(self._wanted + _GROWTH * self._size, _SETTLED_SIZE)
        self._start_piece()
