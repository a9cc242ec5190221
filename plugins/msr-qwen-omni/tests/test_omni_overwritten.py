import shutil

import pytest
import torch
from damage import overwrite


@pytest.mark.slow
def test_a_loaded_checkpoint_may_be_overwritten(folder, load, requests, together, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "omni")
    with load() as engine:
        [expected] = together(engine, [requests["all"]])
    with load(artifact=copy) as engine:
        overwrite(copy)
        [reply] = together(engine, [requests["all"]])
    assert (reply.text, reply.codes) == (expected.text, expected.codes)
    torch.testing.assert_close(reply.samples, expected.samples, atol=1e-4, rtol=0)
