"""Pictures through `llm.vision` and `llm.backbone`, held to transformers on small seeded checkpoints."""

import functools
import json
import math
import shutil

import attrs
import gguf
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import msr_framework as msr
import msr_llm
from msr_framework import testing

pytestmark = pytest.mark.slow

IMAGE, OPEN, CLOSE, VOCAB = 259, 260, 261, 262
LETTERS = slice(94)
TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@attrs.frozen
class Kind:
    """What a family's checkpoint has for pictures."""

    spellings: tuple
    """Of IMAGE, OPEN and CLOSE."""
    mark: str
    outer: dict
    processor: str
    options: dict


# Heads of 24, like the 72 of the larger published encoders, are no multiple of a kernel's 16.
TOWER = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
QWEN = Kind(
    ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"vision_config": QWEN_TOWER, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE},
    "Qwen2VLImageProcessorPil",
    {"patch_size": 4, "size": {"shortest_edge": 4 * 8**2, "longest_edge": 600 * 8**2}},
)
QWEN_VL = attrs.evolve(
    QWEN, outer=QWEN.outer | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]}}
)
GEMMA3 = Kind(
    ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    "<start_of_image>",
    {
        "vision_config": TOWER | LAYERS | {"image_size": 64, "vision_use_head": False},
        # More than the window of 24, and than a feed of the C code.
        "mm_tokens_per_image": 64,
        "boi_token_index": OPEN,
        "eoi_token_index": CLOSE,
    },
    "Gemma3ImageProcessorPil",
    {"size": {"height": 64, "width": 64}},
)
GEMMA4_TOWER = TOWER | LAYERS | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 840}
GEMMA4_E2B = Kind(
    ("<|image|>", "<|image>", "<image|>"),
    "<|image|>",
    {"vision_config": GEMMA4_TOWER | {"use_clipped_linears": True}},
    "Gemma4ImageProcessorPil",
    {"patch_size": 4, "max_soft_tokens": 70},
)
GEMMA4_31B = attrs.evolve(GEMMA4_E2B, outer={"vision_config": GEMMA4_TOWER | {"standardize": True}})
# A row of conftest's families, its kind, and any changes to its text model.
SEEING = {
    "qwen3.5": ("qwen3.5, wrapped", QWEN, {"max_position_embeddings": 2048}),
    "qwen3.5-moe": ("qwen3.5-moe, wrapped", QWEN, {}),
    "qwen3-vl": ("qwen3-vl", QWEN_VL, {"num_hidden_layers": 3}),
    "qwen3-vl-moe": ("qwen3-vl-moe", QWEN_VL, {}),
    "gemma3": ("gemma3, wrapped", GEMMA3, {}),
    "gemma4-e2b": ("gemma4-e2b, wrapped", GEMMA4_E2B, {"vocab_size_per_layer_input": VOCAB}),
    "gemma4-31b": ("gemma4-31b, wrapped", GEMMA4_31B, {}),
}
ENCODERS = [name for name in SEEING if "moe" not in name]
FP32 = {"precision": "fp32"}


