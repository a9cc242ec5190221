"""Whisper's tokens: the prompt, the languages, and what the decoder may say."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msr_framework as msr
from msr_framework.modeling import read_config
from msr_vad.transcriber import LANGUAGES, language_code
from msr_whisper._checkpoint import read_generation, read_tokenizer

#: Languages that are written with no space between words.
UNSPACED = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


class Vocabulary:
    def __init__(self, folder: Path, positions: int) -> None:
        settings = read_generation(folder)
        self._tokenizer = read_tokenizer(folder)
        self.start = self._id("<|startoftranscript|>")
        self.end = self._id("<|endoftext|>")
        self._tasks = {task: self._id(f"<|{task}|>") for task in ("transcribe", "translate")}
        self._before_prompt = self._id("<|startofprev|>")
        # As in training, the other half is kept for the words.
        self.longest_prompt = positions // 2 - 1
        self._no_timestamps = self._id("<|notimestamps|>")
        # Its name differs between checkpoints (nocaptions, nospeech); its place does not.
        self.no_speech = self._no_timestamps - 1
        #: The token for 0 s. Each one after it is 20 ms later.
        self.first_time = self._no_timestamps + 1
        self.latest_first_time: int = settings.get("max_initial_timestamp_index") or 50
        self.never: list[int] = settings.get("suppress_tokens") or []
        self.never_first: list[int] = settings.get("begin_suppress_tokens") or []
        self.multilingual: bool = settings.get("is_multilingual", True)
        codes = LANGUAGES if self.multilingual else ["en"]
        found = {code: self._tokenizer.token_to_id(f"<|{code}|>") for code in codes}
        self.languages: dict[str, int] = {code: token for code, token in found.items() if token is not None}
        # A checkpoint that was tuned on one language or task names it.
        forced = self._forced(settings, read_config(folder / "config.json"))
        named = settings.get("language") or next((code for code in found if found[code] in forced), "")
        self._default = self.code(named.strip("<|>")) if named else None
        translates = self.multilingual and self._tasks["translate"] in forced
        self.default_task: str = settings.get("task") or ("translate" if translates else "transcribe")

    def _forced(self, settings: dict[str, Any], config: dict[str, Any]) -> set[int]:
        """The tokens that an older checkpoint makes every transcript open with."""
        if pairs := settings.get("forced_decoder_ids"):
            return {token for _, token in pairs if token is not None}
        # OpenAI's multilingual checkpoints say English here, and those tuned from them have inherited it.
        pairs = config.get("forced_decoder_ids") or []
        return {token for _, token in pairs if token not in (None, self.languages.get("en"))}

    def _id(self, token: str) -> int:
        found: int | None = self._tokenizer.token_to_id(token)
        if found is None:
            raise ValueError(f"the tokenizer is not Whisper's: it lacks {token}")
        return found

    def language(self, name: str) -> str | None:
        """The code for a code, a tag such as pt-BR, or an English name. None asks for detection."""
        if name.strip().lower() not in ("", "auto"):
            return self.code(name)
        if not self.multilingual:
            return "en"
        return None if name.strip() else self._default

    def code(self, name: str) -> str:
        return language_code(name, self.languages)

    def prompt_tokens(self, prompt: str) -> list[int]:
        """As plain text, whatever control tokens it spells out. Of a huge one, only its last pages."""
        text = " ".join(prompt.removeprefix("\ufeff").split())[-100 * self.longest_prompt :]
        try:
            pieces = (
                self._tokenizer.pre_tokenizer.pre_tokenize_str(f" {text}".encode().decode()) if text else []
            )
        except UnicodeEncodeError:
            raise msr.Refused("transcription.prompt or a keyword is not valid Unicode") from None
        return [token.id for piece, _ in pieces for token in self._tokenizer.model.tokenize(piece)]

    def opening(self, language: str, task: str, prompt: list[int], timed: bool) -> list[int]:
        """The tokens that the decoder reads before it writes."""
        tokens = [self._before_prompt, *prompt, self.start] if prompt else [self.start]
        tokens += [self.languages[language], self._tasks[task]] if self.multilingual else []
        return tokens if timed else [*tokens, self._no_timestamps]

    def text(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens)
        return text.strip()

    def words(self, tokens: list[int], spaced: bool) -> Iterator[tuple[str, int, int]]:
        """Each word with its punctuation, and the range of its tokens. With no spaces, a token is a word."""
        word, first, done, read = "", 0, 0, 0
        for count in range(1, len(tokens) + 1):
            text = self._tokenizer.decode(tokens[:count])
            if text.endswith("\ufffd") and count < len(tokens):
                continue  # A letter may take several tokens.
            new = text[read:]
            apart = new[:1].isspace() or (
                not spaced and new[:1].isalnum() and not (word[-1:] + new).isascii()
            )
            if apart and any(map(str.isalnum, word)):
                yield word.strip(), first, done
                word, first = "", done
            word, done, read = word + new, count, len(text)
        if word.strip():
            yield word.strip(), first, done
