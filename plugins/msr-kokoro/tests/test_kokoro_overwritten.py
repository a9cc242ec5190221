import shutil

import pytest
import torch
from damage import overwrite

import msr_kokoro
from msr_framework import testing

pytestmark = pytest.mark.slow


@pytest.mark.slow
def test_a_loaded_model_and_its_voices_may_be_overwritten(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "kokoro")
    with testing.Harness(msr_kokoro.msr_runners()[0], artifact=copy) as harness:
        before = harness.run({"text": "Hi."}).values["audio"]
        overwrite(copy)
        assert torch.equal(harness.run({"text": "Hi."}).values["audio"].samples, before.samples)
        assert harness.run({"text": "Hi.", "speech": {"voice": "bm_george"}}).values["audio"].duration > 0.2
