import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

# The tests import Piper as a reference, before the plugin has had its say.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def voice_file():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(snapshot_download("rhasspy/piper-voices", allow_patterns=f"{name}*")) / name
