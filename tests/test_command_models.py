"""The command with real models: pipes, damaged weights, pulling, and the threads that a load leaves."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from mock_hub import mock_hub

pytestmark = pytest.mark.slow

WHISPER, SMOL, VLM = (
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
VOICE = "en/en_US/ljspeech/medium"


def copy_of(repo, *names, inside=""):
    """Without its weights."""
    commit = Path(hf_hub_download(repo, "README.md")).parent.name
    folder = Path(snapshot_download(repo, revision=commit, allow_patterns=list(names))) / inside
    return Path(shutil.copytree(folder, "model", ignore=shutil.ignore_patterns("*.safetensors", "*.onnx")))


def tiny_language_model(folder, family="llama"):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def test_speech_that_is_piped_to_the_transcriber_comes_back_as_its_text():
    msr = f"{shlex.quote(sys.executable)} -m msr_framework run"
    hear = f"{msr} transcribe --audio - --set stages.asr.artifact=hf:{WHISPER}"
    line = f"echo Good morning to you. | {msr} speak --text - --out-audio - | {hear}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.returncode == 0 and "morning" in done.stdout.lower(), done.stderr


@pytest.mark.parametrize(
    ("line", "stages", "source", "weights"),
    [
        ("transcribe --audio a.ogg", ["asr"], (WHISPER, "*.json"), "model.safetensors"),
        ("chat --prompt a", ["llm"], (SMOL, "*.json"), "model.safetensors"),
        (
            "vision-chat --prompt a",
            ["vision", "llm"],
            (VLM, "*config.json", "tokenizer.json"),
            "model.safetensors",
        ),
        (
            "speak --text a --out-audio a.wav",
            ["tts"],
            ("rhasspy/piper-voices", f"{VOICE}/*.json"),
            "en_US-ljspeech-medium.onnx",
        ),
        (
            "speak --text a --out-audio a.wav --set stages.tts.runner=kokoro.voice",
            ["tts"],
            ("onnx-community/Kokoro-82M-v1.0-ONNX", "tokenizer.json"),
            "onnx/model.onnx",
        ),
    ],
    ids=["whisper", "llm", "smolvlm", "piper", "kokoro"],
)
def test_damaged_weights_are_named(command, line, stages, source, weights):
    import torch
    from safetensors.torch import save

    folder = copy_of(*source, inside=VOICE if "piper" in source[0] else "")
    shutil.copy(Path(__file__).parents[1] / "docs/examples/question.ogg", "a.ogg")
    for name in ("onnx", "voices"):
        (folder / name).mkdir(exist_ok=True)
    (folder / "voices/af_heart.bin").write_bytes(bytes(510 * 256 * 4))
    settings = "".join(f" --set stages.{stage}.artifact=model" for stage in stages)
    for content in (
        save({"weight": torch.ones(100)})[:-10],
        b"",
        b"version https://git-lfs.github.com/spec/v1\n",
    ):
        (folder / weights).write_bytes(content)
        status, _, err = command(f"run {line}{settings}")
        assert status == 2 and re.search(f"{weights} is cut off", err) and "Traceback" not in err, err


def test_a_language_model_and_its_draft_are_pulled_and_then_run_offline(command, tmp_path):
    folder = tiny_language_model("model")
    (folder / "pytorch_model.bin").write_text("not needed")
    with mock_hub(tmp_path / "cache") as hub:
        for repo in ("some/large", "some/small"):
            hub.publish(repo, folder)
        topology = "chat --set stages.llm.artifact=hf:some/large --set stages.llm.config.draft=hf:some/small"
        assert command(f"pull {topology} --set stages.llm.config.precision=int8")[0] == 0
        assert hub.sent.count("model.safetensors") == 2 and "pytorch_model.bin" not in hub.sent
        hub.asked.clear()
        assert command(f"run {topology} --prompt a --input sampling.max_tokens=2")[0] == 0 and hub.asked == []


def test_loading_and_closing_leave_no_thread(tmp_path):
    program = f"""if True:
        import threading
        import msr_framework as msr
        small = {{"stages.asr.artifact": "hf:{WHISPER}", "stages.llm.artifact": "hf:{SMOL}"}}
        through_transformers = {{"stages.llm.artifact": {str(tiny_language_model(tmp_path, "gpt_neox"))!r}}}
        for name, overrides in ("voice-chat", small), ("vision-chat", None), ("chat", through_transformers):
            with msr.Engine.load(name, overrides=overrides) as engine:
                engine.generate(prompt="Hello", sampling={{"max_tokens": 2}})
            print(name, [thread.name for thread in threading.enumerate()])
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == 3 and all(line.endswith("['MainThread']") for line in lines), (
        done.stdout + done.stderr
    )
