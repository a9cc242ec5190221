"""What a user of the topology sees: routes, overlap, limits and refusals."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import msr_framework as msr


@pytest.fixture(scope="module")
def engine(load):
    settings = {"stages.talker.config.temperature": 0.9, "stages.talker.config.max_frames": 6}
    settings |= {"stages.thinker.config.max_seq": 128, "stages.talker.config.max_prompt": 64}
    with load(settings | {"stages.hearing.config.max_seconds": 12.0}) as engine:
        yield engine


def test_the_first_audio_leaves_before_the_thinker_is_done(engine):
    # The thinker pauses once six pieces of text lie unread, so it cannot reach its 50th token.
    text, audio = msr.StreamChannel(capacity=6), msr.AudioStreamChannel()
    payload = {"request:prompt": "Hello", "request:sampling": {"max_tokens": 50, "stop_loops": False}}
    request = engine.submit(payload, msr.Sinks(text=text, audio=audio), timeout=60)
    assert len(next(iter(audio)).samples) == 4 * 1920 - 555
    assert text.reason is None
    assert len(list(text)) == request.result().stage_diagnostics["thinker"]["completion_tokens"] == 50


def test_with_only_a_text_sink_the_talker_and_the_vocoder_never_run(engine, monkeypatch):
    calls = []
    for stage in ("hearing", "vision", "talker", "vocoder"):
        for method in ("admit", "prepare", "finish"):
            monkeypatch.setattr(engine.stage(stage), method, calls.append)
    reply = engine.generate(prompt="Hello", outputs=["text"])
    assert reply.text
    assert not calls
    assert list(reply.response.stage_diagnostics) == ["thinker"]


def test_a_reply_and_speech_that_are_cut_say_so(engine, together):
    assert together(engine, [{"prompt": "Hello"}])[0].diagnostics == {
        "thinker": {
            "prompt_tokens": 13,
            "completion_tokens": 10,
            "cached_tokens": 0,
            "stop_reason": "length",
        },
        "talker": {"frames": 6, "stop_reason": "length"},
    }


def test_a_seed_makes_text_and_speech_repeatable(engine, together):
    first, again, other = together(
        engine, [{"prompt": "Hi", "sampling": {"seed": seed}} for seed in (1, 1, 2)]
    )
    assert first.codes == again.codes != other.codes


def test_a_blank_prompt_ends_cleanly_with_no_text_or_audio(engine, together):
    (reply,) = together(engine, [{"prompt": " "}])
    assert (reply.text, len(reply.samples)) == ("", 0)
    assert {report["stop_reason"] for report in reply.diagnostics.values()} == {"empty_input"}


def test_a_placeholder_in_the_prompt_stays_text(engine, requests):
    def length(prompt):
        reply = engine.generate(prompt=prompt, audio=requests["all"]["audio"], outputs=["text"])
        return reply.response.stage_diagnostics["thinker"]["prompt_tokens"]

    assert length("<|audio_pad|>") - length("") == len("<|audio_pad|>")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "nothing to answer"),
        ({"prompt": "x" * 200}, "no room"),
        ({"sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"speech": {"speaker": "Bob"}}, "no speaker 'Bob'; the choices are aiden, chelsie, ethan"),
        ({"speech": {"speed": 1.5}}, "speed must be 1"),
        ({"speech": {"pitch": 2}}, "unknown speech option 'pitch'"),
        ({"audio": msr.Audio(torch.zeros(13 * 8000), 8000)}, r"lasts 13 s.*max_seconds \(12\)"),
        ({"audio": msr.Audio(torch.zeros(80), 8000)}, "lasts 0.01 s"),
        ({"image": torch.zeros(1, 300, 3, dtype=torch.uint8)}, "at most 200 times"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(fields, message, engine):
    with pytest.raises(msr.Refused, match=message):
        engine.generate(**{"prompt": "Hello", **fields}, outputs=["text", "audio"])


@pytest.mark.parametrize(("seconds", "message"), [(11, "no room"), (6, "max_prompt is 64")])
def test_audio_that_turns_out_too_long_fails_only_its_own_request(seconds, message, engine):
    with pytest.raises(msr.RequestFailed, match=message):
        engine.generate(audio=msr.Audio(torch.zeros(seconds * 8000), 8000), outputs=["audio"])
    assert engine.generate(prompt="Hello", outputs=["audio"]).audio.duration > 0


def test_checking_the_topology_imports_no_torch():
    program = (
        "import sys, msr_framework as msr\n"
        "config = msr.MultiStageConfig.load(msr.find_topology('qwen3-omni'))\n"
        "msr.MultiStageRuntime.check_loadable(config, msr.StageRegistry.discover())\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_recording_that_the_context_cannot_hold_is_refused(load):
    with load({"stages.thinker.config.max_seq": 32}) as engine:
        payload = {"request:audio": msr.Audio(torch.zeros(3 * 16000), 16000)}
        response = engine.submit(payload, msr.Sinks(text=msr.StreamChannel())).result()
    assert response.refused
    assert "no room to reply in max_seq (32)" in response.error


def test_the_effort_reaches_the_template_but_never_keeps_the_talker_from_speaking(
    load, seeded, folder, tmp_path
):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    template = seeded.TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with load(artifact=tmp_path) as engine:
        plain, unthinking, spoken = (
            engine.generate(prompt="Hello", sampling=sampling, outputs=outputs)
            for sampling, outputs in (
                ({}, ["text"]),
                ({"reasoning_effort": "none"}, ["text"]),
                ({}, ["text", "audio"]),
            )
        )
    assert unthinking.response.usage["thinker"].prompt_tokens > plain.response.usage["thinker"].prompt_tokens
    assert spoken.text == plain.text
    assert spoken.audio.duration > 0
