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


def test_a_second_start_takes_the_graph_from_the_cache_and_sounds_the_same(voice_file, monkeypatch):
    steady, runner = {"noise_scale": 0.0, "noise_w_scale": 0.0}, msr_piper.msr_runners()[0]

    def say():
        return (
            testing.run(runner, {"text": "Hi."}, artifact=voice_file, config=steady).values["audio"].samples
        )

    first = say()
    monkeypatch.setattr("msr_piper._voice._optimised", lambda *_: pytest.fail("it was optimised again"))
    assert torch.equal(say(), first)
