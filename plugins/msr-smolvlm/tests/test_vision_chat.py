"""The topology `vision-chat`: on the published weights, and on a small seeded checkpoint for the edges."""

import io

import numpy as np
import pytest
from PIL import Image

import msr_framework as msr

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "My name is Ada."},
    {"role": "assistant", "content": "Hello, Ada."},
]
ORIENTATION = 0x0112
# For the published weights, whose every tile takes a second.
ONE_TILE = {"stages.vision.config.tiles_per_side": 1}


def ask(engine, max_tokens=10, **fields):
    return engine.generate(sampling={"max_tokens": max_tokens}, outputs=["text"], **fields)


@pytest.fixture(scope="module")
def published(reference):
    return reference(MODEL)


@pytest.fixture(scope="module")
def exact(vision_chat):
    overrides = {"lanes.think.device": "cpu", "stages.llm.config.max_seq": 512} | ONE_TILE
    with msr.Engine.load(vision_chat(None, overrides, fp32=True)) as engine:
        yield engine


@pytest.fixture(scope="module")
def small(vision_chat, tiny):
    overrides = {"stages.llm.config.max_seq": 160}
    with msr.Engine.load(vision_chat(tiny, overrides, fp32=True)) as engine:
        yield engine


@pytest.mark.parametrize("messages", [[], HISTORY], ids=["first turn", "history"])
@pytest.mark.parametrize("with_image", [True, False], ids=["image", "no image"])
def test_greedy_fp32_equals_transformers_on_the_published_weights(
    exact, published, drawing, with_image, messages
):
    image, prompt = np.asarray(drawing) if with_image else None, "Describe the shapes and their colours."
    reply = ask(exact, image=image, prompt=prompt, messages=messages)
    diagnostics = reply.response.stage_diagnostics
    wanted = published.reply(prompt, image, messages, max_tokens=10, tiles_per_side=1)
    assert (reply.text, diagnostics["llm"]["prompt_tokens"]) == wanted
    assert ("vision" in diagnostics) == with_image


def test_the_shipped_topology_says_aloud_what_it_sees(drawing):
    with msr.Engine.load("vision-chat", overrides=ONE_TILE) as engine:
        reply = engine.generate(
            image=np.asarray(drawing),
            prompt="What colour is the circle?",
            sampling={"max_tokens": 12},
            outputs=["text", "audio"],
        )
    assert "red" in reply.text.lower()
    assert reply.audio.duration > 0.2


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (5000, 3)])
def test_a_grid_of_tiles_gives_transformers_reply(small, reference, tiny, noise, size):
    reply = ask(small, image=noise(*size), prompt="Well?")
    assert reply.text == reference(tiny).reply("Well?", noise(*size), max_tokens=10)[0]


def test_requests_with_and_without_images_get_together_what_they_get_alone(small, noise):
    images = [noise(200, 40), None, noise(60, 200, seed=1) // 4, noise(200, 40, seed=2) // 2]
    alone = [ask(small, image=image, prompt="Well?").text for image in images]
    channels = [msr.StreamChannel() for _ in images]
    for image, channel in zip(images, channels, strict=True):
        payload = {"request:image": image, "request:prompt": "Well?", "request:sampling": {"max_tokens": 10}}
        small.submit(payload, msr.Sinks(text=channel))
    assert ["".join(channel) for channel in channels] == alone
    assert len(set(alone)) == len(alone)


def test_without_an_image_the_encoder_is_never_called(small, monkeypatch):
    calls = []
    for hook in ("admit", "prepare", "finish"):
        monkeypatch.setattr(small.stage("vision"), hook, lambda *_, hook=hook: calls.append(hook))
    assert len(ask(small, prompt="Well?").text) == 10
    assert calls == []


def test_an_image_needs_no_prompt(small, reference, tiny, noise):
    assert ask(small, image=noise(80, 20)).text == reference(tiny).reply("", noise(80, 20), max_tokens=10)[0]


def test_each_picture_of_a_chat_stays_in_its_own_message(small, reference, tiny, noise):
    pictures, original = [noise(80, 20), noise(20, 40, seed=1) // 3], reference(tiny)
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "This?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "image"}]},
    ]
    text = original.processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = original.processor(text=text, images=[*map(Image.fromarray, pictures)], return_tensors="pt")
    tokens = original.model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, -10:]
    assert ask(small, images=pictures, messages=messages).text == original.processor.decode(tokens)
    assert ask(small, images=pictures[::-1], messages=messages).text != original.processor.decode(tokens)
    with pytest.raises((msr.Refused, msr.RequestFailed), match="places for 2 images"):
        ask(small, images=pictures[:1], messages=messages)


