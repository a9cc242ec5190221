"""Gives a conversation a shape that a chat template takes whole.

Many templates refuse what OpenAI's API accepts, and some leave a message out in silence. So the template is
tried on a copy whose words are marks, and the conversation gets only the repairs without which a mark is
lost. A repair changes nothing before the fault that it mends, so a talk's earlier turns stay in the cache.
"""

import itertools
import re
from collections.abc import Callable, Sequence

from msr_llm._chat.messages import Content, Turn, joined, system_messages

#: For a turn that a template insists on, and nobody took.
_NO_WORDS = {"user": "...", "assistant": "OK.", "system": "...", "tool": "(nothing)"}
_MARK = re.compile(r"zq\d+qz")

Render = Callable[[list[Turn]], str]
_Repair = Callable[[list[Turn]], list[Turn]]


def fitted(turns: list[Turn], render: Render) -> list[Turn]:
    """`render` raises ValueError for what the template refuses. So does this, if no repair helps."""
    if not (fault := _fault(turns, render)):
        return turns
    needed, best = list(_REPAIRS), _repaired(turns, _REPAIRS)
    if _fault(best, render):
        raise ValueError(fault)
    # What the reply to a result will need is mended now, or the next turn would find the prompt changed.
    endings = [[], [_filler("assistant")]] if turns[-1]["role"] == "tool" else [[]]
    for repair in _REPAIRS:
        tried = _repaired(turns, others := [it for it in needed if it is not repair])
        if tried == best or not any(_fault(tried + ending, render) for ending in endings):
            needed, best = others, tried
    return best


def as_one_message(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that shows only one message, however many it is given."""
    labelled = (joined(f"{turn['role'].capitalize()}:", turn["content"]) for turn in turns)
    return [{"role": "user", "content": joined(*labelled)}]


def _fault(turns: Sequence[Turn], render: Render) -> str:
    marks = (f"zq{number}qz" for number in itertools.count())
    owners: dict[str, str] = {}

    def mark(turn: Turn) -> str:
        owners[made := next(marks)] = turn["role"]
        return made

    def marked(turn: Turn) -> Turn:
        def words(part: str | None) -> str | None:
            return mark(turn) if part and not part.isspace() else part

        content = turn["content"]
        turn = turn | {"content": words(content) if isinstance(content, str) else list(map(words, content))}
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"mark": mark(turn)}}}
                for call in turn["tool_calls"]
            ]
        return turn

    try:
        copy = list(map(marked, turns))
        shown = {made: at for at, made in enumerate(_MARK.findall(render(copy)))}
    except ValueError as error:
        return str(error)
    if lost := next((role for made, role in owners.items() if made not in shown), None):
        return f"the model's chat template leaves out a message of the role {lost!r}"
    for earlier, turn in itertools.pairwise(copy):
        said, result = (shown.get(str(it["content"])) for it in (earlier, turn))
        if "tool_calls" in earlier and turn["role"] == "tool" and said and result and said > result:
            return "the model's chat template puts the words beside a call after its result"
    return ""


def _repaired(turns: list[Turn], repairs: Sequence[_Repair]) -> list[Turn]:
    for repair in repairs:
        turns = repair(turns)
    return turns


def _filler(role: str) -> Turn:
    return {"role": role, "content": _NO_WORDS[role]}


def _is_blank(content: Content) -> bool:
    return isinstance(content, str) and not content.strip()


def _one(turns: Sequence[Turn]) -> Turn:
    return turns[-1] | {"content": joined(*(turn["content"] for turn in turns))}


def _no_system_role(turns: list[Turn]) -> list[Turn]:
    if not (count := system_messages(turns)):
        return turns
    count += count < len(turns) and turns[count]["role"] == "user"
    return [_one(turns[:count]) | {"role": "user"}, *turns[count:]]


def _one_opening(turns: list[Turn]) -> list[Turn]:
    count = system_messages(turns)
    return [_one(turns[:count]), *turns[count:]] if count else turns


def _no_later_system(turns: list[Turn]) -> list[Turn]:
    """Each stays where it was said: to move it to the top would change the prompt's start."""
    count = system_messages(turns)
    return turns[:count] + [it | {"role": "user"} if it["role"] == "system" else it for it in turns[count:]]


def _user_first(turns: list[Turn]) -> list[Turn]:
    count = system_messages(turns)
    if count < len(turns) and turns[count]["role"] == "user":
        return turns
    return [*turns[:count], _filler("user"), *turns[count:]]


def _no_two_in_a_row(turns: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    for turn in turns:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == turn["role"] in ("user", "assistant") and "tool_calls" not in last:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [_one(run) for run in runs]


def _one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """The results keep their order, which is that of their images too."""
    made: list[Turn] = []
    rest: Turn = {}
    waiting: list[Turn] = []

    def call(one: Turn) -> None:
        nonlocal rest
        waiting.remove(one)
        made.append(rest | {"tool_calls": [one]})
        rest = {"role": "assistant", "content": ""}

    for turn in [*turns, None]:
        if turn is not None and turn["role"] == "tool":
            if own := next((it for it in waiting if it["id"] == turn["tool_call_id"]), None):
                call(own)
        else:
            while waiting:
                call(waiting[0])
        if turn is not None and "tool_calls" in turn:
            rest, waiting = turn, list(turn["tool_calls"])
        elif turn is not None:
            made.append(turn)
    return made


def _no_words_beside_calls(turns: list[Turn]) -> list[Turn]:
    made: list[Turn] = []
    for turn in turns:
        if "tool_calls" in turn and not _is_blank(turn["content"]):
            made += [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        else:
            made.append(turn)
    return made


def _turns_around_calls(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates count neither calls nor results when they check that the two sides take turns."""
    made = turns[:1]
    for earlier, turn in itertools.pairwise(turns):
        if earlier["role"] == "assistant" and "tool_calls" in turn:
            made.append(_filler("user"))
        elif earlier["role"] == "tool" and turn["role"] == "user":
            made.append(_filler("assistant"))
        made.append(turn)
    return made


def _none_blank(turns: list[Turn]) -> list[Turn]:
    return [
        it | _filler(it["role"]) if _is_blank(it["content"]) and "tool_calls" not in it else it
        for it in turns
    ]


def _all_with_reasoning(turns: list[Turn]) -> list[Turn]:
    return [{"reasoning_content": ""} | it if it["role"] == "assistant" else it for it in turns]


#: In the order in which they apply. Of two that would each do, the later one is kept.
_REPAIRS: tuple[_Repair, ...] = (
    _no_system_role,
    _one_opening,
    _no_later_system,
    _user_first,
    _no_two_in_a_row,
    _one_call_at_a_time,
    _no_words_beside_calls,
    _turns_around_calls,
    _none_blank,
    _all_with_reasoning,
)
