"""msr-transformers on published weights, against sentence-transformers and transformers' pipelines."""

import base64
import json
import shlex
from difflib import SequenceMatcher
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from manual import pages, reader
from matplotlib import cbook
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import msr_framework as msr
import msr_transformers
from msr_framework import testing

ROOT = pages.ROOT
RUNNERS = {runner.name: runner for runner in msr_transformers.msr_runners()}
PARAGRAPHS = (ROOT / "tests/benchmarks/prose.txt").read_text("utf-8").strip().split("\n\n")
TEXTS = [
    *("", " padded \n", "Hi", "Wo ist der Bahnhof?", "東京は日本の首都です。", "I ❤️ naïve cafés!"),
    *PARAGRAPHS[0].split(". "),
    *PARAGRAPHS[1:7],
    " ".join(PARAGRAPHS),
]
NEWS = [
    "Angela Merkel met Emmanuel Macron in Strasbourg on Tuesday.",
    "Siemens and the World Health Organization opened an office in Kuala Lumpur, Malaysia.",
    "Nothing happened.",
]
CUT = {"options": {"truncate": True}}


def outcomes(runner, model, requests, **config):
    artifact = model if isinstance(model, Path) else f"hf:{model}"
    with testing.Harness(RUNNERS[runner], artifact=artifact, max_batch=32, config=config) as harness:
        return [outcome.values for outcome in (*harness.run_many(requests), harness.run(requests[-1]))]


def vectors(model, options, **config):
    requests = [{"text": text, "options": {"truncate": True, **options}} for text in [*TEXTS, TEXTS[7]]]
    return torch.cat([values["embedding"] for values in outcomes("hf.embed", model, requests, **config)])


def encoded(model, **options):
    return model.encode([*TEXTS, TEXTS[7], TEXTS[7]], convert_to_tensor=True, **options)


@pytest.fixture(scope="module")
def st():
    import sentence_transformers

    return sentence_transformers


