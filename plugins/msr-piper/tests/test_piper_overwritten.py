import shutil

import pytest
import torch
from damage import overwrite

import msr_piper
from msr_framework import testing

pytestmark = pytest.mark.slow


@pytest.mark.slow
def test_a_loaded_voice_may_be_overwritten(voice_file, tmp_path):
    for file in voice_file.parent.glob(f"{voice_file.name}*"):
        shutil.copyfile(file, tmp_path / file.name)
    steady = {"noise_scale": 0.0, "noise_w_scale": 0.0}
    with testing.Harness(msr_piper.msr_runners()[0], artifact=tmp_path, config=steady) as harness:
        before = harness.run({"text": "Hi."}).values["audio"]
        overwrite(tmp_path)
        assert torch.equal(harness.run({"text": "Hi."}).values["audio"].samples, before.samples)
