import json
import os
import subprocess
import sys

import pytest
import torch
from damage import overwrite, zero
from safetensors.torch import load_file, save_file

from msr_framework.modeling import Tensors, capture_graph, own_weights, read_config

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


def test_one_part_of_a_tensor_is_read_alone(tmp_path):
    save_shards(tmp_path, index=True)
    tensors = Tensors(tmp_path)
    assert tensors.shape("a") == (2, 3)
    assert torch.equal(tensors.read("a", 3, part=1), FIRST["a"][1])
    with pytest.raises(ValueError, match=r"a has the shape \(2, 3\), so no part 2"):
        tensors.stored("a", 2)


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


def save_layers(folder, change=lambda layers: None):
    """Matrices, each with a norm. They lie in the file in this order."""
    noise = torch.Generator().manual_seed(0)
    shapes = {"matrix": (300, 256), "norm": (2048,)}
    layers = {f"{n}.{part}": torch.randn(shapes[part], generator=noise) for n in range(6) for part in shapes}
    change(layers)
    save_file(layers, folder / "model.safetensors")
    return layers


def test_a_tensor_outlasts_its_file_and_no_more_are_read_from_the_new_one(tmp_path):
    layers, tensors = save_layers(tmp_path), Tensors(tmp_path)
    tensor = tensors.stored("0.matrix")
    overwrite(tmp_path)
    os.utime(tmp_path / "model.safetensors", (1, 1))
    assert torch.equal(tensor, layers["0.matrix"])
    with pytest.raises(ValueError, match=r"model\.safetensors has changed while it was being read"):
        tensors.stored("1.matrix")


def test_a_model_that_a_library_left_mapped_is_given_its_own_weights(tmp_path):
    saved, model = torch.nn.BatchNorm1d(2000), torch.nn.BatchNorm1d(2000)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    own_weights(model, torch.device("cpu"))
    overwrite(tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("share", [(0.5, 1), (0.97, 1), (0.31, 0.32), (0.1, 0.8)])
def test_a_file_that_was_not_filled_is_named(tmp_path, share):
    save_layers(tmp_path)
    zero(tmp_path / "model.safetensors", *share)
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged: its bytes from .* are all zeros"):
        Tensors(tmp_path)


SOUND = {
    "spare rows at the end": lambda it: (it["5.matrix"][200:].zero_(), it["5.norm"].zero_()),
    "rows here and there": lambda it: (it["1.matrix"][10:90].zero_(), it["2.matrix"][:40].zero_()),
    "a layer that is switched off": lambda it: [
        it[name].zero_() for name in ("2.matrix", "2.norm", "3.matrix")
    ],
    "the last matrix": lambda it: (it["5.matrix"].zero_(), it["5.norm"].zero_()),
    "half of a bias": lambda it: it["3.norm"][500:].zero_(),
    "padding on both sides": lambda it: (it["1.matrix"][200:].zero_(), it["1.matrix"][:, 200:].zero_()),
    "a mask": lambda it: it.update({"9.mask": torch.ones(2000, 2000).triu().flip(0)[-40:].contiguous()}),
    "a mask's value": lambda it: it.update({"masked": torch.tensor(-torch.inf)}),
}


@pytest.mark.parametrize("change", SOUND.values(), ids=SOUND)
def test_the_zeros_of_sound_models_are_no_damage(tmp_path, change):
    layers, tensors = save_layers(tmp_path, change), Tensors(tmp_path)
    assert all(torch.equal(tensors.stored(name), layers[name]) for name in layers)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_weight_that_is_not_finite_is_named(tmp_path, value, dtype):
    weights = torch.ones(100_000, dtype=dtype)
    weights[77_777] = value
    save_file({"a": weights}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged: a has values that are not finite"):
        Tensors(tmp_path).stored("a")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"layer_norm_epsilon": -1e-5}', "layer_norm_epsilon is -1e-05"),
        ('{"eps": NaN}', "eps is nan"),
        ('{"text_config": {"rms_norm_eps": Infinity}}', "text_config.rms_norm_eps is inf"),
        ('{"rope_parameters": {"rope_theta": 0}}', "rope_theta is 0"),
        ('{"rope_scaling": {"factor": -2.0}}', "factor is -2.0"),
        ('{"hidden_size": 6', "cut off"),
        ("[]", "no JSON object"),
    ],
)
def test_settings_that_cannot_work_are_named(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json is .*{cause}"):
        read_config(tmp_path / "config.json")


def test_odd_settings_of_sound_models_are_kept(tmp_path):
    config = {
        "num_train_timesteps": 1000,
        "router_jitter_eps": 0,
        "limit": [0, torch.inf],
        "rope_theta": None,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path / "config.json") == config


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
