"""eSpeak NG, as far as it turns words into phonemes."""

import ctypes
import functools
import os
import re
import threading

import espeakng_loader  # type: ignore[import-untyped]

_NO_PLAYBACK, _DO_NOT_EXIT, _UTF8 = 0x02, 0x8000, 1
# IPA, with a "^" between the letters of one phoneme.
_TIED_IPA = 0x02 | 0x80 | ord("^") << 8
# These surround a word from another language.
_LANGUAGE_MARK = re.compile(r"\([^()]*\)")
# The library has one current language and one buffer.
_lock = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    library, data = ctypes.CDLL(espeakng_loader.get_library_path()), espeakng_loader.get_data_path()
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    if library.espeak_Initialize(_NO_PLAYBACK, 0, os.fsencode(data), _DO_NOT_EXIT) <= 0:
        raise RuntimeError(f"eSpeak cannot read its data in {data}")
    return library


@functools.lru_cache(maxsize=1)
def _select(language: str) -> None:
    if _library().espeak_SetVoiceByName(language.encode()):
        raise RuntimeError(f"eSpeak cannot load the language {language}")


def to_ipa(text: str, language: str) -> str:
    buffer, clauses = ctypes.create_string_buffer(text.encode()), []
    # Each call reads one clause and moves this on, to null at the end.
    place = ctypes.c_void_p(ctypes.addressof(buffer))
    with _lock:
        _select(language)
        while place.value:
            clauses.append(_library().espeak_TextToPhonemes(ctypes.byref(place), _UTF8, _TIED_IPA) or b"")
    return " ".join(_LANGUAGE_MARK.sub("", b" ".join(clauses).decode()).split())
