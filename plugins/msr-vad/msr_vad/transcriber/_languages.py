"""From the ways in which people name a language to its code."""

import difflib
from collections.abc import Collection

import msr_framework as msr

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
tl:tagalog,filipino,fil tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba
yue:cantonese zh:chinese,mandarin
"""
_CODES = {
    name.replace("_", " "): code
    for code, names in (entry.split(":") for entry in _NAMES.split())
    for name in (code, *names.split(","))
}
LANGUAGES = tuple(sorted(set(_CODES.values())))


def language_code(name: str, known: Collection[str]) -> str:
    """One of the `known` codes, for a code, a tag such as pt-BR, or an English name. Raises `Refused`."""
    key = name.strip().lower().replace("_", "-").partition("-")[0]
    key = key if key in _CODES else _standard(key)
    if (code := _CODES.get(key, key)) in known:
        return code
    codes = " ".join(known)
    if key in _CODES:
        only = "only English" if codes == "en" else codes
        raise msr.Refused(f"this checkpoint does not know the language {name[:40]!r}: it knows {only}")
    guesses = difflib.get_close_matches(key[:40], _CODES, n=1)
    hint = f" (did you mean {guesses[0]!r}?)" if guesses else ""
    raise msr.Refused(f"unknown language {name[:40]!r}{hint}; give auto, an English name or one of: {codes}")


def _standard(code: str) -> str:
    """The usual code for one of three letters (deu, ger, cmn) or a withdrawn one (iw)."""
    # Few requests need it, and it is slow to import.
    import langcodes

    if len(code) > 3 or not langcodes.tag_is_valid(code):
        return code
    return langcodes.get(code).prefer_macrolanguage().language or code
