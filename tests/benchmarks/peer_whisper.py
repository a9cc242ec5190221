"""The peer for speech recognition: faster-whisper in int8, from the same checkpoint as ours."""

import os
import subprocess
import sys
from pathlib import Path

# onnxruntime, which faster-whisper can import, reports usage unless this is set first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CACHE = Path.home() / ".cache" / "msr-bench"


def convert(name="openai/whisper-tiny"):
    """The folder of the converted checkpoint. Another process makes it, to leave this one's memory alone."""
    folder = CACHE / f"ct2-{name.replace('/', '--')}"
    if not (folder / "tokenizer.json").exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--quantization", "int8"]
        files = ["--copy_files", "preprocessor_config.json", "tokenizer.json"]
        subprocess.run([*converter, "--model", name, "--output_dir", folder, "--force", *files], check=True)
    return folder


def load(name="openai/whisper-tiny", threads=2):
    """A loaded `faster_whisper.WhisperModel`."""
    from faster_whisper import WhisperModel

    return WhisperModel(str(convert(name)), device="cpu", compute_type="int8", cpu_threads=threads)


def transcribe(model, samples, language=None):
    """Greedy text for mono samples at 16 kHz. With no `language`, the peer encodes the first window twice."""
    segments, _ = model.transcribe(samples, language=language, beam_size=1, temperature=0.0)
    return "".join(segment.text for segment in segments).strip()
