"""The encoder feeding the backbone on a GPU, on random weights of SmolVLM-256M's shapes."""

import pytest
import torch

import msr_framework as msr
from msr_framework import testing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

VISION = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 512,
    "patch_size": 16,
}
TEXT = {
    "vocab_size": 49280,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 0.04,
}
SAMPLING = {"max_tokens": 12}


@pytest.fixture(scope="module")
def folder(make_checkpoint):
    return make_checkpoint(vision=VISION, text=TEXT, device="cuda")


@pytest.fixture(scope="module")
def fp32(reference, folder):
    return reference(folder, "cuda")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.03)])
def test_embeddings_equal_transformers_with_the_models_own_tiling(
    encoder, folder, fp32, noise, precision, tolerance
):
    image = noise(700, 700)
    out = testing.run(
        encoder, {"image": image}, artifact=folder, device="cuda", config={"precision": precision}
    )
    placeholder, embeds = fp32.encode(image)
    assert out.diagnostics == {"tiles": 17, "image_tokens": 17 * 64}
    assert out.values["placeholder"] == placeholder
    assert (out.values["embeds"] - embeds).norm() < tolerance * embeds.norm()


@pytest.mark.parametrize("lane", ["think", "speak"])
def test_greedy_fp32_equals_transformers_on_one_stream_or_two(vision_chat, folder, fp32, noise, lane):
    config = vision_chat(folder, {"stages.vision.lane": lane, "lanes.speak.device": "cuda"}, fp32=True)
    with msr.Engine.load(config) as engine:
        for image in (noise(900, 300), None):
            reply = engine.generate(image=image, prompt="What is it?", sampling=SAMPLING, outputs=["text"])
            assert reply.text == fp32.reply("What is it?", image, **SAMPLING)[0]


def test_the_defaults_answer_a_batch_of_images_each_with_a_likely_first_token(
    vision_chat, folder, fp32, noise
):
    images = [noise(800, 150 * (1 + n), seed=n) // (1 + n) for n in range(5)]
    with msr.Engine.load(vision_chat(folder)) as engine:
        channels = [msr.StreamChannel() for _ in images]
        fields = {"request:prompt": "What is it?", "request:sampling": SAMPLING}
        requests = [
            engine.submit(fields | {"request:image": image}, msr.Sinks(text=channel))
            for image, channel in zip(images, channels, strict=True)
        ]
        texts = ["".join(channel) for channel in channels]
        assert [request.result().error for request in requests] == [""] * len(images)
    for image, text in zip(images, texts, strict=True):
        # bf16 may swap near ties, so the token is judged by its fp32 logit.
        inputs = fp32.inputs("user:<image>What is it?<end_of_utterance>assistant:", image, None)
        with torch.no_grad():
            logits = fp32.model(**inputs).logits[0, -1]
        assert len(text) == SAMPLING["max_tokens"]
        assert logits.max() - logits[fp32.processor.tokenizer.convert_tokens_to_ids(text[0])] < 0.2


def test_the_encoder_conforms_and_claims_no_memory_after_load(encoder, folder, noise):
    examples = [{"image": noise(400, 200)}, {"image": noise(30, 200, seed=1)}]
    testing.check_conformance(
        encoder, examples, artifact=folder, device="cuda", config={"tiles_per_side": 3, "cache_mib": 0}
    )
    with testing.Harness(encoder, artifact=folder, device="cuda", max_batch=4) as harness:
        before = torch.cuda.memory_reserved()
        harness.run_many([{"image": noise(400, 100 * n)} for n in range(1, 5)])
        # The embeddings themselves are new, and small.
        assert torch.cuda.memory_reserved() - before <= 32 * 2**20
