"""`transcribe` on the CPU beside faster-whisper int8 and transformers fp32: speed, word errors, load, memory.

All decode greedily. We always detect the language. The peers are told it, which spares them a second pass of
the encoder, except in the row that says otherwise.
"""

import argparse
import re
import time
from functools import partial

import clips
from measure import THREADS, Apart, in_turns, peak_memory_mb, report


class Msr:
    name = "msr"

    def __init__(self, model):
        import msr_framework as msr

        overrides = {"stages.asr.artifact": f"hf:{model}", "lanes.main.device": "cpu"}
        self._msr, self._engine = msr, msr.Engine.load("transcribe", overrides=overrides)

    def transcribe(self, recordings, language):
        msr = self._msr
        channels = [msr.StreamChannel() for _ in recordings]
        for samples, channel in zip(recordings, channels, strict=True):
            self._engine.submit(
                {"request:audio": msr.Audio(samples, clips.RATE)}, msr.Sinks(transcript=channel)
            )
        return ["".join(channel) for channel in channels]


class FasterWhisper:
    name = "faster-whisper"

    def __init__(self, model):
        import peer_whisper

        self._transcribe = partial(peer_whisper.transcribe, peer_whisper.load(model, THREADS))

    def transcribe(self, recordings, language):
        return [self._transcribe(samples, language) for samples in recordings]


class Transformers:
    name = "transformers"

    def __init__(self, model):
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._processor = transformers.WhisperProcessor.from_pretrained(model)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)

    def transcribe(self, recordings, language):
        batches = [recordings[start : start + 8] for start in range(0, len(recordings), 8)]
        return [text for batch in batches for text in self._batch(batch, language)]

    def _batch(self, batch, language):
        # Unless told otherwise it cuts at 30 s; past that it finds its way by timestamps.
        long = max(map(len, batch)) > 30 * clips.RATE
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if long else {}
        inputs = self._processor(batch, sampling_rate=clips.RATE, return_tensors="pt", **whole)
        tokens = self._model.generate(**inputs, language=language, return_timestamps=long)
        return self._processor.batch_decode(tokens, skip_special_tokens=True)


CONTENDERS = {kind.name: kind for kind in (Msr, FasterWhisper, Transformers)}


def loaded(name, model):
    start = time.perf_counter()
    contender = CONTENDERS[name](model)
    contender.load_seconds = time.perf_counter() - start
    return contender


def footprint(contender):
    return {"import and load, s": contender.load_seconds, "peak memory in this run, MB": peak_memory_mb()}


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_errors(spoken, heard):
    """The edit distance between two lists of words."""
    costs = list(range(len(heard) + 1))
    for done, word in enumerate(spoken, 1):
        above, costs = costs, [done]
        for i, other in enumerate(heard):
            costs.append(min(above[i + 1] + 1, costs[i] + 1, above[i] + (word != other)))
    return costs[-1]


def trial(contender, cases, language):
    start = time.perf_counter()
    heard = contender.transcribe([samples for _, samples in cases], language)
    elapsed = time.perf_counter() - start
    spoken = [words(text) for text, _ in cases]
    errors = sum(map(word_errors, spoken, map(words, heard)))
    return {"s": elapsed, "word errors, %": 100 * errors / sum(map(len, spoken))}


def row(label, figures):
    ratios = {
        f"msr / {name}": figures["msr"] / value for name, value in figures.items() if name != "msr" and value
    }
    return {"work": label, **figures, **ratios}


def compare(contenders, label, cases, rounds, language="en", units=("s", "word errors, %")):
    runs = {name: partial(one.call, trial, cases, language) for name, one in contenders.items()}
    figures = in_turns(runs, rounds, warmups=0)
    return [row(f"{label}, {unit}", {name: figures[name][unit] for name in runs}) for unit in units]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    peers, work = ["faster-whisper", "transformers"], ["question", "long", "clips"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--work", nargs="+", choices=work, default=work)
    parser.add_argument("--long-rounds", type=int, default=2)
    args = parser.parse_args()
    if "faster-whisper" in args.peers:
        import peer_whisper

        peer_whisper.convert(args.model)
    contenders = {name: Apart(loaded, name, args.model) for name in ("msr", *args.peers)}
    question = [(clips.QUESTION, clips.speak(clips.QUESTION))]
    compare(contenders, "warm-up", question, 1)
    rows = []
    if "question" in args.work:
        rows += compare(contenders, "3 s question", question, 5, units=["s"])
        rows += compare(contenders, "3 s question, peers detect too", question, 3, None, ["s"])
    if "long" in args.work:
        rows += compare(contenders, "5-minute file", [clips.long_clip(300)], args.long_rounds)
    if "clips" in args.work:
        cases = clips.short_clips()
        rows += compare(contenders, f"{len(cases)} clips at once", cases, 1)
    footprints = {name: one.call(footprint) for name, one in contenders.items()}
    rows += [
        row(label, {name: footprints[name][label] for name in contenders}) for label in footprints["msr"]
    ]
    report("transcribe", rows)


if __name__ == "__main__":
    main()
