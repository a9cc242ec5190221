"""The encoder alone, on small seeded checkpoints."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from damage import overwrite
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import msr_framework as msr
from msr_framework import testing
from msr_llm._families.smolvlm_vision import SmolVlmVision

pytestmark = pytest.mark.slow

FP32 = {"precision": "fp32"}
UNCACHED = {"cache_mib": 0}


@pytest.fixture(scope="module")
def expected(reference, tiny):
    return reference(tiny).encode


@pytest.fixture(scope="module")
def harness(encoder, tiny):
    with testing.Harness(encoder, artifact=tiny, config=FP32 | UNCACHED, max_batch=3) as harness:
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
    config = FP32 if setting is None else FP32 | {"tiles_per_side": setting}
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
    out = testing.run(encoder, {"image": noise(90, 70)}, artifact=folder, config=FP32 | {"tiles_per_side": 2})
    assert_same(out, *reference(folder).encode(noise(90, 70), 2))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "size": {"longest_edge": 100},
            "resample": 3,
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.2, 0.3, 1],
        },
        {"size": {"longest_edge": 4200}, "do_image_splitting": False, "do_normalize": False},
        {"size": {"width": 70, "height": 150}, "do_rescale": False},
        {"do_resize": False},
    ],
    ids=["default", "colours", "unsplit", "fixed", "unscaled"],
)
def test_the_tiles_are_transformers_pixel_for_pixel(noise, tiny, settings):
    processor = Idefics3ImageProcessorPil(
        **{"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}} | settings
    )
    vision = SmolVlmVision(json.loads((tiny / "config.json").read_text()), processor.to_dict(), None)
    sizes = np.random.default_rng(0).integers(1, 400, (20 if not settings else 1, 2)).tolist()
    for image in (noise(*size) for size in [*sizes, (400, 3), (5, 257)]):
        wanted = processor([Image.fromarray(image)], do_pad=False, return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(vision.cut(Image.fromarray(image)).tiles.movedim(3, 1), wanted)


def test_the_default_is_int8_and_close_to_transformers_on_the_published_weights(encoder, reference, drawing):
    image, name = np.asarray(drawing), "HuggingFaceTB/SmolVLM-256M-Instruct"
    out = testing.run(encoder, {"image": image}, artifact=f"hf:{name}", config={"tiles_per_side": 1})
    embeds, wanted = out.values["embeds"], reference(name).encode(image, 1)[1]
    assert torch.cosine_similarity(embeds, wanted).min() > 0.99
    assert 1e-4 < (embeds - wanted).norm() / wanted.norm() < 0.05


def test_a_second_start_reads_no_weights_and_needs_no_transformers(encoder, tiny, noise):
    wanted = testing.run(encoder, {"image": noise(9, 9)}, artifact=tiny).values["embeds"]
    code = f"""
import sys, numpy, msr_smolvlm
from msr_framework import modeling, testing
modeling.Tensors.stored = sys.modules["transformers"] = None
image = numpy.array({noise(9, 9).tolist()}, numpy.uint8)
out = testing.run(msr_smolvlm.msr_runners()[0], {{"image": image}}, artifact={str(tiny)!r})
print(out.values["embeds"].tolist())
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == wanted.tolist()


def test_bf16_is_close_to_fp32(encoder, tiny, expected, noise):
    out = testing.run(encoder, {"image": noise(90, 70)}, artifact=tiny, config={"precision": "bf16"})
    embeds, wanted = out.values["embeds"], expected(noise(90, 70))[1]
    assert embeds.dtype == torch.bfloat16
    assert (embeds - wanted).norm() < 0.02 * wanted.norm()


def test_the_encoder_conforms(encoder, tiny, noise):
    examples = [{"image": noise(100, 30)}, {"image": noise(50, 60, seed=1)}]
    testing.check_conformance(encoder, examples, artifact=tiny, config=UNCACHED | {"tiles_per_side": 2})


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
    assert_same(
        testing.run(encoder, {"image": noise(9, 9)}, artifact=folder, config=FP32), *expected(noise(9, 9))
    )
    del weights["model.vision_model.post_layernorm.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(msr.LoadError, match=r"post_layernorm\.bias"):
        testing.Harness(encoder, artifact=folder)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_loaded_checkpoint_may_be_overwritten(encoder, tiny, noise, tmp_path, precision):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with testing.Harness(encoder, artifact=folder, config=UNCACHED | {"precision": precision}) as harness:
        before = harness.run({"image": noise(90, 70)}).values
        overwrite(folder)
        assert_same(harness.run({"image": noise(90, 70)}), *before.values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_act": "mish"}, "activation 'mish' is not supported"),
        ({"patch_size": 0}, "its patch_size is 0"),
        ({"num_attention_heads": 5}, "heads and hidden_size do not fit"),
        ({"image_size": 128}, "tiles are 64 pixels wide, and the model's 128"),
    ],
)
def test_settings_that_cannot_work_are_named(encoder, tiny, tmp_path, change, cause):
    file = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"vision_config": config["vision_config"] | change}))
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(encoder, artifact=file.parent)


def test_another_family_is_refused_by_name(encoder, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava"}))
    with pytest.raises(msr.LoadError, match="'llava' is not supported"):
        testing.Harness(encoder, artifact=tmp_path)


def test_importing_the_plugin_imports_no_model_library():
    code = "import sys, msr_smolvlm; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
