"""Manners in a live talk: `pauses`, `waits`, `listeners`, `stops` and `room`.

`pauses` needs no real time, and keeps its transcripts on disk. The others play their sound in real time.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import clips
import manners_speech as speech
import numpy as np
from measure import Apart, report
from peer_whisper import words
from scipy.signal import fftconvolve
from transcribe import read_folder, word_errors

RATE = clips.RATE
BLOCK = RATE // 50
SYSTEM = "You are a helpful voice assistant. Answer in plain spoken sentences."
TOPICS = [
    "how to make tea",
    "how bees live",
    "why the sea is salty",
    "what a glacier is",
    "how to bake bread",
]
#: About 10 s of speech.
LONG = {"min_tokens": 36, "max_tokens": 36}


def load(options, topology="voice-chat"):
    import msr_framework as msr

    return msr.Engine.load(topology, overrides=msr.parse_overrides(options.set))


def over_hiss(*parts):
    """Each part is samples, or seconds of quiet."""
    parts = [np.zeros(round(part * RATE), np.float32) if np.isscalar(part) else part for part in parts]
    samples = np.concatenate(parts)
    return samples + np.random.default_rng(0).standard_normal(len(samples), np.float32) / 1000


def unread(talk):
    return list(iter(lambda: talk.next_event(0), None))


def play(talk, samples):
    """In real time. Yields each event as it is noticed, with the seconds since the sound began."""
    import msr_framework as msr

    start = time.perf_counter()
    for first in range(0, len(samples), BLOCK):
        while (left := start + (first + BLOCK) / RATE - time.perf_counter()) > 0:
            if event := talk.next_event(left):
                yield event, time.perf_counter() - start
        talk.push_audio(msr.Audio(samples[first : first + BLOCK], RATE))
        yield from ((event, time.perf_counter() - start) for event in unread(talk))


def hear(engine, audio):
    reply = engine.generate(audio=audio, outputs=["transcript"])
    return reply.transcript or "", dict(reply.response.stage_diagnostics["asr"])


def remembering_ears(options):
    """An engine that transcribes as `transcribe` does, and asks that only for sound that is new."""
    import msr_framework as msr

    real, kind = load(options, "transcribe"), "-".join(["heard", *options.set]).replace("/", "-")

    class Ears(msr.IStage):
        def step(self, seat):
            audio = seat.inputs["audio"].value
            text, seat.state = speech.remembered(kind, audio.samples.numpy(), lambda: hear(real, audio))
            seat.emit("text", text)
            return msr.Step.DONE

        def diagnostics(self, seat):
            return seat.state or {}

    inputs, ports = {"audio": msr.Input("audio")}, {"text": msr.Port("text")}
    runners = msr.StageRegistry([msr.Runner("ears", build=Ears, pure=True, inputs=inputs, ports=ports)])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "ears.toml")).write_text(
            "schema_version = 1\nterminals.transcript = 'asr:text'\n"
            "[stages.asr]\nrunner = 'ears'\ninputs.audio = 'request:audio'"
        )
        return msr.Engine.load(path, runners=runners)


def outlasts(engine, before, pause, after, **settings):
    """Whether a turn goes on past the pause, and the words that it had by then."""
    import msr_framework as msr
    import msr_live

    with msr_live.Conversation(engine, **settings) as talk:
        # The sound ends soon after the pause, with a silence that ends any turn.
        talk.push_audio(msr.Audio(over_hiss(0.5, before, pause, after[: RATE // 2], 2.5), RATE))
        ends = (event.at for event in talk if isinstance(event, msr_live.SpeechStopped))
        paused = 0.5 + len(before) / RATE
        return next(at for at in ends if at > paused - 0.4) > paused + pause


def pauses(options):
    engine, which, rows = remembering_ears(options), options.sentences, []
    questions = speech.spoken(speech.QUESTIONS[which])

    def kept_waiting(samples):
        """For a second. A recording's own noise may bridge that, which is no doing of patience."""
        case = speech.trimmed(samples), 1, questions[0][1]
        return outlasts(engine, *case) and not outlasts(engine, *case, patience_seconds=0)

    sentences = {
        "recorded": speech.recorded(which),
        "synthetic": questions + speech.spoken(speech.REQUESTS[which]),
    }
    for name, spoken in sentences.items():
        cases = [case[2:] for case in speech.with_pauses(spoken, 50, seed=1)]
        rows.append(
            {"speech": name, "pauses": len(cases)}
            | {"turn goes on": sum(outlasts(engine, *case) for case in cases)}
            | {"with no patience": sum(outlasts(engine, *case, patience_seconds=0) for case in cases)}
            | {"whole sentences": len(spoken)}
            | {"kept waiting": sum(kept_waiting(samples) for _, samples in spoken)}
        )
    answers = [samples for _, samples in speech.spoken(speech.ANSWERS[which], 40)]
    waited = sum(map(kept_waiting, answers))
    rows.append({"speech": "short answers", "whole sentences": len(answers), "kept waiting": waited})
    foreign = [speech.trimmed(clips.speak_foreign(text, language)) for language, text in speech.FOREIGN]
    foreign += [
        speech.trimmed(s) for language in ("de", "zh") for _, s in read_folder(speech.RECORDED, language)
    ]
    waited = sum(map(kept_waiting, foreign))
    rows.append({"speech": "not English", "whole sentences": len(foreign), "kept waiting": waited})
    report("manners_pauses", rows)


