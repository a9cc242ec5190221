import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import msr_framework as msr
from msr_framework import testing
from msr_kokoro import msr_runners
from msr_kokoro._model import Model

pytestmark = pytest.mark.slow

(RUNNER,) = msr_runners()


@pytest.fixture
def heard(monkeypatch):
    """Replaces the model with a sample for each phoneme, and lists what it was asked to say."""
    asked = []

    def say(self, phonemes, styles, speed):
        asked.append(("".join(phonemes), styles[0, 0, 0], speed))
        return np.ones(len(phonemes), np.float32)

    monkeypatch.setattr(Model, "__init__", lambda *_: None)
    monkeypatch.setattr(Model, "say", say)
    return asked


def load(folder, **config):
    settings = {"runner": "kokoro.voice", "artifact": folder, "config": config}
    return msr.Engine.load("speak", overrides={f"stages.tts.{key}": value for key, value in settings.items()})


def first_value(folder, voice):
    return np.fromfile(folder / f"voices/{voice}.bin", "<f4", 1)[0]


def test_it_sounds_as_the_model_does_when_it_is_run_directly(folder):
    with load(folder) as engine:
        audio = engine.generate(text="Hi, 2.", speech={"voice": "af_bella", "speed": 1.25}).audio
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    ids = [vocabulary[letter] for letter in "hˈI, tˈu."]
    styles = np.fromfile(folder / "voices/af_bella.bin", np.float32).reshape(-1, 1, 256)
    inputs = {"input_ids": [[0, *ids, 0]], "style": styles[len(ids)], "speed": np.float32([1.25])}
    (expected,) = onnxruntime.InferenceSession(folder / "onnx/model.onnx").run(None, inputs)
    assert audio.sample_rate == 24000 and np.abs(expected).max() > 0.05
    np.testing.assert_allclose(audio.samples.numpy(), expected[0], atol=1e-3)


def test_it_conforms(folder, heard):
    examples = [{"text": testing.Chunks("Hi.", "Go.")}, {"text": "No.", "speech": {"speed": 2}}]
    testing.check_conformance(RUNNER, examples, artifact=folder, rechunk=False)


def test_it_has_the_inputs_and_ports_of_piper_and_runs_in_one_process_with_it(folder, heard):
    (piper,) = pytest.importorskip("msr_piper").msr_runners()
    assert (RUNNER.inputs, RUNNER.ports) == (piper.inputs, piper.ports)
    with load(folder) as kokoro, msr.Engine.load("speak") as other:
        # Each has an eSpeak of its own, so Piper's choice of language leaves ours alone.
        for engine in (kokoro, other, kokoro):
            assert engine.generate(text="water", speech={"speaker": 0}).audio.duration
    assert heard[-2][0] == heard[-1][0] == "wˈɔTəɹ"


def test_there_is_one_chunk_for_each_piece_with_a_letter(folder, heard):
    pieces = testing.Chunks("One. ", "... ", "出口。", "🎉", "A cat sat. " * 60)
    chunks = testing.run(RUNNER, {"text": pieces}, artifact=folder).chunks["audio"]
    assert [bool(chunk.samples.any()) for chunk in chunks] == [True, False, True]


@pytest.mark.parametrize(
    ("speech", "voice", "phonemes"),
    [
        ({"instructions": "Calmly."}, "af_heart", "fˈIv dˈɑləɹz"),
        ({"voice": "bm_george"}, "bm_george", "fˈIv dˈɒləz"),
        ({"speaker": "af_bella"}, "af_bella", "fˈIv dˈɑləɹz"),
        ({"voice": "ef_dora"}, "ef_dora", "dˈolaɾ θˈinko"),
    ],
)
def test_a_request_gets_its_voice_in_that_voices_language(folder, heard, speech, voice, phonemes):
    with load(folder, speed=1.5) as engine:
        engine.generate(text="$5", speech=speech)
    assert heard[-1] == (phonemes, first_value(folder, voice), 1.5)


def test_the_config_adds_voices_and_names_the_default(folder, heard, tmp_path):
    shutil.copy(folder / "voices/af_bella.bin", tmp_path / "mine.bin")
    with load(folder, voices={"nova": str(tmp_path / "mine.bin")}, voice="nova", language="it") as engine:
        assert engine.stage("tts").voices == ("nova", "af_heart", "af_bella", "bm_george", "ef_dora")
        engine.generate(text="3")
        for key in ("voice", "speaker"):
            with pytest.raises(msr.Refused, match="'jf_alpha'; the voices are nova, af_heart"):
                engine.generate(text="3", speech={key: "jf_alpha"})
    assert heard[-1][:2] == ("trˈe", first_value(folder, "af_bella"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("af_heart.pt", b"PK" * 1000, "not a Kokoro voice"),
        ("empty.bin", b"", "not a Kokoro voice"),
        ("nan.bin", b"\xff" * (510 * 1024), "damaged"),
        ("zf_xiaoni.bin", bytes(510 * 1024), "Japanese or Chinese"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_voice_that_cannot_be_used_fails_the_load(folder, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(msr.LoadError, match=message):
        load(folder, voices={"mine": str(tmp_path / name)})


def test_an_artifact_without_a_model_or_without_voices_says_so(folder, tmp_path):
    with pytest.raises(msr.LoadError, match=r"a folder with onnx/model\.onnx"):
        load(tmp_path)
    (tmp_path / "onnx").symlink_to(folder / "onnx")
    with pytest.raises(msr.LoadError, match=r"no voice in .*config\.voices"):
        load(tmp_path)


def test_telemetry_is_off_before_onnxruntime_is_imported():
    # The import is blocked, so the real library never starts with its telemetry on.
    code = """
import os, sys
sys.modules["onnxruntime"] = None
import msr_kokoro
assert not {"torch", "numpy"} & set(sys.modules)
try:
    msr_kokoro.msr_runners()[0].build(None)
except ImportError:
    print(os.environ["ORT_DISABLE_TELEMETRY"])
"""
    unset = os.environ.copy()
    del unset["ORT_DISABLE_TELEMETRY"]
    assert subprocess.check_output([sys.executable, "-c", code], env=unset, text=True) == "1\n"
