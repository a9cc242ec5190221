"""How a model lays out its reply: its marks for reasoning, and its format for tool calls.

Both are learned from the chat template. A family declares one only where its model writes what its template
does not show. White space around and within the marks is free, unless a field says otherwise.
"""

import attrs


@attrs.frozen
class ThoughtMarks:
    """A reply is `opening THOUGHT closing again answer TEXT answer_end`, and may leave out its thought."""

    opening: str
    closing: str
    again: str = ""
    """Where a reply is several messages, what begins each after the first."""
    answer: str = ""
    """Where the text has a heading too, such as a channel."""
    answer_end: str = ""


@attrs.frozen(kw_only=True)
class Arguments:
    """Arguments that are not a JSON object: `before_key KEY after_key VALUE after_value`, for each.

    A value that is no string is written as in JSON or in Python.
    """

    before_key: str = ""
    after_key: str
    after_value: str = ""
    separator: str = ""
    quote: str = ""
    """With none, a string stands as it is, exactly between `after_key` and `after_value`. With `"` or `'`, it
    is Python's. Any other mark stands on both sides of a string as it is, and no key is in quotes."""
    after_string_key: str | None = None
    """In place of `after_key`, where that tells a string from other values."""

    def __attrs_post_init__(self) -> None:
        if not self.after_key.strip() or not (self.quote or self.after_value.strip()):
            raise ValueError("arguments need a mark after a key, and a quote or a mark after a value")


@attrs.frozen
class CallFormat:
    """Calls are written as `opening NAME between ARGUMENTS (separator NAME between ARGUMENTS)* closing`.

    In these, `{id}` is a number or an id that the model makes up. In `between`, `{name}` is the name again.
    """

    opening: str
    between: str
    separator: str | None
    """None if a reply can hold only one call."""
    closing: str
    arguments: Arguments | None = None
    """None for a JSON object."""
    other_openings: tuple[str, ...] = ()
    other_betweens: tuple[str, ...] = ()
    """What the model may write in place of `opening` and of `between`."""
