"""Seeded checkpoints of the real architectures, saved as transformers saves them."""

import contextlib
import functools
import json
import random
import string

import pytest
import torch
from safetensors.torch import save_file

import msr_framework as msr
import msr_transformers
from msr_framework import testing

WORDS = str.split("the a dog cat river bank money runs sleeps under over green old query passage is of and")
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
ENCODER = SMALL | {"max_position_embeddings": 66, "pad_token_id": 1}
SEQ2SEQ = {
    **{"d_model": 64, "max_position_embeddings": 64, "decoder_start_token_id": 0, "forced_eos_token_id": 2},
    **{f"{half}_layers": 2 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 4 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 96 for half in ("encoder", "decoder")},
}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
SOUND = SMALL | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
SHAPES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "electra"), ENCODER),
    "distilbert": {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96, "max_position_embeddings": 64},
    "modernbert": ENCODER | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0},
    "qwen3": DECODER,
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 1,
    },
    "bart": SEQ2SEQ,
    "marian": SEQ2SEQ,
    "vit": SMALL | {"image_size": 32, "patch_size": 8},
    "resnet": {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "yolos": SMALL | {"image_size": [32, 48], "patch_size": 16, "num_detection_tokens": 12},
    "wav2vec2": SOUND,
    "moonshine": {
        **{
            "hidden_size": 64,
            "intermediate_size": 96,
            "decoder_start_token_id": 0,
            "tie_word_embeddings": False,
        },
        **{f"{half}_num_hidden_layers": 2 for half in ("encoder", "decoder")},
        **{f"{half}_num_attention_heads": 4 for half in ("encoder", "decoder")},
    },
}


def word_pieces(has_types):
    import transformers
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    letters = string.ascii_lowercase + string.digits
    names = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *(f"##{it}" for it in letters), *".,:?", *WORDS]
    tokenizer = Tokenizer(models.WordPiece({name: n for n, name in enumerate(dict.fromkeys(names))}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    # As in all-MiniLM-L6-v2's file, where it would cut texts for whoever does not switch it off.
    tokenizer.enable_truncation(16)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **{f"{name.lower()}_token": f"[{name}]" for name in ("CLS", "PAD", "SEP", "UNK")},
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        model_max_length=64,
    )


def readers(kind, settings):
    """What turns a request into the model's input."""
    import transformers

    if kind in ("vit", "resnet"):
        return [transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})]
    if kind == "yolos":
        return [transformers.YolosImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 96})]
    if kind in ("wav2vec2", "moonshine"):
        masks = kind == "moonshine" or settings.get("feat_extract_norm") == "layer"
        return [transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masks), word_pieces(False)]
    return [word_pieces(kind in ("bert", "electra"))]


@pytest.fixture(autouse=True)
def one_thread():
    """These models are so small that a second thread only costs, and badly so on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a model of that type, with the head of `AutoModel` + `head`. Do not change it."""
    import transformers

    @functools.cache
    def make(kind, head, described):
        settings, folder = SHAPES[kind] | json.loads(described), tmp_path_factory.mktemp(kind)
        parts = readers(kind, settings)
        if hasattr(parts[-1], "vocab"):
            settings = {"vocab_size": len(parts[-1]), "pad_token_id": 1, "eos_token_id": 2} | settings
        if names := settings.pop("labels", None):
            settings["id2label"] = dict(enumerate(names))
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = getattr(transformers, f"AutoModel{head}").from_config(config)
        # As they are made, biases are 0, norms are 1, and attention is so flat that no mistake would show.
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.dim() == 2 and kind != "t5":
                    weight.normal_(0, 0.3 if "embed" in name else weight.shape[1] ** -0.5)
                elif weight.dim() == 1:
                    weight.add_(0.05 * torch.randn_like(weight))
        for part in (model, *parts):
            part.save_pretrained(folder)
        return folder

    return lambda kind, head="", **settings: make(kind, head, json.dumps(settings))


@pytest.fixture
def changed(tmp_path_factory):
    """Gives a copy of a checkpoint with these files. A dict is merged into JSON, and None removes a file."""

    def change(source, files):
        folder = tmp_path_factory.mktemp("changed")
        for file in source.iterdir():
            (folder / file.name).write_bytes(file.read_bytes())
        for name, content in files.items():
            (file := folder / name).parent.mkdir(exist_ok=True)
            if content is None:
                file.unlink()
            elif name.endswith(".safetensors"):
                save_file(content, file)
            else:
                before = json.loads(file.read_text()) if file.exists() else None
                file.write_text(json.dumps(before | content if before else content))
        return folder

    return change


@pytest.fixture(scope="session")
def runners():
    return {runner.name.removeprefix("hf."): runner for runner in msr_transformers.msr_runners()}


@pytest.fixture
def stage(runners):
    """Gives a harness of that runner and checkpoint."""
    with contextlib.ExitStack() as stack:

        def load(name, artifact, device="cpu", max_batch=16, **config):
            options = {"artifact": artifact, "device": device, "max_batch": max_batch, "config": config}
            return stack.enter_context(testing.Harness(runners[name], **options))

        yield load


@pytest.fixture(scope="session")
def texts():
    """Of 3 to 50 tokens, in no order."""
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=count)) for count in (7, 1, 48, 20, 3, 21, 7, 35, 2, 19, 47, 11)]


@pytest.fixture(scope="session")
def reference():
    """Gives a function from a text, or a pair, to the outputs of transformers' own model, for it alone."""
    import transformers

    @functools.cache
    def load(folder, head=""):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)

        @torch.inference_mode()
        def run(*text, **options):
            return model(**tokenizer(*text, return_tensors="pt", **options))

        run.tokenizer, run.model = tokenizer, model
        return run

    return load


@pytest.fixture(scope="session")
def pictures():
    """Blotches of colour, in several sizes. Some have a side of three pixels, like the axis of colours."""
    chance = torch.Generator().manual_seed(0)
    sizes = [(60, 90), (90, 60), (3, 5), (60, 90), (33, 33)]
    blotches = [255 * torch.rand(1, 3, 3, 3, generator=chance) for _ in sizes]
    scaled = [
        torch.nn.functional.interpolate(*pair, mode="bilinear") for pair in zip(blotches, sizes, strict=True)
    ]
    return [one[0].permute(1, 2, 0).to(torch.uint8) for one in scaled]


@pytest.fixture(scope="session")
def sounds():
    chance = torch.Generator().manual_seed(0)
    return [msr.Audio(0.1 * torch.randn(n, generator=chance), 16000) for n in (16000, 15000, 4000, 16000)]
