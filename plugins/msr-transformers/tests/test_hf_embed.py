"""`hf.embed` on seeded weights, against transformers with the pooling written out."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import msr_framework as msr
from msr_framework import testing

KINDS = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert", "qwen3", "t5"]


def modules(*kinds, **pooling):
    """The files of sentence-transformers, for a Transformer, its Pooling and then these."""
    listed = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", "Pooling", *kinds])
    ]
    return {"modules.json": listed, "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True}}


def vectors(harness, texts, **options):
    outcomes = harness.run_many([{"text": text, "options": options} for text in texts])
    return torch.cat([outcome.values["embedding"] for outcome in outcomes])


@pytest.fixture
def bert(checkpoint):
    return checkpoint("bert")


@pytest.fixture
def states(bert, reference):
    return lambda text, **options: reference(bert)(text, **options).last_hidden_state[0]


@pytest.mark.parametrize("kind", KINDS)
def test_vectors_are_transformers_alone_and_in_a_batch(kind, checkpoint, stage, reference, texts):
    folder = checkpoint(kind)
    theirs = reference(folder, "ForTextEncoding" if kind == "t5" else "")
    wanted = torch.stack([theirs(text).last_hidden_state[0].mean(0) for text in texts])
    assert F.cosine_similarity(wanted[0], wanted[1:]).min() < 0.95
    torch.testing.assert_close(
        vectors(stage("embed", folder, precision="fp32"), texts), wanted, atol=1e-4, rtol=0
    )
    rounded = stage("embed", folder)
    together, alone = vectors(rounded, texts), torch.cat([vectors(rounded, [text]) for text in texts])
    assert not torch.equal(together, wanted)
    assert min(F.cosine_similarity(one, wanted).min() for one in (together, alone)) > 0.995


def test_a_decoder_with_no_modules_gives_its_last_token(checkpoint, stage, reference, texts):
    folder = checkpoint("qwen3", "ForCausalLM")
    wanted = torch.stack([reference(folder)(text).last_hidden_state[0, -1] for text in texts])
    torch.testing.assert_close(
        vectors(stage("embed", folder, precision="fp32"), texts), wanted, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: F.normalize(torch.arange(len(x)) + 1.0, 1, 0) @ x),
        ({"pooling_mode": ["mean", "max"]}, lambda x: torch.cat([x.mean(0), x.amax(0)])),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: torch.cat([x.amax(0), x.mean(0)]),
        ),
    ],
)
def test_pooling_is_as_the_files_say(settings, pool, bert, changed, stage, states, texts):
    found = vectors(stage("embed", changed(bert, modules(**settings)), precision="fp32"), texts)
    torch.testing.assert_close(found, torch.stack([pool(states(text)) for text in texts]), atol=1e-4, rtol=0)


def test_a_dense_layer_normalising_and_fewer_dimensions(bert, changed, stage, states, texts):
    weight, bias = torch.linspace(-0.3, 0.3, 24 * 64).roll(7).view(64, 24).T.contiguous(), torch.ones(24) / 9
    dense = {"in_features": 64, "out_features": 24, "activation_function": "torch.nn.modules.activation.Tanh"}
    files = {
        "2_Dense/config.json": dense,
        "2_Dense/model.safetensors": {"linear.weight": weight, "linear.bias": bias},
    }
    embed = stage("embed", changed(bert, modules("Dense", "Normalize") | files), precision="fp32")
    wanted = F.linear(torch.stack([states(text).mean(0) for text in texts]), weight, bias).tanh()
    torch.testing.assert_close(vectors(embed, texts), F.normalize(wanted), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        vectors(embed, texts, dimensions=8), F.normalize(wanted[:, :8]), atol=1e-4, rtol=0
    )
    with pytest.raises(msr.Refused, match="from 1 to 24, not 25"):
        vectors(embed, texts, dimensions=25)


@pytest.mark.parametrize("counted", [True, False])
def test_prompts_are_put_first_and_pooled_as_the_files_say(counted, bert, changed, stage, states):
    own = {"prompts": {"query": "query: ", "passage": "old passage: "}, "default_prompt_name": "query"}
    files = modules(pooling_mode="mean", include_prompt=counted) | {"config_sentence_transformers.json": own}
    embed = stage("embed", changed(bert, files), precision="fp32", prompts={"mine": "green "})
    for name, prompt, tokens in (
        (None, "query: ", 3),
        ("document", "old passage: ", 4),
        ("mine", "green ", 2),
    ):
        wanted = states(f"{prompt}the dog runs")[0 if counted else tokens :].mean(0)
        torch.testing.assert_close(
            vectors(embed, ["the dog runs"], prompt=name)[0], wanted, atol=1e-4, rtol=0
        )
    with pytest.raises(msr.Refused, match="unknown prompt 'title'; choices: query, document, passage, mine"):
        vectors(embed, ["a"], prompt="title")


def test_a_long_text_is_refused_alone_unless_it_may_be_cut(bert, changed, stage, states, texts):
    folder, long = changed(bert, modules() | {"sentence_bert_config.json": {"max_seq_length": 30}}), texts[2]
    overrides = {"stages.embed.artifact": str(folder), "stages.embed.config.precision": "fp32"}
    with msr.Engine.load("embed", overrides=overrides) as engine:
        sinks = [msr.Sinks(embedding=msr.StreamChannel()) for _ in range(3)]
        requests = [
            engine.submit({"request:text": t}, s) for t, s in zip(("a", long, "dog"), sinks, strict=True)
        ]
        before, refused, after = (request.result() for request in requests)
        assert before.ok and after.ok and after.usage_of("embedding").prompt_tokens == 3
        assert (refused.refused, refused.code) == (True, "context_length_exceeded")
        assert "has 50 tokens, and the model reads 30" in refused.error
        reply = engine.generate(text=long, options={"truncate": True})
        assert engine.limits_of("embedding").context_tokens == 30
    wanted = states(long, truncation=True, max_length=30).mean(0, keepdim=True)
    torch.testing.assert_close(reply.embedding, wanted, atol=1e-4, rtol=0)
    assert reply.response.stage_diagnostics["embed"]["truncated_tokens"] == 20
    assert reply.response.usage["embed"].prompt_tokens == 30


def test_pieces_end_between_words_and_each_has_the_prompt(bert, changed, stage, states):
    folder = changed(bert, modules("Normalize"))
    embed = stage(
        "embed", folder, precision="fp32", long_text="pieces", max_tokens=10, prompts={"query": "query "}
    )
    outcome = embed.run({"text": "the dog runs over a xyz river and sleeps", "options": {"prompt": "query"}})
    wanted = 5 * F.normalize(states("query the dog runs over a").mean(0), dim=0)
    wanted += 6 * F.normalize(states("query xyz river and sleeps").mean(0), dim=0)
    torch.testing.assert_close(outcome.values["embedding"], F.normalize(wanted[None]), atol=1e-4, rtol=0)
    assert (outcome.diagnostics["pieces"], outcome.diagnostics["prompt_tokens"]) == (2, 17)


def test_a_list_is_batched_and_keeps_its_order(bert, texts, monkeypatch):
    with msr.Engine.load("embed", overrides={"stages.embed.artifact": str(bert)}) as engine:
        alone = [engine.generate(text=text) for text in texts]
        sizes, run = [], engine.stage("embed").run
        monkeypatch.setattr(
            engine.stage("embed"), "run", lambda batch: sizes.append(len(batch)) or run(batch)
        )
        reply = engine.generate(texts=texts)
    torch.testing.assert_close(
        reply.embeddings, torch.cat([one.embedding for one in alone]), atol=1e-5, rtol=0
    )
    assert sizes == [len(texts)]
    tokens = sum(one.response.usage_of("embedding").prompt_tokens for one in alone)
    assert reply.response.usage_of("embeddings").prompt_tokens == tokens


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text": "a" * 200_001}, "200,001 characters"),
        ({"text": "a \ud83d"}, "lone surrogate at 2"),
        ({"text": "a", "options": {"truncation": True}}, "unknown option 'truncation'"),
        ({"text": "a", "options": {"truncate": "no"}}, "truncate must be true or false"),
        ({"text": "a", "options": {"dimensions": True}}, "dimensions must be an integer"),
        ({"text": "a", "options": {"dimensions": 0}}, "from 1 to 64"),
    ],
)
def test_bad_input_is_refused_at_once_and_also_from_another_stage(inputs, message, bert, stage):
    embed = stage("embed", bert)
    with pytest.raises(msr.Refused, match=message):
        embed.run(inputs)
    with pytest.raises(msr.RequestFailed, match=message):
        embed.run({name: testing.Chunks(value) for name, value in inputs.items()})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": {}}, "only safetensors are read"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"config.json": {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}}, "is never run"),
        (
            {"config.json": {"architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}},
            "is never run",
        ),
        ({"config.json": {"position_embedding_type": "relative_key"}}, "only absolute"),
        ({"config.json": {"num_hidden_layers": 1}}, "more layers than the 1"),
        ({"config.json": {"num_hidden_layers": 3}}, "has no tensor encoder.layer.2"),
        ({"config.json": {"num_hidden_layers": 3, "hidden_act": "silu"}}, "lacks 16 of the tensors"),
        ({"config.json": {"num_hidden_layers": 1, "hidden_act": "silu"}}, "more layers than config.json"),
        ({"config.json": {"quantization_config": {"quant_method": "gptq"}}}, "is quantised"),
        ({"modules.json": [{"path": "", "type": "mine.Transformer"}]}, "mine.Transformer, and code"),
        ({"modules.json": [{"path": "../x", "type": "sentence_transformers.X"}]}, "outside the checkpoint"),
        ({"modules.json": [7]}, "modules.json is cut off or damaged"),
        ({"sentence_bert_config.json": {"query_length": 32}}, "sets query_length"),
        ({"sentence_xlnet_config.json": {"modality_config": {"message": {}}}}, "into a chat template"),
        (modules("Router"), "its modules are Transformer, Pooling, Router"),
        (modules(pooling_mode="median"), "pooling_mode is median"),
    ],
)
def test_a_checkpoint_that_cannot_be_run_as_it_was_meant_is_refused(files, message, bert, changed, stage):
    with pytest.raises(msr.LoadError, match=message):
        stage("embed", changed(bert, files))


def test_max_tokens_stays_within_the_positions(checkpoint, stage):
    for kind in ("roberta", "mpnet"):
        assert (
            stage("embed", checkpoint(kind), max_tokens=64).run({"text": "a " * 62}).values["embedding"].any()
        )
        with pytest.raises(msr.LoadError, match="positions for only 64"):
            stage("embed", checkpoint(kind), max_tokens=65)


def test_the_old_names_of_norms_and_a_prefix_are_read(bert, changed, stage, texts):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    weights = {old(name): tensor for name, tensor in load_file(bert / "model.safetensors").items()}
    found = vectors(stage("embed", changed(bert, {"model.safetensors": weights})), texts)
    assert torch.equal(found, vectors(stage("embed", bert), texts))


def test_a_second_start_does_not_import_transformers_and_a_check_not_torch(bert, stage):
    stage("embed", bert)
    program = f"""
