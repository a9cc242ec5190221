"""Learns how a model replies. Its own template is asked to write some replies, and they are taken apart."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from msr_llm._chat.formats import marker_of, openings, write_calls
from msr_llm._chat.marks import ID, MARKER, NAME, after, split, squeezed
from msr_llm._model.replies import Arguments, CallFormat, ThoughtMarks

_ASKED, _THOUGHT, _SAID = "probe_question", "probe_thought", "probe_answer"
_NAME, _KEY, _OTHER_KEY, _TEXT, _NUMBER, _ID = (
    "probe_name",
    "probe_key",
    "probe_lock",
    "probe_value",
    7777,
    "probe0id0",
)
_TYPES = {
    _KEY: {"type": "string", "description": "A key."},
    _OTHER_KEY: {"type": "integer", "description": "A lock."},
}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": {"type": "object", "properties": _TYPES}}
_JSON = re.compile(rf'\{{\s*"{_KEY}":\s*"{_TEXT}"\s*\}}')
# Templates write back the id that we give a call, which the model need not make up.
_WRITTEN_ID = re.compile(rf', ?"id": ?"{_ID}"|"id": ?"{_ID}", ?|\[CALL_ID\]{_ID}')
_MADE_UP = re.compile(rf"{_ID}|\b[012]\b")
_PIECE = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)

#: From messages and a template's variables to its text. It raises ValueError for what the template refuses.
Render = Callable[..., str]


class Thinking(NamedTuple):
    marks: ThoughtMarks
    in_content: bool
    """Whether the template takes a thought only as a part of the message's content."""


class Calling(NamedTuple):
    form: CallFormat
    in_content: bool
    """Whether the template writes no calls, so that they must be written into the message's content."""


def _shared_start(*texts: str) -> str:
    """It ends in the middle of no marker and no word."""
    return "".join(_shared([_PIECE.findall(text) for text in texts]))


def _shared_end(*texts: str) -> str:
    return "".join(reversed(_shared([_PIECE.findall(text)[::-1] for text in texts])))


def _shared(lists: Sequence[list[str]]) -> list[str]:
    differing = (at for at, column in enumerate(zip(*lists, strict=False)) if len(set(column)) > 1)
    return lists[0][: next(differing, min(map(len, lists)))]


def _calls(*arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": it}} for it in arguments]


class _Probe:
    """What a template writes after a question, or nothing if it refuses."""

    def __init__(self, render: Render, **variables: Any) -> None:
        self._render, self._variables = render, variables
        whole = self._text([], add_generation_prompt=True)
        self.shows_tools = _NAME in whole
        self.prompt = whole.rpartition(_ASKED)[2]

    def reply(self, content: Any = "", *, then: Sequence[Mapping[str, str]] = (), **message: Any) -> str:
        turn = {"role": "assistant", "content": content, **message}
        # A few insist on reasoning, if only an empty one.
        tried = ([it, *then] for it in (turn, {"reasoning_content": ""} | turn))
        texts = (self._text(turns, add_generation_prompt=False) for turns in tried)
        return next(filter(None, texts), "").rpartition(_ASKED)[2]

    def _text(self, turns: list[Any], **options: Any) -> str:
        try:
            return self._render([{"role": "user", "content": _ASKED}, *turns], **self._variables, **options)
        except ValueError:
            return ""


def learn_thinking(render: Render, switches: Mapping[str, Any]) -> Thinking | None:
    """`switches` are the variables that turn reasoning on."""
    probe = _Probe(render, **switches)
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
    call = _calls({_KEY: _TEXT})
    parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _SAID}]
    # Some show only the thought that led to a call.
    for message in ({"content": _SAID, **thought}, {"tool_calls": call, **thought}, {"content": parts}):
        before, shown, rest = probe.reply(**message).partition(_THOUGHT)
        if shown and (closing := MARKER.match(rest.lstrip())):
            break
    else:
        return None
    earlier = probe.reply(_SAID, then=[{"role": "user", "content": "Hi"}]).partition(_SAID)[0]
    start = _shared_start(before, probe.prompt, earlier)
    # A template may open a thought in every reply, or only in the prompt, and with words.
    opening = before[len(start) :].strip() or probe.prompt[len(start) :].strip()
    said = rest.partition(_SAID)[0]
    if not opening and (markers := list(MARKER.finditer(before))):
        opening, start = before[markers[-1].start() :].strip(), before[: markers[-1].start()]
    # The thought's heading may begin as the text's does, or end so.
    markers = list(MARKER.finditer(start))
    if (
        markers
        and markers[-1][0] in said
        and (opening in said or (opening[:1].isalpha() and start.endswith(markers[-1][0])))
    ):
        opening, start = start[markers[-1].start() :] + opening, start[: markers[-1].start()]
    if not opening:
        return None
    if _SAID in rest:
        marks = _headed(opening, said.strip(), start)
    else:
        heading = earlier[len(_shared_start(earlier, probe.prompt)) :].strip()
        marks = ThoughtMarks(opening, closing[0], answer=heading if MARKER.fullmatch(heading) else "")
    if marks.answer:
        ending, going_on = (probe.reply(_SAID, **it).partition(_SAID)[2] for it in ({}, {"tool_calls": call}))
        end = _shared_start(ending, going_on) or "".join(MARKER.findall(ending)[:1])
        marks = attrs.evolve(marks, answer_end=end.strip())
    return Thinking(marks, in_content=message.get("content") is parts)


