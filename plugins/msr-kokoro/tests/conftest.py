import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

# The tests import ONNX Runtime as a reference, before the plugin has had its say.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The real weights in 8 bits, with seeded voices. tests/large has the published ones."""
    names = ["onnx/model_quantized.onnx", "tokenizer.json"]
    hub = Path(snapshot_download("onnx-community/Kokoro-82M-v1.0-ONNX", allow_patterns=names))
    folder = tmp_path_factory.mktemp("kokoro")
    for name in ("onnx", "voices"):
        (folder / name).mkdir()
    (folder / "onnx/model.onnx").symlink_to(hub / names[0])
    (folder / "tokenizer.json").symlink_to(hub / names[1])
    for seed, name in enumerate(["af_heart", "af_bella", "bm_george", "ef_dora", "jf_alpha"]):
        np.random.default_rng(seed).normal(0, 0.05, (510, 256)).astype("<f4").tofile(
            folder / f"voices/{name}.bin"
        )
    return folder
