"""What the topologies can do: the `info` that says so, and which of them serves a request."""

import importlib.metadata
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import attrs
from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

import msr_framework as msr

#: Home Assistant uses only the first program of each sort, so all topologies are in one.
PROGRAM = "msr"

_T = TypeVar("_T")


@runtime_checkable
class _HasVoices(Protocol):
    #: What `speech.voice` may be, the default first.
    voices: Sequence[str]


@attrs.frozen
class Voice:
    engine: msr.Engine
    #: The field `speech` that chooses it.
    speech: Mapping[str, str]


class Offers:
    def __init__(self, engines: Mapping[str, msr.Engine], languages: Sequence[str]) -> None:
        self._languages = list(dict.fromkeys(languages))
        self._models: dict[str, msr.Engine] = {}
        self._voices: dict[str, Voice] = {}
        for name, engine in engines.items():
            hears, speaks = _turns(engine, "audio", "transcript"), _turns(engine, "text", "audio")
            if not (hears or speaks):
                needs = "the field audio alone must reach the terminal transcript, or text alone audio"
                has = f"the fields {', '.join(engine.fields)} and the terminals {', '.join(engine.terminals)}"
                raise msr.TopologyError([f"'{name}' neither transcribes nor speaks: {needs}; it has {has}"])
            if hears:
                self._models[name] = engine
            if speaks:
                self._add_voices(name, engine)
        self.info = self._describe()

    def model(self, name: str | None) -> msr.Engine:
        return _chosen(self._models, name, "model", "transcribes")

    def voice(self, name: str | None) -> Voice:
        return _chosen(self._voices, name, "voice", "speaks")

    def check_language(self, tag: str | None) -> None:
        """For a topology that cannot be told the language, and so cannot refuse it."""
        if tag and _without_region(tag) not in map(_without_region, self._languages):
            offered = ", ".join(self._languages)
            text = f"the language {reprlib.repr(tag)} is not offered; --language offers {offered}"
            raise msr.Refused(text, code="unsupported_language")

    def _add_voices(self, topology: str, engine: msr.Engine) -> None:
        named = {name: {"voice": name} for name in _voice_names(engine)}
        for name, speech in (named or {topology: {}}).items():
            self._voices[f"{topology}/{name}" if name in self._voices else name] = Voice(engine, speech)

    def _describe(self) -> Info:
        about: dict[str, Any] = {
            "attribution": Attribution(name="MSR", url=""),
            "installed": True,
            # Home Assistant would show a description in place of a voice's name.
            "description": None,
            "version": importlib.metadata.version("msr-wyoming"),
        }
        models = [AsrModel(name=name, languages=self._languages, **about) for name in self._models]
        voices = [TtsVoice(name=name, languages=self._languages, **about) for name in self._voices]
        hearing = AsrProgram(name=PROGRAM, models=models, **about)
        speaking = TtsProgram(name=PROGRAM, voices=voices, supports_synthesize_streaming=True, **about)
        return Info(asr=[hearing] if models else [], tts=[speaking] if voices else [])


def _turns(engine: msr.Engine, field: str, terminal: str) -> bool:
    kinds = {"audio": "audio", "text": "text", "transcript": "text"}
    return (
        engine.fields.get(field) == kinds[field]
        and engine.terminals.get(terminal) == kinds[terminal]
        and terminal in engine.reachable([field])
    )


def _voice_names(engine: msr.Engine) -> Iterator[str]:
    for stage_id, config in engine.config.stages.items():
        reads_speech = any("request:speech" in wire.sources for wire in config.inputs.values())
        if reads_speech and isinstance(stage := engine.stage(stage_id), _HasVoices):
            yield from stage.voices


def _chosen(offered: Mapping[str, _T], name: str | None, noun: str, verb: str) -> _T:
    if not offered:
        raise msr.Refused(f"none of this server's topologies {verb}", code="not_offered")
    if name and name not in offered:
        text = f"there is no {noun} {reprlib.repr(name)}; the {noun}s are {', '.join(offered)}"
        raise msr.Refused(text, code=f"{noun}_not_found")
    return offered[name or next(iter(offered))]


def _without_region(tag: str) -> str:
    return tag.lower().replace("_", "-").partition("-")[0]
