import attrs
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import msr_framework as msr
import msr_smolvlm

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>{% endfor %}assistant:"
)
CONTROLS = ["<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
GRID = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SMALL_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 8,
}
SMALL_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.15,
}


def byte_tokenizer():
    """A token for each byte, then the control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS + GRID)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end_of_utterance>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def encoder():
    return msr_smolvlm.msr_runners()[0]


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Saves a seeded model in the published layout, and gives its folder."""

    def make(family="idefics3", vision=SMALL_VISION, text=SMALL_TEXT, device="cpu", shard_size="2GB"):
        folder, tokenizer = tmp_path_factory.mktemp(family), byte_tokenizer()
        config = transformers.AutoConfig.for_model(
            family,
            vision_config=dict(vision),
            text_config=text | {"model_type": "llama", "max_position_embeddings": 8192, "eos_token_id": 257},
            scale_factor=4,
            image_token_id=256,
            pad_token_id=None,
        )
        with torch.random.fork_rng(), torch.no_grad(), torch.device(device):
            torch.manual_seed(0)
            model = transformers.AutoModelForImageTextToText.from_config(config)
            # Fresh norms are all ones and fresh biases all zeros, which would hide a loader that skips them.
            for parameter in model.parameters():
                if parameter.dim() == 1:
                    parameter.add_(0.1 * torch.randn_like(parameter))
            # Every token that can be chosen is then a letter or a sign, so equal text means equal tokens.
            model.lm_head.weight[94:] = 0
        model.save_pretrained(folder, max_shard_size=shard_size)
        tokenizer.save_pretrained(folder)
        tile = vision["image_size"]
        sizes = {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}
        Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def tiny(make_checkpoint):
    return make_checkpoint()


@pytest.fixture(scope="session")
def noise():
    def make(width, height, seed=0):
        return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)

    return make


@pytest.fixture(scope="session")
def drawing():
    """A red disc and a blue square on white. No turn or flip leaves it the same."""
    picture = Image.new("RGB", (480, 320), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((30, 30, 250, 250), fill="red")
    pen.rectangle((320, 176, 447, 303), fill="blue")
    return picture


@pytest.fixture(scope="session")
def vision_chat():
    """The shipped topology, with another checkpoint if one is given, and without its voice."""

    def load(folder=None, overrides=(), *, fp32=False):
        overrides = dict(overrides)
        if fp32:
            overrides |= {f"stages.{stage}.config.precision": "fp32" for stage in ("vision", "llm")}
        if folder is not None:
            overrides |= {f"stages.{stage}.artifact": str(folder) for stage in ("vision", "llm")}
        config = msr.MultiStageConfig.load(msr.find_topology("vision-chat"), overrides)
        stages = {name: config.stages[name] for name in ("vision", "llm")}
        return attrs.evolve(config, stages=stages, terminals={"text": config.terminals["text"]})

    return load


class Reference:
    """transformers' own processor and model."""

    def __init__(self, source, device="cpu", dtype=torch.float32):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=dtype).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.processor = transformers.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(source),
            tokenizer,
            image_seq_len=self.model.model.image_seq_len,
            chat_template=tokenizer.chat_template,
        )

    def inputs(self, text, image, tiles_per_side):
        options = {}
        if image is not None:
            options["images"] = [Image.fromarray(np.asarray(image))]
        if tiles_per_side is not None:
            tile = self.model.config.vision_config.image_size
            options["size"] = {"longest_edge": tiles_per_side * tile}
        return self.processor(text=text, return_tensors="pt", **options).to(self.model.device)

    @torch.no_grad()
    def encode(self, image, tiles_per_side=None):
        """The placeholder and the embeddings."""
        inputs = self.inputs("<image>", image, tiles_per_side)
        features = self.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
        embeds = torch.cat(list(features.pooler_output))
        return self.processor.decode(inputs["input_ids"][0]), embeds.cpu()

    def reply(self, prompt, image=None, messages=(), *, max_tokens, tiles_per_side=None):
        """The greedy text, and the prompt's length in tokens."""
        turns = [*messages, {"role": "user", "content": prompt}]
        turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        if image is not None:
            turns[-1]["content"].insert(0, {"type": "image"})
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = self.inputs(text, image, tiles_per_side)
        length = inputs["input_ids"].shape[1]
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return self.processor.decode(output[0, length:], skip_special_tokens=True), length


@pytest.fixture(scope="session")
def reference():
    return Reference
