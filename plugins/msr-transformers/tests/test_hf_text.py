"""The reranker, the classifier, the tagger and the rewriter on seeded weights, against transformers."""

import json

import pytest
import sentencepiece
import torch
import transformers

import msr_framework as msr
from msr_framework import testing
from msr_transformers._text.entities import _spans, _Word

SEQUENCE, TOKEN, SEQ2SEQ = "ForSequenceClassification", "ForTokenClassification", "ForSeq2SeqLM"
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def values(harness, port, texts, **inputs):
    return [outcome.values[port] for outcome in harness.run_many([{"text": t, **inputs} for t in texts])]


@pytest.fixture
def reranker(checkpoint):
    return checkpoint("bert", SEQUENCE, labels=["fit"])


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "distilbert", "electra", "qwen3"])
def test_scores_are_the_cross_encoders(kind, checkpoint, stage, reference, texts):
    folder = checkpoint(kind, SEQUENCE, labels=["fit"])
    wanted = [reference(folder, SEQUENCE)("a dog", text).logits.sigmoid().item() for text in texts]
    assert max(wanted) - min(wanted) > 0.02
    for precision, error in (("fp32", 1e-5), ("auto", 0.01)):
        found = values(stage("rerank", folder, precision=precision), "score", texts, query="a dog")
        assert found == pytest.approx(wanted, abs=error)


@pytest.mark.parametrize(
    ("files", "config"),
    [
        ({"config.json": {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}}, {}),
        (
            {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}},
            {},
        ),
        ({"config_sentence_transformers.json": {"activation_fn": "torch.nn.modules.linear.Identity"}}, {}),
        ({}, {"activation": "none"}),
    ],
)
def test_a_score_is_the_logit_where_the_files_or_the_config_say(
    files, config, reranker, changed, stage, reference
):
    rerank = stage("rerank", changed(reranker, files), precision="fp32", **config)
    wanted = reference(reranker, SEQUENCE)("a dog", "the cat").logits.item()
    assert values(rerank, "score", ["the cat"], query="a dog") == pytest.approx([wanted], abs=1e-5)


def test_a_long_text_scores_as_its_best_piece_and_a_long_query_is_refused(reranker, stage, reference):
    def score(text):
        return reference(reranker, SEQUENCE)("a dog", text).logits.sigmoid().item()

    parts = ["the cat sleeps under a", "green old river bank is", "money"]
    rerank = stage("rerank", reranker, precision="fp32", long_text="pieces", max_tokens=10)
    asked = {"query": "a dog", "text": " ".join(parts)}
    assert rerank.run(asked).values["score"] == pytest.approx(max(map(score, parts)), abs=1e-5)
    cut = rerank.run(asked | {"options": {"truncate": True}})
    assert cut.values["score"] == pytest.approx(score(parts[0]), abs=1e-5)
    assert cut.diagnostics["truncated_tokens"] == 6
    with pytest.raises(msr.RequestFailed, match="the query and the special tokens take 10 of the 10"):
        rerank.run({"query": "dog " * 7, "text": "a"})


def test_the_topology_scores_one_text_or_a_list(reranker, texts):
    with msr.Engine.load("rerank", overrides={"stages.rerank.artifact": str(reranker)}) as engine:
        alone = [engine.generate(query="a dog", text=text).score for text in texts]
        assert engine.generate(query="a dog", texts=texts).scores == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "problem"),
    [("distilbert", None), ("roberta", "multi_label_classification"), ("bert", "regression"), ("bart", None)],
)
def test_labels_and_scores_are_the_pipelines(kind, problem, checkpoint, stage, texts):
    folder = checkpoint(kind, SEQUENCE, labels=["red", "green", "blue"], problem_type=problem)
    texts = [*texts, f"{texts[0][:-4]} [SEP]"]
    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None, device="cpu")
    outcomes = stage("classify_text", folder, precision="fp32").run_many([{"text": text} for text in texts])
    for outcome, wanted in zip(outcomes, pipeline(texts), strict=True):
        assert outcome.values == {
            "label": wanted[0]["label"],
            "scores": [pytest.approx(it, abs=1e-4) for it in wanted],
        }


