"""The voices that a topology offers."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import msr_framework as msr

#: The listed name of a default voice that has none of its own.
_UNNAMED = "default"


@runtime_checkable
class _NamesItsVoices(Protocol):
    """A stage that takes `voice` and `instructions` in its speech options."""

    voices: Sequence[str]


class Voices:
    def __init__(self, engine: msr.Engine) -> None:
        #: What `speech.voice` may be.
        self.choices: list[str] = []
        named = []
        for stage_id, config in engine.config.stages.items():
            if any("request:speech" in wire.sources for wire in config.inputs.values()):
                host = engine.config.stages[engine.config.host_of(stage_id)]
                stage, table = engine.stage(stage_id), host.config.get("voices")
                named.append(isinstance(stage, _NamesItsVoices))
                if isinstance(stage, _NamesItsVoices):
                    self.choices += stage.voices
                elif isinstance(table, Mapping):
                    self.choices += table
        #: Other stages refuse an option that they do not know.
        self.take_instructions = bool(named) and all(named)
        #: For `/v1/models`: the default first.
        self.listed = list(
            dict.fromkeys(self.choices if self.take_instructions else [_UNNAMED, *self.choices])
        )
