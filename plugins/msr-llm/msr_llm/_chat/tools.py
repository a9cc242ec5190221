"""Checks a request's tools, and finds those that its reply may call."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

MAX_TOOLS = 512
# What can stand in any call format without being escaped.
_NAME = re.compile(r"[\w.:/-]{1,128}")


class Tool(dict[str, Any]):
    """OpenAI's form, with `parameters` always there. It is all that a template shows the model."""

    #: Whether a schema that cannot be wholly enforced is refused.
    strict = False


def read_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list, not {type(tools).__name__}")
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}")
    found: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        read = _read_tool(tool, f"tools[{index}]")
        if (name := read["function"]["name"]) in found:
            raise ValueError(f"two tools are named {name!r}")
        found[name] = read
    return list(found.values())


def callable_tools(tools: Sequence[Tool], choice: str | Mapping[str, Any]) -> tuple[list[Tool], bool]:
    """The tools that the reply may call, and whether it must call one."""
    if choice in ("auto", "none"):
        return list(tools) if choice == "auto" else [], False
    if not tools:
        raise ValueError(f"tool_choice is {reprlib.repr(choice)}, but the request has no tools")
    match choice:
        case "required":
            return list(tools), True
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            if named := [tool for tool in tools if tool["function"]["name"] == name]:
                return named, True
    names = ", ".join(tool["function"]["name"] for tool in tools)
    raise ValueError(f"tool_choice is {reprlib.repr(choice)}; the choices are auto, none, required, {names}")


def _read_tool(tool: object, where: str) -> Tool:
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}}:
            description, parameters = rest.get("description") or "", rest.get("parameters")
        case _:
            raise ValueError(f'{where} must look like {{"type": "function", "function": {{"name": "..."}}}}')
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{where} is named {reprlib.repr(name)}; use up to 128 letters, digits and _ - . : /"
        )
    if unknown := [
        key for key, value in rest.items() if key not in ("description", "parameters", "strict") and value
    ]:
        raise ValueError(
            f"{where}.function has {reprlib.repr(unknown[0])}; it takes name, description, parameters, strict"
        )
    if not isinstance(strict := rest.get("strict"), bool | None):
        raise ValueError(f"{where}.function.strict must be true or false")
    if not isinstance(description, str):
        raise ValueError(f"{where}.function.description must be a string")
    parameters = parameters or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ValueError(f"{where}.function.parameters must be the JSON schema of an object")
    function = {"name": name, "description": description, "parameters": {"type": "object", **parameters}}
    read = Tool(type="function", function=function)
    read.strict = bool(strict)
    return read
