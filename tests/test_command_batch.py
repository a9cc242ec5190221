"""`msr run --requests`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import PATIENCE, eventually

import msr_framework as msr
from msr_framework._cli import line_batch

RUN = "run toy --requests in.jsonl --out-dir out"


def results():
    return [json.loads(line) for line in Path("out/results.jsonl").read_text("utf-8").splitlines()]


def write_lines(*lines):
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_results_are_in_input_order_with_media_beside_them(command):
    write_lines({"prompt": "long " * 50, "id": "../first"}, {"prompt": "short", "outputs": ["text"]})
    assert command(RUN)[0] == 0
    first, second = results()
    assert (first["id"], first["line"], second["line"], second["outputs"]) == (
        "../first",
        1,
        2,
        {"text": "short "},
    )
    assert msr.Audio.load(Path("out", first["outputs"]["audio"])).duration == 5
    assert sorted(file.name for file in Path("out").iterdir()) == [
        "000001-audio.wav",
        "000001-video.mp4",
        "results.jsonl",
    ]


def test_a_bad_line_fails_alone_with_its_number(command, monkeypatch):
    monkeypatch.setattr(line_batch, "_MAX_LINE_BYTES", 100)
    bad = {
        b"{oops": "not valid JSON",
        b"[1]": "expected an object",
        b'{"promt": "a"}': "did you mean 'prompt'",
        b'{"prompt": 1}': "takes kind 'text'",
        b'{"prompt": "\xe9"}': "not UTF-8",
        b'{"prompt": "a", "audio": "none.wav"}': "cannot read",
        b'{"prompt": "a", "outputs": "text"}': "list of terminal names",
        b'{"prompt": "fail"}': "stage 'words'",
        b'{"prompt": "' + b"a" * 500 + b'"}': "longer than the limit",
    }
    Path("in.jsonl").write_bytes(b"\n".join([*bad, b'{"prompt": "good"}']))
    status, _, err = command(RUN + " --output text")
    *failed, good = results()
    for number, (result, cause) in enumerate(zip(failed, bad.values(), strict=True), 1):
        assert (
            not result["ok"] and result["error"].startswith(f"line {number}: ") and cause in result["error"]
        )
    assert (status, good["line"], good["outputs"]) == (1, 10, {"text": "good "}) and "1 ok, 9 failed" in err


def test_a_file_saved_on_windows_gives_the_same_results(command):
    Path("in.jsonl").write_bytes('{"prompt": "ü"}\r\n\r\n{"prompt": "b"}'.encode("utf-8-sig"))
    assert command(RUN + " --output text")[0] == 0
    assert [(result["line"], result["outputs"]["text"]) for result in results()] == [(1, "ü "), (3, "b ")]


def test_media_paths_start_at_the_files_folder_and_flags_are_defaults(command):
    Path("set").mkdir()
    msr.Audio(torch.zeros(8000), 8000).save("set/q.wav")
    Path("set/in.jsonl").write_text('{"audio": "q.wav", "options": {"times": 2}}')
    command("run toy --requests set/in.jsonl --out-dir out --prompt a --input options.gap=+ --output text")
    assert results()[0]["outputs"] == {"text": "a+a+1s+"}


def test_only_a_window_of_the_file_is_ever_in_flight(command, monkeypatch):
    ahead, submit = [], msr.Engine.submit
    monkeypatch.setattr(
        msr.Engine, "submit", lambda *given: ahead.append(len(ahead) - len(results())) or submit(*given)
    )
    write_lines(*[{"prompt": "a"}] * 100)
    assert command(RUN + " --output text")[0] == 0
    assert (len(ahead), max(ahead)) == (100, 15)


@pytest.mark.slow
def test_an_interrupted_run_leaves_whole_lines_and_whole_files(command):
    write_lines({"prompt": "a"}, {"prompt": "a hang"}, {"prompt": "b"})
    process = subprocess.Popen(
        [sys.executable, "-m", "msr_framework", *RUN.split()], stderr=subprocess.DEVNULL
    )
    eventually(lambda: Path("out/results.jsonl").exists() and results())
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 130 and len(results()) == 1
    assert sorted(file.name for file in Path("out").iterdir()) == [
        "000001-audio.wav",
        "000001-video.mp4",
        "results.jsonl",
    ]


def test_a_second_run_does_only_the_lines_that_are_new_changed_or_failed(command, monkeypatch):
    write_lines({"prompt": "a"}, {"prompt": "fail"}, {"prompt": "b"}, {"prompt": "b"}, {"prompt": "c"})
    command(RUN)
    before, asked, submit = results(), [], msr.Engine.submit
    monkeypatch.setattr(msr.Engine, "submit", lambda *given: asked.append(given[1]) or submit(*given))
    write_lines(*({"prompt": prompt} for prompt in ("new one", "a", "b", "b", "b", "d")))
    status, out, _ = command(RUN + " --json")
    assert status == 0 and [payload["request:prompt"] for payload in asked] == ["new one", "b", "d"]
    assert [json.loads(line) for line in out.splitlines()] == results()
    assert [result["line"] for result in results()] == [1, 2, 3, 4, 5, 6]
    assert results()[1] == before[0] | {"line": 2}
    lengths = [msr.Audio.load(Path("out", result["outputs"]["audio"])).duration for result in results()]
    assert lengths == [0.2] + [0.1] * 5
    assert json.loads(Path("out/earlier-1/results.jsonl").read_text("utf-8")) == before[4]
    assert Path("out/earlier-1", before[4]["outputs"]["audio"]).is_file()
    assert "loaded" not in command(RUN)[2] and len(asked) == 3


def test_a_line_is_done_again_if_its_recording_or_a_function_has_changed(command):
    steps = "import msr_framework as msr\n@msr.stage\ndef long(audio: msr.Audio) -> str: return str({})"
    Path("t.toml").write_text(
        'schema_version = 1\nterminals.text = "a:text"\n'
        'stages.a = { runner = "steps.py:long", inputs.audio = "request:audio" }'
    )
    write_lines({"audio": "q.wav"})
    for samples, expression, text in [
        (8000, "audio.duration", "1.0"),
        (16000, "audio.duration", "2.0"),
        (None, "-audio.duration", "-2.0"),
    ]:
        if samples:
            msr.Audio(torch.zeros(samples), 8000).save("q.wav")
        Path("steps.py").write_text(steps.format(expression))
        # A process runs a file only once.
        for name in [name for name in sys.modules if name.startswith("_msr_file_")]:
            del sys.modules[name]
        command(RUN.replace("toy", "t.toml"))
        assert [result["outputs"] for result in results()] == [{"text": text}]


def test_results_of_the_first_release_which_have_no_stamp_are_kept_whole_with_their_media(command):
    old = {"line": 1, "id": 7, "ok": True, "error": "", "outputs": {"audio": "000001-audio.wav"}}
    Path("out").mkdir()
    Path("out/results.jsonl").write_text(json.dumps(old) + '\n{"line": 2, "ok"')
    Path("out/000001-audio.wav").write_text("the old sound")
    write_lines({"prompt": "a"})
    assert "1 results of other requests or settings were moved to out/earlier-1" in command(RUN)[2]
    assert json.loads(Path("out/earlier-1/results.jsonl").read_text()) == old
    assert Path("out/earlier-1/000001-audio.wav").read_text() == "the old sound"
    assert [result["outputs"]["text"] for result in results()] == ["a "]


def test_a_file_that_holds_no_results_is_left_alone(command):
    Path("out").mkdir()
    Path("out/results.jsonl").write_text("my notes\n")
    write_lines({"prompt": "a"})
    status, _, err = command(RUN)
    assert status == 2 and "not from a batch" in err and Path("out/results.jsonl").read_text() == "my notes\n"
