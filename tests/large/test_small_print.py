"""`vision-chat` on its defaults reads small print as transformers does, on the published weights."""

import io

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import msr_framework as msr

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LINES = ["Harbour Road Cycles", "Invoice number: 73941", "New chain and brake pads", "Total due: 58.20"]
PROMPT = "What is the invoice number?"


def read_by_transformers(page):
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(MODEL),
        tokenizer,
        image_seq_len=model.model.image_seq_len,
        chat_template=tokenizer.chat_template,
    )
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[page], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True)


def test_small_print_is_read_as_transformers_reads_it():
    page = Image.new("RGB", (1600, 800), "white")
    ImageDraw.Draw(page).text((60, 60), "\n".join(LINES), "black", ImageFont.load_default(16), spacing=12)
    page.save(file := io.BytesIO(), "PNG")
    with msr.Engine.load("vision-chat", overrides={"lanes.think.device": "cpu"}) as engine:
        fields = {"image": msr.load_image(file.getvalue()), "prompt": PROMPT, "sampling": {"max_tokens": 16}}
        text = engine.generate(**fields, outputs=["text"]).text
    assert "73941" in text
    assert text == read_by_transformers(page)
