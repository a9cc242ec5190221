"""Every runner on a GPU, against the same seeded checkpoint in fp32 on the CPU. Nothing is downloaded."""

import random
from difflib import SequenceMatcher

import pytest
import torch
import torch.nn.functional as F

import msr_framework as msr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
#: The GPU's attention takes no heads of this width, as TinyBERT has.
ODD_HEADS = {"hidden_size": 104}
LABELS = ["O", "B-X", "I-X"]
PRECISIONS = pytest.mark.parametrize(("precision", "error"), [("fp32", 2e-3), ("auto", 0.03)])


@pytest.fixture
def both(stage):
    """Gives each request's values from the GPU, in a batch and then alone, beside those from the CPU."""

    def run(name, folder, requests, precision, **config):
        gpu = stage(name, folder, "cuda", precision=precision, **config)
        found = [*gpu.run_many(requests), *map(gpu.run, requests)]
        wanted = stage(name, folder, precision="fp32", **config).run_many(requests) * 2
        return [(one.values, other.values) for one, other in zip(found, wanted, strict=True)]

    return run


def by_label(values):
    return {it["label"]: it["score"] for it in values["scores"]}


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.99999), ("auto", 0.995)])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("bert", MINILM),
        ("bert", ODD_HEADS),
        ("roberta", {}),
        ("distilbert", {}),
        ("mpnet", {}),
        ("qwen3", {}),
        ("t5", {}),
    ],
)
def test_vectors(kind, shape, precision, least, checkpoint, both, texts):
    for found, wanted in both("embed", checkpoint(kind, **shape), [{"text": it} for it in texts], precision):
        assert found["embedding"].dtype == torch.float32
        assert F.cosine_similarity(found["embedding"], wanted["embedding"]) > least


def test_every_way_of_pooling_and_a_dense_layer(checkpoint, changed, both, texts):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    kinds = {"": "Transformer", "1": "Pooling", "2": "Dense", "3": "Normalize"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds.items()
        ],
        "1/config.json": {"pooling_mode": modes},
        "2/config.json": {"in_features": 384, "out_features": 384, "bias": False},
        "2/model.safetensors": {"linear.weight": torch.eye(384) / 8},
    }
    requests = [{"text": text} for text in (*texts, " ".join(texts))]
    for found, wanted in both(
        "embed", changed(checkpoint("bert"), files), requests, "fp32", long_text="pieces"
    ):
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_long_list_through_the_topology(checkpoint, texts):
    many, vectors = random.Random(0).choices(texts, k=600), []
    for device in ("cuda", "cpu"):
        folder = str(checkpoint("bert", **MINILM))
        overrides = {
            "stages.embed.artifact": folder,
            "stages.embed.max_batch": 256,
            "lanes.main.device": device,
        }
        with msr.Engine.load("embed", overrides=overrides) as engine:
            vectors.append(engine.generate(texts=many).embeddings)
    assert F.cosine_similarity(*vectors).min() > 0.995


@PRECISIONS
@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_a_reranker_and_a_classifier(kind, precision, error, checkpoint, both, texts):
    folder = checkpoint(kind, "ForSequenceClassification", labels=["fit"])
    for found, wanted in both("rerank", folder, [{"query": "a dog", "text": it} for it in texts], precision):
        assert found == pytest.approx(wanted, abs=error)
    folder = checkpoint(kind, "ForSequenceClassification", labels=LABELS)
    for found, wanted in both("classify_text", folder, [{"text": it} for it in texts], precision):
        assert by_label(found) == pytest.approx(by_label(wanted), abs=error)


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1), ("auto", 0.9)])
def test_entities(precision, share, checkpoint, both, texts):
    folder, requests = (
        checkpoint("bert", "ForTokenClassification", labels=LABELS),
        [{"text": it} for it in texts],
    )
    found, wanted = (
        {
            (n, it["label"], it["start"], it["end"])
            for n, values in enumerate(side)
            for it in values["entities"]
        }
        for side in zip(*both("entities", folder, requests, precision), strict=True)
    )
    assert len(found & wanted) >= share * len(found | wanted) > 10


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1), ("auto", 0.5)])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_rewrite(kind, precision, share, checkpoint, both, texts):
    """A seeded model is often close to a tie, which bf16 may break the other way."""
    folder = checkpoint(kind, "ForSeq2SeqLM", tie_word_embeddings=False)
    pairs = both("rewrite", folder, [{"text": it} for it in texts], precision, max_new_tokens=4, beams=2)
    assert sum(found == wanted for found, wanted in pairs) >= share * len(pairs)
    assert any(found["text"] for found, _ in pairs)


@PRECISIONS
def test_pictures(precision, error, checkpoint, both, pictures):
    requests = [{"image": picture} for picture in pictures]
    for kind in ("vit", "resnet"):
        folder = checkpoint(kind, "ForImageClassification", labels=LABELS)
        for found, wanted in both("classify_image", folder, requests, precision):
            assert by_label(found) == pytest.approx(by_label(wanted), abs=error)
    folder = checkpoint("yolos", "ForObjectDetection", labels=LABELS)
    for pair in both("detect", folder, requests, precision, threshold=0.0):
        found, wanted = ([it["score"] for it in values["objects"]] for values in pair)
        assert found == pytest.approx(wanted, abs=error) and len(pair[0]["crops"]) == 12


@pytest.mark.parametrize(("precision", "share"), [("fp32", 0.9), ("auto", 0.6)])
@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [("wav2vec2", "ForCTC", {"feat_extract_norm": "layer"}), ("moonshine", "ForSpeechSeq2Seq", {})],
)
def test_speech(kind, head, settings, precision, share, checkpoint, both, sounds):
    pairs = both(
        "transcriber", checkpoint(kind, head, **settings), [{"audio": it} for it in sounds], precision
    )
    alike = [SequenceMatcher(None, found["text"], wanted["text"], False).ratio() for found, wanted in pairs]
    assert all(found["text"] for found, _ in pairs) and sum(alike) >= share * len(alike)
