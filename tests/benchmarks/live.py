"""Live talks, with questions played in real time: `first-sound`, `default`, `at-once`, or all three.

A wait runs from the end of a question's last word to the reply's first sound, so it includes the silence that
ends the turn. The glued stack has no detector: it is handed each question cut to its words, and its wait is
its time to the first sound plus exactly that silence.
"""

import argparse
import math
import time
from concurrent.futures import ThreadPoolExecutor

import clips
import numpy as np
from measure import Apart, report
from voice_chat import QUESTIONS, playback
from voice_stacks import SMALL, SYSTEM, Glued

SILENCE = 0.5
#: About 12 s of speech.
TOKENS = 40
BLOCK = clips.RATE // 50
#: The wait beyond the silence, as a share of the glued stack's.
#: A number of talks is carried if no reply has a gap, and 95% of the waits are within this.
BEARABLE = 1.5


def spoken_questions(count):
    """In two voices, each cut where it falls 30 dB below its loudest. No two are the same."""
    texts = [*QUESTIONS, *(text for text in clips.SENTENCES if text.endswith("?"))]
    found = []
    for n in range(count):
        samples = clips.speak(texts[n % len(texts)], ("ljspeech", "john")[(n + n // len(texts)) % 2])
        power = (samples[: len(samples) // 160 * 160].reshape(-1, 160) ** 2).mean(1)
        loud = np.flatnonzero(power > power.max() / 1000)
        found.append(samples[160 * loud[0] : 160 * (loud[-1] + 1)])
    return found


def load(overrides):
    import msr_framework as msr

    return msr.Engine.load("voice-chat", overrides=overrides)


class Person:
    """One talk. The microphone gives a block every 20 ms, with a faint hiss, whether or not it has speech."""

    def __init__(self, engine):
        import msr_live

        sampling = {"min_tokens": TOKENS, "max_tokens": TOKENS}
        self.talk = msr_live.Conversation(engine, instructions=SYSTEM["content"], sampling=sampling)
        self.hiss = np.random.default_rng(0)
        self.talk.clear_audio()  # Loads the detector.
        self.now = time.perf_counter()

    def say(self, samples=None):
        import msr_framework as msr

        samples = np.zeros(BLOCK, np.float32) if samples is None else samples
        for first in range(0, len(samples), BLOCK):
            block = samples[first : first + BLOCK]
            block = block + self.hiss.standard_normal(len(block), np.float32) / 1000
            self.now += len(block) / clips.RATE
            time.sleep(max(0.0, self.now - time.perf_counter()))
            self.talk.push_audio(msr.Audio(block, clips.RATE))

    def pause(self, until):
        while self.now < until:
            self.say()

    def ask(self, question):
        """The wait, the seconds of gaps in the reply, and the time at which it has been played."""
        with ThreadPoolExecutor(1) as ears:
            reply = ears.submit(self._listen)
            self.pause(self.now + 0.4)
            self.say(question)
            last_word = self.now
            while not reply.done():
                self.say()
                if self.now > last_word + 120:
                    self.talk.close()
        start, end, gaps = playback(reply.result())
        assert start > last_word, "it answered before the question was over"
        return start - last_word, gaps, end

    def _listen(self):
        import msr_live

        chunks = []
        for event in self.talk:
            match event:
                case msr_live.ReplyAudio(audio=audio):
                    chunks.append((time.perf_counter(), audio.duration))
                case msr_live.ReplyEnded(status="interrupted"):
                    chunks.clear()
                case msr_live.ReplyEnded(error=error):
                    assert chunks and not error, error
                    return chunks
        raise TimeoutError("no reply came")


def ask_once(engine, question):
    person = Person(engine)
    with person.talk:
        return person.ask(question)[:2]


def ask_glued(stack, question, cut):
    return SILENCE + stack.converse([question], TOKENS, first_only=True, cut=cut)[0][0][0], None


def ask_in_one_talk(engine, questions):
    """The history grows, and nobody waits for a reply to be played."""
    person = Person(engine)
    with person.talk:
        return [person.ask(question)[:2] for question in questions]


def talk_at_once(engine, questions, turns):
    """Each person hears a reply out and asks again. They begin evenly spread over the length of one turn."""
    count = len(questions) // turns

    def one(number):
        person, results = Person(engine), []
        with person.talk:
            end = person.now + 16 * number / count
            for question in questions[number::count]:
                person.pause(end)
                wait, gaps, end = person.ask(question)
                results.append((wait, gaps))
        return results

    with ThreadPoolExecutor(count) as pool:
        return [result for results in pool.map(one, range(count)) for result in results]


def figures(results):
    waits, gaps = zip(*results, strict=True)
    row = {"turns": len(waits), "median s": float(np.median(waits)), "95% s": float(np.percentile(waits, 95))}
    if gaps[0] is not None:
        row |= {"replies with a gap": sum(gap > 0 for gap in gaps), "most gap in one s": max(gaps)}
    return row


def first_sound(options):
    # Two glued stacks, or the second to be asked would find the whole question in llama.cpp's cache.
    ours, glued, other = Apart(load, SMALL), Apart(Glued), Apart(Glued)
    contenders = {
        "msr": lambda question: ours.call(ask_once, question),
        "glued, first sentence": lambda question: glued.call(ask_glued, question, Glued.SENTENCE),
        "glued, first clause": lambda question: other.call(ask_glued, question, Glued.CLAUSE),
    }
    results = {name: [] for name in contenders}
    for question in spoken_questions(options.questions + 1):
        for name, ask in contenders.items():
            time.sleep(0.05)
            results[name].append(ask(question))
    # The first question warms up.
    rows = {name: figures(found[1:]) for name, found in results.items()}
    for name in list(rows)[1:]:
        for figure in ("median s", "95% s"):
            share = (rows["msr"][figure] - SILENCE) / (rows[name][figure] - SILENCE)
            rows[name][f"msr / this beyond the silence, {figure[:-2]}"] = share
    report("live_first_sound", [{"stack": name} | row for name, row in rows.items()])


def default(options):
    ours, (first, *questions) = Apart(load, {}), spoken_questions(math.ceil(options.questions / 2) + 1)
    ours.call(ask_once, first)
    report(
        "live_default", [{"models": "default, in one talk"} | figures(ours.call(ask_in_one_talk, questions))]
    )


def at_once(options):
    rows = []
    for count in options.talks:
        # A new engine, whose cache holds none of the questions.
        ours, (first, *questions) = Apart(load, SMALL), spoken_questions(2 * count + 1)
        ours.call(ask_once, first)
        row = figures(ours.call(talk_at_once, questions, 2))
        rows.append(
            {"talks": count} | row | {"carried": row["95% s"] <= BEARABLE and not row["replies with a gap"]}
        )
        if not rows[-1]["carried"]:
            break
    report("live_at_once", rows)


if __name__ == "__main__":
    parts = {"first-sound": first_sound, "default": default, "at-once": at_once}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--questions", type=int, default=20, help="`default` asks half as many")
    parser.add_argument(
        "--talks", nargs="+", type=int, default=[2, 4, 6, 8], help="tried until one is not carried"
    )
    given = parser.parse_args()
    for part in given.parts:
        parts[part](given)
