import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import openai
import pytest

import msr_framework as msr
import msr_server


@pytest.fixture
def load(toys):
    loaded = []

    def load(names, overrides=None):
        engines = msr_server.load_engines([str(toys / f"{name}.toml") for name in names], overrides)
        loaded.extend(engines.values())
        return engines

    yield load
    for engine in loaded:
        engine.close()


@pytest.fixture
def fails(toys, capsys, monkeypatch):
    """Runs the verb in the toys' folder, expects status 2, and gives its message."""
    monkeypatch.chdir(toys)
    monkeypatch.setattr("msr_server._command.serve.start_logging", lambda *_: None)

    def run(*arguments):
        try:
            status = msr_server.msr_commands()["serve"](list(arguments))
        except SystemExit as exit:
            status = exit.code
        assert status == 2
        return capsys.readouterr().err

    return run


def test_topologies_share_their_weights(load):
    engines = load(["omni", "plain"])
    assert engines["omni"].stage("echo").weights is engines["plain"].stage("echo").weights


def test_an_override_applies_wherever_its_stage_or_lane_exists(load):
    overrides = {"stages.echo.max_batch": 3, "lanes.speak.threads": 1, "label": "All"}
    overrides |= {"stages.ears.lane": "listen", "lanes.listen.device": "cpu"}
    omni, plain, say = (engine.config for engine in load(["omni", "plain", "say"], overrides).values())
    assert omni.stages["echo"].max_batch == plain.stages["echo"].max_batch == 3
    assert (omni.lanes["speak"].threads, omni.lane_of("ears")) == (1, "listen")
    assert (list(say.stages), list(say.lanes), say.label) == (["tone"], ["main"], "All")


def test_a_folder_gives_its_name_to_its_model(toys, tmp_path):
    (folder := tmp_path / "mine.v2").mkdir()
    shutil.copy(toys / "plain.toml", folder / "topology.toml")
    with pytest.raises(msr.TopologyError, match=r"both be the model 'mine\.v2'"):
        msr_server.load_engines([str(folder), str(folder / "topology.toml")])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nonesuch", "no installed plugin ships a topology 'nonesuch'"),
        ("missing.toml", "missing.toml"),
        ("plain.toml say.toml --set stages.eko.max_batch=2", "applies to none of plain, say"),
        ("plain.toml say.toml --set lanes.gpu.threads=2", "lanes.main"),
        ("plain.toml --set stages.eko.max_batch=2", "names no stage; choices: echo"),
        ("plain.toml --set max_batch", "KEY=VALUE"),
        ("plain.toml --otlp localhost:4318", "like http://localhost:4318"),
        ("plain.toml --otlp=", "like http://localhost:4318"),
        ("plain.toml --log-level loud", "invalid choice"),
        ("plain.toml --port 0 --set lanes.main.device=cuda:99", "cuda:99"),
        ("plain.toml --port 70000", "from 0 to 65535"),
        ("plain.toml --api-key=", "not empty"),
        ("plain.toml --api-key=k --no-key", "choose one"),
        ("plain.toml --alias tts-1", "NAME=MODEL"),
        ("plain.toml --alias tts-1=speak", "is for 'speak', but the models are plain"),
        ("plain.toml say.toml --alias say=plain", "a model's own name"),
        ("plain.toml say.toml --alias a=plain --alias a=say", "both plain and say"),
        ("plain.toml --allow-origin localhost:5173", "is not an origin"),
        ("plain.toml --allow-origin http://localhost:5173/app", "with no path"),
        ("plain.toml --allow-origin *", "needs an API key"),
    ],
)
def test_a_mistake_at_startup_gets_a_message_and_status_2(fails, arguments, cause):
    assert cause in fails(*arguments.split())


def test_beyond_loopback_the_command_needs_a_key_or_leave_to_have_none(fails, monkeypatch):
    served, listener = [], mock.MagicMock()
    listener.__enter__().getsockname.return_value = ("0.0.0.0", 8000)
    monkeypatch.setattr("msr_server._command.serve._listen", lambda *_: listener)
    monkeypatch.setattr(
        "msr_server._command.serve._serve_here", lambda launch, *_: served.append(launch.api_key)
    )
    assert "--no-key" in fails("plain.toml", "--host=0.0.0.0")
    for option in ("--no-key", "--api-key=k"):
        assert msr_server.msr_commands()["serve"](["plain.toml", "--host=0.0.0.0", option]) == 0
    assert served == [None, "k"]


def test_a_port_in_use_is_named(fails):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1, port {port}" in fails("plain.toml", "--port", str(port))


def test_replicas_without_their_plugin_name_it(fails, monkeypatch):
    monkeypatch.setitem(sys.modules, "msr_ray._extension", None)
    assert "needs the plugin msr-ray" in fails("plain.toml", "--replicas", "2")


def test_the_entry_module_imports_no_web_framework_and_no_torch():
    check = "import sys, msr_server; print({'fastapi', 'uvicorn', 'torch', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_drains_on_sigterm(toys, monkeypatch, eventually):
    monkeypatch.setenv("MSR_API_KEY", "secret")
    command = [Path(sys.executable).with_name("msr"), "serve", toys / "plain.toml", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            url, port = re.fullmatch(r"Serving plain at (http://127\.0\.0\.1:(\d+))\n", ready).groups()
            with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                words = " ".join(["pause"] * 8)
                messages = [{"role": "user", "content": words}]
                stream = client.chat.completions.create(model="plain", messages=messages, stream=True)
                process.send_signal(signal.SIGTERM)
                eventually(lambda: refuses(int(port)))
                assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == words
            assert process.wait(30) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
