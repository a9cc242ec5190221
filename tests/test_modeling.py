import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from msr_framework.modeling import Tensors, capture_graph

FIRST, SECOND = {"a": torch.arange(6.0).view(2, 3)}, {"b": torch.arange(4, dtype=torch.int32)}
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


def save_shards(folder, index):
    save_file(FIRST, folder / SHARDS["a"])
    save_file(SECOND, folder / SHARDS["b"])
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": SHARDS}))


@pytest.mark.parametrize("layout", ["whole", "shards", "shards without an index"])
def test_tensors_are_found_in_one_file_or_in_shards(tmp_path, layout):
    if layout == "whole":
        save_file(FIRST | SECOND, tmp_path / "model.safetensors")
    else:
        save_shards(tmp_path, index=layout == "shards")
    tensors = Tensors(tmp_path)
    assert sorted(tensors.names()) == ["a", "b"]
    assert "a" in tensors and "c" not in tensors
    assert torch.equal(tensors.read("a", 2, 3), FIRST["a"])
    assert torch.equal(tensors.stored("b"), SECOND["b"])


def test_with_an_index_only_the_shards_that_are_read_are_needed(tmp_path):
    save_shards(tmp_path, index=True)
    (tmp_path / SHARDS["b"]).unlink()
    assert torch.equal(Tensors(tmp_path).read("a", 2, 3), FIRST["a"])


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [("c", (1,), "no tensor c"), ("a", (3, 2), r"a has the shape \(2, 3\)"), ("b", (4,), "b is torch.int32")],
)
def test_a_tensor_that_is_not_as_expected_is_named(tmp_path, name, shape, cause):
    save_shards(tmp_path, index=True)
    with pytest.raises(ValueError, match=cause):
        Tensors(tmp_path).read(name, *shape)


def test_a_folder_without_safetensors_is_named(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match="only safetensors are read"):
        Tensors(tmp_path)


def test_the_package_does_not_import_the_module():
    code = "import sys, msr_framework; print('msr_framework.modeling' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_replay_reads_its_buffers_anew_without_running_python():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, calls = torch.zeros(3, device="cuda"), []
        replay = capture_graph(lambda: calls.append(1) or x + 1)
        x.fill_(4)
        assert (replay().tolist(), len(calls)) == ([5, 5, 5], 2)
