"""Pulling the checkpoint, and one that is damaged or overwritten."""

import shutil
import subprocess
import sys

import pytest
import torch
from damage import overwrite, zero
from mock_hub import mock_hub

import msr_framework as msr

pytestmark = pytest.mark.slow


def test_pull_needs_no_gpu_and_leaves_nothing_for_the_load_to_download(checkpoint, overrides, tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.publish("some/wan", checkpoint)
        settings = [f"--set={key}={value}" for key, value in overrides("hf:some/wan", "cuda:63").items()]
        subprocess.run(
            [sys.executable, "-m", "msr_framework", "pull", "text-to-video", *settings], check=True
        )
        hub.asked.clear()
        msr.Engine.load("text-to-video", overrides=overrides("hf:some/wan")).close()
        assert hub.asked == []


@pytest.mark.parametrize("part", ["text_encoder", "transformer", "vae"])
def test_weights_that_are_cut_off_are_named(checkpoint, overrides, tmp_path, part):
    folder = shutil.copytree(checkpoint, tmp_path / "wan")
    file = next((folder / part).glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(msr.LoadError, match=f"{part}/{file.name} is cut off"):
        msr.Engine.load("text-to-video", overrides=overrides(folder))


@pytest.mark.parametrize("part", ["text_encoder", "transformer", "vae"])
def test_weights_that_were_not_filled_are_named(checkpoint, overrides, tmp_path, part):
    folder = shutil.copytree(checkpoint, tmp_path / "wan")
    zero(file := next((folder / part).glob("*.safetensors")))
    with pytest.raises(msr.LoadError, match=f"{part}/{file.name} is damaged"):
        msr.Engine.load("text-to-video", overrides=overrides(folder))


def test_a_loaded_checkpoint_may_be_overwritten(checkpoint, overrides, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "wan")
    request = {"prompt": "A cat", "sampling": {"width": 16, "height": 16, "frames": 1, "steps": 2, "seed": 1}}
    with msr.Engine.load("text-to-video", overrides=overrides(folder)) as engine:
        before = engine.generate(**request).video
        overwrite(folder)
        assert torch.equal(engine.generate(**request).video.frames, before.frames)
