"""A request's inputs as the body of a chat completion. All that is wrong with them raises ValueError."""

import json
import reprlib
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from msr_openai._config import ChatConfig
from msr_openai._stage import check_unicode

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")


def conversation(config: ChatConfig, given: Mapping[str, Any], *, user_turn: bool) -> list[dict[str, Any]]:
    """The messages that `llm.backbone` would make of these inputs."""
    messages = [
        _message(item, f"messages[{index}]") for index, item in enumerate(given.get("messages") or ())
    ]
    if user_turn:
        texts = (given.get("transcript", "").strip(), given.get("prompt", ""))
        messages.append({"role": "user", "content": "\n".join(text for text in texts if text)})
    has_system = any(message["role"] in ("system", "developer") for message in messages)
    if messages and config.system_prompt is not None and not has_system:
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return messages


def chat_body(
    config: ChatConfig,
    messages: list[dict[str, Any]],
    given: Mapping[str, Any],
    *,
    tools_awaited: bool = False,
) -> dict[str, Any]:
    body = config.sampling(given.get("sampling"))
    if "max_tokens" in body:
        body[config.max_tokens_field] = body.pop("max_tokens")
    if not body.get("stop"):
        body.pop("stop", None)
    if "template" in body:
        body["chat_template_kwargs"] = body.pop("template")
    if "json_schema" in body:
        body["response_format"] = _response_format(body.pop("json_schema"))
    if "continue_final_message" in body:
        if messages and messages[-1]["role"] != "assistant":
            raise ValueError("continue_final_message needs the last message to be the assistant's")
        body["add_generation_prompt"] = False
    if not tools_awaited:
        _add_tools(body, given.get("tools"))
    return _as_json({**body, "messages": messages, "stream": True, "stream_options": {"include_usage": True}})


def _message(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    role, content = message["role"], message.get("content")
    if role not in _ROLES:
        raise ValueError(f"{where} has the role {reprlib.repr(role)}; the choices are {', '.join(_ROLES)}")
    # Clients send back whole replies, whose unused fields are null or empty.
    if extra := [key for key, value in message.items() if key not in _MESSAGE_KEYS and value]:
        raise ValueError(f"{where} has {reprlib.repr(extra[0])}; the keys are {', '.join(_MESSAGE_KEYS)}")
    if isinstance(content, list | tuple):
        for index, part in enumerate(content):
            _check_part(part, f"{where}.content[{index}]")
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"{where}.content must be a string or a list of parts, not {type(content).__name__}")
    if role == "tool" and not message.get("tool_call_id"):
        raise ValueError(f"{where} is a tool's result, and needs the tool_call_id of its call")
    return {key: value for key, value in message.items() if value} | {"content": content}


def _check_part(part: object, where: str) -> None:
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise ValueError(f'{where} must look like {{"type": "text", "text": "..."}}')
    if part["type"] == "image":
        raise ValueError(
            f"{where} marks a picture for a local encoder; a remote model takes an image_url part"
        )


def _response_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    # Without `strict`, a server may take the schema as advice.
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}


def _add_tools(body: dict[str, Any], tools: object) -> None:
    if not isinstance(tools, list | tuple | None):
        raise ValueError(f"tools must be a list, not {type(tools).__name__}")
    names = [_function_name(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    choice = body.get("tool_choice", "auto")
    if choice not in ("auto", "none") and not names:
        raise ValueError(f"tool_choice is {reprlib.repr(choice)}, but the request has no tools")
    if choice not in ("auto", "none", "required"):
        name = choice if isinstance(choice, str) else _function_name(choice, "tool_choice")
        if name not in names:
            raise ValueError(f"tool_choice names {reprlib.repr(name)}; the tools are {reprlib.repr(names)}")
        body["tool_choice"] = {"type": "function", "function": {"name": name}}
    if names:
        body["tools"] = tools
    else:
        # Without tools these ask for nothing, but servers refuse them.
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)


def _function_name(tool: object, where: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if name:
            return name
    raise ValueError(f'{where} must look like {{"type": "function", "function": {{"name": ...}}}}')


def _as_json(body: dict[str, Any]) -> dict[str, Any]:
    """A copy made of JSON's own types, so that what cannot be sent is found before the call."""
    text = json.dumps(body, ensure_ascii=False, allow_nan=False, default=_plain)
    check_unicode(text)
    copy: dict[str, Any] = json.loads(text)
    return copy


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise ValueError(f"the request holds {type(value).__name__}, which cannot be sent as JSON")