def picture(width, height, seed=0):
    """Patches of colour with some noise, so that its tokens differ."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height), 0)
    return np.asarray(coarse) + rng.integers(0, 56, (height, width, 3), np.uint8)


def seed_encoder(file):
    """transformers starts an encoder with tables of ones, a projection of zeros, and no clipping."""
    weights, generator = load_file(file), torch.Generator().manual_seed(0)
    for name, tensor in sorted(weights.items()):
        if not any(part in name for part in ("visual.", "vision", "multi_modal")):
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() == 0:
            weights[name] = (1.5 + noise.abs()) * (1 if name.endswith("max") else -1)
        elif tensor.dim() == 1:
            weights[name] = 0.2 * noise + name.endswith(("weight", "scale")) - 0.6 * ("q_norm" in name)
        else:
            weights[name] = noise * (0.5 if "pos" in name else tensor[0].numel() ** -0.5)
    save_file(weights, file, {"format": "pt"})


class Reference:
    """A checkpoint, with transformers' model and image processor for it."""

    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = getattr(transformers, kind.processor).from_pretrained(folder)
        maker = transformers.AutoModelForImageTextToText
        self.model = maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def pixels(self, images, **options):
        """The model's inputs for the images, and the text that the processor puts in each one's place."""
        inputs = dict(self.processor(list(map(Image.fromarray, images)), return_tensors="pt", **options))
        token, before, after = self.kind.spellings
        if "image_grid_thw" in inputs:
            return inputs, [token * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
        if inputs.pop("num_crops", None) is not None:
            return inputs, [f"\n\n{before}{token * 64}{after}\n\n"] * len(images)
        return inputs, [before + token * int(n) + after for n in inputs.pop("num_soft_tokens_per_image")]

    @torch.no_grad()
    def encode(self, image, **options):
        inputs, (text,) = self.pixels([image], **options)
        output = self.model.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        levels = [(torch.cat(it) if isinstance(it, tuple) else it).reshape(-1, 64) for it in levels]
        return text, torch.stack(levels, 1).squeeze(1)

    @torch.no_grad()
    def logits(self, messages, images, reply):
        """The prompt's tokens, and the logits from which each token of the reply is chosen."""
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs, texts = self.pixels(images) if images else ({}, [])
        first, *rest = text.split(self.kind.spellings[0] if self.kind.mark != GEMMA3.mark else self.kind.mark)
        prompt = self.tokenizer.encode(first + "".join(map("".join, zip(texts, rest, strict=True))))
        tokens = torch.tensor([prompt + reply[:-1]])
        inputs["token_type_ids" if self.kind is GEMMA3 else "mm_token_type_ids"] = (
            tokens == self.model.config.image_token_id
        ).long()
        self.model.model.rope_deltas = None
        return prompt, self.model(tokens, **inputs, use_cache=False).logits[0, len(prompt) - 1 :]


@pytest.fixture(scope="module")
def seeing(make_checkpoint, families):
    @functools.cache
    def make(name):
        row, kind, changes = SEEING[name]
        family, settings = families[row]
        outer = kind.outer | {"image_token_id": IMAGE}
        folder = make_checkpoint(family, legible=True, outer=outer, **settings | changes, vocab_size=VOCAB)
        seed_encoder(folder / "model.safetensors")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(list(kind.spellings), special_tokens=True)
        tokenizer.chat_template = TEMPLATE.replace("MARK", kind.mark)
        tokenizer.save_pretrained(folder)
        getattr(transformers, kind.processor)(**kind.options).save_pretrained(folder)
        return Reference(folder, kind)

    return make


@pytest.fixture(scope="module")
def encoder():
    return msr_llm.msr_runners()[1]


def assert_encodes(out, text, embeds, tolerance=1e-4):
    assert out.values["placeholder"].replace("\v", "") == text
    assert out.values["embeds"].shape == embeds.shape
    assert (out.values["embeds"] - embeds).norm(dim=-1).max() < tolerance * embeds.norm(dim=-1).mean()


@pytest.mark.parametrize("name", ENCODERS)
def test_any_shape_gives_transformers_placeholder_and_embeddings(encoder, seeing, name, device):
    reference = seeing(name)
    with testing.Harness(encoder, artifact=reference.folder, config=FP32, device=device) as harness:
        # The last is scaled down, and has enough of Qwen's patches to be worked on in bands.
        for size in (50, 30), (27, 90), (1, 1), (199, 1), (2, 300), (333, 201):
            tolerance = 1e-4 if device == "cpu" else 2e-3
            assert_encodes(
                harness.run({"image": picture(*size)}), *reference.encode(picture(*size)), tolerance
            )


@pytest.mark.parametrize("name", ENCODERS)
def test_the_default_precision_is_close_and_a_second_start_reads_no_weights(
    encoder, seeing, name, device, monkeypatch
):
    reference, inputs = seeing(name), {"image": picture(200, 130)}
    first = testing.run(encoder, inputs, artifact=reference.folder, device=device)
    wanted = reference.encode(inputs["image"])
    assert_encodes(first, *wanted, tolerance=0.1)
    if device == "cpu":
        as_on_a_gpu = testing.run(encoder, inputs, artifact=reference.folder, config={"precision": "bf16"})
        assert_encodes(as_on_a_gpu, *wanted, tolerance=0.1)
        monkeypatch.delattr("msr_framework.modeling.Tensors.stored")
        second = testing.run(encoder, inputs, artifact=reference.folder)
        assert torch.equal(first.values["embeds"], second.values["embeds"])


@pytest.mark.parametrize(
    ("name", "most", "options"),
    [
        ("qwen3.5", 20, {"size": {"shortest_edge": 256, "longest_edge": 20 * 64}}),
        ("gemma4-e2b", 140, {"max_soft_tokens": 140}),
    ],
)
def test_max_tokens_bounds_every_picture(encoder, seeing, name, most, options):
    reference = seeing(name)
    with testing.Harness(encoder, artifact=reference.folder, config=FP32 | {"max_tokens": most}) as harness:
        image = picture(300, 200)
        assert_encodes(harness.run({"image": image}), *reference.encode(image, **options))
        # transformers refuses these for Qwen.
        for size in (1, 5000), (65535, 1):
            out = harness.run({"image": picture(*size)})
            assert len(out.values["embeds"]) == out.diagnostics["image_tokens"] == most


def test_a_published_limit_of_16_megapixels_gives_way_to_1024_tokens(encoder, seeing, tmp_path):
    file = shutil.copytree(seeing("qwen3.5").folder, tmp_path / "model") / "preprocessor_config.json"
    size = {"shortest_edge": 256, "longest_edge": 2**24}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": size}))
    with testing.Harness(encoder, artifact=file.parent) as harness:
        steps, step_cohort = [], harness.stage.step_cohort
        harness.stage.step_cohort = lambda seats: steps.append(1) or step_cohort(seats)
        assert harness.run({"image": picture(900, 900)}).diagnostics["image_tokens"] == 1024
    # Each of three blocks goes over 4,096 patches twice, in four bands.
    assert len(steps) >= 24


def test_recent_pictures_are_kept_by_their_content_within_cache_mib(encoder, seeing):
    # Each takes 0.42 MiB.
    one, two, three = (picture(192, 192, seed) for seed in range(3))
    with testing.Harness(encoder, artifact=seeing("qwen3-vl").folder, config={"cache_mib": 1}) as harness:

        def encoded(**inputs):
            return harness.run(inputs).diagnostics["tiles"]

        assert [encoded(image=one), encoded(images=[one.copy()], image=two), encoded(image=one)] == [1, 1, 0]
        assert [encoded(image=three), encoded(images=[one, three]), encoded(image=two)] == [1, 0, 1]
        assert encoded(image=two.reshape(96, 384, 3)) == 1


def test_the_encoder_conforms(encoder, seeing):
    examples = [{"image": picture(100, 30)}, {"images": [picture(50, 60), picture(160, 160)]}]
    testing.check_conformance(encoder, examples, artifact=seeing("qwen3-vl").folder, config={"cache_mib": 0})


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("qwen3.5", {"tiles_per_side": 2}, "tiles_per_side does not apply .* set config.max_tokens"),
        ("gemma3", {"max_tokens": 70}, "max_tokens does not apply .* one size"),
        ("gemma4-e2b", {"max_tokens": 100}, r"one of \(70, 140, 280, 560, 1120\), not 100"),
    ],
)
def test_a_size_that_the_model_cannot_follow_is_refused(encoder, seeing, name, config, cause):
    with pytest.raises(msr.LoadError, match=cause):
        testing.Harness(encoder, artifact=seeing(name).folder, config=config)


