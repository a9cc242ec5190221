"""What /v1/chat/completions and /v1/responses ask of a topology, beside the conversation."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import msr_framework as msr
import msr_server
from msr_server._routes.conversations.reply_schema import Function, ReplyBody, ToolChoice
from msr_server._routes.conversations.turns import Turn
from msr_server.routing import ApiError, Model, check_characters, quoted, usual_names

#: Parameters that are sampling keys of the same name.
_SAMPLING = {"min_tokens", "temperature", "top_p", "top_k", "seed", "stop", "stop_loops"}
_SAMPLING |= {"repetition_penalty", "presence_penalty", "frequency_penalty", "continue_final_message"}
#: The sampling keys of the other parameters.
_KEYS = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "chat_template_kwargs": "template",
    "response_format": "json_schema",
    "text.format": "json_schema",
}
#: Values that ask for nothing. Clients send them unasked, also to stages that do not know the key.
_NEUTRAL = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "continue_final_message": False,
    "template": {},
}

_FOR_TOOLS = "a tools input and a tool_calls terminal"

_log = logging.getLogger(__name__)


def offer(server: msr_server.Server, route: str, fields: Sequence[str]) -> None:
    """To the models that have one of these fields, and write text."""

    def fits(engine: msr.Engine) -> bool:
        return "text" in usual_names(engine.terminals) and not usual_names(engine.fields).isdisjoint(fields)

    server.offer(route, fits, f"the field {' or '.join(fields)} and the terminal text")


def reply_options(
    model: Model,
    body: ReplyBody,
    functions: Sequence[Function],
    choice: ToolChoice | None,
    own: Mapping[str, Any],
) -> dict[str, Any]:
    """The fields `sampling` and `tools`. `own` holds the sampling parameters that only this route has."""
    model.need_terminals(body.msr_outputs, "msr_outputs")
    params = body.model_dump(include=_SAMPLING | {"chat_template_kwargs"}) | dict(own)
    if tools := _tools(model, functions, choice):
        params |= {"tool_choice": _tool_choice(choice), "parallel_tool_calls": body.parallel_tool_calls}
    elif "steps" in model.terminals and choice is not None and choice.mode == "none":
        # It holds for the topology's own tools too.
        params["tool_choice"] = "none"
    sampling = {}
    for param, value in params.items():
        key = _KEYS.get(param, param)
        # A model that takes no options cannot be told these, and its answer is right without them.
        if "sampling" not in model.fields and (key == "reasoning_effort" or (key == "stop_loops" and value)):
            continue
        if value is not None and (value != _NEUTRAL.get(key) or _has_default(model, key)):
            model.need_field("sampling", param)
            sampling[key] = value
    return {"sampling": sampling or None, "tools": tools or None}


def reply_terminals(model: Model, options: Mapping[str, Any]) -> list[str]:
    """In the order in which a reply fills them, which is then the order of chunks that arrive together."""
    thoughts = ["reasoning"] if "reasoning" in model.terminals else []
    return [*thoughts, "text", *(["tool_calls"] if options["tools"] else [])]


def check_length(turns: Sequence[Turn], options: Mapping[str, Any], param: str) -> None:
    said = [[turn.parts, turn.reasoning, turn.calls, turn.call_id] for turn in turns]
    check_characters([*options.values(), said], param)


def check_continuation(body: ReplyBody, turns: Sequence[Turn]) -> None:
    continues = bool(body.continue_final_message)
    if body.add_generation_prompt == continues:
        text = "'add_generation_prompt' must be false with 'continue_final_message', and true without it"
        raise ApiError(text, param="add_generation_prompt", code="invalid_value")
    if continues and turns[-1].role != "assistant":
        text = "'continue_final_message' needs the last message to be the assistant's"
        raise ApiError(text, param="continue_final_message", code="invalid_value")


def _has_default(model: Model, key: str) -> bool:
    """Whether the topology sets a value of its own, which a neutral one must then replace."""
    stages = model.engine.config.stages.values()
    return "sampling" in model.fields and any(key in stage.config for stage in stages)


def _tools(model: Model, functions: Sequence[Function], choice: ToolChoice | None) -> list[dict[str, Any]]:
    choice = choice or ToolChoice("auto")
    offered = {function.name for function in functions}
    for name in choice.names or ():
        if name not in offered:
            text = f"'tool_choice' names {quoted(name)}, which is not among 'tools'"
            raise ApiError(text, param="tool_choice", code="invalid_value")
    if choice.mode != "named" and choice.names is not None:
        allowed = set(choice.names)
        functions = [function for function in functions if function.name in allowed]
    forced = choice.mode in ("required", "named")
    if forced and not functions:
        text = "'tool_choice' requires a call, but there is no tool to call"
        raise ApiError(text, param="tool_choice", code="invalid_value")
    if functions and not ("tools" in model.fields and "tool_calls" in model.terminals):
        if forced:
            text = f"the model '{model.name}' cannot call tools: it needs {_FOR_TOOLS}"
            raise ApiError(text, param="tool_choice", code="unsupported_parameter")
        # Chat front ends offer their tools to every model, and a reply with no call is a valid one.
        _warn_of_unused_tools(model.name)
        return []
    keys = set(Function.model_fields)
    return [
        {"type": "function", "function": function.model_dump(include=keys, exclude_none=True)}
        for function in functions
    ]


def _tool_choice(choice: ToolChoice | None) -> str | dict[str, Any] | None:
    if choice is None:
        return None
    if choice.mode == "named" and choice.names:
        # Not the bare name, since a tool may be called "auto".
        return {"type": "function", "function": {"name": choice.names[0]}}
    return choice.mode


@functools.cache
def _warn_of_unused_tools(model: str) -> None:
    _log.warning("%s is offered tools and will call none: it needs %s", model, _FOR_TOOLS)
