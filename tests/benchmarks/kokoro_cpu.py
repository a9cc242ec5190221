"""Kokoro beside Piper, in `speak`: the wait for first audio, and seconds for a second of speech."""

import argparse
import functools
import time

from measure import THREADS, Apart, in_turns, report

import msr_framework as msr

TEXT = "Hello there, and welcome. The library closes early on Friday, so bring the books back today."


def load(overrides):
    return msr.Engine.load("speak", overrides={"lanes.speak.threads": THREADS} | overrides)


def speak(engine):
    start, first, spoken = time.perf_counter(), None, 0
    engine.submit({"request:text": TEXT}, msr.Sinks(audio=(audio := msr.AudioStreamChannel())))
    for chunk in audio:
        first, spoken = first or time.perf_counter() - start, spoken + chunk.duration
    return {"first audio (s)": first, "s for 1 s of speech": (time.perf_counter() - start) / spoken}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voice", default="hf:onnx-community/Kokoro-82M-v1.0-ONNX/voices/af_heart.bin")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    setups = {"Piper": {}}
    for model in ("model", "model_quantized"):
        setups[f"Kokoro, {model}.onnx"] = {
            "stages.tts.runner": "kokoro.voice",
            "stages.tts.artifact": "hf:onnx-community/Kokoro-82M-v1.0-ONNX",
            "stages.tts.config": {"model": f"onnx/{model}.onnx", "voices": {"af_heart": arguments.voice}},
        }
    runs = {name: functools.partial(Apart(load, setup).call, speak) for name, setup in setups.items()}
    report("kokoro_cpu", [{"voice": name} | row for name, row in in_turns(runs, arguments.rounds).items()])


if __name__ == "__main__":
    main()
