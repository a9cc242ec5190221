import pytest
import torch

import msr_framework as msr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SMALL = {"width": 48, "height": 32, "frames": 9, "steps": 4, "seed": 7, "negative_prompt": "blur"}
TRANSFORMER_1_3B = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30}


def generate(overrides, sampling):
    with msr.Engine.load("text-to-video", overrides=overrides) as engine:
        return engine.generate(prompt="a cat", sampling=sampling, outputs=["video"]).video.frames


def assert_same_frames(frames, expected):
    assert expected.float().std() > 1
    torch.testing.assert_close(frames.int(), expected.int(), atol=1, rtol=0)


@pytest.mark.parametrize("decoder_device", [None, "cuda", "cpu"])
def test_frames_match_the_reference_with_the_decoder_on_any_lane(
    checkpoint, overrides, reference, decoder_device
):
    lanes = {"lanes.show.device": decoder_device, "stages.decoder.lane": "show"} if decoder_device else {}
    frames = generate(overrides(checkpoint, "cuda") | lanes, SMALL)
    assert_same_frames(frames, reference(checkpoint, "a cat", SMALL, "cuda", torch.bfloat16))


def test_frames_match_the_reference_at_the_published_shapes(save_checkpoint, overrides, reference, tmp_path):
    """The denoiser and the decoder are full size; the text encoder has the real width only."""
    with torch.device("cuda"):
        save_checkpoint(tmp_path, 4096, TRANSFORMER_1_3B, vae={}, dtype=torch.bfloat16)
    sampling = SMALL | {"width": 448, "height": 256, "frames": 17}
    frames = generate(overrides(tmp_path, "cuda"), sampling)
    torch.cuda.empty_cache()
    assert_same_frames(frames, reference(tmp_path, "a cat", sampling, "cuda", torch.bfloat16))
