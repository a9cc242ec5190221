"""What a function and a server's tool have in common."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs


class ToolError(Exception):
    """A call went wrong in a foreseen way. The model gets the message as it stands."""


@attrs.frozen(kw_only=True)
class Tool:
    name: str
    description: str
    #: The JSON schema of the arguments.
    parameters: Mapping[str, Any]
    #: From the arguments to the result.
    call: Callable[[dict[str, Any]], Awaitable[str]]
    #: Where it is from, for errors.
    origin: str

    @property
    def offer(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ToolError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