def test_a_long_text_gets_the_mean_of_its_pieces_scores(checkpoint, stage, reference):
    folder = checkpoint("bert", SEQUENCE)
    first, rest = (reference(folder, SEQUENCE)(text).logits[0].softmax(0) for text in ("a dog runs", "river"))
    classify = stage("classify_text", folder, precision="fp32", long_text="pieces", max_tokens=5, top=1)
    score, number = ((3 * first + rest) / 4).max(0)
    wanted = {"label": f"LABEL_{number}", "score": score.item()}
    assert values(classify, "scores", ["a dog runs river"]) == [[pytest.approx(wanted, abs=1e-5)]]


def test_a_checkpoint_of_another_kind_is_named(checkpoint, stage):
    for runner, folder, message in (
        ("rerank", checkpoint("bert"), "needs a classifier of texts, and the checkpoint is a BertModel"),
        ("rerank", checkpoint("bert", SEQUENCE), "gives one score, and this checkpoint gives 2"),
        ("entities", checkpoint("bert", SEQUENCE), "needs a tagger of tokens"),
        ("rewrite", checkpoint("bert"), "needs a model that rewrites text"),
    ):
        with pytest.raises(msr.LoadError, match=message):
            stage(runner, folder)


@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_entities_are_the_pipelines(kind, checkpoint, stage, texts):
    folder, texts = checkpoint(kind, TOKEN, labels=TAGS), [*texts, "  Zebras, and Ann's dog: 42 of them."]
    pipeline = transformers.pipeline("ner", str(folder), aggregation_strategy="first", device="cpu")
    found = values(stage("entities", folder, precision="fp32"), "entities", texts)
    assert sum(map(len, found)) > 20
    for text, ours, theirs in zip(texts, found, pipeline(texts), strict=True):
        spans = [(it["entity_group"], it["start"], it["end"]) for it in theirs]
        assert [(it["label"], it["start"], it["end"]) for it in ours] == spans
        assert [it["score"] for it in ours] == pytest.approx([it["score"] for it in theirs], abs=1e-4)
        assert all(it["text"] == text[it["start"] : it["end"]] for it in ours)


def test_a_long_text_is_tagged_to_its_end_with_each_token_in_its_place(checkpoint, stage, texts, monkeypatch):
    tagger, text = stage("entities", checkpoint("bert", TOKEN, labels=TAGS)), " é ".join(texts * 2) + " dog"
    dog = tagger.stage.vocabulary.tokenizer.token_to_id("dog")

    def dogs_are_people(batch):
        assert max(piece.size for piece in batch) <= 64
        ids = torch.tensor([token for piece in batch for token in piece.data.ids])
        return torch.eye(len(TAGS))[(ids == dog).long()]

    monkeypatch.setattr(tagger.stage, "rows", dogs_are_people)
    outcome = tagger.run({"text": text})
    starts = [at for at in range(len(text)) if text.startswith("dog", at)]
    assert [(it["start"], it["text"]) for it in outcome.values["entities"]] == [(at, "dog") for at in starts]
    assert outcome.diagnostics["pieces"] > 5


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-X I-X B-X O I-X I-Y", [[0, 1], [2], [4], [5]]),
        ("B-X E-X S-X I-X L-X U-X", [[0, 1], [2], [3, 4], [5]]),
        ("NOUN NOUN VERB", [[0, 1], [2]]),
    ],
)
def test_each_scheme_of_tags_is_read(tags, spans):
    words = [_Word(n, n + 1, tag, 1.0) for n, tag in enumerate(tags.split())]
    assert [[word.start for word in span] for span in _spans(words)] == spans


