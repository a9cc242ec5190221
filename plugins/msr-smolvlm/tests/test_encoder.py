"""The encoder alone, on small seeded checkpoints."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from damage import overwrite
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(reference, tiny):
    return reference(tiny).encode


@pytest.fixture(scope="module")
def harness(encoder, tiny):
    with testing.Harness(encoder, artifact=tiny, config={"tiles_per_side": 4}, max_batch=3) as harness:
        yield harness


def assert_same(out, placeholder, embeds):
    assert out.values["placeholder"] == placeholder
    torch.testing.assert_close(out.values["embeds"], embeds)


@pytest.mark.parametrize(
    "size", [(300, 200), (90, 310), (64, 64), (1, 1), (3, 3), (5000, 3), (3, 5000), (65535, 1), (1, 40)]
)
def test_any_shape_gives_transformers_placeholder_and_embeddings(harness, expected, noise, size, capfd):
    out = harness.run({"image": noise(*size)})
    assert capfd.readouterr() == ("", "")
    assert_same(out, *expected(noise(*size)))


@pytest.mark.parametrize(("setting", "tiles"), [(None, 17), (1, 1), (2, 5), (6, 37)])
def test_tiles_per_side_sets_the_grid_and_is_the_models_own(encoder, tiny, expected, noise, setting, tiles):
    config = {} if setting is None else {"tiles_per_side": setting}
    out = testing.run(encoder, {"image": noise(100, 100)}, artifact=tiny, config=config)
    assert out.diagnostics == {"tiles": tiles, "image_tokens": 4 * tiles}
    assert_same(out, *expected(noise(100, 100), setting))


def test_a_strided_view_gives_the_result_of_its_copy(harness, noise):
    view = torch.from_numpy(noise(120, 80)).transpose(0, 1)[::2]
    assert_same(harness.run({"image": view}), *harness.run({"image": view.contiguous()}).values.values())


def test_a_sharded_checkpoint_of_the_type_smolvlm_equals_transformers(
    encoder, make_checkpoint, reference, noise
):
    folder = make_checkpoint("smolvlm", shard_size="100KB")
    out = testing.run(encoder, {"image": noise(90, 70)}, artifact=folder, config={"tiles_per_side": 2})
    assert_same(out, *reference(folder).encode(noise(90, 70), 2))


def test_bf16_is_close_to_fp32(encoder, tiny, expected, noise):
    out = testing.run(encoder, {"image": noise(90, 70)}, artifact=tiny, config={"precision": "bf16"})
    embeds, wanted = out.values["embeds"], expected(noise(90, 70))[1]
    assert embeds.dtype == torch.bfloat16
    assert (embeds - wanted).norm() < 0.02 * wanted.norm()


def test_the_encoder_conforms(encoder, tiny, noise):
    examples = [{"image": noise(100, 30)}, {"image": noise(50, 60, seed=1)}]
    testing.check_conformance(encoder, examples, artifact=tiny, config={"tiles_per_side": 2})


def test_a_step_on_a_cpu_is_one_layer_of_one_tile_and_reports_progress(harness, noise, monkeypatch):
    reports, step_cohort = [], harness.stage.step_cohort

    def step(seats):
        reports.append([])
        return step_cohort(seats)

    monkeypatch.setattr(harness.stage, "step_cohort", step)
    monkeypatch.setattr(msr.Seat, "progress", lambda _, done, total: reports[-1].append((done, total)))
    harness.run({"image": noise(200, 20)})
    assert [report for report in reports if report] == [[(done, 15)] for done in range(1, 16)]


@pytest.mark.parametrize(
    ("size", "cause"),
    [((10000, 8001), "80 megapixels"), ((65536, 1), "65535 pixels a side"), ((0, 5), "no pixels")],
)
def test_an_image_past_the_limits_is_refused_or_from_upstream_fails(harness, size, cause):
    image = torch.zeros(3, dtype=torch.uint8).expand(size[1], size[0], 3)
    with pytest.raises(msr.Refused, match=f"{size[0]} x {size[1]}.*{cause}"):
        harness.run({"image": image})
    with pytest.raises(msr.RequestFailed, match=cause):
        harness.run({"image": testing.Chunks(image)})


def test_an_image_of_floats_is_refused(harness):
    with pytest.raises(msr.Refused, match="uint8"):
        harness.run({"image": np.zeros((8, 8, 3))})


@pytest.mark.parametrize("count", [0, 7])
def test_a_grid_that_the_model_cannot_name_is_a_topology_error(encoder, tiny, count):
    with pytest.raises(msr.TopologyError, match="tiles_per_side"):
        testing.Harness(encoder, artifact=tiny, config={"tiles_per_side": count})


def test_only_the_encoders_weights_are_needed_and_a_missing_one_is_named(
    encoder, tiny, expected, noise, tmp_path
):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(tiny / "model.safetensors")
    weights = {name: weight for name, weight in weights.items() if "vision" in name or "connector" in name}
    save_file(weights, folder / "model.safetensors")
    assert_same(testing.run(encoder, {"image": noise(9, 9)}, artifact=folder), *expected(noise(9, 9)))
    del weights["model.vision_model.post_layernorm.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"post_layernorm\.bias"):
        testing.Harness(encoder, artifact=folder)


def test_a_loaded_checkpoint_may_be_overwritten(encoder, tiny, expected, noise, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with testing.Harness(encoder, artifact=folder) as harness:
        overwrite(folder)
        assert_same(harness.run({"image": noise(90, 70)}), *expected(noise(90, 70)))


def test_another_family_is_refused_by_name(encoder, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava"}))
    with pytest.raises(msr.LoadError, match="'llava' is not supported"):
        testing.Harness(encoder, artifact=tmp_path)


def test_importing_the_plugin_imports_no_model_library():
    code = "import sys, msr_smolvlm; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
