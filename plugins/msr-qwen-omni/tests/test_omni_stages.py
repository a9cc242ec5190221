"""Each runner on its own."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import msr_framework as msr
from msr_framework import testing
from msr_llm.parts import ChatSampling, Readers, Sampler, ThoughtMarks
from msr_qwen_omni._config import TalkerConfig
from msr_qwen_omni._frames import sampling_of
from msr_qwen_omni._reply import Reply

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(runners, folder):
    def run(name, inputs, **config):
        return testing.run(runners[name], inputs, artifact=folder, config=config)

    return run


@pytest.fixture(scope="module")
def examples(run, requests):
    """Two or more short requests for each runner, and its config."""
    audio = [{"audio": requests[name]["audio"]} for name in ("all", "audio")]
    images = [{"image": requests["all"]["image"]}, {"image": requests["all"]["image"][:40]}]
    media = {"audio": run("audio_encoder", audio[0]).values["embeds"]}
    media["image"] = run("vision_encoder", images[0]).values["features"]
    questions = [
        {"prompt": "Hello", "sampling": {"seed": 1, "temperature": 1.0}},
        {"messages": [{"role": "system", "content": "Hi"}], "sampling": {"seed": 2}, **media},
    ]
    thoughts = [run("thinker", question, max_tokens=3).values for question in questions]
    replies = [{"context": thought["context"], "embeds": thought["embeds"]} for thought in thoughts]
    replies[1]["speech"] = {"speaker": "aiden"}
    return {
        "audio_encoder": (audio, {}),
        "vision_encoder": (images, {}),
        "thinker": (questions, {"max_tokens": 3}),
        "talker": (replies, {"max_frames": 4}),
        "vocoder": ([{"codes": codes(4)}, {"codes": codes(2)}], {"first_window": 1}),
    }


def codes(frames):
    return torch.randint(256, (frames, 4), generator=torch.Generator().manual_seed(frames))


@pytest.mark.parametrize("name", ["audio_encoder", "vision_encoder", "thinker", "talker", "vocoder"])
def test_every_runner_conforms(name, runners, examples, folder):
    requests, config = examples[name]
    testing.check_conformance(runners[name], requests, config=config, artifact=folder, tolerance=1e-5)


@pytest.mark.parametrize(
    ("name", "shard"),
    [("audio_encoder", 1), ("vision_encoder", 2), ("thinker", 3), ("talker", 4), ("vocoder", 5)],
)
def test_a_stage_needs_only_its_own_shard(name, shard, runners, examples, folder, tmp_path):
    shutil.copytree(
        folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(f"model-0000[!{shard}]*")
    )
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    requests, config = examples[name]
    ports = testing.run(runners[name], requests[0], config=config, artifact=tmp_path).chunks
    assert all(chunks for port, chunks in ports.items() if port != "reasoning")


@pytest.mark.parametrize(("frames", "first", "most"), [(1, 4, 24), (130, 4, 24), (30, 1, 3)])
def test_the_streamed_waveform_is_one_whole_pass_to_within_1e_4(frames, first, most, run, reference):
    whole = reference.model.code2wav(codes(frames).T[None]).flatten()
    given = testing.Chunks(*codes(frames).split(1))
    outcome = run("vocoder", {"codes": given}, first_window=first, max_window=most)
    # Neither silent nor clipped, either of which would hide a seam.
    assert whole.std() > 0.01
    assert whole.abs().max() < 1
    assert len(whole) == 1920 * frames - 555
    assert len(outcome.chunks["audio"][0].samples) == 1920 * min(first, frames) - 555
    assert outcome.values["audio"].sample_rate == 24_000
    torch.testing.assert_close(outcome.values["audio"].samples, whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize("bad", [codes(3)[:, :3], codes(3) + 256, codes(3).float()])
def test_the_vocoder_fails_a_request_whose_codes_it_does_not_have(bad, run):
    with pytest.raises(msr.RequestFailed, match="codes must be"):
        run("vocoder", {"codes": bad})


def test_a_starved_talker_waits_and_gives_the_same_codes(run, examples):
    (reply, _), config = examples["talker"]
    pauses = [reply["embeds"][:0]] * 3
    slowly = testing.Chunks(*itertools.chain(*([*pauses, token] for token in reply["embeds"].split(1))))
    starved = run("talker", reply | {"embeds": slowly}, **config)
    assert torch.equal(starved.values["codes"], run("talker", reply, **config).values["codes"])


@pytest.mark.parametrize(("which", "temperature", "top_p"), [(0, 0.6, 1.0), (1, 1.0, 0.8)])
def test_codes_are_drawn_with_the_chances_that_transformers_gives_them(which, temperature, top_p):
    logits = torch.randn(1, 100, generator=torch.Generator().manual_seed(0))
    chances = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(50)(None, logits / temperature)).softmax(1)[0]
    sampling = sampling_of(TalkerConfig(temperature=0.6, repetition_penalty=1), seed=0)[which]
    sampler = Sampler(sampling, (), (), 100, torch.device("cpu"))
    shares = torch.cat([sampler(logits[0]) for _ in range(5000)]).bincount(minlength=100) / 5000
    assert torch.equal(shares > 0, chances > 0)
    torch.testing.assert_close(shares, chances, rtol=0, atol=0.02)


def test_audio_past_30_seconds_is_heard_in_full_at_any_rate(run):
    embeds = run("audio_encoder", {"audio": msr.Audio(torch.zeros(2, 31 * 8000), 8000)}).values["embeds"]
    assert len(embeds) == 31 * 13


@pytest.mark.parametrize(("size", "grid"), [((800, 1600), (4, 8)), ((1, 3), (2, 4))])
def test_an_image_is_scaled_to_fit(size, grid, run):
    image = torch.zeros(*size, 3, dtype=torch.uint8)
    assert run("vision_encoder", {"image": image}, max_tokens=32).values["features"].shape[:2] == grid


@pytest.mark.parametrize("cut", [0, 2])
def test_a_stop_string_is_neither_written_nor_spoken(cut, run, reference):
    tokenizer, embedding = reference.tokenizer, reference.model.thinker.get_input_embeddings().weight
    words = run("thinker", {"prompt": "Hello"}, max_tokens=6).chunks["text"]
    stop = words[2][cut:] + words[3]
    outcome = run("thinker", {"prompt": "Hello", "sampling": {"stop": stop}}, max_tokens=6)
    spoken = torch.cdist(outcome.values["embeds"], embedding).argmin(1)
    assert tokenizer.decode(spoken) == outcome.values["text"] == "".join(words).partition(stop)[0] != ""
    assert outcome.diagnostics["stop_reason"] == "stop"


def test_a_reply_that_fills_max_seq_says_so(run):
    diagnostics = run("thinker", {"prompt": "Hello"}, max_seq=16).diagnostics
    assert msr.Usage(**diagnostics) == msr.Usage(
        prompt_tokens=13, completion_tokens=3, cached_tokens=0, stop_reason="length"
    )


def test_the_system_prompt_stands_in_for_a_missing_system_message(run):
    told = run("thinker", {"prompt": "Hi", "messages": [{"role": "system", "content": "Sing"}]}, max_tokens=4)
    configured = run("thinker", {"prompt": "Hi"}, max_tokens=4, system_prompt="Sing")
    assert (configured.values["text"], configured.diagnostics) == (told.values["text"], told.diagnostics)


@pytest.fixture
def changed(runners, seeded, folder, tmp_path):
    """Runs the thinker on a checkpoint with more in its template, or with sampling settings."""

    def run(inputs, before="", generation=None):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": before + seeded.TEMPLATE}))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation or {}))
        return testing.run(runners["thinker"], inputs, artifact=tmp_path, config={"max_tokens": 8})

    return run


def test_a_strict_template_takes_any_conversation_and_calls_are_told_in_words(run, changed):
    check = "{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}"
    check = "{% for m in messages %}" + check + "{% endfor %}"
    call = {"id": "a", "function": {"name": "add", "arguments": "{}"}, "extra_content": {"maker": {}}}
    messages = [
        {"role": "developer", "content": "Sing"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm"},
        {"role": "tool", "tool_call_id": "a", "content": "Two"},
    ]
    strict = changed({"messages": messages, "prompt": "Well?"}, before=check)
    plain = run("thinker", {"prompt": "Sing\n\nInformation from add {}: Two\n\nHi\n\nWell?"}, max_tokens=8)
    assert (strict.values["text"], strict.diagnostics) == (plain.values["text"], plain.diagnostics)


def test_the_checkpoints_sampling_settings_are_the_thinkers_defaults(run, changed):
    settings = {"temperature": 1.5, "top_k": 40}
    own = changed({"prompt": "Hi", "sampling": {"seed": 3}}, generation={"do_sample": True} | settings)
    asked, greedy = (run("thinker", {"prompt": "Hi"}, max_tokens=8, seed=3, **it) for it in (settings, {}))
    assert own.values["text"] == asked.values["text"] != greedy.values["text"]


def test_reasoning_is_apart_from_the_text_and_is_not_spoken(reference):
    tokenizer = reference.tokenizer.backend_tokenizer
    thought, answer = (tokenizer.encode(it).ids for it in ("<think>Hm</think>", " Hello there"))
    eos = [tokenizer.token_to_id("<|im_end|>")]
    readers = Readers(
        SimpleNamespace(tokenizer=tokenizer, marks=ThoughtMarks("<think>", "</think>")),
        tokenizer.get_vocab_size(),
        eos,
    )
    reply = Reply(tokenizer, readers(answer, ChatSampling().with_options(None), 99), eos)
    chunks, spoken = (
        [*itertools.chain(*it)] for it in zip(*map(reply.take, thought + answer + eos), strict=True)
    )
    sent = {port: "".join(text for its, text in chunks if its == port) for port in ("text", "reasoning")}
    assert sent == {"text": "Hello there", "reasoning": "Hm"}
    assert tokenizer.decode(spoken) == "Hello there"


def test_speech_that_is_too_long_is_not_cut_in_silence(run, examples, monkeypatch):
    monkeypatch.setattr("msr_qwen_omni._talker._MOST_FRAMES", 2)
    with pytest.raises(msr.RequestFailed, match="refused the request: the speech is longer than 2 frames"):
        run("talker", examples["talker"][0][0])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("thinker", '"qwen3_omni_moe"', '"qwen2_5_omni"', "model type is 'qwen2_5_omni'"),
        ("thinker", '"thinker_config"', '"quantization_config": {}, "thinker_config"', "quantised"),
        ("thinker", '"attention_bias": false', '"attention_bias": true', "attention_bias = True"),
        ("talker", '"enable_audio_output": true', '"enable_audio_output": false', "cannot speak"),
        ("talker", '"ethan"', '"tina"', "no speaker 'Ethan'; the choices are aiden, chelsie, tina"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused_by_name(
    name, old, new, message, runners, folder, tmp_path
):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text((folder / "config.json").read_text().replace(old, new))
    with pytest.raises(msr.LoadError, match=message):
        testing.Harness(runners[name], artifact=tmp_path)
