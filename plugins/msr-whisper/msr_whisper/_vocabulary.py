"""Whisper's tokens: the prompt, the languages, and what the decoder may say."""

import difflib
from pathlib import Path

from tokenizers import Tokenizer

from msr_whisper._checkpoint import read_json, require

_NAMES = """
af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian
bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish de:german el:greek
en:english es:spanish et:estonian eu:basque fa:persian,farsi fi:finnish fo:faroese fr:french gl:galician
gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian ht:haitian_creole,haitian hu:hungarian
hy:armenian id:indonesian is:icelandic it:italian ja:japanese jw:javanese,jv ka:georgian kk:kazakh km:khmer
kn:kannada ko:korean la:latin lb:luxembourgish ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy
mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar,burmese ne:nepali
nl:dutch,flemish nn:nynorsk no:norwegian,nb oc:occitan pa:punjabi pl:polish ps:pashto pt:portuguese
ro:romanian ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona so:somali
sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen
tl:tagalog,filipino tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba
yue:cantonese zh:chinese,mandarin
"""
_CODES = {
    name.replace("_", " "): code
    for code, names in (entry.split(":") for entry in _NAMES.split())
    for name in (code, *names.split(","))
}
#: Languages that are written with no space between words.
UNSPACED = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / "generation_config.json")
        self._tokenizer = Tokenizer.from_file(str(require(folder / "tokenizer.json")))
        self.start = self._id("<|startoftranscript|>")
        self.end = self._id("<|endoftext|>")
        self._transcribe = self._id("<|transcribe|>")
        self._no_timestamps = self._id("<|notimestamps|>")
        # Its name differs between checkpoints (nocaptions, nospeech); its place does not.
        self.no_speech = self._no_timestamps - 1
        self.never: list[int] = settings.get("suppress_tokens") or []
        self.never_first: list[int] = settings.get("begin_suppress_tokens") or []
        self.multilingual: bool = settings.get("is_multilingual", True)
        codes = sorted(set(_CODES.values())) if self.multilingual else ["en"]
        found = {code: self._tokenizer.token_to_id(f"<|{code}|>") for code in codes}
        self.languages: dict[str, int] = {code: token for code, token in found.items() if token is not None}
        # A checkpoint that was tuned on one language names it.
        self._default = self._code(settings["language"].strip("<|>")) if settings.get("language") else None

    def _id(self, token: str) -> int:
        found: int | None = self._tokenizer.token_to_id(token)
        if found is None:
            raise ValueError(f"tokenizer.json is not Whisper's: it lacks {token}")
        return found

    def language(self, name: str) -> str | None:
        """The code for a code, a tag such as pt-BR, or an English name. None asks for detection."""
        if name.strip():
            return self._code(name)
        return self._default if self.multilingual else "en"

    def _code(self, name: str) -> str:
        key = name.strip().lower().replace("_", "-").partition("-")[0]
        if _CODES.get(key) in self.languages:
            return _CODES[key]
        if key in _CODES:
            only = "" if self.multilingual else ": it knows only English"
            raise ValueError(f"this checkpoint does not know the language {name!r}{only}")
        guesses = difflib.get_close_matches(key[:40], _CODES, n=1)
        hint = f" (did you mean {guesses[0]!r}?)" if guesses else ""
        codes = " ".join(self.languages)
        raise ValueError(f"unknown language {name[:40]!r}{hint}; give an English name or one of: {codes}")

    def language_of(self, token: int) -> str:
        return next(code for code, candidate in self.languages.items() if candidate == token)

    def prompt(self, language: str) -> list[int]:
        if not self.multilingual:
            return [self.start, self._no_timestamps]
        return [self.start, self.languages[language], self._transcribe, self._no_timestamps]

    def text(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens)
        return text.strip()
