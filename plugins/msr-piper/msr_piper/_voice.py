"""A loaded voice. It keeps no state between calls, so several engines may share one."""

import json
import re
import reprlib
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray
from piper import PhonemeType, PiperConfig, PiperVoice, SynthesisConfig

from msr_framework.modeling import cached
from msr_piper._options import PiperOptions
from msr_text.voice import Choice

Samples = NDArray[np.float32]

# Raise this with any change to what `_optimised` gives.
_VERSION = 1
_PHONEME_TYPES = (PhonemeType.ESPEAK, PhonemeType.TEXT)
_SPEAKERS_LISTED = 10
# Piper's phonemes have no dash, so there would be no pause for one.
_DASH = re.compile(r"(?<=\w)(?: ?—+| (?:–|--?)(?= |\Z)|--(?=\w)) ?")


def find_model(artifact: Path) -> Path:
    """The .onnx file that `artifact` is or holds."""
    models = sorted(artifact.glob("*.onnx")) if artifact.is_dir() else [artifact]
    if len(models) != 1 or models[0].suffix != ".onnx":
        found = ", ".join(model.name for model in models) or "none"
        raise ValueError(
            f"a Piper voice is one .onnx file, or a folder with one; found {found} at {artifact}"
        )
    return models[0]


def _read_config(model: Path) -> tuple[PiperConfig, str]:
    """With the voice's language."""
    file = model.with_name(f"{model.name}.json")
    try:
        settings = json.loads(file.read_bytes())
        config = PiperConfig.from_dict(settings)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"cannot read the voice's settings from {file}: {error!r}") from error
    if config.phoneme_type not in _PHONEME_TYPES:
        raise ValueError(
            f"{model.name} has phoneme type '{config.phoneme_type.value}'; 'espeak' and 'text' are supported"
        )
    # Many American voices name only "en" for eSpeak, and their country in the language's code.
    code = str(settings.get("language", {}).get("code", ""))
    is_finer = code.startswith(f"{config.espeak_voice}_") or config.phoneme_type != PhonemeType.ESPEAK
    return config, code if code and is_finer else config.espeak_voice


def _session(graph: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    # For Windows' own telemetry, and for an application that started ONNX Runtime before us.
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _optimised(model: Path, planar: bool) -> bytes:
    """The graph as ONNX Runtime would run it on this processor. Making it is most of a voice's load."""
    from msr_piper._graph import with_planar_convolutions

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # It would warn that the result suits only this processor, which the cache's version covers.
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(file := Path(folder, "voice.onnx"))
        try:
            _session(with_planar_convolutions(model) if planar else model.read_bytes(), options)
        except OSError:
            raise
        except Exception as error:  # The errors of protobuf and ONNX Runtime share no class and name no file.
            raise ValueError(f"{model} is cut off, damaged or no ONNX model: {error}") from error
        return file.read_bytes()


def _open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    # On more threads the rewrite gains nothing.
    planar = threads == 1
    version = _VERSION, onnxruntime.__version__, np.show_config(mode="dicts")["SIMD Extensions"]
    form = "planar graph" if planar else "graph"
    _, graph = cached(model, [model], form, version, lambda: (None, _optimised(model, planar)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    # It would keep a plan for every length of piece that it has seen.
    options.enable_mem_pattern = False
    # A spinning worker takes a core from the lane that is writing the text.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return _session(bytes(graph), options)


class Voice:
    def __init__(self, model: Path, threads: int) -> None:
        self._config, self.language = _read_config(model)
        self._piper = PiperVoice(_open_session(model, threads), self._config)
        self.sample_rate = self._config.sample_rate

    def settings(self, choice: Choice, config: PiperOptions) -> SynthesisConfig:
        return SynthesisConfig(
            speaker_id=None if choice.speaker is None else self._speaker_id(choice.speaker),
            length_scale=self._config.length_scale / choice.speed,
            noise_scale=config.noise_scale,
            noise_w_scale=config.noise_w_scale,
        )

    def phonemize(self, text: str) -> list[str]:
        # eSpeak is one per process; `phonemize` selects its language and uses it under Piper's global lock.
        sentences = self._piper.phonemize(_DASH.sub(", ", text))
        # eSpeak sees a sentence's end in "J. Smith", but the piece is one utterance.
        return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]

    def say(self, run: list[str], settings: SynthesisConfig) -> Samples:
        """The run's sound, at full scale as Piper gives it."""
        audio = self._piper.phoneme_ids_to_audio(self._piper.phonemes_to_ids(run), settings)
        samples = np.asarray(audio, dtype=np.float32)
        return samples / np.float32(max(np.abs(samples).max(), 1e-8))

    def _speaker_id(self, speaker: str | int) -> int:
        names, count = self._config.speaker_id_map, self._config.num_speakers
        if isinstance(speaker, str) and speaker in names:
            return names[speaker]
        if isinstance(speaker, int) and 0 <= speaker < count:
            return speaker
        choices = "only speaker 0" if count == 1 else f"speakers 0 to {count - 1}"
        if names:
            more = ", ..." if len(names) > _SPEAKERS_LISTED else ""
            choices += f", named {', '.join(list(names)[:_SPEAKERS_LISTED])}{more}"
        raise ValueError(f"unknown speaker {reprlib.repr(speaker)}; this voice has {choices}")
