"""Time to the first audio of a short piece: `speak` through an Engine, beside stock Piper."""

import functools
import os

from huggingface_hub import snapshot_download
from measure import THREADS, Apart, in_turns, report, seconds

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIECES = ("Hello there,", "The capital of France is Paris.")


def stock_piper():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(
        f"{snapshot_download('rhasspy/piper-voices', allow_patterns=f'{VOICE}*')}/{VOICE}"
    )
    # Without noise in the rhythm, every contender makes the same number of samples.
    return lambda text: list(voice.synthesize(text, SynthesisConfig(noise_w_scale=0.0)))


def ours(threads):
    import msr_framework as msr

    overrides = {"lanes.speak.threads": threads, "stages.tts.config.noise_w_scale": 0.0}
    engine = msr.Engine.load("speak", overrides=overrides)
    return lambda text: engine.generate(text=text, outputs=["audio"])


def timed(say, text):
    return seconds(lambda: say(text))


def main():
    speakers = {"Piper": Apart(stock_piper)}
    speakers |= {f"MSR, threads = {n}": Apart(ours, n) for n in sorted({1, THREADS})}
    rows = []
    for text in PIECES:
        runs = {name: functools.partial(one.call, timed, text) for name, one in speakers.items()}
        rows.append({"piece": text} | {f"{name} (ms)": 1000 * s for name, s in in_turns(runs, 9).items()})
    report("piper_cpu", rows)


if __name__ == "__main__":
    main()
