import json
import shutil
import subprocess
import sys
import threading

import av
import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

import msr_framework as msr
from msr_framework import testing
from msr_wan import msr_runners

pytestmark = pytest.mark.slow

ENCODER, DENOISER, DECODER = msr_runners()
SMALL = {"width": 48, "height": 32, "frames": 9, "steps": 4, "seed": 7}


@pytest.fixture(scope="module")
def engine(checkpoint, overrides):
    wide = {f"stages.{stage}.max_batch": 2 for stage in ("encoder", "denoiser", "decoder")}
    with msr.Engine.load("text-to-video", overrides=overrides(checkpoint) | wide) as engine:
        yield engine


@pytest.fixture
def copied(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "wan")


def submit(engine, prompt="a cat", **sampling):
    video = msr.VideoStreamChannel()
    payload = {"request:prompt": prompt, "request:sampling": SMALL | sampling}
    return engine.submit(payload, msr.Sinks(video=video)), video


def frames_of(video):
    return torch.cat([chunk.frames for chunk in video])


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("prompt", "sampling"),
    [
        ("a cat", {}),
        ("\ufeff A  dog &amp;\r\na fox，", {"negative_prompt": "blur", "guidance": 7.5, "seed": 0}),
        ("a cat", {"guidance": 1, "frames": 1, "steps": 1, "width": 16}),
    ],
)
def test_frames_equal_the_reference_pipeline(engine, checkpoint, reference, prompt, sampling):
    _, video = submit(engine, prompt, **sampling)
    assert torch.equal(frames_of(video), reference(checkpoint, prompt, SMALL | sampling))


def test_bf16_and_the_euler_scheduler_equal_the_reference_too(copied, overrides, reference):
    edit(copied / "model_index.json", scheduler=["diffusers", "FlowMatchEulerDiscreteScheduler"])
    (copied / "scheduler" / "scheduler_config.json").write_text('{"shift": 3.0}')
    half = {f"stages.{stage}.config.precision": "bf16" for stage in ("encoder", "denoiser")}
    with msr.Engine.load("text-to-video", overrides=overrides(copied) | half) as engine:
        frames = frames_of(submit(engine)[1])
    assert torch.equal(frames, reference(copied, "a cat", SMALL, dtype=torch.bfloat16))


def test_every_option_counts_and_neighbours_do_not(engine):
    changes = [{}, {"prompt": "a dog"}, {"negative_prompt": "x"}, {"seed": 8}, {"steps": 3}, {"guidance": 2}]
    together = [frames_of(video) for _, video in [submit(engine, **change) for change in changes]]
    assert torch.equal(together[0], frames_of(submit(engine)[1]))
    assert not any(torch.equal(together[0], other) for other in together[1:])


def test_frames_stream_one_latent_frame_at_a_time(engine):
    chunks = list(submit(engine)[1])
    assert [(*chunk.frames.shape, chunk.fps) for chunk in chunks] == [(n, 32, 48, 3, 16) for n in (1, 4, 4)]


def test_an_unseeded_request_reports_the_seed_that_repeats_it(engine):
    request, video = submit(engine, seed=None)
    seed = request.result().stage_diagnostics["denoiser"]["seed"]
    assert torch.equal(frames_of(video), frames_of(submit(engine, seed=seed)[1]))


def test_a_cancel_costs_at_most_the_step_in_progress(engine, monkeypatch):
    stepping, cancelled = threading.Event(), threading.Event()
    forward = WanTransformer3DModel.forward

    def held(*arguments):
        stepping.set()
        assert cancelled.wait(30)
        return forward(*arguments)

    monkeypatch.setattr(WanTransformer3DModel, "forward", held)
    request, video = submit(engine, steps=50)
    assert stepping.wait(30)
    request.cancel()
    cancelled.set()
    assert request.result().stage_diagnostics["denoiser"]["steps"] == 1
    assert (list(video), video.reason) == ([], "cancelled")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 50}, "'width' must be a multiple of 16 from 16 to 1920, not 50"),
        ({"height": 4096}, "'height' must be"),
        ({"frames": 8}, "'frames' must be one more than a multiple of 4"),
        *(({"steps": steps}, "'steps' must be") for steps in (0, 2.0, True, "4")),
        *(({"guidance": guidance}, "'guidance' must be") for guidance in (-1, float("nan"))),
        ({"seed": -1}, "'seed' must be"),
        ({"negative_prompt": 3}, "'negative_prompt' must be text"),
        ({"precision": "bf16"}, "unknown sampling key 'precision'; the keys are width, height"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": "a" * 511}, "the prompt has 513 tokens; Wan reads at most 512"),
        ({"negative_prompt": "a" * 511}, "the negative prompt has 513 tokens"),
        ({"prompt": "a" * 10**6}, "the prompt has 1,000,000 characters"),
    ],
)
def test_bad_requests_are_refused_at_submit(engine, change, message):
    with pytest.raises(msr.Refused, match=message):
        submit(engine, **change)


