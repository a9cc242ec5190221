"""The stage: one model, with the artifact's voices and those that the config names."""

import re
import reprlib
from pathlib import Path

import msr_framework as msr
from msr_kokoro._model import SAMPLE_RATE, Floats, Model, read_styles
from msr_kokoro._options import LANGUAGES
from msr_kokoro._phonemes import Phonemizer
from msr_text.voice import Choice, Speaker, VoiceStage

# The one that the makers rate highest.
_DEFAULT_VOICE = "af_heart"
_PUBLISHED_NAME = re.compile(r"([abefhijpz])[fm](?:_|\Z)")


def _language_of(file: Path, otherwise: str) -> str | None:
    """None for a language that cannot be spoken here."""
    published = _PUBLISHED_NAME.match(file.stem)
    return LANGUAGES.get(published[1]) if published else otherwise


def _voice_files(ctx: msr.StageContext, folder: Path) -> dict[str, Path]:
    """The default first."""
    found = sorted(folder.glob("voices/*.bin"), key=lambda file: (file.stem != _DEFAULT_VOICE, file.stem))
    files = {file.stem: file for file in found if _language_of(file, ctx.config.language)}
    for name, artifact in ctx.config.voices.items():
        files[name] = ctx.fetch("*.bin", artifact=artifact)
        if not files[name].is_file():
            raise ValueError(f"the voice {name} must be a .bin file, and {artifact} is a folder")
    if not files:
        raise ValueError(f"there is no voice in {folder / 'voices'}; name .bin files in config.voices")
    return files


class KokoroStage(VoiceStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        folder = ctx.fetch(ctx.config.model, "tokenizer.json", "voices/*.bin")
        file = folder / ctx.config.model
        if not file.is_file():
            raise ValueError(f"the artifact must be a folder with {ctx.config.model}, and {folder} is not")
        self._loaded: dict[str, tuple[str, Phonemizer, Floats]] = {}
        for name, voice in _voice_files(ctx, folder).items():
            if (language := _language_of(voice, ctx.config.language)) is None:
                raise ValueError(f"{voice.name} is a Japanese or Chinese voice, which is not supported")
            self._loaded[name] = language, Phonemizer(language), read_styles(voice)
        super().__init__(ctx, self._loaded)
        self._model = ctx.shared.get(
            ("kokoro.voice", file, ctx.threads), lambda: Model(file, folder / "tokenizer.json", ctx.threads)
        )

    def speaker(self, choice: Choice) -> Speaker:
        # Each voice is one speaker. So `speaker` is 0, as for such a voice of Piper's, or names a voice.
        name = choice.voice if choice.speaker in (None, 0) else choice.speaker
        if name not in self._loaded:
            raise ValueError(f"unknown speaker {reprlib.repr(name)}; the voices are {', '.join(self.voices)}")
        language, phonemize, styles = self._loaded[name]
        return Speaker(
            language=language,
            sample_rate=SAMPLE_RATE,
            phonemize=phonemize,
            say=lambda run: self._model.say(run, styles, choice.speed),
        )
