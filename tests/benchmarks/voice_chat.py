"""`voice-chat` beside stacks glued by hand: `first-audio`, `conversations`, `start`, or all three."""

import sys
from functools import partial

import clips
from measure import Apart, cold_start, in_turns, report
from voice_stacks import Glued, Msr, Sequential

TOKENS = 100
#: About three seconds each. No two begin alike and none is asked twice, so only the system prompt is cached.
QUESTIONS = [
    "Tell me something that I should know about the moon.",
    "Can you tell me why the sky is blue on a clear day?",
    "How long should I boil an egg to keep the yolk soft?",
    "What should I see on my first visit to London?",
    "Why do the leaves of trees change colour in autumn?",
    "Which animals are able to live in the desert?",
    "Please explain how a bicycle manages to stay upright.",
    "Is it a good idea to go running every morning?",
    "Where does the water in a river really come from?",
    "Give me some advice on how to sleep better at night.",
    "When is the best time of year to plant tomatoes?",
    "Describe the taste of a lemon to a small child.",
]


def converse(stack, questions, options):
    return stack.converse(questions, TOKENS, **options)


def first_audio():
    questions = [clips.speak(text) for text in QUESTIONS]

    def contender(stack, **options):
        process, asked = Apart(stack), iter(questions)
        return lambda: process.call(converse, [next(asked)], {"first_only": True, **options})[0][0][0]

    contenders = {
        "msr": contender(Msr),
        "glued, first sentence": contender(Glued),
        "glued, first clause": contender(Glued, cut=Glued.CLAUSE),
        "transformers, then Piper": contender(Sequential),
    }
    waits = in_turns(contenders, rounds=len(questions) - 1)
    rows = [
        {"stack": name, "first audio s": wait, "msr / this": waits["msr"] / wait}
        for name, wait in waits.items()
    ]
    report("voice_first_audio", rows)


def playback(chunks):
    """When it starts and ends, and the seconds of silence where the next chunk was late."""
    start = end = chunks[0][0]
    silence = 0.0
    for arrival, duration in chunks:
        silence += max(0.0, arrival - end)
        end = max(end, arrival) + duration
    return start, end, silence


def conversations():
    """They count as simultaneous only if the last has begun to play before the first has ended."""
    questions = [clips.speak(text) for text in [*QUESTIONS, *clips.SENTENCES]]
    stacks, rows = {"msr": Apart(Msr), "glued": Apart(Glued)}, []
    for stack in stacks.values():
        stack.call(converse, [clips.speak("Hello.")], {"first_only": True})
    for count in (1, 2, 4, 6, 8, 12, 16, 24):
        for name, stack in list(stacks.items()):
            starts, ends, silences = zip(
                *map(playback, stack.call(converse, questions[:count], {})), strict=True
            )
            gaps, together = sum(silence > 0 for silence in silences), max(starts) < min(ends)
            rows.append(
                {
                    "stack": name,
                    "conversations": count,
                    "with a gap": gaps,
                    "longest silence s": max(silences),
                }
                | {"all playing at once": together, "last first audio s": max(starts)}
            )
            if gaps or not together:
                del stacks[name]
    report("voice_conversations", rows)


def start():
    use = f"import clips; stack.converse([clips.speak({QUESTIONS[1]!r})], {TOKENS})"
    starts = {
        name: partial(cold_start, f"import voice_stacks; stack = voice_stacks.{name}()", use)
        for name in ("Msr", "Glued", "Sequential")
    }
    # The first turn fills the cache of converted models, and is not counted.
    report("voice_start", [{"stack": name, **figures} for name, figures in in_turns(starts).items()])


if __name__ == "__main__":
    parts = {"first-audio": first_audio, "conversations": conversations, "start": start}
    for part in sys.argv[1:] or parts:
        parts[part]()
