"""`transcribe` on the CPU beside faster-whisper int8 in both its modes: time, word errors, and word times.

All decode greedily and write no timestamps. We always detect the language. The peer is told it, which spares
it a second pass of the encoder. Word times are compared with those of transformers in fp32.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import clips
import numpy as np
import peer_whisper
from measure import THREADS, Apart, in_turns, peak_memory_mb, report, seconds

PEERS = ("faster-whisper", "faster-whisper batched")


class Msr:
    def __init__(self, model, settings=()):
        import msr_framework as msr

        overrides = {"stages.asr.artifact": f"hf:{model}", "lanes.main.device": "cpu", **dict(settings)}
        self._msr, self._engine = msr, msr.Engine.load("transcribe", overrides=overrides)

    def transcribe(self, recordings, language):
        return ["".join(chunks) for chunks in self._run(recordings, "transcript", None)]

    def segments(self, recordings, timestamps):
        return [
            [one for chunk in chunks for one in chunk]
            for chunks in self._run(recordings, "segments", timestamps)
        ]

    def _run(self, recordings, terminal, timestamps):
        msr = self._msr
        channels = [msr.StreamChannel() for _ in recordings]
        for samples, channel in zip(recordings, channels, strict=True):
            payload = {
                "request:audio": msr.Audio(samples, clips.RATE),
                "request:transcription": {"timestamps": timestamps},
            }
            self._engine.submit(payload, msr.Sinks(**{terminal: channel}))
        return [list(channel) for channel in channels]


class FasterWhisper:
    def __init__(self, model, batched):
        self._model, self._batched = peer_whisper.load(model, THREADS), batched

    def transcribe(self, recordings, language):
        if self._batched:
            return peer_whisper.transcribe_batched(self._model, recordings, language)
        return [peer_whisper.transcribe(self._model, samples, language) for samples in recordings]


def loaded(name, model):
    start = time.perf_counter()
    contender = Msr(model) if name == "msr" else FasterWhisper(model, name.endswith("batched"))
    contender.load_seconds = time.perf_counter() - start
    return contender


def footprint(contender):
    return {"import and load, s": contender.load_seconds, "peak memory in this run, MB": peak_memory_mb()}


def read_folder(folder, language):
    """(text, samples) for each line of its manifest.jsonl, which has `file`, `text` and `language`."""
    import msr_framework as msr

    lines = map(json.loads, (folder / "manifest.jsonl").read_text("utf-8").splitlines())
    return [
        (line["text"], msr.Audio.load(folder / line["file"]).mono(clips.RATE).samples.numpy())
        for line in lines
        if line["language"] == language
    ]


def word_errors(spoken, heard):
    """The edit distance between two lists of words."""
    costs = list(range(len(heard) + 1))
    for done, word in enumerate(spoken, 1):
        above, costs = costs, [done]
        for i, other in enumerate(heard):
            costs.append(min(above[i + 1] + 1, costs[i] + 1, above[i] + (word != other)))
    return costs[-1]


def trial(contender, groups, language):
    """The cases of a group are sent at once, and the groups one after another."""
    start = time.perf_counter()
    heard = [
        text for group in groups for text in contender.transcribe([sound for _, sound in group], language)
    ]
    elapsed = time.perf_counter() - start
    spoken = [peer_whisper.words(text) for group in groups for text, _ in group]
    errors = sum(map(word_errors, spoken, map(peer_whisper.words, heard)))
    return {"s": elapsed, "word errors, %": 100 * errors / sum(map(len, spoken))}


def compare(contenders, label, groups, args):
    runs = {name: partial(one.call, trial, groups, args.language) for name, one in contenders.items()}
    figures = in_turns(runs, args.rounds, warmups=0)
    times, errors = ({name: figures[name][unit] for name in runs} for unit in ("s", "word errors, %"))
    peers = [value for name, value in times.items() if name != "msr"]
    ratio = {"msr / faster mode": times["msr"] / min(peers)} if peers else {}
    return [{"work": f"{label}, s", **times, **ratio}, {"work": f"{label}, word errors, %", **errors}]


def word_times(ours, recordings, args):
    runs = {
        kind: partial(seconds, partial(ours.call, Msr.segments, recordings, kind))
        for kind in (None, "segment", "word")
    }
    times = in_turns(runs, args.rounds, warmups=0)
    rows = [
        {"work": f"{kind} times, time over plain", "msr": times[kind] / times[None]}
        for kind in ("segment", "word")
    ]
    reference = Apart(peer_whisper.load_reference, args.model)
    gaps, count = [], 0
    for samples, segments in zip(recordings, ours.call(Msr.segments, recordings, "word"), strict=True):
        words = [word for segment in segments for word in segment["words"]]
        gaps += peer_whisper.time_gaps(
            words, reference.call(peer_whisper.reference_words, samples, args.language)
        )
        count += len(words)
    return [
        *rows,
        {"work": "words that transformers writes too, %", "msr": 100 * len(gaps) / 2 / count},
        {"work": "their starts and ends within 0.1 s, %", "msr": 100 * np.mean(np.array(gaps) <= 0.1)},
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="recordings of up to 30 s and a manifest.jsonl; else Piper speaks",
    )
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--language", default="en", help="only the recordings in this language are used")
    parser.add_argument("--limit", type=int, help="use this many of them, spread over the folder")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    work = ["single", "together", "joined", "words"]
    parser.add_argument("--work", nargs="+", choices=work, default=work)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    cases = read_folder(args.folder, args.language) if args.folder else clips.short_clips()
    count = min(args.limit or len(cases), len(cases))
    cases = [cases[index * len(cases) // count] for index in range(count)]
    texts, recordings = zip(*cases, strict=True)
    if args.peers:
        peer_whisper.convert(args.model)
    contenders = {name: Apart(loaded, name, args.model) for name in ("msr", *args.peers)}
    for contender in contenders.values():
        contender.call(trial, [[min(cases, key=lambda case: len(case[1]))]], args.language)
    rows = []
    if "single" in args.work:
        rows += compare(contenders, "one at a time", [[case] for case in cases], args)
    if "together" in args.work:
        rows += compare(contenders, "all at once", [cases], args)
    if "joined" in args.work:
        rows += compare(
            contenders, "joined into one", [[(" ".join(texts), np.concatenate(recordings))]], args
        )
    footprints = {name: one.call(footprint) for name, one in contenders.items()}
    rows += [
        {"work": key, **{name: footprints[name][key] for name in contenders}} for key in footprints["msr"]
    ]
    if "words" in args.work:
        rows += word_times(contenders["msr"], recordings, args)
    print(f"{args.model}: {count} recordings, {sum(map(len, recordings)) / clips.RATE:.0f} s")
    report("transcribe", rows)


if __name__ == "__main__":
    main()
