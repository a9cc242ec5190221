"""Pulling the checkpoint, and a damaged one."""

import shutil
import subprocess
import sys

import pytest
from mock_hub import mock_hub

import msr_framework as msr
import msr_qwen_omni

pytestmark = pytest.mark.slow


def test_pull_needs_no_gpu_and_leaves_nothing_for_the_load_to_download(folder, load, tmp_path):
    stages = msr.MultiStageConfig.load(msr_qwen_omni.msr_topologies()["qwen3-omni"]).stages
    with mock_hub(tmp_path) as hub:
        hub.publish("some/omni", folder)
        settings = [f"--set=stages.{stage}.artifact=hf:some/omni" for stage in stages]
        subprocess.run([sys.executable, "-m", "msr_framework", "pull", "qwen3-omni", *settings], check=True)
        hub.asked.clear()
        load(artifact="hf:some/omni").close()
        assert hub.asked == []


def test_a_shard_that_is_cut_off_is_named(folder, load, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "omni")
    file = max(copy.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(msr.LoadError, match=f"{file.name} is cut off"):
        load(artifact=copy)