def test_a_model_without_an_encoder_is_refused_by_name(encoder, family_checkpoint, tmp_path):
    with pytest.raises(msr.LoadError, match="'gemma3_text' checkpoint has no image encoder"):
        testing.Harness(encoder, artifact=family_checkpoint("gemma3"))
    for name, keys, artifact, cause in [
        ("model.gguf", {}, "", "no mmproj file beside them"),
        (
            "mmproj-f16.gguf",
            {"clip.projector_type": "gemma3"},
            "",
            "projector 'gemma3' is not .* safetensors",
        ),
        ("mmproj-f32.gguf", {}, "", "2 mmproj files; add /NAME"),
        ("other.gguf", {}, "other.gguf", "holds no image encoder; give this stage the model's mmproj"),
    ]:
        writer = gguf.GGUFWriter(tmp_path / name, "clip")
        writer.add_bool("clip.has_vision_encoder", bool(keys))
        for key, value in keys.items():
            writer.add_string(key, value)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
        with pytest.raises(msr.LoadError, match=cause):
            testing.Harness(encoder, artifact=tmp_path / artifact)


def vision_chat(folder, device="cpu", precision="auto", changes=(), **llm):
    """The shipped topology without its voice. Only the backbone is in `precision`."""
    overrides = {f"stages.{stage}.artifact": str(folder) for stage in ("vision", "llm")}
    overrides |= {"lanes.think.device": device, "stages.vision.config.precision": "fp32"}
    overrides |= {
        f"stages.llm.config.{key}": value for key, value in (llm | {"precision": precision}).items()
    }
    config = msr.MultiStageConfig.load(msr.find_topology("vision-chat"), overrides | dict(changes))
    stages = {name: config.stages[name] for name in ("vision", "llm")}
    terminals = {name: it for name, it in config.terminals.items() if name != "audio"}
    return msr.Engine.load(attrs.evolve(config, stages=stages, terminals=terminals))