def load_from(options, folder):
    sys.path[:0] = [folder] if folder else []
    return load(options)


def wait_for_answer(engine, question):
    """Only the question's last 1.5 s come in real time."""
    import msr_framework as msr
    import msr_live

    samples, ahead = over_hiss(0.4, question, 10), max(0, len(question) + round((0.4 - 1.5) * RATE))
    with msr_live.Conversation(engine, instructions=SYSTEM, sampling=LONG) as talk:
        talk.push_audio(msr.Audio(samples[:ahead], RATE))
        heard = next(
            at for event, at in play(talk, samples[ahead:]) if isinstance(event, msr_live.ReplyAudio)
        )
    return heard - (0.4 + (len(question) - ahead) / RATE)


def waits(options):
    contenders = {"this": Apart(load_from, options, None)}
    if options.against:
        contenders[options.against] = Apart(load_from, options, options.against)
    found = {name: [] for name in contenders}
    for _, question in speech.spoken(["Is this thing on?", *speech.QUESTIONS[options.sentences]]):
        for name, contender in contenders.items():
            time.sleep(0.05)
            found[name].append(contender.call(wait_for_answer, question))
    # The first question warms up.
    report("manners_waits", [{"msr-live": name} | spread(seconds[1:]) for name, seconds in found.items()])


def spread(seconds):
    return {"count": len(seconds), "median s": np.median(seconds), "95% s": np.percentile(seconds, 95)}


def say_over_a_reply(engine, number, samples):
    """It is said a second into the reply. Gives the seconds until it was taken for a turn, or None."""
    import msr_live

    with msr_live.Conversation(engine, instructions=SYSTEM, sampling=LONG) as talk:
        talk.clear_audio()  # Loads the detector.
        talk.send_text(f"Explain {TOPICS[number % len(TOPICS)]}.")
        first = next(event for event in talk if isinstance(event, msr_live.ReplyAudio))
        # Or its sound would count as heard once it is read, and there would be nothing to interrupt.
        talk.played(first.message_id, 0)
        events = play(talk, over_hiss(1, samples, 1.2))
        return next((at - 1 for event, at in events if isinstance(event, msr_live.Interrupted)), None)


def over_replies(options, said):
    engine = load(options)
    say_over_a_reply(engine, 0, said[0][1])
    return [(text, say_over_a_reply(engine, n, samples)) for n, (text, samples) in enumerate(said)]


def listeners(options):
    coughs = [("a cough", speech.cough(seed)) for seed in range(6)]
    found = over_replies(options, speech.spoken(speech.LISTENERS[options.sentences], 40) + coughs)
    rows = [
        {"sound": name, "count": len(part), "reply left whole": sum(stop is None for _, stop in part)}
        | {"stopped by": ", ".join(text for text, stop in part if stop is not None)}
        for name, part in {"listener's words": found[:40], "coughs": found[40:]}.items()
    ]
    report("manners_listeners", rows)


def stops(options):
    found = over_replies(options, speech.spoken(speech.INTERRUPTIONS[options.sentences], 40))
    row = spread([stop for _, stop in found if stop is not None])
    report("manners_stops", [row | {"missed": ", ".join(text for text, stop in found if stop is None)}])


