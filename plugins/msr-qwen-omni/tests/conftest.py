import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import msr_framework as msr
import msr_qwen_omni

STAGES = ("hearing", "vision", "thinker", "talker", "vocoder")


@pytest.fixture(scope="session")
def seeded():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("seeded.py"))))


@pytest.fixture(scope="session")
def save_checkpoint(seeded, tmp_path_factory):
    def save(model):
        folder = tmp_path_factory.mktemp("qwen3-omni")
        seeded.save_settings(model.config, folder)
        seeded.save_weights(model, folder)
        return folder

    return save


@pytest.fixture(scope="session")
def folder(seeded, save_checkpoint):
    return save_checkpoint(seeded.make_model(seeded.make_config()))


@pytest.fixture(scope="session")
def reference(seeded, folder):
    """Loaded from the folder, which shows that transformers reads the same layout."""
    model, report = seeded.Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return seeded.Reference(model.requires_grad_(False), folder)


@pytest.fixture(scope="session")
def runners():
    return {runner.name.partition(".")[2]: runner for runner in msr_qwen_omni.msr_runners()}


@pytest.fixture(scope="session")
def load(folder):
    """The shipped topology on a small checkpoint, with greedy speech and its codes as a terminal too."""

    def load(overrides=None, *, artifact=folder, device="cpu", door=msr.Engine, **options):
        settings = {f"stages.{stage}.artifact": str(artifact) for stage in STAGES}
        settings |= {f"lanes.{lane}.device": device for lane in ("encode", "think", "talk", "vocode")}
        settings |= {"terminals.codes": "talker:codes", "stages.thinker.config.max_tokens": 10}
        settings |= {"stages.talker.config.temperature": 0.0, "stages.talker.config.max_frames": 14}
        return door.load("qwen3-omni", overrides=settings | (overrides or {}), **options)

    return load


@pytest.fixture(scope="session")
def requests():
    noise = torch.Generator().manual_seed(0)

    def audio(samples):
        return msr.Audio(0.1 * torch.randn(samples, generator=noise), 16000)

    def image(height, width):
        return torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=noise)

    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Good day."},
    ]
    return {
        "text": {"prompt": "Why is the sky blue?"},
        "history": {"messages": history, "prompt": "And then?"},
        "audio": {"audio": audio(37_123)},
        # Its 70 squares span two pieces of the prompt.
        "image": {"image": image(230, 310), "prompt": "What is this?"},
        "all": {"messages": history, "image": image(130, 70), "audio": audio(9_000), "prompt": "Well?"},
    }


@pytest.fixture(scope="session")
def together():
    """Submits requests at once, and gives each one's text, codes, samples and diagnostics."""

    def together(engine, requests):
        started = []
        for fields in requests:
            sinks = {name: msr.StreamChannel() for name in ("text", "codes", "audio")}
            payload = {f"request:{name}": value for name, value in fields.items()}
            started.append((engine.submit(payload, msr.Sinks(**sinks), timeout=60), sinks))
        return [
            SimpleNamespace(
                text="".join(sinks["text"]),
                codes=[frame for chunk in sinks["codes"] for frame in chunk.tolist()],
                samples=torch.cat([torch.empty(0), *(chunk.samples for chunk in sinks["audio"])]),
                diagnostics=request.result().stage_diagnostics,
            )
            for request, sinks in started
        ]

    return together
