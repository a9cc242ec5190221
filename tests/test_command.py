"""`msr run` for one request, `msr check`, `msr graph` and `msr new-plugin`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import PATIENCE

import msr_framework as msr


def test_text_goes_to_stdout_and_everything_else_to_stderr(command):
    status, out, err = command("run toy --prompt 'a [bold]b[/x]' --out-audio a.flac --out-video v.mp4")
    assert (status, out) == (0, "a [bold]b[/x] \n")
    assert all(part in err for part in ('count: {"words": 2}', "first text", "first audio", "beep", "100%"))
    assert msr.Audio.load("a.flac").duration == 0.2 and Path("v.mp4").stat().st_size


def test_inputs_are_toml_or_text_and_media_are_files(command):
    msr.Audio(torch.zeros(4000), 8000).save("q.wav")
    line = "run toy --input prompt=42 --input options.times=2 --input options.gap=- --audio q.wav"
    assert command(line)[:2] == (0, "42-42-0.5s-\n")
    assert command("run toy --prompt a --input 'options={times = 3}'")[1] == "a a a \n"


def test_json_is_one_object_with_outputs_and_the_response(command):
    result = json.loads(command("run toy --prompt 'a b' --json --out-audio a.wav")[1])
    assert result["outputs"] == {"text": "a b ", "count": {"words": 2}, "audio": "a.wav"}
    assert result["ok"] and list(result["timings"]["busy"]) == ["words", "beep"]
    assert json.loads(command("run toy --prompt a --json --output count")[1])["outputs"] == {
        "count": {"words": 1}
    }


def test_a_failed_request_exits_with_1_keeps_its_text_and_writes_no_media(command):
    status, out, err = command("run toy --prompt 'a fail' --out-audio a.wav")
    assert (status, out, list(Path().iterdir())) == (1, "a \n", [])
    assert "error: stage 'words' failed in step: OSError: told to [/fail]" in err


def test_nothing_to_say_is_no_error_and_says_that_no_file_was_written(command):
    status, _, err = command("run toy --prompt '' --out-audio a.wav")
    assert status == 0 and "a.wav was not written" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run tyo", "did you mean 'toy'"),
        ("run missing.toml", "No such file"),
        ("run toy", "without request:prompt"),
        ("run toy --text a", "no field 'text'"),
        ("run toy --prompt a --input prompt=b", "given twice"),
        ("run toy --prompt a --input options", "FIELD=VALUE"),
        ("run toy --prompt a --input options=3", "takes kind 'options'"),
        ("run toy --prompt a --audio none.wav", "cannot read none.wav"),
        ("run toy --prompt a --out-audio a.txt", "unknown audio suffix"),
        ("run toy --prompt a --out-audio none/a.wav", "does not exist"),
        ("run toy --prompt a --output audio", "--out-audio FILE"),
        ("run toy --prompt a --output txt", "did you mean 'text'"),
        ("run toy --prompt a --set stages.words.max_batch=x", "expected an integer"),
        ("run toy --prompt a --set stages.words.artifact=none", "does not exist"),
        ("run toy --prompt a --set oops", "KEY=VALUE"),
        ("run toy --requests none.jsonl", "go together"),
        ("run toy --requests none.jsonl --out-dir out", "No such file"),
        ("run toy --promt a", "--prompt"),
        ("graph toy --field promt", "did you mean 'prompt'"),
        ("new-plugin Shout", "like msr-shout"),
        ("new-plugin msr-toy", "yours would replace it"),
        ("new-plugin msr-chat", "there is one already"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2_before_anything_loads(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "") and message in err and "loaded" not in err


def test_a_terminal_shows_escape_sequences_and_does_not_obey_them(command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("run toy --prompt '\x1b[2J'")[1] == "\\x1b[2J \n"


def test_the_trace_has_a_row_for_each_lane_and_a_span_for_each_call(command):
    assert command("run toy --prompt 'a b' --out-audio a.wav --trace t.json")[0] == 0
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    calls = [(rows[event["tid"]], event["name"]) for event in events if event["ph"] == "X"]
    assert calls.count(("lane read", "words step")) == 3 and ("lane play", "beep finish") in calls
    assert {"queued", "first text", "first audio"} <= {event["name"] for event in events}


@pytest.mark.slow
def test_ctrl_c_cancels_cleanly(command):
    line = [sys.executable, "-m", "msr_framework", "run", "toy", "--prompt", "a hang", "--out-audio", "a.wav"]
    # A test run in the background would pass on an ignored SIGINT.
    handle = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    process = subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=handle
    )
    assert process.stdout.read(2) == "a "
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, list(Path().iterdir())) == (130, [])
    assert "loading words" in err and "cancelled" in err and "Traceback" not in err


@pytest.mark.slow
def test_check_and_plugins_import_neither_torch_nor_a_model_library():
    program = """if True:
        import sys
        from msr_framework._cli import main
        lines = ("check voice-chat", "plugins", "graph voice-chat", "--help")
        statuses = [main(line.split()) for line in lines]
        heavy = set("torch numpy transformers diffusers onnxruntime av huggingface_hub fastapi ray".split())
        print(statuses, heavy & set(sys.modules))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 0, 0] set()"


def test_graph_draws_lanes_and_says_why_a_stage_drops_out(command):
    out = command("graph voice-chat --field prompt --output text")[1]
    assert all(part in out for part in ("lane think", "lane speak", "request:prompt ─▶", "route: llm\n"))
    assert (
        "asr drops out: it needs request:audio" in out
        and "tts drops out: no attached terminal needs it" in out
    )


def test_graph_gives_mermaid_with_dotted_edges_off_the_route(command):
    lines = [line.strip() for line in command("graph toy --mermaid --output text")[1].splitlines()]
    assert lines[0] == "flowchart LR" and 's0 -.->|"text"| s1' in lines and 's0 ==> t0[["text"]]' in lines


@pytest.mark.slow
def test_a_new_plugin_passes_its_own_tests_and_is_never_overwritten(command):
    assert command("new-plugin msr-my-stage")[0] == 0
    tests = subprocess.run([sys.executable, "-m", "pytest", "msr-my-stage"], capture_output=True, text=True)
    assert "3 passed" in tests.stdout, tests.stdout
    status, _, err = command("new-plugin msr-my-stage")
    assert status == 2 and "exists" in err


def test_a_crash_in_native_code_leaves_a_traceback(tmp_path):
    (tmp_path / "steps.py").write_text("import ctypes\n\ndef crash():\n    ctypes.string_at(0)\n\ncrash()")
    line = [sys.executable, "-m", "msr_framework", "plugins", "steps.py:crash"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "Segmentation fault" in done.stderr and "line 4 in crash" in done.stderr
