"""Seeded checkpoints of Wan's architecture, saved as the published ones are, and the reference's frames."""

import json
import string

import pytest
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

STAGES = ("encoder", "denoiser", "decoder")
SMALL_TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2}
SMALL_VAE = {"base_dim": 4, "num_res_blocks": 1}
REFERENCE_NAMES = {"frames": "num_frames", "steps": "num_inference_steps", "guidance": "guidance_scale"}


@pytest.fixture(scope="session")
def save_checkpoint():
    def save(folder, text_dim=16, transformer=SMALL_TRANSFORMER, vae=SMALL_VAE, dtype=torch.float32):
        pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *",.&"]
        text = UMT5Config(
            vocab_size=len(pieces), d_model=text_dim, d_kv=8, d_ff=32, num_layers=2, num_heads=2
        )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            denoiser = WanTransformer3DModel(text_dim=text_dim, **transformer)
            WanPipeline(
                tokenizer=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
                text_encoder=UMT5EncoderModel(text),
                transformer=torch.nn.Module.to(denoiser, dtype),
                vae=AutoencoderKLWan(**vae),
                scheduler=UniPCMultistepScheduler(
                    prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
                ),
            ).save_pretrained(folder)
        # The published encoder says this, yet stores its embedding once: some loaders have left it at zero.
        file = folder / "text_encoder" / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": False}))
        return folder

    return save


@pytest.fixture(scope="session")
def checkpoint(save_checkpoint, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="session")
def overrides():
    def point_at(folder, device="cpu"):
        return {f"stages.{stage}.artifact": str(folder) for stage in STAGES} | {"lanes.render.device": device}

    return point_at


@pytest.fixture(scope="session")
def reference():
    def frames(folder, prompt, sampling, device="cpu", dtype=torch.float32):
        pipeline = WanPipeline.from_pretrained(folder, torch_dtype={"default": dtype, "vae": torch.float32})
        options = {REFERENCE_NAMES.get(key, key): value for key, value in sampling.items()}
        generator = torch.Generator().manual_seed(options.pop("seed"))
        video = pipeline.to(device)(prompt, generator=generator, **options).frames[0]
        return torch.from_numpy(video * 255).round().to(torch.uint8)

    return frames
