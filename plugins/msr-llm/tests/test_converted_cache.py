import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from msr_framework import testing
from msr_framework._cli import main
from msr_framework.modeling import cached
from msr_llm._engine.backend import Feed
from msr_llm._engine.native.backend import NativeBackend
from msr_llm._engine.native.weights import PackedWeights, pack
from msr_llm._loading.checkpoint import Checkpoint
from msr_llm._loading.packed import packed_once

DATA = np.random.default_rng(0).integers(256, size=300_000, dtype=np.uint8)
REQUEST = {"prompt": "Hi", "sampling": {"max_tokens": 8}}


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("MSR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_edited_checkpoint_is_read_afresh(backbone, tiny, make_checkpoint, tmp_path):
    folder, other = shutil.copytree(tiny, tmp_path / "model"), make_checkpoint("qwen3")
    first = testing.run(backbone, REQUEST, artifact=folder)
    for file in other.iterdir():
        shutil.copyfile(file, folder / file.name)
    assert testing.run(backbone, REQUEST, artifact=folder).values != first.values
    assert (
        testing.run(backbone, REQUEST, artifact=folder).values
        == testing.run(backbone, REQUEST, artifact=other).values
    )
    (folder / "chat_template.jinja").write_text("abc{{ messages[0].content }}")
    assert testing.run(backbone, REQUEST, artifact=folder).diagnostics["prompt_tokens"] == 5


def test_a_loaded_model_outlasts_its_entries(backbone, tiny, place):
    expected = testing.run(backbone, REQUEST, artifact=tiny).values
    with (
        testing.Harness(backbone, artifact=tiny) as replaced,
        testing.Harness(backbone, artifact=tiny) as cleared,
    ):
        assert not any(entry.stat().st_mode & 0o222 for entry in place.iterdir())
        files = Checkpoint(tiny).files()
        cached(tiny, files, "weights", "another version", lambda: ({}, DATA))
        assert replaced.run(REQUEST).values == expected
        main(["cache", "clear"])
        assert cleared.run(REQUEST).values == expected


@pytest.mark.parametrize("name", ["gemma2", "phi4-mini", "smollm3"])
def test_the_packed_form_holds_all_that_the_step_knows_of_the_layers(family_checkpoint, name):
    checkpoint = Checkpoint(folder := family_checkpoint(name))
    family = checkpoint.architecture()
    made = pack(family, checkpoint.source(), "int8")
    packed_once(folder, family, checkpoint.source(), "int8")
    # With no source, nothing can be read.
    kept = packed_once(folder, checkpoint.architecture(), None, "int8")
    backends = [NativeBackend(PackedWeights(family, it, "plain"), 128, 1, 1) for it in (made, kept)]
    assert torch.equal(*(it.forward([Feed(0, 0, range(40))])[0] for it in backends))


def test_other_settings_do_not_get_the_weights_that_were_packed_before(tiny):
    checkpoint = Checkpoint(tiny)
    family = checkpoint.architecture()
    other = type(family)({**family.settings, "hidden_act": "gelu"})
    first, second = (packed_once(tiny, it, checkpoint.source(), "int8").plan for it in (family, other))
    assert first.layers[0].mlp.activation != second.layers[0].mlp.activation


SECOND_START = f"""
import sys, msr_llm
from msr_framework import testing
from msr_llm._engine.native import weights as _weights

_weights.pack = None
print(ascii(testing.run(msr_llm.msr_runners()[0], {REQUEST}, artifact=sys.argv[1]).values["text"]))
heavy = {{"gguf", "transformers.modeling_rope_utils", "transformers.models.llama", "torch._dynamo"}}
print(sorted(heavy & set(sys.modules)))
"""


@pytest.mark.slow
def test_a_second_start_converts_nothing_and_imports_no_model_code(backbone, tiny):
    text = testing.run(backbone, REQUEST, artifact=tiny).values["text"]
    done = subprocess.run(
        [sys.executable, "-c", SECOND_START, tiny], stdout=subprocess.PIPE, text=True, check=True
    )
    assert done.stdout.splitlines() == [ascii(text), "[]"]
