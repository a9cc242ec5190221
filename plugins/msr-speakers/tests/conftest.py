"""A toy embedder, and talks that it can follow. tests/large has the real one.

Everyone says the same recorded words, without their high frequencies. A voice is a high tone that beats over
them, and the embedder tells in which bands something beats.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

import msr_framework as msr

RATE = 16000
TOY = """
<ir_version: 8, opset_import: ["": 13]>
toy (float[N, T, 80] x) => (float[N, 20] vector)
<int64[1] first = {60}, int64[1] last = {80}, int64[1] axis = {2}> {
    high = Slice(x, first, last, axis)
    squares = Mul(high, high)
    spread = ReduceMean<axes = [1], keepdims = 0>(squares)
    vector = Mul(spread, spread)
}
"""


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    onnx.save(onnx.parser.parse_model(TOY), file := tmp_path_factory.mktemp("embedder") / "toy.onnx")
    return str(file)


@pytest.fixture(scope="session")
def talk():
    """From a digit for each turn's voice, to sound and one segment. Each turn has four words."""
    speech = (
        msr.Audio.load(Path(__file__).parents[3] / "docs/examples/question.ogg").mono(RATE).samples.numpy()
    )
    loud = np.flatnonzero(abs(speech) > 0.05)
    speech = np.resize(speech[loud[0] : loud[-1]], 3 * RATE)
    speech = np.fft.irfft(np.fft.rfft(speech) * (np.fft.rfftfreq(len(speech), 1 / RATE) < 3400))
    time = np.arange(len(speech)) / RATE

    def talk(voices):
        parts, words = [], []
        for at, voice in enumerate(map(int, voices)):
            tone = np.sin(2 * np.pi * (4500 + 900 * voice) * time) * np.sin(8 * np.pi * time).clip(0) ** 2
            parts += [speech + 0.01 * tone, np.zeros(RATE)]
            for index, word in enumerate(["This", "is", "voice", f"{voice}."]):
                words.append(
                    {"word": word, "start": 4 * at + 0.75 * index, "end": 4 * at + 0.75 * (index + 1)}
                )
        samples = np.concatenate(parts)
        samples += 1e-4 * np.random.default_rng(0).standard_normal(len(samples))
        text = " ".join(word["word"] for word in words)
        segment = {"start": 0, "end": words[-1]["end"], "text": text, "words": words}
        return {"audio": msr.Audio(samples.astype(np.float32), RATE), "segments": [segment]}

    return talk
