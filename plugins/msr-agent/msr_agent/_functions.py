"""A Python function as a tool."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

import msr_framework as msr
from msr_agent._tool import Tool, ToolError

#: Of one plain function. A thread cannot be stopped, so calls that hang would otherwise pile up without end.
MAX_THREADS = 256


class _WithoutTitles(GenerateJsonSchema):
    """They repeat the names, and the model would read them in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def function_tool(named: msr.FunctionName) -> Tool:
    function, name = named.load(), named.rpartition(":")[2]
    try:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it must return its result, not yield it")
        names, model = _arguments_of(function)
        schema = model.model_json_schema(schema_generator=_WithoutTitles)
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        # pydantic goes on with advice for those who write its models.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise msr.LoadError(f"{named} cannot be a tool: {cause}") from error
    threads = threading.Semaphore(MAX_THREADS)

    async def call(given: dict[str, Any]) -> str:
        try:
            checked = model.model_validate_json(json.dumps(given))
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
            raise ToolError(f"the arguments are wrong: {'; '.join(faults)}") from None
        arguments = {parameter: getattr(checked, field) for field, parameter in names.items()}
        if inspect.iscoroutinefunction(function):
            result = function(**arguments)
        else:
            result = await asyncio.wrap_future(_on_a_thread(lambda: function(**arguments), name, threads))
        # A decorator may hide that a function is async.
        result = await result if inspect.isawaitable(result) else result
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    parameters = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    description = inspect.getdoc(function) or ""
    return Tool(name=name, description=description, parameters=parameters, call=call, origin=named)


def _arguments_of(function: Callable[..., Any]) -> tuple[dict[str, str], type[pydantic.BaseModel]]:
    """The fields are numbered, since a parameter may have a name that pydantic keeps for itself."""
    names: dict[str, str] = {}
    fields: dict[str, Any] = {}
    for number, it in enumerate(inspect.signature(function, eval_str=True).parameters.values()):
        if it.kind not in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY):
            raise TypeError(f"its parameter '{it.name}' is {it.kind.description}, and a call names each")
        hint = Any if it.annotation is it.empty else it.annotation
        default = ... if it.default is it.empty else it.default
        names[f"field_{number}"] = it.name
        fields[f"field_{number}"] = (Annotated[hint, pydantic.Field(alias=it.name)], default)
    return names, pydantic.create_model("arguments", __config__={"extra": "forbid"}, **fields)


def _on_a_thread(work: Callable[[], object], name: str, threads: threading.Semaphore) -> Future[Any]:
    """Not a pool's: Python waits for those at exit, and a call that hangs would keep one from the others."""
    if not threads.acquire(blocking=False):
        raise ToolError(f"{MAX_THREADS} earlier calls of it are still running")
    future: Future[Any] = Future()

    def run() -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except StopIteration as error:
            # asyncio cannot carry this one, which `next` raises when a search finds nothing.
            future.set_exception(ToolError(repr(error)))
        except BaseException as error:
            future.set_exception(error)
        finally:
            threads.release()

    threading.Thread(target=run, name=f"msr-agent {name}", daemon=True).start()
    return future