@pytest.mark.parametrize(("kind", "beams"), [("t5", 1), ("bart", 3), ("marian", 2)])
def test_a_rewrite_is_transformers_with_the_checkpoints_search(
    kind, beams, checkpoint, changed, stage, reference, texts
):
    search = {"num_beams": beams, "max_length": 9, "no_repeat_ngram_size": 1, "_from_model_config": False}
    folder = changed(checkpoint(kind, SEQ2SEQ, tie_word_embeddings=False), {"generation_config.json": search})
    theirs = reference(folder, SEQ2SEQ)
    rows = [theirs.model.generate(**theirs.tokenizer(text, return_tensors="pt"))[0] for text in texts]
    wanted = [theirs.tokenizer.decode(row, skip_special_tokens=True) for row in rows]
    outcomes = stage("rewrite", folder, precision="fp32").run_many([{"text": text} for text in texts])
    assert [outcome.values["text"] for outcome in outcomes] == wanted and len(set(wanted)) > 1
    for outcome, text, row in zip(outcomes, texts, rows, strict=True):
        reason = "length" if len(row) == 9 and (kind != "t5" or row[-1] != 2) else "stop"
        usage = {
            "prompt_tokens": len(text.split()) + 2,
            "completion_tokens": len(row) - 1,
            "stop_reason": reason,
        }
        assert outcome.diagnostics == usage


def test_marians_own_tokenizer_is_read(checkpoint, changed, stage, reference, texts):
    folder = changed(checkpoint("marian", SEQ2SEQ, tie_word_embeddings=False), {"tokenizer.json": None})
    (folder / "tokenizer_config.json").unlink()
    with (file := folder / "source.spm").open("wb") as writer:
        options = {"vocab_size": 40, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=writer, **options
        )
    pieces = map(sentencepiece.SentencePieceProcessor(str(file)).id_to_piece, range(3, 40))
    names = ["<unk>", "<pad>", "</s>", *pieces, *(f"\u2581x{n}" for n in range(60))]
    (folder / "vocab.json").write_text(json.dumps({name: n for n, name in enumerate(names)}))
    transformers.MarianTokenizer(str(file), str(file), str(folder / "vocab.json")).save_pretrained(folder)
    theirs, texts = reference(folder, SEQ2SEQ), texts[:2]
    rows = [
        theirs.model.generate(**theirs.tokenizer(it, return_tensors="pt"), max_length=6)[0] for it in texts
    ]
    found = values(stage("rewrite", folder, precision="fp32", max_new_tokens=5), "text", texts)
    assert all(found) and found == theirs.tokenizer.batch_decode(rows, skip_special_tokens=True)


def test_a_text_too_long_to_rewrite_is_refused_unless_it_may_be_cut(checkpoint, stage, texts):
    rewrite = stage("rewrite", checkpoint("bart", SEQ2SEQ), max_tokens=9, max_new_tokens=5)
    with pytest.raises(msr.Refused, match="has 50 tokens, and the model reads 9") as refusal:
        rewrite.run({"text": texts[2]})
    cut = rewrite.run({"text": texts[2], "options": {"truncate": True}})
    assert refusal.value.code == "context_length_exceeded" and cut.diagnostics["truncated_tokens"] == 41
    assert cut.values == rewrite.run({"text": " ".join(texts[2].split()[:7])}).values
    assert rewrite.run({"text": " "}).values["text"] == ""


@pytest.mark.parametrize(
    ("runner", "kind", "head", "settings"),
    [
        ("rerank", "bert", SEQUENCE, {"labels": ["fit"]}),
        ("classify_text", "bert", SEQUENCE, {}),
        ("entities", "bert", TOKEN, {"labels": TAGS}),
        ("rewrite", "bart", SEQ2SEQ, {}),
    ],
)
def test_each_keeps_the_contract(runner, kind, head, settings, checkpoint, runners, texts):
    examples = [{"text": text} | ({"query": "a dog"} if runner == "rerank" else {}) for text in texts[:3]]
    config = {"precision": "fp32"} | ({"max_new_tokens": 3} if runner == "rewrite" else {})
    folder = checkpoint(kind, head, **settings)
    testing.check_conformance(runners[runner], examples, tolerance=1e-4, artifact=folder, config=config)
