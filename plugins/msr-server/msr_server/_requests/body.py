"""How a request's body, or a socket's event, is checked.

A parameter is honoured if it can be, accepted if it is only a hint, and otherwise refused.
"""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from msr_server import _limits
from msr_server._errors import ApiError, quoted
from msr_server._requests.parsing import parse

T = TypeVar("T")
#: Only the first fault is reported, and describing 100,000 of them takes seconds.
Items = Annotated[list[T], Field(fail_fast=True)]
#: Far more than any object has parameters.
_MOST_KEYS = 100


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True)

    #: Parameters that no topology can honour, each with the values that ask for nothing.
    only_at: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    #: Parameters that are accepted and unused, since the answer is right without them.
    hints: ClassVar[tuple[str, ...]] = ()
    #: Null switches these off. For any other parameter it means the default.
    nullable: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked = (
            (key, value)
            for key, value in given.items()
            if value is not None or key in cls.nullable
            if key not in cls.hints and value not in cls.only_at.get(key, ())
        )
        # With more, there is an unknown one among these, for which the object is refused.
        return dict(itertools.islice(asked, _MOST_KEYS))

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        given = parse(body, _limits.JSON_VALUES)
        if not isinstance(given, dict):
            raise ApiError("the body must be a JSON object")
        return cls.from_values(given)

    @classmethod
    def from_values(cls, given: Any, *within: str | int) -> Self:
        """`within` is the path to `given` in what the client sent."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise cls.explain(error.errors(include_url=False)[0], *within) from error

    @classmethod
    def explain(cls, problem: Mapping[str, Any], *within: str | int) -> ApiError:
        """One of Pydantic's errors, in OpenAI's words."""
        param = param_path(*within, *problem["loc"])
        if problem["type"] == "missing":
            return ApiError(f"'{param}' is required", param=param, code="missing_required_parameter")
        if problem["type"] == "too_long":
            count, most = len(problem["input"]), problem["ctx"]["max_length"]
            text = f"'{param}' has {count:,} items, and the limit is {most:,}"
            return ApiError(text, param=param, code="array_above_max_length")
        if problem["type"] != "extra_forbidden":
            reason = problem["msg"].removeprefix("Value error, ")[:300]
            reason = "it must be an object" if problem["type"] == "model_type" else reason
            text = f"'{param}' cannot be {quoted(problem['input'])}: {reason}"
            return ApiError(text, param=param, code="invalid_value")
        allowed = cls.only_at.get(param)
        advice = f"; leave it out, or at {to_json(allowed[0]).decode()}" if allowed else ""
        return ApiError(f"'{param}' is not supported{advice}", param=param, code="unsupported_parameter")


class ModelBody(Body):
    """A whole body, which names its model."""

    model: str


def param_path(*steps: str | int) -> str:
    """As OpenAI writes it: messages[0].content[1].text."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")[:200]


def check_characters(value: Any, param: str | None) -> None:
    """All the text in a JSON value, before a stage tokenises it only to find that it does not fit."""
    if (count := _characters(value)) > _limits.CHARACTERS:
        text = f"the prompt is too long: it has {count:,} characters, and the limit is {_limits.CHARACTERS:,}"
        raise ApiError(text, param=param, code="context_length_exceeded")


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return _characters([*value, *value.values()])
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def by_type(*classes: type[Body], words: tuple[str, ...] = (), default: str | None = None) -> BeforeValidator:
    """Reads an object as the class that has its `type`, and lets `words` pass.

    Pydantic's own unions would put the names of their members into an error's path.
    """
    named = {name: cls for cls in classes for name in get_args(cls.model_fields["type"].annotation)}
    expected = f"an object whose type is {' or '.join(named)}"

    def read(given: Any) -> Any:
        if given in words:
            return given
        name = (given.get("type") or default) if isinstance(given, dict) else None
        if not isinstance(name, str) or name not in named:
            raise ValueError(
                f"it must be {', '.join(words)} or {expected}" if words else f"it must be {expected}"
            )
        return named[name].model_validate(given)

    return BeforeValidator(read)
