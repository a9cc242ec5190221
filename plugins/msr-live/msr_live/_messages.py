"""What a talk is made of."""

import reprlib
import secrets
from collections.abc import Mapping
from typing import Any, Literal

import attrs

import msr_framework as msr

Role = Literal["system", "user", "assistant", "tool"]

MAX_CHARACTERS = 1_000_000
_MAX_ID = 256


def new_id(prefix: str = "item") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def invalid(why: str) -> msr.Refused:
    return msr.Refused(why, code="invalid_value")


def _check(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, str) or not least <= len(value) <= most:
        raise invalid(f"{name} must be a string of {least} to {most:,} characters, not {reprlib.repr(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        # In the history, it would make the model refuse every later turn.
        raise invalid(f"{name} is not valid Unicode: it holds a lone surrogate") from None


def check_id(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    _check(field.name, value, 1, _MAX_ID)


def check_text(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    _check(field.name, value, 0, MAX_CHARACTERS)


def _check_extra(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, Mapping | None):
        raise invalid(f"{field.name} must be a mapping or None, not {reprlib.repr(value)}")


@attrs.frozen
class ToolCall:
    """The model's wish to run a function. `arguments` is JSON."""

    id: str = attrs.field(validator=check_id)
    name: str = attrs.field(validator=check_id)
    arguments: str = attrs.field(validator=check_text)
    #: What a remote model gave with the call and wants back with it, such as a signature of its thoughts.
    extra_content: Mapping[str, Any] | None = attrs.field(
        default=None, validator=_check_extra, kw_only=True, hash=False
    )


@attrs.frozen
class Message:
    """One entry of the history. Each tool call is an assistant message of its own, with no text."""

    role: Role
    text: str = attrs.field(default="", validator=check_text)
    id: str = attrs.field(factory=new_id, validator=check_id, kw_only=True)
    tool_call: ToolCall | None = attrs.field(default=None, kw_only=True)
    #: For the first of the calls that were made together: the thoughts that led to them.
    reasoning: str = attrs.field(default="", validator=check_text, kw_only=True)
    #: For the role `tool`: the `ToolCall.id` that this is the result of.
    tool_call_id: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(check_id), kw_only=True
    )
    #: The length of its sound, or None if it was not spoken. The sound itself is not kept.
    audio_seconds: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.role not in ("system", "user", "assistant", "tool"):
            raise invalid(f"role must be system, user, assistant or tool, not {reprlib.repr(self.role)}")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise invalid("a message has a tool_call_id if its role is tool, and only then")
        if self.tool_call is not None and (
            not isinstance(self.tool_call, ToolCall) or self.role != "assistant" or self.text
        ):
            raise invalid("tool_call must be a ToolCall, in an assistant message with no text")
        if self.reasoning and self.tool_call is None:
            raise invalid("only a message with a tool_call keeps its reasoning")


def content(message: Message) -> str:
    """All of it that the model reads."""
    call = message.tool_call
    return message.reasoning + call.name + call.arguments if call else message.text


def size(message: Message) -> int:
    """Characters, with an allowance for what a chat template puts around a message."""
    return 20 + len(content(message))
