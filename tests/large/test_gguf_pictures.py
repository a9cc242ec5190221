"""Pictures through a GGUF file and its mmproj, both made by llama.cpp's converter, against transformers.

It needs the dependency group `bench`.
"""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from msr_framework import testing

ROOT = Path(__file__).parents[2]
# The benchmarks import each other by their plain names.
sys.path.append(str(ROOT / "tests/benchmarks"))
import peer_llama  # noqa: E402

seeded, vision = (
    SimpleNamespace(**runpy.run_path(str(ROOT / "plugins/msr-llm/tests" / name)))
    for name in ("conftest.py", "test_vision.py")
)
make_checkpoint, encoder = seeded.make_checkpoint, vision.encoder
VOCAB = 640
# What the format has no key for is as in the published models.
CHANGES = {
    "qwen3.5": {"linear_value_head_dim": 32},
    "qwen3-vl": {},
    "gemma4-e2b": {"vocab_size_per_layer_input": VOCAB, "pad_token_id": 0},
    "gemma4-31b": {},
}


@pytest.mark.parametrize("name", CHANGES)
def test_embeddings_and_logits_are_transformers(make_checkpoint, encoder, tmp_path, name):
    row, kind, changes = vision.SEEING[name]
    family, settings = seeded.FAMILIES[row]
    folder = make_checkpoint(family, outer=kind.outer, **settings | changes | CHANGES[name], vocab_size=VOCAB)
    vision.seed_encoder(folder / "model.safetensors")
    controls, template = (
        [*kind.spellings, "<|im_start|>", "<|im_end|>"],
        vision.TEMPLATE.replace("MARK", kind.mark),
    )
    peer_llama.write_tokenizer(folder, "gemma-4" if "gemma" in name else "qwen2", VOCAB, controls, template)
    (folder / "chat_template.jinja").unlink()
    token = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(controls[0])
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_token_id": token}))
    sizes = {} if "gemma" in name else {"size": {"shortest_edge": 70 * 64, "longest_edge": 70 * 64}}
    getattr(transformers, kind.processor)(**kind.options | sizes).save_pretrained(folder)
    peer_llama.convert(folder, tmp_path / "model.gguf", "F32")
    # As published. Without it the converter would be told to leave that layer out, which is only for text.
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mtp_num_hidden_layers": 1}))
    peer_llama.convert(folder, tmp_path / "mmproj-model.gguf", "F32", "--mmproj")

    reference, images = vision.Reference(folder, kind), [vision.picture(200, 130), vision.picture(90, 140, 1)]
    config = vision.FP32 | {"max_tokens": 70}
    out = testing.run(encoder, {"image": images[0]}, artifact=tmp_path / "mmproj-model.gguf", config=config)
    vision.assert_encodes(out, *reference.encode(images[0]))

    turns = [vision.user("See ", None, " and ", None, "Which?")]
    for precision, tolerance in ("fp32", 2e-4), ("auto", 0.06):
        with vision.vision_chat(
            tmp_path, "cpu", precision, {"stages.vision.config.max_tokens": 70}
        ) as engine:
            noted = vision.record_logits(engine)
            engine.generate(messages=turns, images=images, sampling={"max_tokens": 20}, outputs=["text"])
        ((prompt, lines),) = noted.items()
        tokens, wanted = reference.logits(
            turns, images, [int(line[vision.LETTERS].argmax()) for line in lines]
        )
        assert list(prompt) == tokens
        assert ((torch.stack(lines) - wanted).norm(dim=1) / wanted.norm(dim=1)).median() < tolerance
