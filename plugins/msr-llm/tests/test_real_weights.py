import pytest
import torch
import transformers

import msr_framework as msr
from msr_framework import testing

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TEXT = "<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"


def test_greedy_fp32_equals_transformers_alone_and_batched(backbone, reference):
    prompts = ["Name a colour.", "Go on with this list:\n\n1. 北京\n2. 東京 🙂"]
    config = {"precision": "fp32", "max_tokens": 10}
    with testing.Harness(backbone, config=config, artifact=f"hf:{SMOLLM}", max_batch=2) as harness:
        outs = [harness.run({"prompt": prompts[0]}), *harness.run_many([{"prompt": p} for p in prompts])]
    expected = [reference(SMOLLM, prompt, 10)[0] for prompt in prompts]
    assert [out.values["text"] for out in outs] == [expected[0], *expected]


def test_the_chat_topology_answers_and_remembers_earlier_turns():
    with msr.Engine.load("chat", overrides={"stages.llm.artifact": f"hf:{SMOLLM}"}) as engine:
        question = "What is the capital of France?"
        answer = engine.generate(prompt=question, outputs=["text"])
        assert "Paris" in answer.text
        assert answer.response.stage_diagnostics["llm"]["stop_reason"] == "stop"
        history = [{"role": "user", "content": question}, {"role": "assistant", "content": answer.text}]
        assert "Rome" in engine.generate(messages=history, prompt="And of Italy?", outputs=["text"]).text


def image(seed, rows=64):
    embeds = 3 * torch.randn(rows, 576, generator=torch.Generator().manual_seed(seed))
    return {"image_text": IMAGE_TEXT, "image_embeds": embeds, "prompt": "Describe it."}


def test_image_embeddings_go_where_transformers_puts_them(backbone):
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    text = f"<|im_start|>User:{IMAGE_TEXT}Describe it.<end_of_utterance>\nAssistant:"
    tokens = tokenizer(text, return_tensors="pt").input_ids
    embeds = model.get_input_embeddings()(tokens).detach()
    embeds[tokens == model.config.image_token_id] = image(0)["image_embeds"]
    expected = tokenizer.decode(
        model.generate(inputs_embeds=embeds, max_new_tokens=6)[0], skip_special_tokens=True
    )
    out = testing.run(
        backbone, image(0), config={"precision": "fp32", "max_tokens": 6}, artifact=f"hf:{SMOLVLM}"
    )
    assert (out.values["text"], out.diagnostics["prompt_tokens"]) == (expected, tokens.shape[1])


@pytest.fixture(scope="module")
def vision(backbone):
    config = {"max_tokens": 16, "min_tokens": 16, "max_seq": 200, "temperature": 1.0, "seed": 0}
    with testing.Harness(backbone, config=config, artifact=f"hf:{SMOLVLM}") as harness:
        yield harness


def test_the_prefix_cache_tells_images_apart(vision):
    first, other, again, cached = (vision.run(image(seed)).values["text"] for seed in (0, 1, 0, 0))
    assert first == again == cached != other


def test_the_image_token_in_a_prompt_is_only_text(vision):
    assert vision.run({**image(0), "prompt": "What does <image> mean?"}).values["text"]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (image(0, rows=63), r"\(63, 576\).*64 image tokens"),
        ({**image(0), "image_embeds": torch.full((64, 576), torch.inf)}, "not finite"),
        ({**image(0, rows=256), "image_text": IMAGE_TEXT * 4}, "no room"),
    ],
)
def test_an_image_that_does_not_fit_names_the_cause(vision, inputs, cause):
    with pytest.raises((msr.Refused, msr.RequestFailed), match=cause):
        vision.run(inputs)
