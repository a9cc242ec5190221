"""A long chat with a hybrid model, beside llama.cpp: the time to the first words of each turn.

The model has Qwen3.5-0.8B's shape and template, and seeded weights. That template opens a past reply
otherwise than a new one, so a turn must go back to a state from before the last reply, and read that again.
llama.cpp keeps such a state as its server does, and at the best place.
"""

import argparse
import itertools
import time
from functools import partial
from pathlib import Path

from llm_cpu import SAMPLING
from llm_gguf import PROSE
from measure import Apart, in_turns, report

MODEL = "qwen3.5-0.8b"
VARIABLES = {"enable_thinking": False}
# With the template's marks, about 2,000 tokens.
WORDS, PASSAGE_WORDS = 1680, 140
CUT_AFTER = 16
_chats = itertools.count()


class Msr:
    def __init__(self, file):
        import msr_framework as msr

        overrides = {"stages.llm.artifact": str(file), "lanes.main.device": "cpu"}
        self._msr, self._engine = msr, msr.Engine.load("chat", overrides=overrides)

    def reply(self, messages, count):
        """Yields its pieces, and stops it when closed. Then `read` counts the prompt's uncached tokens."""
        sampling = {**SAMPLING, "min_tokens": count, "max_tokens": count, "template": VARIABLES}
        channel = self._msr.StreamChannel()
        request = self._engine.submit(
            {"request:messages": messages, "request:sampling": sampling}, self._msr.Sinks(text=channel)
        )
        try:
            # Not `yield from`, which would close the channel with this generator.
            for piece in channel:  # noqa: UP028
                yield piece
        except GeneratorExit:
            request.cancel()
        response = request.result()
        assert response.ok, response.error
        usage = response.stage_diagnostics.get("llm")
        self.read = usage and usage["prompt_tokens"] - usage["cached_tokens"]


class LlamaCpp:
    def __init__(self, file):
        import peer_llama
        from llama_cpp.llama_chat_format import Jinja2ChatFormatter

        self._llama = peer_llama.load(file, n_ctx=256)
        template = self._llama.metadata["tokenizer.chat_template"]
        self._renders = [Jinja2ChatFormatter(template, "", "", asks) for asks in (False, True)]
        self._chat = peer_llama.Rewinding(self._llama, n_ctx=4096)

    def reply(self, messages, count):
        texts = (render(messages=messages, **VARIABLES).prompt for render in self._renders)
        past, prompt = (self._llama.tokenize(text.encode(), special=True) for text in texts)
        self.read = self._chat.read(past, prompt[len(past) :])
        for piece in self._chat.stream(count, **SAMPLING):
            if piece:
                yield piece.decode(errors="ignore")


def turn(contender, messages, question, count, pieces=None):
    """Adds a question and its reply, or that many pieces of it. Gives the seconds until the first."""
    messages.append({"role": "user", "content": question})
    start, reply = time.perf_counter(), contender.reply(messages, count)
    first = next(reply)
    waited = time.perf_counter() - start
    text = first + "".join(itertools.islice(reply, pieces and pieces - 1))
    reply.close()
    messages.append({"role": "assistant", "content": text})
    return waited


def warmed_up(kind, file):
    turn(contender := kind(file), [], "Hello.", 8)
    return contender


def chat(contender, count):
    words = PROSE.read_text("utf-8-sig").split()[:WORDS]
    messages = [{"role": "system", "content": f"{next(_chats)} chats came before this one."}]
    for role, first in zip(itertools.cycle(["user", "assistant"]), range(0, WORDS, PASSAGE_WORDS)):
        messages.append({"role": role, "content": " ".join(words[first : first + PASSAGE_WORDS])})
    figures = {}

    def timed(label, question):
        figures[label, "s"] = turn(contender, messages, question, count)
        figures[label, "read"] = contender.read

    timed("the first turn", "What was all that about?")
    timed("the next turn", "And what do you think happens after that?")
    turn(contender, messages, "Please tell me all of it again.", 1000, CUT_AFTER)
    timed("the turn after a reply that was cut short", "Stop, I meant only the end of it.")
    return figures


def file_of(model):
    import peer_llama

    return str(peer_llama.gguf_file(model, "Q4_K_M"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="of each whole reply")
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    args = parser.parse_args()
    file = Path(Apart(file_of, MODEL).call(str))
    kinds = {"msr": Msr} | ({} if args.alone else {"llama.cpp": LlamaCpp})
    runs = {
        name: partial(Apart(warmed_up, kind, file).call, chat, args.tokens) for name, kind in kinds.items()
    }
    results, rows = in_turns(runs, args.rounds, warmups=0), {}
    for name, figures in results.items():
        for label in (label for label, unit in figures if unit == "s"):
            rows.setdefault(label, {"first words of": label}).update(
                {
                    f"{name}, s": figures[label, "s"],
                    f"{name}, tokens read": int(figures[label, "read"]),
                    f"{name}, times sooner": figures["the first turn", "s"] / figures[label, "s"],
                }
            )
    report("llm_turns", list(rows.values()))


if __name__ == "__main__":
    main()
