"""Kokoro beside kokoro-js, its makers' library for these weights; and what Whisper hears of both voices.

This needs Node.js and npm. The published voices come with kokoro-js.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import msr_framework as msr
from msr_kokoro._phonemes import Phonemizer

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
REFERENCE = """
import { readFileSync, writeFileSync } from "fs";
import { env } from "@huggingface/transformers";
import { KokoroTTS } from "kokoro-js";

env.allowRemoteModels = false;
const tts = await KokoroTTS.from_pretrained(process.argv[1], { dtype: "fp32", device: "cpu" });
for (const { phonemes, voice, speed, file } of JSON.parse(readFileSync(0))) {
  const { audio } = await tts.generate_from_ids(tts.tokenizer(phonemes).input_ids, { voice, speed });
  writeFileSync(file, Buffer.from(audio.buffer));
}
"""
#: What is written, and a pattern for what Whisper writes down, in lower case and without punctuation.
SENTENCES = {
    "It fell to –5 overnight.": "(minus |negative |-)(5|five) overnight",
    "The ticket costs $18.40.": r"\$1840|18 dollars and 40 cents",
    "The bridge cost €2.5 million.": "25 million euros|€25 million",
    "Your train leaves at 10:05.": "at 10[ -]?05",
    "The lease ends on 2031-03-09.": "march 9(th)? 2031",
    "The castle was built for Edward III.": "edward (iii|the (third|3rd))",
    "The limit here is 80 km/h.": "80 (kilomet(er|re)s|km) per hour",
    "Add 3/4 cup of milk.": "(3|three)[ -]quarters of a cup",
    "Let it rest for 10-15 minutes.": "10( to |-)15 minutes",
    "Well done 🎉 you passed 😊": "^well done you pas(sed|t)$",
    r"So the share is \(\frac{2}{5}\).": "(2|two) over (5|five)",
    "The form is at https://www.example.com/forms?id=7 today.": "at example(com| dot com) slash forms today",
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run([*install, "--no-update-notifier", "kokoro-js@1.2.1"], check=True)
    return folder


@pytest.fixture(scope="module")
def weights():
    return Path(snapshot_download(KOKORO, allow_patterns=["*.json", "onnx/model.onnx"]))


@pytest.fixture(scope="module")
def kokoro(node):
    files = node / "node_modules/kokoro-js/voices"
    voices = {name: str(files / f"{name}.bin") for name in ("af_heart", "bm_george", "ef_dora")}
    stage = {"runner": "kokoro.voice", "artifact": f"hf:{KOKORO}", "config.voices": voices}
    with msr.Engine.load("speak", overrides={f"stages.tts.{key}": v for key, v in stage.items()}) as engine:
        yield engine


@pytest.fixture(scope="module")
def piper():
    steady = {"noise_scale": 0.0, "noise_w_scale": 0.0}
    with msr.Engine.load("speak", overrides={"stages.tts.config": steady}) as engine:
        yield engine


@pytest.fixture(scope="module")
def whisper():
    with msr.Engine.load("transcribe", overrides={"stages.asr.artifact": "hf:openai/whisper-base"}) as engine:
        yield engine


def spectrum(samples):
    frames = np.lib.stride_tricks.sliding_window_view(samples, 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def test_the_same_phonemes_sound_as_in_the_makers_library(node, weights, kokoro, tmp_path):
    cases = [
        ("The library closes early on Friday.", "af_heart", "en-us", 1),
        ("Will you bring the books back?", "bm_george", "en-gb", 1.25),
        ("La biblioteca cierra temprano.", "ef_dora", "es", 1),
    ]
    asked = [
        {
            "phonemes": Phonemizer(language)(text),
            "voice": voice,
            "speed": speed,
            "file": str(tmp_path / voice),
        }
        for text, voice, language, speed in cases
    ]
    subprocess.run(
        ["node", "--input-type=module", "--eval", REFERENCE, weights],
        input=json.dumps(asked).encode(),
        cwd=node,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        check=True,
    )
    for text, voice, _, speed in cases:
        ours = kokoro.generate(text=text, speech={"voice": voice, "speed": speed}).audio.samples.numpy()
        theirs = np.fromfile(tmp_path / voice, np.float32)
        assert len(ours) == len(theirs)
        # The two have other releases of ONNX Runtime, and the voice's phase adds up their rounding.
        error = np.linalg.norm(spectrum(ours) - spectrum(theirs)) / np.linalg.norm(spectrum(theirs))
        print(f"{voice}: correlation {np.corrcoef(ours, theirs)[0, 1]:.5f}, spectra differ by {error:.2%}")
        assert error < 0.05


@pytest.mark.parametrize("voice", ["piper", "kokoro"])
def test_whisper_hears_the_spoken_forms(request, whisper, voice):
    missed = []
    for text, pattern in SENTENCES.items():
        audio = request.getfixturevalue(voice).generate(text=text).audio
        heard = whisper.generate(audio=audio, language="en", outputs=["transcript"]).transcript
        print(f"{voice}: {text} -> {heard}")
        if not re.search(pattern, re.sub("[.,:!?]", "", heard.lower()).strip()):
            missed.append(heard)
    assert len(missed) <= 1, missed