class Room:
    """Stands for the module sounddevice. The echo is as loud at the microphone as the person is."""

    PortAudioError = OSError

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        delay, ringing = rng.uniform(0.04, 0.25), rng.uniform(0.2, 0.5)
        time = np.arange(int(ringing * RATE)) / RATE
        # It falls by 60 dB in that time, and holds a third of the echo's energy.
        tail = rng.standard_normal(len(time)) * 1000 ** (-time / ringing)
        response = np.r_[np.zeros(int(delay * RATE)), 1, tail / np.linalg.norm(tail) / 2**0.5]
        self.response, self.hiss = response / np.linalg.norm(response), rng
        self.air, self.callbacks = np.zeros(len(response) + BLOCK - 1), []

    def query_devices(self, *_):
        return {"default_samplerate": RATE}

    def OutputStream(self, callback, **_):
        self.callbacks.append(callback)
        return SimpleNamespace(samplerate=RATE, latency=0.02)

    InputStream = OutputStream

    def step(self, said):
        """Whether the speaker made a sound."""
        fill, take = self.callbacks
        fill(out := np.zeros((BLOCK, 1), np.float32), BLOCK)
        self.air += fftconvolve(out[:, 0], self.response)
        heard = self.air[:BLOCK] + self.hiss.standard_normal(BLOCK) / 1000
        heard[: len(said)] += said
        self.air = np.r_[self.air[BLOCK:], np.zeros(BLOCK)]
        take(
            heard.clip(-1, 1).astype(np.float32)[:, None], BLOCK, None, SimpleNamespace(input_overflow=False)
        )
        return out.any()


def in_a_room(engine, seed, interruptions):
    """`msr talk` gives a reply for each, which is samples or None. Yields each reply's events."""
    import msr_live
    from msr_live._cli.devices import Microphone, Speaker
    from msr_live._cli.talk import _Talk

    sys.modules["sounddevice"] = room = Room(seed)
    speaker, events, nothing = Speaker(None), [], np.zeros(0, np.float32)
    microphone = Microphone(None, speaker, "cancel")
    sampling = {"min_tokens": 20, "max_tokens": 20}
    with msr_live.Conversation(engine, instructions=SYSTEM, sampling=sampling, auto_reply=False) as talk:
        command = _Talk(talk, microphone, speaker, SimpleNamespace(show=events.append, note=print))
        clock, levels = itertools.count(time.perf_counter(), BLOCK / RATE), []

        def step(said=nothing):
            time.sleep(max(0.0, next(clock) - time.perf_counter()))
            sounding = room.step(said)
            command._step(microphone.read(0))
            return sounding

        def count(kind):
            return sum(isinstance(event, kind) for event in events)

        for number, samples in enumerate(interruptions):
            events.clear()
            talk.send_text(f"Explain {TOPICS[(seed + number) % len(TOPICS)]}.")
            while not step():
                pass
            if samples is not None:
                for _ in range(round(room.hiss.uniform(1, 2) * RATE / BLOCK)):
                    step()
                levels = np.concatenate(
                    [e.audio.samples for e in events if isinstance(e, msr_live.ReplyAudio)]
                )
                samples = samples * speech.trimmed(levels).std() / samples.std()
                for first in range(0, len(samples), BLOCK):
                    step(samples[first : first + BLOCK])
            quiet = 0
            while (
                quiet < 50
                or speaker.has_more
                or not count(msr_live.ReplyEnded)
                or count(msr_live.SpeechStarted) > count(msr_live.Transcribed)
            ):
                quiet = 0 if step() else quiet + 1
            yield list(events)


def room(options):
    import msr_live

    engine, said = load(options), speech.spoken(speech.INTERRUPTIONS[options.sentences], 20)
    first = 0 if options.sentences == "measure" else 100
    row = {"replies": 0, "interrupted themselves": 0, "interruptions": 0, "heard": 0, "and transcribed": 0}
    for seed in options.rooms:
        # Each room has a canceller that has yet to learn it. The rooms begin with either kind of reply.
        plan = [
            case
            for pair in zip([(None, None)] * 4, said[4 * seed :], strict=False)
            for case in pair[:: (-1) ** seed]
        ]
        for (text, _), events in zip(
            plan, in_a_room(engine, first + seed, [s for _, s in plan]), strict=True
        ):
            stopped = any(
                isinstance(event, msr_live.Interrupted | msr_live.SpeechStarted) for event in events
            )
            heard = " ".join(e.message.text for e in events if isinstance(e, msr_live.Transcribed))
            print(f"room {seed}: said {text!r}, heard {heard if stopped else None!r}", flush=True)
            if text is None:
                row["replies"] += 1
                row["interrupted themselves"] += stopped
            else:
                row["interruptions"] += 1
                row["heard"] += stopped
                row["and transcribed"] += (
                    stopped and word_errors(words(text), words(heard)) <= len(words(text)) / 3
                )
    report("manners_room", [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pauses, waits, listeners, stops, room)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts))
    add("--sentences", choices=["measure", "tune"], default="measure")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an override, as for another transcriber",
    )
    add("--recorded", type=Path, default=speech.RECORDED, help="the folder of LibriSpeech's clips")
    add("--against", metavar="FOLDER", help="plugins/msr-live of another commit, for `waits`")
    add("--rooms", nargs="+", type=int, choices=range(5), default=range(5))
    given = parser.parse_args()
    speech.RECORDED = given.recorded
    for part in given.parts:
        parts[part](given)
