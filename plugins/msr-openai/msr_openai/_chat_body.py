"""A request's inputs as the body of a chat completion. All that is wrong with them raises ValueError."""

import json
import reprlib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from msr_openai._config import ChatConfig
from msr_openai._pictures import marks, with_pictures_after_results
from msr_openai._schemas import can_be_strict
from msr_openai._stage import check_unicode

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "refusal", "reasoning_content")


def conversation(config: ChatConfig, given: Mapping[str, Any], *, user_turn: bool) -> list[dict[str, Any]]:
    """The messages that `llm.backbone` would make of these inputs."""
    messages = [
        _message(item, f"messages[{index}]") for index, item in enumerate(given.get("messages") or ())
    ]
    unmarked = [{"type": "image"}] * (len(given.get("images") or ()) - len(list(marks(messages))))
    if user_turn or unmarked:
        text = "\n".join(filter(None, (given.get("transcript", "").strip(), given.get("prompt", ""))))
        parts = [*unmarked, {"type": "text", "text": text}] if text else unmarked
        messages.append({"role": "user", "content": parts if unmarked else text})
    has_system = any(message["role"] in ("system", "developer") for message in messages)
    if messages and config.system_prompt is not None and not has_system:
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return with_pictures_after_results(messages)


def chat_body(
    config: ChatConfig,
    messages: list[dict[str, Any]],
    given: Mapping[str, Any],
    *,
    awaited: Collection[str] = (),
) -> dict[str, Any]:
    """Pictures are still only marked in it. Inputs that are `awaited` have yet to come."""
    count, marked = len(given.get("images") or ()), len(list(marks(messages)))
    if marked > count and "images" not in awaited:
        raise ValueError(f"the messages mark {marked} pictures, but the stage's input `images` has {count}")
    body = config.sampling(given.get("sampling"))
    if "max_tokens" in body:
        body[config.max_tokens_field] = body.pop("max_tokens")
    if not body.get("stop"):
        body.pop("stop", None)
    if "template" in body:
        body["chat_template_kwargs"] = body.pop("template")
    if "json_schema" in body:
        body["response_format"] = _response_format(_as_json(body.pop("json_schema")))
    if "continue_final_message" in body:
        if messages and messages[-1]["role"] != "assistant":
            raise ValueError("continue_final_message needs the last message to be the assistant's")
        body["add_generation_prompt"] = False
    if "tools" not in awaited:
        _add_tools(body, given.get("tools"))
    return _as_json({**body, "messages": messages, "stream": True, "stream_options": {"include_usage": True}})


def _message(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    role, content = message["role"], message.get("content")
    if role not in _ROLES:
        raise ValueError(f"{where} has the role {reprlib.repr(role)}; the choices are {', '.join(_ROLES)}")
    # Clients send back whole replies, with unused fields that are null or empty, and with citations.
    message = {key: value for key, value in message.items() if value and key != "annotations"}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    if extra := [key for key in message if key not in _MESSAGE_KEYS]:
        raise ValueError(f"{where} has {reprlib.repr(extra[0])}; the keys are {', '.join(_MESSAGE_KEYS)}")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise ValueError(f"{where}.reasoning_content must be a string")
    calls = message.get("tool_calls", ())
    if not (isinstance(calls, list | tuple) and all(isinstance(call, Mapping) for call in calls)):
        raise ValueError(f"{where}.tool_calls must be a list of calls")
    if isinstance(content, list | tuple):
        for index, part in enumerate(content):
            _check_part(part, f"{where}.content[{index}]")
    elif not isinstance(content, str) and not (content is None and (calls or "refusal" in message)):
        raise ValueError(f"{where}.content must be a string or a list of parts, not {type(content).__name__}")
    if role == "tool" and not message.get("tool_call_id"):
        raise ValueError(f"{where} is a tool's result, and needs the tool_call_id of its call")
    return message | {"content": content}


def _check_part(part: object, where: str) -> None:
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise ValueError(f'{where} must look like {{"type": "text", "text": "..."}}')


def _response_format(schema: dict[str, Any]) -> dict[str, Any]:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    # Without `strict`, a server may take the schema as advice. The reply is checked either way.
    described = {"name": "reply", "schema": schema, "strict": can_be_strict(schema)}
    return {"type": "json_schema", "json_schema": described}


def _add_tools(body: dict[str, Any], tools: object) -> None:
    """Only those that may be called, since some servers ignore `tool_choice`."""
    if not isinstance(tools, list | tuple | None):
        raise ValueError(f"tools must be a list, not {type(tools).__name__}")
    names = [_function_name(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    choice = body.get("tool_choice", "auto")
    if choice not in ("auto", "none") and not names:
        raise ValueError(f"tool_choice is {reprlib.repr(choice)}, but the request has no tools")
    allowed = [] if choice == "none" else list(tools or ())
    if choice not in ("auto", "none", "required"):
        name = choice if isinstance(choice, str) else _function_name(choice, "tool_choice")
        if name not in names:
            raise ValueError(f"tool_choice names {reprlib.repr(name)}; the tools are {reprlib.repr(names)}")
        body["tool_choice"] = {"type": "function", "function": {"name": name}}
        allowed = [allowed[names.index(name)]]
    if allowed:
        body["tools"] = allowed
    else:
        # Without tools these ask for nothing, but servers refuse them.
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)


def _function_name(tool: object, where: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if name:
            return name
    raise ValueError(f'{where} must look like {{"type": "function", "function": {{"name": ...}}}}')


def _as_json(body: Mapping[str, Any]) -> dict[str, Any]:
    """A copy made of JSON's own types, so that what cannot be sent is found before the call."""
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, default=_plain)
    except RecursionError:
        raise ValueError("the request is nested too deeply to be sent as JSON") from None
    check_unicode(text)
    copy: dict[str, Any] = json.loads(text)
    return copy


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise ValueError(f"the request holds {type(value).__name__}, which cannot be sent as JSON")