def test_a_chat_about_pictures_has_all_the_models_positions(vision_chat, tiny):
    with msr.Engine.load(vision_chat(tiny)) as engine:
        assert engine.limits["llm"].context_tokens == 8192


def test_a_prompt_that_spells_the_image_token_stays_text(small, noise):
    replies = [ask(small, image=noise(80, 20), prompt=prompt) for prompt in ("<image>", "<other>")]
    assert len({reply.response.stage_diagnostics["llm"]["prompt_tokens"] for reply in replies}) == 1


def test_a_prompt_that_fits_only_without_its_image_fails_and_the_next_works(small, noise):
    prompt = "x" * 100
    with pytest.raises(msr.RequestFailed, match=r"no room to reply in max_seq \(160\)"):
        ask(small, image=noise(100, 100), prompt=prompt)
    assert len(ask(small, image=noise(100, 10), prompt=prompt).text) == 10


def saved(picture, form, **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def transparent(picture):
    """The white paper becomes clear, and black under its alpha."""
    pixels = np.array(picture.convert("RGBA"))
    pixels[(pixels == 255).all(axis=-1)] = 0
    return Image.fromarray(pixels)


def as_a_phone_saves(picture, form, **options):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return saved(picture.transpose(Image.Transpose.ROTATE_90), form, exif=exif, **options)


BEST = {"quality": 100, "subsampling": 0}
FILES = {
    "png": lambda picture: saved(picture, "PNG"),
    "jpeg": lambda picture: saved(picture, "JPEG", **BEST),
    "webp": lambda picture: saved(picture, "WEBP", lossless=True),
    "clear png": lambda picture: saved(transparent(picture), "PNG"),
    "clear palette png": lambda picture: saved(transparent(picture).quantize(), "PNG"),
    "clear webp": lambda picture: saved(transparent(picture), "WEBP", lossless=True),
    "cmyk jpeg": lambda picture: saved(picture.convert("CMYK"), "JPEG", **BEST),
    "turned jpeg": lambda picture: as_a_phone_saves(picture, "JPEG", **BEST),
    "turned png": lambda picture: as_a_phone_saves(picture, "PNG"),
    "turned webp": lambda picture: as_a_phone_saves(picture, "WEBP", lossless=True),
    "grey png": lambda picture: saved(picture.convert("L"), "PNG"),
    "grey jpeg": lambda picture: saved(picture.convert("L"), "JPEG", quality=100),
    "grey clear png": lambda picture: saved(transparent(picture).convert("LA"), "PNG"),
    "grey 16-bit png": lambda picture: saved(
        Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257), "PNG"
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gets_the_answer_of_the_clean_picture(small, drawing, name):
    clean = np.asarray(drawing.convert("L").convert("RGB") if "grey" in name else drawing)
    image = msr.load_image(FILES[name](drawing))
    assert np.abs(image.numpy().astype(int) - clean).max() <= (4 if "jpeg" in name else 0)
    assert ask(small, image=image, prompt="Well?").text == ask(small, image=clean, prompt="Well?").text


def test_the_small_model_would_notice_a_picture_that_was_read_wrongly(small, drawing):
    wrong = [drawing.transpose(Image.Transpose.ROTATE_90), transparent(drawing), drawing.convert("L")]
    pictures = [np.asarray(picture.convert("RGB")) for picture in (drawing, *wrong)]
    assert len({ask(small, image=image, prompt="Well?").text for image in pictures}) == len(pictures)


def test_an_oversize_image_is_refused_as_a_file_and_as_pixels(small):
    with pytest.raises(msr.MediaError, match="80 megapixels"):
        msr.load_image(saved(Image.new("1", (9000, 9000)), "PNG"))
    with pytest.raises(msr.Refused, match="9000 x 9000, and the limit is 80 megapixels"):
        ask(small, image=np.zeros((9000, 9000, 3), np.uint8), prompt="Well?")
