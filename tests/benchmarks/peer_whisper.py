"""The peers for speech recognition, on the same checkpoint: faster-whisper int8, and transformers."""

import bisect
import difflib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

# onnxruntime, which faster-whisper can import, reports usage unless this is set first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

RATE = 16000
GREEDY = {"beam_size": 1, "temperature": 0.0, "without_timestamps": True}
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
    # Past one window it finds its way by timestamps, and loses words without them.
    settings = GREEDY | {"without_timestamps": len(samples) <= 30 * RATE}
    segments, _ = model.transcribe(samples, language=language, **settings)
    return "".join(segment.text for segment in segments).strip()


def transcribe_batched(model, recordings, language):
    """Several recordings share its batches as clips of one. A long one is cut by its own speech detector."""
    from faster_whisper import BatchedInferencePipeline

    edges = np.cumsum([0, *map(len, recordings)]) / RATE
    spans = [{"start": start, "end": end} for start, end in itertools.pairwise(edges)]
    short = max(map(len, recordings)) <= 30 * RATE
    segments, _ = BatchedInferencePipeline(model).transcribe(
        np.concatenate(recordings), language, batch_size=8, clip_timestamps=spans if short else None, **GREEDY
    )
    texts = [""] * len(recordings)
    for segment in segments:
        texts[bisect.bisect(edges, segment.start + 0.05) - 1] += segment.text
    return texts


def load_reference(name):
    """transformers' own pipeline, in fp32."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.pipeline("automatic-speech-recognition", name, dtype=torch.float32, device="cpu")


def reference_words(pipeline, samples, language):
    """Greedy, and in the shape of our `words`."""
    result = pipeline(
        samples, return_timestamps="word", generate_kwargs={"language": language, "num_beams": 1}
    )
    return [
        {"word": one["text"], "start": one["timestamp"][0], "end": one["timestamp"][1]}
        for one in result["chunks"]
    ]


def words(text):
    return re.findall(r"[\w']+", text.lower().replace("’", "'"))


def time_gaps(ours, theirs):
    """For each word that both wrote, how far apart its starts are and its ends, in seconds."""
    spelled = [[" ".join(words(word["word"])) for word in side] for side in (ours, theirs)]
    blocks = difflib.SequenceMatcher(None, *spelled, autojunk=False).get_matching_blocks()
    pairs = [(ours[a + i], theirs[b + i]) for a, b, size in blocks for i in range(size)]
    return [round(abs(one[edge] - other[edge]), 3) for one, other in pairs for edge in ("start", "end")]
