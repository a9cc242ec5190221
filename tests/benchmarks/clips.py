"""Spoken clips made from text with Piper: mono float32 at 16 kHz, the same on every run, kept on disk."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download

# onnxruntime, which Piper imports, reports usage unless this is set first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

RATE = 16000
CACHE = Path.home() / ".cache" / "msr-bench"
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "john": "en/en_US/john/medium/en_US-john-medium",
    "cori": "en/en_GB/cori/high/en_GB-cori-high",
}
QUESTION = "Can you tell me why the sky is blue on a clear day?"

# No numbers or abbreviations: their spelling would count as errors.
SENTENCES = [
    "What is the capital of France?",
    "Turn off the kitchen lights.",
    "Yes, please.",
    "How long should I boil an egg if I want the yolk to stay soft?",
    "The ferry left the island before dawn, carrying sheep, timber and a very tired doctor.",
    "Remind me to call my sister when I get home.",
    "Nobody expected the old bridge to survive the winter floods, yet it still stands.",
    "Stop the music.",
    "Could you explain the difference between a virus and a bacterium?",
    "She folded the letter, put it under the candlestick, and walked out into the rain.",
    "Is it going to snow this weekend?",
    "The committee rejected the proposal because its budget ignored the cost of maintenance.",
    "Thank you, that was very helpful.",
    "Bees find their way home by remembering the angle of the sun.",
    "I would like a window seat on the earliest train to Manchester.",
    "After the engine cooled, the mechanic found a crack along the bottom of the radiator, "
    "and told us that the repair would take most of the afternoon.",
    "Who wrote the novel about the white whale?",
    "Add flour, butter and lemons to my shopping list.",
    "Glaciers carve deep valleys as they creep slowly toward the sea.",
    "Wait, go back.",
    "My password stopped working after the latest update, and now the screen stays blank.",
    "The orchestra tuned their instruments while the audience searched for their seats.",
    "Where can I buy fresh bread near the station?",
    "A good teacher knows when to answer a question and when to ask another.",
    "Tell me a story about a dragon who is afraid of heights.",
    "Although the harvest was poor, the village shared what it had, and by spring "
    "every family had enough seed to plant the fields again.",
    "Why do cats purr?",
    "Please speak a little more slowly.",
    "The museum keeps its most fragile maps in a dark room beneath the library.",
    "Heavy traffic is expected on the northern road throughout the evening.",
    "Translate this sentence into Spanish for me.",
    "He measured the shelf carefully, but still managed to cut it too short.",
    "Good morning.",
    "Astronomers believe that the distant planet may have oceans hidden under its frozen crust.",
    "Which vegetables grow well in a shady garden?",
    "The jury listened in silence as the witness described the night of the storm.",
]


@functools.cache
def _voice(name):
    from piper import PiperVoice

    model, config = (
        hf_hub_download("rhasspy/piper-voices", VOICES[name] + e) for e in (".onnx", ".onnx.json")
    )
    return PiperVoice.load(model, config)


def _synthesise(text, voice):
    from piper import SynthesisConfig

    chunks = list(_voice(voice).synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)))
    return _resampled(np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate)


def _resampled(samples, rate):
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("flt", "mono", RATE)
    return 0.7 * np.concatenate(
        [f.to_ndarray()[0] for f in resampler.resample(frame) + resampler.resample(None)]
    )


def speak(text, voice="ljspeech"):
    """The samples of `text` in one of `VOICES`."""
    path = CACHE / "clips" / f"{voice}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, _synthesise(text, voice))
    return np.load(path)


def with_noise(samples, snr_db, seed=0):
    """`samples` over a hiss that is `snr_db` weaker."""
    noise = np.random.default_rng(seed).standard_normal(len(samples), dtype=np.float32)
    return samples + noise * samples.std() * 10 ** (-snr_db / 20)


def short_clips():
    """(text, samples) for every sentence: a third each clean, noisy and very noisy."""
    clips = []
    for index, text in enumerate(SENTENCES):
        samples, snr_db = speak(text, list(VOICES)[index // 3 % 3]), (None, 15, 5)[index % 3]
        clips.append((text, samples if snr_db is None else with_noise(samples, snr_db, index)))
    return clips


def music(seconds, seed=0):
    """A tune over chords. The seed also sets the tempo, the timbre and how fast a note fades."""
    rng = np.random.default_rng(seed)
    beat, fading, brightness = rng.uniform(0.2, 0.6), rng.uniform(0.5, 8), rng.uniform(0.7, 2)
    time, bars = np.arange(int(beat * RATE)) / RATE, []
    for _ in range(int(seconds / beat) + 1):
        root = 110 * 2 ** (rng.choice([0, 3, 5, 7, 10]) / 12)
        notes = root * 2 ** (np.array([0, 7, 12, 12 + rng.choice([0, 3, 5, 7, 10, 12])]) / 12)
        tones = sum(
            np.sin(2 * np.pi * note * n * time) / n**brightness for note in notes for n in range(1, 7)
        )
        drum = rng.standard_normal(len(time)) * np.exp(-40 * time)
        bars.append((tones + drum) * np.exp(-fading * time) * np.minimum(1, 100 * time))
    return (0.06 * np.concatenate(bars)[: int(seconds * RATE)]).astype(np.float32)


# Piper's English voices cannot pass for another language, but the eSpeak NG inside it can speak by itself.
_ESPEAK = """
import ctypes, sys
from piper import espeakbridge, phonemize_espeak
espeak = ctypes.CDLL(espeakbridge.__file__)
@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
def write(samples, count, events):
    sys.stdout.buffer.write(ctypes.string_at(samples, 2 * count) if samples else b"")
    return 0
assert espeak.espeak_Initialize(2, 0, bytes(phonemize_espeak.ESPEAK_DATA_DIR), 0) == 22050
espeak.espeak_SetSynthCallback(write)
assert espeak.espeak_SetVoiceByName(sys.argv[1].encode()) == 0
espeak.espeak_SetParameter(1, 150, 0)
text = sys.stdin.buffer.read()
espeak.espeak_Synth(text, ctypes.c_size_t(len(text) + 1), 0, 1, 0, 1, None, None)
"""


@functools.cache
def speak_foreign(text, language):
    """In a robot's voice. It has a process of its own, since eSpeak's settings are global."""
    command = [sys.executable, "-c", _ESPEAK, language]
    pcm = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout
    return _resampled(np.frombuffer(pcm, np.int16).astype(np.float32) / 32768, 22050)