@pytest.fixture(scope="module")
def photo():
    return msr.load_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
    ],
)
def test_vectors_are_sentence_transformers(model, st):
    found, wanted = vectors(model, {}), encoded(st.SentenceTransformer(model, device="cpu"))
    of_no_text, *others = F.cosine_similarity(found, wanted).tolist()
    print(model, "least cosine", min(others), "and of an empty text", of_no_text)
    # Plain BERT's two special tokens, with no text between them, are far more sensitive than any text.
    assert min(others) > 0.99 and of_no_text > (0.98 if model == "google-bert/bert-base-uncased" else 0.99)
    torch.testing.assert_close(found.norm(dim=1), wanted.norm(dim=1), rtol=0.03, atol=0)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_all_that_sentence_transformers_saves_is_read(include_prompt, st, tmp_path):
    modules, modes = st.sentence_transformer.modules, st.sentence_transformer.modules.Pooling.POOLING_MODES
    torch.manual_seed(0)
    parts = [
        modules.Transformer("sentence-transformers/all-MiniLM-L6-v2", max_seq_length=48),
        modules.Pooling(384, modes, include_prompt=include_prompt),
        modules.Dense(384 * len(modes), 96),
        modules.LayerNorm(96),
        modules.Dropout(),
        modules.Dense(96, 64, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    prompts = {"query": "Find this: ", "document": "A note. "}
    st.SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document").save(str(tmp_path))
    theirs = st.SentenceTransformer(str(tmp_path), device="cpu")
    torch.testing.assert_close(vectors(tmp_path, {}, precision="fp32"), encoded(theirs), atol=1e-4, rtol=0)
    wanted = encoded(theirs, prompt_name="query", truncate_dim=32, normalize_embeddings=True)
    found = vectors(tmp_path, {"prompt": "query", "dimensions": 32}, precision="fp32")
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_scores_are_the_cross_encoders_also_as_it_saves_itself(st, tmp_path):
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "When did the bakery open?"
    requests = [{"query": query, "text": text, **CUT} for text in TEXTS[1:]]
    st.CrossEncoder(model, activation_fn=torch.nn.Sigmoid(), max_length=40).save(str(tmp_path))
    for source, precision, error in ((model, "auto", 0.15), (model, "fp32", 1e-3), (tmp_path, "fp32", 1e-4)):
        wanted = st.CrossEncoder(str(source), device="cpu").predict([(query, text) for text in TEXTS[1:]])
        found = [values["score"] for values in outcomes("hf.rerank", source, requests, precision=precision)]
        assert found == pytest.approx([*wanted, wanted[-1]], abs=error)


def test_a_texts_labels_are_the_pipelines():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    wanted = transformers.pipeline("text-classification", model, device="cpu")(TEXTS, truncation=True)
    found = outcomes("hf.classify_text", model, [{"text": text, **CUT} for text in TEXTS])
    assert [values["scores"][0] for values in found[:-1]] == [pytest.approx(it, abs=0.05) for it in wanted]


def test_entities_are_the_pipelines_and_are_found_all_through_a_long_text():
    model, long = "dslim/bert-base-NER", " ".join(NEWS * 20)
    theirs = transformers.pipeline("ner", model, aggregation_strategy="first", device="cpu")
    requests = [{"text": text} for text in [*NEWS, long]]
    *found, whole, _ = outcomes("hf.entities", model, requests, max_tokens=128)
    for values, wanted in zip(found, theirs(NEWS), strict=True):
        spans = [(it["entity_group"], it["start"], it["end"]) for it in wanted]
        assert [(it["label"], it["start"], it["end"]) for it in values["entities"]] == spans
    names = [it["text"] for values in found for it in values["entities"]]
    assert "Kuala Lumpur" in names and [it["text"] for it in whole["entities"]] == names * 20


@pytest.mark.parametrize(
    ("model", "texts"),
    [
        ("google-t5/t5-small", [f"translate English to German: {text}" for text in NEWS]),
        ("google/flan-t5-small", [f"Translate to French: {text}" for text in NEWS]),
        ("facebook/bart-large-cnn", [" ".join(PARAGRAPHS[:2])]),
    ],
)
def test_a_rewrite_is_transformers(model, texts):
    requests = [{"text": text} for text in texts]
    exact, rounded = (outcomes("hf.rewrite", model, requests, precision=it)[:-1] for it in ("fp32", "auto"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    for text, one, other in zip(texts, exact, rounded, strict=True):
        row = theirs.generate(**tokenizer(text, return_tensors="pt"), max_length=142)[0]
        print(one, other)
        assert one["text"] == tokenizer.decode(row, skip_special_tokens=True).strip()
        assert SequenceMatcher(None, one["text"].split(), other["text"].split()).ratio() > 0.6


@pytest.mark.parametrize("model", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_a_photos_labels_are_the_pipelines(model, photo):
    processor = AutoImageProcessor.from_pretrained(model, backend="pil")
    theirs = transformers.pipeline("image-classification", model, image_processor=processor, device="cpu")
    parts = [photo, photo[:200], photo[350:, 180:340]]
    for part, values in zip(
        parts, outcomes("hf.classify_image", model, [{"image": it} for it in parts]), strict=False
    ):
        assert values["scores"][0] == pytest.approx(theirs(Image.fromarray(part.numpy()))[0], abs=0.03)


def test_curl_gets_every_terminal_of_the_two_examples_whole_and_streamed(tmp_path):
    portrait = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    asked = [f"photo -F image=@{shlex.quote(str(portrait))}", "retrieval -F prompt='Where is the spare key?'"]
    lines = ["msr serve docs/examples/retrieval docs/examples/photo"]
    lines += [
        f"curl --fail http://{reader.ADDRESS}/v1/run/{request} -F stream={stream}"
        for request in asked
        for stream in ("false", "true")
    ]
    _, *printed = reader.follow([pages.Example("page", "sh", line) for line in lines], tmp_path)
    photo, notes = (json.loads(answer)["outputs"] for answer in printed[::2])
    print(photo["text"], notes)
    person, tie = photo["parts"]
    assert person["label"] == "person" and "uniform" in person["closer"]["label"]
    assert tie["label"] == "tie" and "tie" in tie["closer"]["label"] and "Windsor tie" in photo["text"]
    left, top, right, bottom = tie["box"]
    crop = msr.load_image(base64.b64decode(photo["crops"][1].partition(",")[2]))
    assert crop.shape == (bottom - top, right - left, 3)
    assert "flowerpot" in notes["text"] and notes["sources"][0]["file"] == "house.md"
    for whole, stream in zip((photo, notes), printed[1::2], strict=True):
        *events, last = (json.loads(line[6:]) for line in stream.splitlines() if line)
        chunks = {name: [it["chunk"] for it in events if it["terminal"] == name] for name in whole}
        assert last["ok"] and "".join(chunks.pop("text")) == whole["text"]
        assert chunks == {name: [whole[name]] for name in chunks}


def test_detr_finds_what_it_finds_with_timm(photo):
    """The values are from transformers 5.17's pipeline, in an environment that had timm and torchvision."""
    wanted = [("person", 0.9992, [0, 41, 511, 598]), ("tie", 0.91118, [225, 445, 286, 531])]
    values, _ = outcomes("hf.detect", "facebook/detr-resnet-50", [{"image": photo}], precision="fp32")
    assert values["objects"] == [
        {"label": label, "score": pytest.approx(score, abs=1e-3), "box": pytest.approx(box, abs=1)}
        for label, score, box in wanted
    ]


def test_a_transcript_is_the_pipelines_and_a_long_one_loses_no_word():
    model, sound = "facebook/wav2vec2-base-960h", msr.Audio.load(ROOT / "docs/examples/question.ogg")
    theirs = transformers.pipeline("automatic-speech-recognition", model, device="cpu")
    wanted = theirs(sound.mono(16000).samples.numpy())["text"]
    long = msr.Audio(F.pad(sound.mono().samples, (0, sound.sample_rate // 2)).repeat(20), sound.sample_rate)
    many, one, _ = outcomes("hf.transcriber", model, [{"audio": long}, {"audio": sound}])
    assert "FRANCE" in wanted and one["text"] == wanted and many["text"] == " ".join([wanted] * 20)


def test_a_recogniser_with_a_decoder_takes_whispers_place():
    overrides = {"stages.asr.runner": "hf.transcriber", "stages.asr.artifact": "hf:openai/whisper-tiny"}
    sound = msr.Audio.load(ROOT / "docs/examples/question.ogg")
    theirs = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    with msr.Engine.load("transcribe", overrides=overrides) as engine:
        reply = engine.generate(audio=sound)
    assert reply.transcript == theirs(sound.mono(16000).samples.numpy())["text"].strip()
    assert "unreliable_seconds" not in reply.response.stage_diagnostics["asr"]