import sys, msr_framework as msr
msr.MultiStageRuntime.check_loadable(msr.MultiStageConfig.load(msr.find_topology("rerank")))
assert "torch" not in sys.modules
with msr.Engine.load("embed", overrides={{"stages.embed.artifact": {str(bert)!r}}}) as engine:
    assert engine.generate(text="a dog").embedding.shape == (1, 64)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_default_model_gives_transformers_vectors(reference):
    model = reference("sentence-transformers/all-MiniLM-L6-v2")
    # The last is longer than the 128 tokens at which this model's tokenizer.json would cut it.
    texts = [
        "A dog barks.",
        "Interest rates fell in Zürich!",
        "The tide is out. " * 30 + "Bake a cake. " * 20,
    ]
    wanted = F.normalize(torch.stack([model(text).last_hidden_state[0].mean(0) for text in texts]))
    with msr.Engine.load("embed") as engine:
        assert (engine.generate(texts=texts).embeddings * wanted).sum(1).min() > 0.995


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_it_keeps_the_contract(kind, checkpoint, runners, texts):
    examples = [{"text": text} for text in (texts[0], texts[3], " ".join(texts * 4))]
    options = {"artifact": checkpoint(kind), "config": {"long_text": "pieces", "precision": "fp32"}}
    testing.check_conformance(runners["embed"], examples, tolerance=1e-4, **options)
