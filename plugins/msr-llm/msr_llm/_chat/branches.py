"""Where later prompts are likely to part from one. A state that cannot be rewound is kept at those places.

A template may write a turn otherwise once it is past, as when it drops the reasoning. So it is asked to write
the talks that may follow. They leave out all between the system prompt and the last question, to be quick.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msr_llm._chat.messages import Turn, system_messages

_OTHER = "\N{SECTION SIGN}"
#: In characters. A text that is tokenised from this far back has fallen into step.
_RUN_UP = 256
#: Each place costs a pass. To read this many tokens again costs less.
_CLOSE = 3


def branches(
    turns: list[Turn],
    text: str,
    tokens: Sequence[int],
    write: Callable[[list[Turn]], str],
    tokenize: Callable[[str], list[int]],
) -> list[int]:
    """Lengths in tokens. `write` gives the prompt for other turns, or nothing."""
    system = system_messages(turns)
    asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=system)
    recent = turns[:system] + turns[asked:]
    own = text if asked == system else write(recent)
    question, reply = ({"role": role, "content": _OTHER} for role in ("user", "assistant"))
    another = write([*turns[:system], question])
    # A client may send the reasoning back, or not.
    replies = [reply, reply | {"reasoning_content": _OTHER}]
    later = [another, *(write([*recent, it, question]) for it in replies)]
    if turns[-1]["role"] == "tool" and (
        calling := next((it for it in recent[::-1] if "tool_calls" in it), None)
    ):
        again = {"content": "", "tool_calls": calling["tool_calls"][:1]}
        result = turns[-1] | {"content": _OTHER, "tool_call_id": calling["tool_calls"][0]["id"]}
        later += [write([*recent, it | again, result]) for it in replies]

    # The last token before a cut might join with what follows it.
    lengths = {_shared(tokens, tokenize(text[: _shared(text, another)])) - 1}
    for end in {own[_shared(own, other) :] for other in later if other}:
        if end and text.endswith(end):
            start = max(len(text) - len(end) - _RUN_UP, 0)
            whole, cut = tokenize(text[start:]), tokenize(text[start : -len(end)])
            lengths.add(len(tokens) - len(whole) + _shared(whole, cut) - 1)
    kept = [0]
    for length in sorted(lengths):
        kept += [length] * (length > kept[-1] + _CLOSE)
    return kept[1:]


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    differing = (at for at, (own, its) in enumerate(zip(one, other, strict=False)) if own != its)
    return next(differing, min(len(one), len(other)))