def test_a_prompt_of_exactly_the_limit_is_read(engine):
    assert submit(engine, "a" * 510, steps=1, frames=1)[0].result().ok


def test_latents_that_overflow_fail_the_request(checkpoint):
    text = torch.full((2, 16), torch.inf)
    with pytest.raises(msr.RequestFailed, match="stopped being finite at denoising step 1"):
        testing.run(DENOISER, {"positive": text, "negative": text}, config=SMALL, artifact=checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "WanImageToVideoPipeline"}, "a WanImageToVideoPipeline checkpoint is not supported"),
        ({"boundary_ratio": 0.875}, "Wan 2.2 A14B"),
        ({"expand_timesteps": True}, "Wan 2.2 TI2V"),
        ({"scheduler": ["diffusers", "DDIMScheduler"]}, "a scheduler of class DDIMScheduler"),
    ],
)
def test_other_variants_are_refused_by_name(copied, overrides, change, message):
    edit(copied / "model_index.json", **change)
    with pytest.raises(msr.LoadError, match=message):
        msr.Engine.load("text-to-video", overrides=overrides(copied))


def test_the_original_layout_is_refused(tmp_path, overrides):
    (tmp_path / "config.json").write_text('{"_class_name": "WanModel"}')
    with pytest.raises(msr.LoadError, match=r"no model_index\.json .* diffusers' layout"):
        msr.Engine.load("text-to-video", overrides=overrides(tmp_path))


@pytest.mark.parametrize(
    ("part", "weight"),
    [("text_encoder", "encoder.final_layer_norm.weight"), ("transformer", "proj_out.bias")],
)
def test_a_missing_weight_is_a_load_error(copied, overrides, part, weight):
    (file,) = (copied / part).glob("*.safetensors")
    save_file({name: value.clone() for name, value in load_file(file).items() if name != weight}, file)
    with pytest.raises(msr.LoadError, match=f"lacks 1 of its weights, such as {weight}"):
        msr.Engine.load("text-to-video", overrides=overrides(copied))


def test_the_encoder_conforms(checkpoint):
    examples = [{"prompt": "a cat"}, {"prompt": "a dog", "sampling": {"negative_prompt": "blur"}}]
    testing.check_conformance(ENCODER, examples, artifact=checkpoint)


def test_the_denoiser_conforms(checkpoint):
    text = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
    examples = [
        {"positive": text, "negative": text[:1]},
        {"positive": text[2:], "negative": text[:2], "sampling": {"steps": 2, "frames": 1}},
    ]
    testing.check_conformance(DENOISER, examples, config=SMALL, artifact=checkpoint)


def test_the_decoder_conforms(checkpoint):
    latents = torch.randn(3, 16, 2, 2, generator=torch.Generator().manual_seed(0))
    testing.check_conformance(DECODER, [{"latents": latents}, {"latents": latents[1:]}], artifact=checkpoint)


def test_the_command_writes_an_mp4_that_browsers_play(checkpoint, overrides, tmp_path):
    settings = [f"--set={key}={value}" for key, value in overrides(checkpoint).items()]
    sampling = "sampling={width=48, height=32, frames=9, steps=2}"
    file = tmp_path / "cat.mp4"
    command = [
        "run",
        "text-to-video",
        "--prompt",
        "a cat",
        "--input",
        sampling,
        "--out-video",
        file,
        *settings,
    ]
    subprocess.run([sys.executable, "-m", "msr_framework", *command], check=True)
    with av.open(file) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 16)
        assert [(frame.width, frame.height) for frame in container.decode(stream)] == [(48, 32)] * 9
