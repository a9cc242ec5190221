import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import msr_framework as msr
from msr_vad import Detector, find_speech

QUESTION = Path(__file__).parents[3] / "docs/examples/question.ogg"


@pytest.fixture(scope="module")
def speech():
    samples = msr.Audio.load(QUESTION).mono(16000).samples.numpy()
    loud = np.flatnonzero(np.abs(samples) > 0.03 * np.abs(samples).max())
    return samples[loud[0] : loud[-1]]


def joined(*parts):
    """Each part is samples at 16 kHz, or seconds of silence."""
    parts = [np.zeros(round(p * 16000), np.float32) if np.isscalar(p) else p for p in parts]
    return msr.Audio(np.concatenate(parts), 16000)


def read(detector, pieces):
    return np.concatenate([*map(detector.push, pieces), detector.flush()])


def test_it_equals_sileros_own_model_for_single_frames(speech):
    audio = joined(17, speech, 1)
    found = Detector().push(audio)
    import onnxruntime  # After the detector, which turns its telemetry off.

    file = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    model, state = onnxruntime.InferenceSession(str(file)), np.zeros((2, 1, 128), np.float32)
    samples, expected = np.pad(audio.samples.numpy(), (64, 0)), []
    for first in range(0, len(samples) - 575, 512):
        frame = samples[None, first : first + 576]
        probability, state = model.run(None, {"input": frame, "state": state, "sr": np.array(16000)})
        expected.append(probability.item())
    assert found == pytest.approx(expected, abs=1e-3) and max(expected) > 0.9


@pytest.mark.parametrize("rate", [16000, 44100])
def test_the_size_of_the_pieces_makes_no_difference(speech, rate):
    audio, detector = joined(0.3, speech, 0.3).mono(rate), Detector()
    cuts = np.cumsum(np.random.default_rng(0).integers(0, 900, 400))
    pieces = [msr.Audio(piece, rate) for piece in np.split(audio.samples.numpy(), cuts)]
    whole = read(detector, [audio])
    assert len(whole) == np.ceil(audio.duration / 0.032)
    assert read(detector, pieces) == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize(("rate", "channels"), [(16000, [1]), (48000, [1, 1]), (8000, [0.1])])
def test_it_finds_each_stretch_of_speech(speech, rate, channels):
    mono, length = joined(29, speech, 2, speech, 1).mono(rate).samples.numpy(), len(speech) / 16000
    found = find_speech(msr.Audio(np.outer(channels, mono), rate), margin_seconds=0)
    assert np.ravel(found) == pytest.approx(np.cumsum([29, length, 2, length]), abs=0.25)


def test_short_pauses_and_margins_join_stretches_within_the_recording(speech):
    audio = joined(speech, 1, speech)
    assert len(find_speech(audio)) == 2 and find_speech(audio, shortest_seconds=3) == []
    assert (
        find_speech(audio, silence_seconds=1.5)
        == find_speech(audio, margin_seconds=0.7)
        == [(0, audio.duration)]
    )


def test_silence_hiss_and_hum_hold_no_speech():
    hum = sum(np.sin(np.arange(80000) * 2 * np.pi * 50 * n / 16000) / n for n in range(1, 9))
    hiss = np.random.default_rng(0).standard_normal(80000)
    assert find_speech(joined(1, hiss / 10, hum / 5)) == find_speech(joined(0)) == []


def test_bad_input_is_refused_and_leaves_the_detector_as_it_was(speech):
    detector = Detector()
    with pytest.raises(ValueError, match="NaN"):
        detector.push(joined(np.full(600, np.nan)))
    assert np.array_equal(detector.push(joined(speech)), Detector().push(joined(speech)))
    with pytest.raises(TypeError, match="Audio"):
        find_speech(speech)
    with pytest.raises(ValueError, match="threshold"):
        find_speech(joined(speech), threshold=50)


def test_it_leaves_sileros_package_unimported_and_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    program = (
        "import os, sys, msr_vad; print('onnxruntime' in sys.modules); msr_vad.Detector();"
        "print('silero_vad' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "False", "1"], done.stderr
