"""`msr` in a shell: `--version`, `-`, JSON values, `--play` and the warning of a missing device."""

import importlib.metadata
import io
import json
import shlex
import subprocess
import sys
import threading
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from toys import eventually

import msr_framework as msr

MSR = f"{shlex.quote(sys.executable)} -m msr_framework"
STEPS = """
import json
from typing import Annotated, Any
import msr_framework as msr

@msr.stage
def show(
    messages: msr.Messages | None = None,
    image: Annotated[Any, msr.Kind("image")] = None,
    prompt: str | None = None,
) -> str:
    return json.dumps(list(image.shape) if image is not None else messages or prompt)
"""
SHOW = """
schema_version = 1
terminals.text = "show:text"
lanes.main.device = "cpu"
[stages.show]
runner = "shown.py:show"
inputs = { messages = "request:messages", image = "request:image", prompt = "request:prompt" }
"""


@pytest.fixture
def piped(command, monkeypatch):
    Path("shown.py").write_text(STEPS)
    Path("show.toml").write_text(SHOW)

    def piped(line, data=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return command(line)

    return piped


def test_version_is_the_installed_one(command):
    assert command("--version") == (0, f"msr {importlib.metadata.version('msr-framework')}\n", "")


@pytest.mark.slow
def test_one_run_pipes_wav_into_the_next_and_its_text_goes_to_stderr(command):
    first, second = f"{MSR} run toy --prompt - --out-audio -", f"{MSR} run toy --prompt got --audio -"
    line = f"echo a b c | {first} | tee copy.wav | {second}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "got 0.3s \n") and "a b c " in done.stderr
    with wave.open("copy.wav") as sound:
        assert (sound.getnframes(), sound.getframerate()) == (2400, 8000)


@pytest.mark.parametrize("data", ["é\nb".encode(), "é\r\nb\r\n".encode("utf-8-sig"), "é\nb\n\n".encode()])
def test_piped_text_is_the_same_however_it_was_saved(piped, data):
    assert json.loads(piped("run show.toml --prompt -", data)[1]) == "é\nb"


def test_an_image_and_requests_can_be_piped(piped):
    Image.new("RGB", (3, 2)).save(picture := io.BytesIO(), "png")
    assert piped("run show.toml --image -", picture.getvalue())[1] == "[2, 3, 3]\n"
    Path("p.png").write_bytes(picture.getvalue())
    out = piped("run show.toml --requests - --out-dir out --json", b'{"image": "p.png"}\n')[1]
    assert json.loads(out)["outputs"] == {"text": "[2, 3, 3]"}


def test_input_takes_json_and_still_takes_toml(piped):
    messages = [{"role": "user", "content": "a = 😀", "name": None}]
    typed = json.dumps(messages)
    assert json.loads(piped(f"run show.toml --input messages={shlex.quote(typed)}")[1]) == messages
    assert json.loads(piped("run show.toml --input messages=-", typed.encode("utf-8-sig"))[1]) == messages
    assert json.loads(piped("""run show.toml --input 'messages=[{role = "user"}]'""")[1]) == [
        {"role": "user"}
    ]
    assert json.loads(piped("""run show.toml --input 'prompt={"a": 1}'""")[1]) == '{"a": 1}'
    assert (
        piped("""run toy --prompt a --input 'options={"times": 2}' --input options.gap=[x]""")[1]
        == "a[x]a[x]\n"
    )


@pytest.mark.parametrize(
    ("line", "data", "message"),
    [
        ("toy --prompt - --audio -", b"a", "read only once"),
        ("toy --prompt a --audio -", b"", "standard input is empty"),
        ("toy --prompt a --audio -", b"not a sound", "cannot read the audio data"),
        ("toy --prompt -", "é".encode("utf-16"), "not UTF-8"),
        ("toy --prompt -", "a".encode("utf-16-le"), "not UTF-8"),
        pytest.param("toy --prompt -", b"a" * (17 << 20), "limit of 16 MiB", id="long"),
        ("toy --prompt a --out-audio - --json", b"", "cannot share standard output"),
        ("toy --prompt a --out-audio - --out-video -", b"", "cannot share standard output"),
        ("toy --prompt two words", b"", "unexpected argument 'words'"),
        ("toy --prompt a --speaker 1", b"", "goes with --play"),
        ("show.toml --prompt a --play", b"", "gives no audio"),
        ("show.toml --input messages=-", b'[\n{"role": }]', "not valid JSON at line 2, column 10"),
        pytest.param("show.toml --input messages=-", b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_with_a_pipe_gets_a_message_before_anything_loads(piped, line, data, message):
    status, out, err = piped(f"run {line}", data)
    assert (status, out) == (2, "") and message in err and "loaded" not in err


def test_sound_is_not_written_to_a_terminal(command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, _, err = command("run toy --prompt a --out-audio -")
    assert status == 2 and "pipe or a file" in err


@pytest.mark.slow
def test_check_warns_of_a_device_that_is_missing_and_still_succeeds(command):
    status, out, err = command("check toy --set lanes.play.device=cuda:63")
    assert status == 0 and ": ok" in out
    assert "warning: lane 'play' asks for device 'cuda:63'" in err and "lanes.play.device=cpu" in err
    assert command("check toy")[2] == ""


class Speakers:
    """Stands for the module sounddevice, and keeps what it is given to play."""

    PortAudioError = OSError

    def __init__(self):
        self.devices = [{"name": "Desk", "max_output_channels": 2, "default_samplerate": 16000.0}]
        self.heard, self.closed = [], threading.Event()

    def query_devices(self, device=None, kind=None):
        if kind and not (self.devices and device in (None, "Desk")):
            raise ValueError("no such device")
        return self.devices[0] if kind else self.devices

    def OutputStream(self, *, samplerate, blocksize, callback, **_):
        def run():
            while not self.closed.wait(0.002):
                callback(block := np.ones((blocksize, 1), np.float32), blocksize)
                self.heard.extend(block[abs(block) > 0.25])

        start = threading.Thread(target=run).start
        return SimpleNamespace(
            samplerate=samplerate, latency=0.02, active=True, start=start, close=self.closed.set
        )


@pytest.fixture
def speakers(command, monkeypatch):
    pytest.importorskip("msr_live")
    monkeypatch.setitem(sys.modules, "sounddevice", speakers := Speakers())
    return speakers


def test_play_begins_before_the_answer_ends_and_plays_all_of_it(command, speakers):
    Path("hum.py").write_text(
        "import sys\nfrom collections.abc import Iterator\nimport torch, msr_framework as msr\n"
        "@msr.stage\n"
        "def hum(text: str) -> Iterator[msr.Audio]:\n"
        "    yield msr.Audio(torch.full((800,), 0.5), 8000)\n"
        "    sys.modules['sounddevice'].wait_for_sound()\n"
        "    yield msr.Audio(torch.full((3200,), 0.5), 8000)\n"
    )
    Path("hum.toml").write_text(
        'schema_version = 1\nterminals.audio = "hum:audio"\nlanes.main.device = "cpu"\n'
        'stages.hum = { runner = "hum.py:hum", inputs.text = "request:text" }'
    )
    speakers.wait_for_sound = lambda: eventually(lambda: speakers.heard)
    status, out, _ = command("run hum.toml --text a --play --speaker Desk --out-audio a.wav")
    assert (status, out) == (0, "") and speakers.closed.is_set()
    assert len(speakers.heard) == pytest.approx(8000, abs=4) and msr.Audio.load("a.wav").duration == 0.5


def test_play_shows_the_text_too_and_reports_a_failure(command, speakers):
    assert command("run toy --prompt 'a fail' --play")[:2] == (1, "a \n")


def test_a_missing_speaker_is_explained_before_anything_loads(command, speakers):
    status, _, err = command("run toy --prompt a --play --speaker Wall")
    assert status == 2 and "0: Desk" in err and "loaded" not in err
    speakers.devices = []
    status, _, err = command("run toy --prompt a --play")
    assert status == 2 and "no speaker" in err and "--out-audio" in err


def test_play_names_the_plugin_that_it_needs(command, monkeypatch):
    found = importlib.metadata.entry_points
    monkeypatch.setattr(
        importlib.metadata, "entry_points", lambda group: () if "play" in group else found(group=group)
    )
    status, _, err = command("run toy --prompt a --play")
    assert status == 2 and "msr-live" in err
