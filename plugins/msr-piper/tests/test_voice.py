import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper
from piper import PiperVoice, SynthesisConfig

import msr_framework as msr
from msr_framework import testing
from msr_piper import msr_runners
from msr_piper._voice import Voice

pytestmark = pytest.mark.slow

(RUNNER,) = msr_runners()
STEADY = {"noise_scale": 0.0, "noise_w_scale": 0.0}


@pytest.fixture(scope="module")
def harness(voice_file):
    with testing.Harness(RUNNER, config=STEADY, artifact=voice_file.parent, max_batch=4) as harness:
        yield harness


@pytest.fixture
def heard(monkeypatch):
    """Replaces synthesis with a second of sound for each phoneme, and lists the runs in the order said."""
    runs = []

    def say(self, run, settings):
        runs.append("".join(run).strip())
        return np.ones(len(run) * self.sample_rate, np.float32)

    monkeypatch.setattr(Voice, "say", say)
    return runs


def speak(harness, *pieces, **speech):
    chunks = harness.run({"text": testing.Chunks(*pieces), "speech": speech}).chunks["audio"]
    return [chunk.samples.numpy() for chunk in chunks]


def write_voice(folder, voice_file, model=None, **settings):
    file = folder / "voice.onnx"
    if model is None:
        file.symlink_to(voice_file)
    else:
        onnx.save(model, file)
    settings = json.loads(voice_file.with_suffix(".onnx.json").read_bytes()) | settings
    (folder / "voice.onnx.json").write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")
    return file


def test_each_piece_sounds_as_piper_says_it(harness, voice_file):
    reference = PiperVoice.load(voice_file)
    pieces = ["Hello there, ", "how are you?"]
    for piece, samples in zip(pieces, speak(harness, *pieces, speed=1.25), strict=True):
        (expected,) = reference.synthesize(piece, SynthesisConfig(length_scale=0.8, **STEADY))
        np.testing.assert_allclose(samples, expected.audio_float_array, atol=1e-3)


def test_it_conforms(voice_file):
    # Chunks are this stage's units: cut elsewhere, they are other utterances.
    examples = [{"text": testing.Chunks("Hi.", "Go.")}, {"text": "No.", "speech": {"speed": 2}}]
    testing.check_conformance(RUNNER, examples, config=STEADY, artifact=voice_file, rechunk=False)


@pytest.mark.parametrize("pieces", [(), ("",), (" \n", "...", "?!")])
def test_nothing_to_say_ends_with_no_audio(harness, pieces):
    assert speak(harness, *pieces) == []


def test_a_long_piece_is_said_in_parts_and_gives_one_chunk(harness, heard):
    (samples,) = speak(harness, "A cat sat. " * 40)
    assert len(heard) > 1
    assert np.count_nonzero(samples) == 22050 * sum(map(len, heard))


@pytest.mark.parametrize("text", ["we... or she… but", "we—or she - but"])
def test_an_ellipsis_or_a_dash_is_said_as_a_comma(harness, heard, text):
    speak(harness, "we, or she, but", text)
    assert heard[0] == " ".join(heard[1:])


def test_a_piece_over_the_limit_is_refused(harness):
    with pytest.raises(msr.Refused, match="over the limit of 10,000"):
        harness.run({"text": "a " * 5001})


@pytest.mark.parametrize(
    ("margin", "order"),
    [(-60, ["mˈiː.", "juː.", "kˈat."]), (60, ["kˈat.", "mˈiː.", "juː."])],
    ids=["time to spare", "a gap threatens"],
)
def test_a_request_without_audio_goes_first_unless_another_would_run_dry(heard, monkeypatch, margin, order):
    # A margin this far out settles the choice, however fast the machine is.
    monkeypatch.setattr("msr_text.voice._stage._MARGIN_SECONDS", margin)
    with msr.MultiStageRuntime.load("speak") as runtime:
        for text in ("Unbelievably. Cat. ", "Me. You. "):
            runtime.submit({"request:text": text}, msr.Sinks(audio=msr.AudioStreamChannel()))
        runtime.run()
    assert heard[-3:] == order


@pytest.mark.parametrize(
    ("speech", "message"),
    [
        ({"pitch": 1}, "unknown speech option 'pitch'; the options are voice, speaker, speed"),
        ({"noise_scale": 1}, "unknown speech option"),
        *(({"speed": speed}, "from 0.25 to 4") for speed in (0, 5, "fast", True, float("nan"))),
        ({"speaker": "bob"}, "unknown speaker 'bob'; this voice has only speaker 0"),
        ({"speaker": 1}, "unknown speaker 1"),
        ({"speaker": [0]}, "a name or a number"),
    ],
)
def test_bad_options_are_refused(harness, speech, message):
    with pytest.raises(msr.Refused, match=message):
        harness.run({"text": "Hi.", "speech": speech})


def test_a_speaker_is_chosen_by_name_or_number(voice_file, tmp_path):
    model = onnx.load(voice_file)
    graph, output = model.graph, model.graph.output[0].name
    # This export happens to call one of its constants "sid".
    next(tensor for tensor in graph.initializer if tensor.name == "sid").name = "constant"
    for node in graph.node:
        node.input[:] = ["constant" if name == "sid" else name for name in node.input]
    # The speaker's number becomes an offset that can be read off the audio.
    graph.input.append(helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, [1]))
    graph.node.append(helper.make_node("Cast", ["sid"], ["offset"], to=onnx.TensorProto.FLOAT))
    graph.node.append(helper.make_node("Add", [output, "offset"], ["shifted"]))
    graph.output[0].name = "shifted"
    file = write_voice(tmp_path, voice_file, model, num_speakers=2, speaker_id_map={"ann": 0, "bob": 1})
    with testing.Harness(RUNNER, config={**STEADY, "speaker": "bob"}, artifact=file) as harness:
        shifted = [speak(harness, "Hi.", speaker=who)[0].mean() > 0.3 for who in (None, "ann", "bob", 0, 1)]
        assert shifted == [True, False, True, False, True]
        with pytest.raises(msr.Refused, match="speakers 0 to 1, named ann, bob"):
            speak(harness, "Hi.", speaker="eve")


