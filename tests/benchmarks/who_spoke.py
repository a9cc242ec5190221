"""`meeting` on talks that are joined from recorded clips: how many words get the right speaker.

Nobody is told the number of speakers. The folder has a manifest.jsonl, and clips whose names begin with their
speaker. Each speaker's first two clips are for tuning, and are in no talk that is measured.
"""

import argparse
import difflib
import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import campplus
import clips
import numpy as np
from clips import RATE
from measure import Apart, peak_memory_mb, report, seconds
from peer_whisper import words as spelled

import msr_framework as msr
import msr_vad

#: The range of the gap before a turn, in seconds.
KINDS = {
    "whole clips": (0.1, 0.8),
    "short turns": (0.1, 0.5),
    "overlapping": (-0.5, 0.0),
    "one room": (0.1, 0.8),
}


class Turn(NamedTuple):
    speaker: str
    samples: np.ndarray
    words: list[str]
    start: float = 0.0

    @property
    def end(self):
        return self.start + len(self.samples) / RATE


def read_clips(folder):
    """Each speaker's clips, without the silence around them."""
    found = defaultdict(list)
    lines = map(json.loads, (folder / "manifest.jsonl").read_text("utf-8").splitlines())
    for line in sorted((line for line in lines if line["language"] == "en"), key=lambda line: line["file"]):
        audio, speaker = msr.Audio.load(folder / line["file"]).mono(RATE), line["file"].partition("-")[0]
        speech = msr_vad.find_speech(audio, margin_seconds=0.05)
        samples = audio.samples.numpy()[int(speech[0][0] * RATE) : int(speech[-1][1] * RATE)]
        found[speaker].append(Turn(speaker, samples, spelled(line["text"])))
    return found


def phrases(clip, engine):
    """The clip cut at each pause after a second or more. Their words are model-labelled."""
    audio = msr.Audio(clip.samples, RATE)
    heard = [word for one in engine.generate(audio=audio, speakers=1).segments for word in one["words"]]
    first = None
    for start, end in msr_vad.find_speech(audio, silence_seconds=0.15, margin_seconds=0.05):
        first = start if first is None else first
        if end - first >= 1:
            said = " ".join(word["word"] for word in heard if first <= middle(word) < end)
            yield Turn(clip.speaker, clip.samples[int(first * RATE) : int(end * RATE)], spelled(said))
            first = None


def middle(word):
    return (word["start"] + word["end"]) / 2


def talk(material, people, kind, seed):
    """Samples and turns. All say all that they have, and nobody twice running while others have more."""
    rng = np.random.default_rng([seed, people])
    chosen = rng.choice(sorted(material), people, replace=False)
    left = {name: [material[name][at] for at in rng.permutation(len(material[name]))] for name in chosen}
    levels = {name: 0.05 * 10 ** (-rng.uniform(0, 12) / 20) for name in chosen}
    turns = []
    while able := [name for name in left if left[name]]:
        name = rng.choice([name for name in able if not turns or name != turns[-1].speaker] or able)
        turn = left[name].pop()
        if kind == "one room":
            turn = turn._replace(samples=turn.samples * levels[name] / turn.samples.std())
        turns.append(turn._replace(start=turns[-1].end + rng.uniform(*KINDS[kind]) if turns else 0.3))
    samples = np.zeros(int((turns[-1].end + 0.3) * RATE), np.float32)
    for turn in turns:
        samples[int(turn.start * RATE) :][: len(turn.samples)] += turn.samples
    return (in_a_room(samples, rng) if kind == "one room" else samples), turns


def in_a_room(samples, rng):
    """An echo 3 dB under the direct sound, which fades by 60 dB in 0.4 s, and hiss 15 dB under both."""
    echo = rng.standard_normal(int(0.4 * RATE)) * np.logspace(0, -3, int(0.4 * RATE))
    echo *= 0.7 / np.linalg.norm(echo)
    echo[0], size = 1, len(samples) + len(echo)
    wet = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(echo, size), size)[: len(samples)]
    return clips.with_noise(wet.astype(np.float32), 15)


def true_speakers(heard, turns):
    """By the turns' own words where they were heard, so that a wrong time cannot hide a wrong name."""
    found = [min(turns, key=lambda t: max(t.start - at, at - t.end)).speaker for at in map(middle, heard)]
    said = [(word, turn.speaker) for turn in turns for word in turn.words]
    written = ["".join(spelled(word["word"])) for word in heard]
    matcher = difflib.SequenceMatcher(None, written, [word for word, _ in said], autojunk=False)
    for ours, theirs, size in matcher.get_matching_blocks():
        found[ours : ours + size] = [speaker for _, speaker in said[theirs : theirs + size]]
    return found


