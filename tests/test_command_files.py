"""`msr run` for several files or a folder."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from toys import PATIENCE, eventually

import msr_framework as msr

RUN = "run toy --prompt a --output text --out-dir out"
STEPS = """
import os, time
from typing import Annotated, Any
import msr_framework as msr

@msr.stage
def hear(audio: msr.Audio) -> Annotated[list, msr.Kind("segments")]:
    while audio.duration == 1 and os.path.exists("hold"):
        time.sleep(0.01)
    with open("calls", "a") as calls:
        calls.write(f"{audio.duration:g} ")
    return [{"start": 0.0, "end": audio.duration, "text": "Hello."}]

@msr.stage
def see(image: Annotated[Any, msr.Kind("image")]) -> str:
    return str(len(image))
"""
TOPOLOGY = """
schema_version = 1
terminals = { segments = "hear:segments", text = "see:text" }
lanes.main.device = "cpu"
stages.hear = { runner = "senses.py:hear", max_batch = 4, inputs.audio = "request:audio" }
stages.see = { runner = "senses.py:see", inputs.image = "request:image" }
"""


@pytest.fixture(autouse=True)
def _senses(command):
    Path("senses.py").write_text(STEPS)
    Path("senses.toml").write_text(TOPOLOGY)


def record(*names):
    """The first lasts a second, the next two, and so on."""
    for seconds, name in enumerate(names, 1):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        msr.Audio(torch.zeros(8000 * seconds), 8000).save(name)


def results():
    return [json.loads(line) for line in Path("out/results.jsonl").read_text("utf-8").splitlines()]


def texts():
    return [(result["file"], result["outputs"].get("text")) for result in results()]


@pytest.mark.parametrize("files", ["--audio b.wav --audio a.wav", "--audio b.wav a.wav ./b.wav"])
def test_several_files_each_get_a_result_in_the_order_given(command, files):
    record("a.wav", "b.wav")
    status, out, err = command(f"{RUN} {files}")
    assert (status, out, texts()) == (0, "", [("b.wav", "a 2s "), ("a.wav", "a 1s ")])
    assert "[1/2]" in err and "2 ok, 0 failed" in err


@pytest.mark.slow
def test_a_folder_gives_its_media_in_any_letter_case_and_says_what_it_left_out(command):
    names = ["my [b]clips/Take 2.WAV", "my [b]clips/take 10.Flac", os.fsdecode(b"my [b]clips/z/\xe9.wav")]
    record(*names, "my [b]clips/._take 3.wav", "my [b]clips/.hidden/a.wav")
    Path("my [b]clips/notes.txt").touch()
    Path("my [b]clips/z/loop").symlink_to("..")
    line = [sys.executable, "-m", "msr_framework", *RUN.split(), "--audio", "my [b]clips"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, texts()) == (0, list(zip(names, ["a 1s ", "a 2s ", "a 3s "], strict=True)))
    assert "notes.txt" in done.stderr


def test_a_folder_of_images_is_a_batch_too(command):
    Path("in").mkdir()
    for height, name in enumerate(["a.JPG", "b c.png"], 1):
        Image.new("RGB", (4, height)).save(Path("in", name))
    assert command("run senses.toml --image in --out-dir out")[0] == 0
    assert texts() == [("in/a.JPG", "1"), ("in/b c.png", "2")]


def test_a_bad_file_fails_alone_and_is_the_only_one_tried_again(command):
    record("in/a.wav", "in/c.wav")
    Path("in/b.wav").write_text("not a sound")
    line = "run senses.toml --audio in --audio none.wav --out-dir out"
    status, _, err = command(line)
    assert (status, [result["ok"] for result in results()]) == (1, [True, False, True, False])
    assert "in/b.wav: it is damaged" in results()[1]["error"] and "none.wav" in err
    record("in/b.wav", "none.wav")
    Path("calls").unlink()
    assert command(line)[0] == 0 and len(results()) == 4 and len(Path("calls").read_text().split()) == 2


def test_media_are_named_after_their_input_and_never_overwrite_each_other(command):
    record("x/a.wav", "y/A.flac")
    line = "run toy --prompt a --output audio --out-dir x/out --audio x"
    assert command(line)[0] == command(line + " y")[0] == 0
    assert sorted(file.name for file in Path("x/out").iterdir()) == [
        "A-audio-2.wav",
        "a-audio.wav",
        "results.jsonl",
    ]


def test_each_file_can_have_subtitles(command):
    record("in/a.wav", "in/b.c.wav")
    assert command("run senses.toml --audio in --out-dir out --out-subtitles srt")[0] == 0
    assert [result["written"] for result in results()] == [["a.srt"], ["b.c.srt"]]
    assert "00:00:02,000\nHello." in Path("out/b.c.srt").read_text()
    assert "00:00:01,000\nHello." in command("run senses.toml --audio in/a.wav --out-subtitles -")[1]


@pytest.mark.slow
def test_a_killed_run_is_taken_up_without_redoing_files_that_ended_behind_a_slow_one(command):
    record("in/a.wav", "in/b.wav", "in/c.wav")
    Path("hold").touch()
    line = "run senses.toml --audio in --out-dir out"
    with subprocess.Popen([sys.executable, "-m", "msr_framework", *line.split()]) as process:
        try:
            eventually(lambda: (f := Path("out/results.jsonl")).exists() and f.read_text().count("\n") == 2)
        finally:
            process.send_signal(signal.SIGKILL)
            process.wait(PATIENCE)
    with Path("out/results.jsonl").open("a") as file:
        file.write('{"file": "in/a.w')
    Path("hold").unlink()
    Path("calls").unlink()
    status, _, err = command(line + " --set stages.hear.max_batch=1")
    assert (status, Path("calls").read_text()) == (0, "1 ") and "2 of 3 were finished" in err
    assert [result["file"] for result in results()] == ["in/a.wav", "in/b.wav", "in/c.wav"]
    status, out, err = command(line + " --json")
    assert (status, len(out.splitlines())) == (0, 3) and "loaded" not in err


def test_a_result_is_made_again_if_its_file_its_settings_or_its_media_changed(command):
    record("a.wav", "b.wav")
    command(f"{RUN} --audio a.wav b.wav")
    record("b.wav")
    assert "1 will be done again" in command(f"{RUN} --audio a.wav b.wav")[2]
    command(f"{RUN} --audio b.wav --input options.gap=+")
    assert texts() == [("a.wav", "a 1s "), ("b.wav", "a+1s+")]
    command(line := f"{RUN} --audio a.wav --output audio")
    Path("out/a-audio.wav").unlink()
    assert command(line)[0] == 0 and Path("out/a-audio.wav").exists()


@pytest.mark.slow
def test_a_warning_names_its_file(command):
    record("a.wav", "b.flac")
    msr.Audio(torch.rand(80000, generator=torch.Generator().manual_seed(0)), 8000).save("b.flac")
    Path("b.flac").write_bytes(Path("b.flac").read_bytes()[:100_000])
    line = [sys.executable, "-m", "msr_framework", *RUN.split(), "--audio", "a.wav", "b.flac"]
    assert "b.flac: the audio may be cut short" in subprocess.run(line, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--audio in/a.wav --audio in/a.wav", "--out-dir"),
        ("--audio in", "--out-dir"),
        ("--out-dir out", "go together"),
        ("--audio in --image in --out-dir out", "only one of"),
        ("--audio in --requests r.jsonl --out-dir out", "only one of"),
        ("--audio in - --out-dir out", "cannot be part of a batch"),
        ("--audio in --out-dir in", "another --out-dir"),
        ("--image in --out-dir out", "holds no image files"),
        ("--audio in --out-dir out --play", "go to --out-dir"),
        ("--audio in --out-dir out --out-subtitles a.srt", "srt or vtt"),
        ("--audio in --out-dir out --output text", "request:image"),
        ("--audio in --out-dir in/a.wav", "exists"),
        ("--audio in --out-dir used", "not from a run over files"),
    ],
)
def test_a_mistake_in_a_batch_gets_a_message_before_anything_loads(command, line, message):
    record("in/a.wav")
    Path("used").mkdir()
    Path("used/results.jsonl").write_text('{"line": 1, "ok": true}\n')
    status, _, err = command(f"run senses.toml {line}")
    assert status == 2 and message in err and "loaded" not in err


def test_a_run_that_the_first_release_began_is_taken_up(command):
    record("a.wav", "b.wav")
    status = Path("a.wav").stat()
    # That release's digest of these settings, and its way to make a file's stamp of it.
    stamped = ["fdbc1c4f2c505556", [os.path.realpath("."), "a.wav", status.st_size, status.st_mtime_ns]]
    stamp = hashlib.sha256(json.dumps(stamped).encode()).hexdigest()[:16]
    old = {"file": "a.wav", "stamp": stamp, "ok": True, "error": "", "outputs": {}, "written": ["a.srt"]}
    Path("out").mkdir()
    Path("out/results.jsonl").write_text(json.dumps(old) + "\n")
    Path("out/a.srt").write_text("kept")
    assert command("run senses.toml --audio a.wav b.wav --out-dir out --out-subtitles srt")[0] == 0
    assert (
        results()[0] == old and Path("calls").read_text() == "2 " and Path("out/a.srt").read_text() == "kept"
    )


def test_a_result_that_is_made_again_is_moved_aside_with_its_media(command):
    record("a.wav")
    command(line := "run senses.toml --audio a.wav --out-dir out --out-subtitles srt")
    record("b.wav", "a.wav")
    command(line)
    assert "00:00:01,000" in Path("out/earlier-1/a.srt").read_text()
    assert "00:00:02,000" in Path("out/a.srt").read_text()
