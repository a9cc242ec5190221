"""`msr chat`, through a pipe and at a terminal."""

import io
import os
import select
import subprocess
import sys

import pytest

from msr_framework._cli import main


@pytest.fixture
def piped(toys, monkeypatch, capsys):
    def run(text, *arguments, topology=toys):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="\n"))
        return main(["chat", str(topology), *arguments]), *capsys.readouterr()

    return run


@pytest.mark.slow
def test_each_line_of_a_pipe_is_a_turn(toys):
    lines = "\ufeffone\r\n\r\ntwo \\\r\nlines\r\nhistory"
    command = [sys.executable, "-m", "msr_framework", "chat", toys, "--system", "Be brief."]
    done = subprocess.run(
        command, input=lines.encode(), capture_output=True, env=os.environ | {"PYTHONUTF8": "1"}
    )
    history = "user: one | assistant: You said one | user: two \nlines | assistant: You said two \nlines"
    assert done.stdout.decode() == f"You said one\nYou said two \nlines\nsystem: Be brief. | {history}\n"
    assert done.returncode == 0


def test_turns_can_be_forgotten(piped):
    status, out, _ = piped(b"one\ntwo\n/undo\nhistory\n/clear\nhistory\n/exit\nthree\n")
    assert (status, out.splitlines()[2:]) == (0, ["user: one | assistant: You said one", "empty"])


def test_thoughts_are_shown_apart_from_the_answer(piped):
    status, out, err = piped(b"one\nhistory\n", "--set", "stages.llm.config.thought=Let me see.")
    assert (status, out) == (0, "You said one\nuser: one | assistant: You said one\n")
    assert err.count("[thinking] Let me see.\n") == 2


def test_a_failed_turn_is_reported_and_forgotten(piped):
    status, out, err = piped(b"fail\n" + b"word " * 3000 + b"\nhistory\n")
    assert (status, out) == (1, "empty\n") and "the toy broke" in err and "too long" in err


def test_it_says_when_a_reply_is_cut_and_when_turns_are_dropped(piped):
    status, out, err = piped((b"word " * 900 + b"\n") * 3, "--input", "sampling.max_tokens=2")
    assert (status, out) == (0, "You said \n" * 3) and "limit of tokens" in err and "forgotten" in err


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        (b"", ["--input", "colour=red"], "not colour"),
        (b"", ["--set", "x=1"], "x"),
        (b"\xff\n", [], "not valid"),
    ],
)
def test_bad_input_names_its_cause(piped, text, arguments, cause):
    status, out, err = piped(text, *arguments)
    assert (status, out) == (2, "") and cause in err


def test_a_topology_that_cannot_reply_is_refused(piped, toys, tmp_path):
    (tmp_path / "mute.toml").write_text(
        f"schema_version = 1\nextends = '{toys}'\nremove = ['terminals.text']"
    )
    status, _, err = piped(b"hello\n", topology=tmp_path / "mute.toml")
    assert status == 2 and "cannot reply" in err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal, and GNU readline's keys")
def test_a_terminal_has_editing_history_and_ctrl_c(toys):
    ours, theirs = os.openpty()
    # With a controlling terminal, Ctrl-C is a signal.
    start = (
        "import fcntl, runpy, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY);"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "runpy.run_module('msr_framework', run_name='__main__')"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", start, "chat", toys],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
    )

    def press(keys, until="> "):
        os.write(ours, keys.encode())
        seen = ""
        while until not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode()
        return seen

    try:
        press("")
        assert "You said hello" in press("hllo\x01\x1b[Ce\r")
        assert "You said hello again" in press("\x1b[A again\r")
        # Ctrl-V types an escape as it is, and the reply must not hand it to the terminal.
        assert "You said \\x1b[2J" in press("\x16\x1b[2J\r")
        press("endless\r", until="On it goes.")
        assert "[interrupted]" in press("\x03")
        assert "assistant: On it goes." in press("history\r")
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_the_plugin_imports_no_model_and_no_sound_library():
    heavy = "{'torch', 'onnxruntime', 'sounddevice', 'fastapi'}"
    program = f"import sys, msr_live; sys.exit(str({heavy} & set(sys.modules)).removesuffix('set()') or 0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