def test_voices_of_two_languages_on_two_threads_keep_their_own(voice_file, tmp_path):
    voices = [Voice(voice_file, 1), Voice(write_voice(tmp_path, voice_file, espeak={"voice": "de"}), 1)]
    alone = [voice.phonemize("1 2 3") for voice in voices]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda voice: voice.phonemize("1 2 3"), voices * 50))
    assert alone[0] != alone[1]
    assert together == alone * 50


def test_a_folder_without_exactly_one_voice_is_named(tmp_path):
    with pytest.raises(msr.LoadError, match="found none"):
        testing.run(RUNNER, {"text": "Hi."}, artifact=tmp_path)
    for name in ("a.onnx", "b.onnx"):
        (tmp_path / name).touch()
    with pytest.raises(msr.LoadError, match=r"found a\.onnx, b\.onnx"):
        testing.run(RUNNER, {"text": "Hi."}, artifact=tmp_path)
    with pytest.raises(msr.LoadError, match=r"settings from .*a\.onnx\.json"):
        testing.run(RUNNER, {"text": "Hi."}, artifact=tmp_path / "a.onnx")


def test_an_unsupported_phoneme_type_is_refused_by_name(voice_file, tmp_path):
    with pytest.raises(msr.LoadError, match="phoneme type 'pinyin'"):
        testing.run(
            RUNNER, {"text": "Hi."}, artifact=write_voice(tmp_path, voice_file, phoneme_type="pinyin")
        )


def test_telemetry_is_off_before_onnxruntime_is_imported():
    # The import is blocked, so the real library never starts with its telemetry on.
    code = """
import os, sys
sys.modules["onnxruntime"] = None
import msr_piper
assert "torch" not in sys.modules
try:
    msr_piper.msr_runners()[0].build(None)
except ImportError:
    print(os.environ["ORT_DISABLE_TELEMETRY"])
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"


def test_speak_gives_one_chunk_for_each_piece_of_the_splitter():
    text = "# Hi\n\n- **One** 😀\n- ...\n- [[2]]\n\n---\n好。ʻ"
    with msr.Engine.load("speak", overrides={"terminals.pieces": "sentences:text"}) as engine:
        pieces, audio = msr.StreamChannel(), msr.AudioStreamChannel()
        assert engine.submit({"request:text": text}, msr.Sinks(pieces=pieces, audio=audio)).result().ok
    said = [chunk.text for chunk in audio]
    assert said == list(pieces) and len(said) == 5


def test_a_voice_on_the_hub_may_be_named_by_its_file(tmp_path):
    voice = "hf:rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    line = [
        "run",
        "speak",
        "--text",
        "Hello.",
        "--out-audio",
        "out.wav",
        f"--set=stages.tts.artifact={voice}",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "msr_framework", *line],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "empty")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and msr.Audio.load(tmp_path / "out.wav").duration > 0.2, done.stderr
    files = sorted(path.name for path in tmp_path.glob("empty/*/snapshots/**/*") if path.is_file())
    assert files == ["en_US-ljspeech-medium.onnx", "en_US-ljspeech-medium.onnx.json"]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("It costs -$18.40.", "It costs minus eighteen dollars and forty cents."),
        ("Well done 🎉 Edward III", "Well done, Edward the third"),
        (
            "It is 180°C on 03/09/2031.",
            "It is one hundred eighty degrees Celsius on March ninth, twenty thirty one.",
        ),
    ],
)
def test_text_is_said_in_its_spoken_form(harness, heard, written, said):
    speak(harness, written, said)
    assert heard[0] == heard[1]


@pytest.fixture(scope="module")
def two_voices(voice_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("german")
    write_voice(folder, voice_file, espeak={"voice": "de"}, audio={"sample_rate": 16000})
    config = {"voices": {"german": str(folder), "lj": str(voice_file)}, "voice": "german"}
    with msr.Engine.load(
        "speak", overrides={"stages.tts.artifact": voice_file, "stages.tts.config": config}
    ) as engine:
        yield engine


def test_each_request_has_its_own_voice_with_its_rate_and_language(two_voices, heard):
    assert two_voices.stage("tts").voices == ("german", "lj")
    asked = [{"instructions": "Calmly."}, {"voice": "lj"}]
    rates = [two_voices.generate(text="5", speech=speech).audio.sample_rate for speech in asked]
    assert (rates, heard) == ([16000, 22050], ["fˈʏnf", "fˈaɪv"])


@pytest.mark.parametrize("voice", ["bob", 0, ["lj"]])
def test_an_unknown_voice_is_refused_with_the_choices(two_voices, voice):
    with pytest.raises(msr.Refused, match="the voices are german, lj"):
        two_voices.generate(text="Hi.", speech={"voice": voice})


@pytest.mark.parametrize("config", [{"voice": "bob"}, {"speaker": "bob"}])
def test_a_default_that_the_stage_lacks_fails_the_load(voice_file, config):
    with pytest.raises(msr.LoadError, match=r"'bob'.*voices are en_US-ljspeech-medium"):
        testing.run(RUNNER, {"text": "Hi."}, artifact=voice_file, config=config)
