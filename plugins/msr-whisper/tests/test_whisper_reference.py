"""Against transformers, on whisper-tiny and on random checkpoints of the other published layouts."""

import json
import shutil

import pytest
import torch
from benchmarks import clips
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

import msr_framework as msr
from msr_framework import testing
from msr_vad.transcriber import mel_power
from msr_whisper import _model
from msr_whisper._decoder import Choice
from msr_whisper._encoder import log_mel, thin_padding
from msr_whisper._rows import EagerRows, Feed, StaticRows

pytestmark = pytest.mark.slow

FP32 = {"precision": "fp32"}


def features(samples, mels=80):
    return WhisperFeatureExtractor(mels)(samples, sampling_rate=16000, return_tensors="pt").input_features


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("seconds", [0.01, 1.234, 29.99, 30])
def test_the_spectrogram_equals_that_of_transformers(babble, mels, seconds):
    samples = babble(seconds).samples
    expected = features(samples.numpy(), mels)[0]
    torch.testing.assert_close(log_mel(mel_power(samples, mels)), expected, atol=1e-4, rtol=0)


def test_fp32_gives_the_greedy_text_of_transformers_for_a_batch_of_unequal_clips(runner, tiny_settings):
    cases = [
        (clips.speak(clips.SENTENCES[2]), None),
        (clips.with_noise(clips.speak(clips.SENTENCES[15]), 8), None),
        (clips.speak(clips.SENTENCES[0], "john"), "fr"),
    ]
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    tokens = [model.generate(features(samples), language=language)[0] for samples, language in cases]
    with testing.Harness(runner, config=FP32, max_batch=3, **tiny_settings) as harness:
        outcomes = harness.run_many(
            [{"audio": msr.Audio(s, 16000), "language": lang or ""} for s, lang in cases]
        )
    assert [outcome.values["text"] for outcome in outcomes] == [
        processor.decode(ids, skip_special_tokens=True).strip() for ids in tokens
    ]