def record_logits(engine):
    """Makes the back end greedy over the letters. It notes, by prompt, the logits of each token's choice."""
    backend, noted, rows = engine.stage("llm")._engine._backend, {}, {}
    begin, draw, on_gpu = backend.begin, backend.step, backend.name == "cuda"
    if on_gpu:
        # It then reads only what it is fed, and keeps the logits of a row that is constrained.
        backend._least_to_run_ahead = math.inf

    def noting_begin(row, prompt, sampling, eos, constrained):
        rows[row] = noted[tuple(prompt)] = []
        begin(row, prompt, sampling, eos, constrained or on_gpu)

    def forward(feeds):
        if not on_gpu:
            return backend.forward(feeds)
        draw(feeds)
        return [backend._sampler._kept[feed.row] for feed in feeds if feed.sample]

    def step(feeds):
        lines = [line.float().cpu().clone() for line in forward(feeds)]
        for feed, line in zip((it for it in feeds if it.sample), lines, strict=True):
            rows[feed.row].append(line)
        return [int(line[LETTERS].argmax()) for line in lines]

    backend.begin, backend.step = noting_begin, step
    return noted


def user(*parts):
    content = [{"type": "image"} if it is None else {"type": "text", "text": it} for it in parts]
    return {"role": "user", "content": content}


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("name", SEEING)
def test_logits_are_transformers_alone_batched_on_a_follow_up_and_in_a_small_cache(
    seeing, name, precision, device
):
    reference, errors = seeing(name), []
    wide, tall, small = picture(90, 50), picture(30, 70, 1), picture(20, 20, 2)

    def ask(*chats):
        payloads = [{"request:messages": turns, "request:images": images or None} for turns, images in chats]
        sampling, channels = {"request:sampling": {"max_tokens": 20}}, [msr.StreamChannel() for _ in chats]
        requests = [engine.submit(it | sampling, msr.Sinks(text=to)) for it, to in zip(payloads, channels)]  # noqa: B905
        texts, responses = list(map("".join, channels)), [request.result() for request in requests]
        assert [response.error for response in responses] == [""] * len(chats)
        for (turns, images), text in zip(chats, texts, strict=True):
            prompt, wanted = reference.logits(turns, images, reference.tokenizer.encode(text))
            errors.append((torch.stack(noted[tuple(prompt)]) - wanted).norm(dim=1) / wanted.norm(dim=1))
        return texts[0], responses[0].stage_diagnostics

    # Of the batch below, it holds two at most.
    with vision_chat(reference.folder, device, precision, max_seq=320, cache_tokens=320) as engine:
        # On a GPU a hybrid keeps a state every 64 tokens, and this puts one after the picture.
        question = "What is it, and what can be said of its colours?"
        noted, turns = record_logits(engine), [user("See ", None, question)]
        text, first = ask((turns, [wide]))
        assert first["llm"]["backend"] == (
            "torch" if precision == "fp32" else {"cpu": "native"}.get(device, device)
        )

        turns += [{"role": "assistant", "content": text}, user("And this?", None)]
        _, second = ask((turns, [wide, tall]))
        assert second["vision"]["tiles"] == 1
        if precision == "auto":
            assert second["llm"]["cached_tokens"] > first["vision"]["image_tokens"]

        ask(
            ([user(None, None, "Which?")], [tall, wide]),
            ([user("No picture at all.")], []),
            # The same tokens as the first at first, and another picture.
            ([user("See ", None, "And it?")], [wide[::-1].copy()]),
            ([user(None)], [small]),
            ([user("One ", None, " two ", None)], [small, tall]),
        )
    errors = torch.stack(errors)
    if precision == "fp32":
        assert errors.max() < (2e-4 if device == "cpu" else 5e-3)
    else:
        # Rounding may choose another expert for a token, so each reply is judged by its median.
        assert errors.median(1).values.max() < 0.06


def test_a_picture_goes_with_a_schema_and_with_tools_and_other_media_are_refused(seeing):
    schema = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
    schema |= {"additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    with vision_chat(seeing("qwen3.5").folder) as engine:
        ask = functools.partial(engine.generate, image=picture(20, 20), prompt="A cat?")
        assert json.loads(ask(sampling={"json_schema": schema}).text).keys() == {"cat"}
        (call,) = ask(
            tools=tools, sampling={"tool_choice": "required", "parallel_tool_calls": False}
        ).tool_calls
        assert call["function"]["name"] == "note" and json.loads(call["function"]["arguments"]).keys() == {
            "cat"
        }
        for kind in ("video", "audio"):
            with pytest.raises(msr.Refused, match=f"has the type '{kind}'"):
                ask(messages=[{"role": "user", "content": [{"type": kind}]}])