def count_right(given, true):
    """With names paired one to one in the best way, so that a speaker too many or too few costs words."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = (np.unique(names, return_inverse=True)[1] for names in (given, true))
    table = np.zeros((rows.max() + 1, columns.max() + 1), int)
    np.add.at(table, (rows, columns), 1)
    return int(table[linear_sum_assignment(table, maximize=True)].sum())


class Msr:
    """The stage alone."""

    def __init__(self, artifact):
        from msr_framework import testing
        from msr_speakers import msr_runners

        self._harness = testing.Harness(msr_runners()[0], artifact=artifact, timeout=3600).__enter__()

    def label(self, samples, heard):
        groups = [heard[at : at + 10] for at in range(0, len(heard), 10)]
        segments = [
            {"start": own[0]["start"], "end": own[-1]["end"], "words": own}
            | {"text": " ".join(word["word"] for word in own)}
            for own in groups
        ]
        found = self._harness.run({"audio": msr.Audio(samples, RATE), "segments": segments})
        return [one["speaker"] for one in found.values["segments"] for _ in one["words"]]


def accuracy(engine, name, talks):
    right, written, counted = [], [], 0
    for samples, turns in talks:
        segments = engine.generate(audio=msr.Audio(samples, RATE), outputs=["segments"]).segments
        true = true_speakers([word for segment in segments for word in segment["words"]], turns)
        given = [segment["speaker"] for segment in segments for _ in segment["words"]]
        right.append(count_right(given, true))
        written.append(len(true))
        counted += len(set(given)) == len({turn.speaker for turn in turns})
    return {
        "work": name,
        "talks": len(talks),
        "words said": sum(len(turn.words) for _, turns in talks for turn in turns),
        "written": sum(written),
        "% right": 100 * sum(right) / sum(written),
        "in the worst talk": 100 * min(np.divide(right, written)),
        "right number": counted,
    }


def at_length(contender, material, minutes):
    """The same five people for that long, with their words spread evenly over each turn."""
    samples, heard, true, at = np.zeros(minutes * 60 * RATE, np.float32), [], [], 0
    for seed in itertools.count():
        sound, turns = talk(material, 5, "whole clips", seed)
        sound = sound[: len(samples) - at]
        samples[at : at + len(sound)] = sound
        for turn in (turn for turn in turns if turn.end * RATE <= len(sound)):
            times = (at / RATE + np.linspace(turn.start, turn.end, len(turn.words) + 1)).tolist()
            marked = [*turn.words[:-1], turn.words[-1] + "."]
            spans = zip(marked, itertools.pairwise(times), strict=True)
            heard += [{"word": word, "start": start, "end": end} for word, (start, end) in spans]
            true += [turn.speaker] * len(marked)
        if (at := at + len(sound)) == len(samples):
            break
    given = []
    elapsed = seconds(lambda: given.extend(contender.label(samples, heard)))
    return {
        "s": elapsed,
        "peak MB beside the sound": peak_memory_mb() - samples.nbytes / 2**20,
        "% right": 100 * count_right(given, true) / len(true),
        "speakers": len(set(given)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("../shared/speech"))
    work = [*KINDS, "one speaker", "length"]
    parser.add_argument("--work", nargs="+", choices=work, default=work)
    parser.add_argument("--people", nargs="+", type=int, default=[2, 3, 4, 5])
    parser.add_argument("--talks", type=int, default=3, help="for each number of people")
    parser.add_argument("--minutes", nargs="+", type=int, default=[1, 30])
    parser.add_argument("--tuning", action="store_true", help="use the clips that are kept for tuning")
    parser.add_argument("--artifact", help="the embedder; else the default's weights, from senko's copy")
    args = parser.parse_args()
    if not args.folder.is_dir():
        return print(f"who_spoke: not run, since there are no recordings in {args.folder}")
    artifact = args.artifact or str(campplus.onnx_file())
    material = {name: own[:2] if args.tuning else own[2:] for name, own in read_clips(args.folder).items()}
    if kinds := [kind for kind in args.work if kind != "length"]:
        with msr.Engine.load("meeting", overrides={"stages.speakers.artifact": artifact}) as engine:
            rows = [accuracy(engine, kind, talks_of(kind, material, engine, args)) for kind in kinds]
        report("who_spoke", rows)
    if "length" in args.work:
        stage = Apart(Msr, artifact)
        stage.call(at_length, material, 1)
        rows = [{"minutes": length, **stage.call(at_length, material, length)} for length in args.minutes]
        report("who_spoke_length", rows)
    return None


def talks_of(kind, material, engine, args):
    if kind == "one speaker":
        alone = itertools.product(material.items(), ("whole clips", "one room"))
        return [talk({name: own}, 1, how, 0) for (name, own), how in alone]
    if kind == "short turns":
        material = {
            name: [p for clip in own for p in phrases(clip, engine)] for name, own in material.items()
        }
    return [talk(material, people, kind, seed) for people in args.people for seed in range(args.talks)]


if __name__ == "__main__":
    main()