def test_the_end_probability_is_that_of_the_last_token_and_the_end_in_transformers(runner, tiny_settings):
    whole = clips.speak(clips.QUESTION)
    cases = [whole, whole[: len(whole) * 2 // 5]]
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    with testing.Harness(runner, config=FP32, **tiny_settings) as harness:
        ours = [harness.run({"audio": msr.Audio(s, 16000)}).diagnostics["end_probability"] for s in cases]
    for samples, found in zip(cases, ours, strict=True):
        written = model.generate(features(samples), return_dict_in_generate=True, output_logits=True)
        last_two = torch.cat(written.logits[-2:]).softmax(-1)[[0, 1], written.sequences[0, -2:]]
        assert found == pytest.approx(float(last_two.prod()), abs=0.002)
    assert ours[0] > ours[1]


@pytest.mark.parametrize("thinned", [False, True])
@torch.inference_mode()
def test_int8_gives_nearly_the_probabilities_of_transformers(tiny, thinned):
    samples, name = clips.with_noise(clips.speak(clips.SENTENCES[15]), 8), "openai/whisper-tiny"
    model = tiny.stage._model
    vocabulary, rows = model.vocabulary, EagerRows(model, 1)
    opening = vocabulary.opening("en", "transcribe", [], timed=False)
    tokens = opening + vocabulary.prompt_tokens(clips.SENTENCES[15])
    reference = WhisperForConditionalGeneration.from_pretrained(name)
    wanted = reference(features(samples), decoder_input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    power = mel_power(torch.from_numpy(samples), 80)
    list(rows.encode(0, power, thin_padding(power.shape[1] // 2, 1500) if thinned else None))
    answers = [rows.decode([Feed(0, [token], at, Choice.ALL)])[0] for at, token in enumerate(tokens)]
    found = torch.stack([torch.from_numpy(answer.scores) for answer in answers])
    divergence = (wanted.exp() * (wanted - found)).sum(1)
    assert 1e-6 < divergence.mean() < 0.01
    assert divergence.max() < 0.1


@pytest.mark.parametrize("layout", [{"multilingual": False}, {"mels": 128}, {"shard": "100KB"}], ids=str)
def test_other_layouts_give_the_tokens_of_transformers(runner, make_checkpoint, babble, layout):
    folder, audio = make_checkpoint(**layout), babble(2)
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    mel = features(audio.samples.numpy(), model.config.num_mel_bins)
    tokens = model.generate(
        mel,
        task="transcribe" if layout.get("multilingual", True) else None,
        max_new_tokens=16,
        # Unlike trained weights, random ones would write control tokens and times.
        suppress_tokens=[1, 2, *range(model.config.decoder_start_token_id, model.config.vocab_size)],
    )[0]
    heard = testing.run(runner, {"audio": audio}, artifact=folder, config=FP32 | {"vad": False}).values[
        "text"
    ]
    assert len(set(tokens.tolist())) > 3
    assert heard.split()[:16] == [f"w{token}" for token in tokens]


@torch.inference_mode()
def test_the_rows_for_a_gpu_answer_as_those_for_a_cpu_do_even_when_one_sits_steps_out(
    make_checkpoint, babble
):
    model = _model.Model(make_checkpoint(), torch.device("cpu"), exact=True)
    answers = []
    for rows in (EagerRows(model, 3), StaticRows(model, 3)):
        for row in (0, 2):
            list(rows.encode(row, mel_power(babble(1 + row, row).samples, 80)))
        steps = [[Feed(2, [9 + i], i, Choice.WORD)] for i in range(8)]
        for position, step in enumerate(steps[::2]):
            step.append(Feed(0, [50 + position, 7, 8], 3 * position, Choice.WORD))
        chosen = torch.tensor([answer[:2] for step in steps for answer in rows.decode(step)])
        last = rows.decode([Feed(0, [5], 12, Choice.ALL), Feed(2, [5, 6], 8, Choice.ALL)])
        answers.append([chosen, *(torch.from_numpy(answer.scores) for answer in last), rows.heard(2).layers])
    torch.testing.assert_close(*answers, atol=1e-3, rtol=0)


def test_an_installation_without_the_c_code_hears_the_same(runner, tiny_settings, hear, monkeypatch):
    for module in ("_linear", "attention"):
        monkeypatch.setattr(f"msr_kernels.{module}.is_built", lambda: False)
    samples = clips.speak(clips.QUESTION)
    outcome = testing.run(runner, {"audio": msr.Audio(samples, 16000)}, artifact=tiny_settings["artifact"])
    assert outcome.values["text"] == hear(samples) == clips.QUESTION


def test_an_english_only_checkpoint_refuses_other_languages(runner, make_checkpoint, babble):
    with testing.Harness(runner, artifact=make_checkpoint(multilingual=False)) as harness:
        assert harness.run({"audio": babble(1), "language": "English"}).diagnostics["language"] == "en"
        with pytest.raises(msr.Refused, match="only English"):
            harness.run({"audio": babble(1), "language": "de"})


def test_a_checkpoint_tuned_on_one_language_defaults_to_it(runner, make_checkpoint, babble, tmp_path):
    folder = shutil.copytree(make_checkpoint(), tmp_path / "tuned")
    file = folder / "generation_config.json"
    settings = json.loads(file.read_text())
    for name, code in [("german", "de"), ("<|fr|>", "fr")]:
        file.write_text(json.dumps(settings | {"language": name}))
        assert testing.run(runner, {"audio": babble(1)}, artifact=folder).diagnostics["language"] == code


def test_another_architecture_is_refused_by_name(runner, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}')
    with pytest.raises(msr.LoadError, match="Wav2Vec2ForCTC"):
        testing.Harness(runner, artifact=tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(runner, make_checkpoint, tmp_path, name):
    folder = shutil.copytree(make_checkpoint(), tmp_path / "partial", ignore=shutil.ignore_patterns(name))
    with pytest.raises(msr.LoadError, match=f"has no {name}"):
        testing.Harness(runner, artifact=folder)