def _headed(opening: str, between: str, start: str) -> ThoughtMarks:
    """Takes apart what stands between a thought and the text. `start` is what stood before the thought."""
    pieces = _PIECE.findall(between)
    if len(pieces) == 1 or not MARKER.fullmatch(pieces[-1]):
        return ThoughtMarks(opening, pieces[0])
    alike = [at for at, it in enumerate(pieces) if at and it == _PIECE.findall(opening)[0]]
    at = alike[-1] if alike else len(pieces) - 1
    ending = "".join(pieces[:at]).rstrip()
    again = _shared_end(ending[len(pieces[0]) :], start.rstrip())
    return ThoughtMarks(opening, ending.removesuffix(again).strip(), again.strip(), "".join(pieces[at:]))


def learn_calling(
    render: Render,
    marks: ThoughtMarks,
    declared: CallFormat | None,
    tokens: Collection[str],
    ends: Collection[str],
) -> Calling | None:
    """For a template that shows the model its tools. `tokens` are the added ones, and `ends` end a reply."""
    probe = _Probe(render, tools=[{"type": "function", "function": _TOOL}])
    if not probe.shows_tools:
        return None
    head, _, tail = probe.reply(_SAID).rpartition(_SAID)
    tail = tail.strip().removeprefix(marks.answer_end)

    def written(*arguments: Mapping[str, Any]) -> str:
        text = _WRITTEN_ID.sub("", probe.reply(tool_calls=_calls(*arguments)))
        start = _shared_start(text, head, *[probe.prompt] * bool(marks.answer))
        text = text[len(start) :].strip()
        text = text.removesuffix(_shared_end(text, tail))
        for mark in (*attrs.astuple(marks), marks.again):
            text = rest if (rest := after(text, mark)) is not None else text
        return _MADE_UP.sub(ID, text.strip())

    one = written({_KEY: _TEXT})
    form = _with_json(one, written) if _JSON.search(one) else _with_notation(one, written)
    in_content = _TEXT not in one
    if declared is not None and (
        marker_of(declared) in tokens
        if in_content
        else form is not None and squeezed(form.opening) in map(squeezed, openings(declared))
    ):
        form = declared
    if form is None or len(split(form.opening + form.between, ends)) > 1:
        return None
    # The token that ends a reply is the engine's to see, and nothing can follow it.
    separator = form.separator if len(split(form.separator or "", ends)) == 1 else None
    return Calling(attrs.evolve(form, separator=separator, closing=split(form.closing, ends)[0]), in_content)


def _head(text: str) -> tuple[str, str] | None:
    """What stands before and after the tool's name."""
    opening, name, between = text.partition(_NAME)
    return (opening, between.replace(_NAME, NAME)) if name and (opening or MARKER.match(between)) else None


def _separator(text: str) -> str | None:
    separator, name, _ = text.partition(_NAME)
    return separator if name and separator else None


def _with_json(one: str, written: Callable[..., str]) -> CallFormat | None:
    parts, two = _JSON.split(one), _JSON.split(written({_KEY: _TEXT}, {_KEY: _TEXT}))
    if len(parts) != 2 or (head := _head(parts[0])) is None:
        return None
    return CallFormat(*head, _separator(two[1]) if len(two) == 3 else None, parts[1])


def _with_notation(one: str, written: Callable[..., str]) -> CallFormat | None:
    both = {_KEY: _TEXT, _OTHER_KEY: _NUMBER}
    parts = re.split(f"{_KEY}|{_TEXT}|{_OTHER_KEY}|{_NUMBER}", written(both))
    if len(parts) != 5 or (head := _head(parts[0])) is None:
        return None
    _, before_string, between_pairs, after_key, ending = parts
    quote = one.partition(_TEXT)[2].removesuffix(ending)
    before_key = _shared_end(head[1], between_pairs).lstrip()
    between_pairs = between_pairs.removeprefix(quote).removesuffix(before_key)
    after_value = _shared_start(between_pairs, ending).rstrip()
    separator = between_pairs.removeprefix(after_value)
    if not after_key.strip() or not (quote or after_value):
        return None
    notation = Arguments(
        before_key=before_key,
        after_key=after_key,
        after_value=after_value,
        separator=separator,
        quote=quote,
        after_string_key=None if quote or before_string == after_key else before_string,
    )
    between_calls = written(both, both).partition(str(_NUMBER))[2].removeprefix(after_value)
    form = CallFormat(
        head[0],
        head[1].removesuffix(before_key),
        _separator(between_calls),
        ending.removeprefix(after_value),
        notation,
    )
    # Much else looks like this in a simple call.
    others: list[dict[str, Any]] = [{_OTHER_KEY: [7, 8]}, {}, *[{_KEY: "a<b&c"}] * (not quote)]
    same = all(squeezed(written(it)) == squeezed(write_calls(form, _calls(it))) for it in others)
    return form if same else None
