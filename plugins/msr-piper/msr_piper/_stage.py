"""The stage: the artifact's voice, and those that the config names."""

import functools
from pathlib import Path

import msr_framework as msr
from msr_piper._voice import Voice, find_model
from msr_text.voice import Choice, Speaker, VoiceStage


class PiperStage(VoiceStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        def model_of(artifact: str | None) -> Path:
            return find_model(ctx.fetch("*.onnx", "*.onnx.json", artifact=artifact))

        own = model_of(None)
        named = {name: model_of(artifact) for name, artifact in ctx.config.voices.items()}
        # The artifact's voice goes by the name of its file, unless the config gives it one.
        own_name = next((name for name, model in named.items() if model == own), own.stem)
        if named.get(own_name, own) != own:
            raise ValueError(f"config.voices has another voice under the name of the artifact's, {own_name}")
        models = {own_name: own} | named
        super().__init__(ctx, models)
        self._loaded = {
            name: ctx.shared.get(
                ("piper.voice", model, ctx.threads), functools.partial(Voice, model, ctx.threads)
            )
            for name, model in models.items()
        }

    def speaker(self, choice: Choice) -> Speaker:
        voice = self._loaded[choice.voice]
        try:
            settings = voice.settings(choice, self.ctx.config)
        except ValueError as error:
            # The server passes on as a speaker any name that is no voice's.
            raise ValueError(f"{error}. The voices are {', '.join(self.voices)}") from None
        return Speaker(
            language=voice.language,
            sample_rate=voice.sample_rate,
            phonemize=voice.phonemize,
            say=lambda run: voice.say(run, settings),
        )
