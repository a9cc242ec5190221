"""A stage's tools, and the event loop on which their calls run, away from the lane."""

import asyncio
import json
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import msr_framework as msr
from msr_agent._config import Config
from msr_agent._functions import function_tool
from msr_agent._tool import Tool, ToolError, describe

if TYPE_CHECKING:
    from msr_agent._servers import Server

_log = logging.getLogger("msr_agent")
_NAME = re.compile(r"[\w.:/-]{1,128}")
#: How long cancelled calls may take to clean up at close.
_GRACE_SECONDS = 2.0


class Toolbox:
    def __init__(self, ctx: msr.StageContext) -> None:
        self._config: Config = ctx.config
        functions = list(map(function_tool, self._config.tools))
        self._servers: list[Server] = []
        self._rounds: set[asyncio.Future[list[str]]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="msr-agent", daemon=True)
        self._thread.start()
        try:
            served = asyncio.run_coroutine_threadsafe(self._start(ctx), self._loop).result()
            self.tools = _by_name([*functions, *served])
        except BaseException:
            self.close()
            raise
        self.offers = [tool.offer for tool in self.tools.values()]

    def run(self, calls: Sequence[Mapping[str, Any]]) -> Future[list[str]]:
        """All at once. Each gives a result, whatever goes wrong. Cancelling the future cancels them."""
        return asyncio.run_coroutine_threadsafe(self._round(calls), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, ctx: msr.StageContext) -> list[Tool]:
        if not self._config.mcp:
            return []
        # It takes a second to import.
        from msr_agent._servers import Server

        for name, config in self._config.mcp.items():
            folder = ctx.folder_of(f"mcp.{name}.command")
            self._servers.append(Server(name, config, folder, self._config.start_timeout))
        await asyncio.gather(*(server.tools for server in self._servers))
        return [tool for server in self._servers for tool in server.tools.result()]

    async def _stop(self) -> None:
        if self._rounds:
            await asyncio.wait(self._rounds, timeout=_GRACE_SECONDS)
        await asyncio.gather(*(server.stop() for server in self._servers))

    async def _round(self, calls: Sequence[Mapping[str, Any]]) -> list[str]:
        results = asyncio.gather(*(self._result(call["function"]) for call in calls))
        self._rounds.add(results)
        results.add_done_callback(self._rounds.discard)
        return await results

    async def _result(self, call: Mapping[str, Any]) -> str:
        name, limit = call["name"], asyncio.timeout(self._config.tool_timeout)
        try:
            if name not in self.tools:
                raise ToolError(f"there is no such tool; the tools are {', '.join(self.tools)}")
            async with limit:
                text = await self.tools[name].call(_arguments(call["arguments"]))
        # Even `sys.exit` in a tool must end only its call.
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            why = f"it took over {self._config.tool_timeout:g} s" if limit.expired() else describe(error)
            _log.warning("the tool %r failed: %r", name, why)
            _log.debug("the traceback of the tool %r", name, exc_info=True)
            text = f"Error in {name}: {why}"
        if len(text) > (most := self._config.max_result_characters):
            text = f"{text[:most]}\n[cut off: the whole has {len(text):,} characters]"
        # A file's name may hold a lone surrogate, which no tokenizer takes.
        return text.encode(errors="replace").decode()


def _arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except ValueError as error:
        raise ToolError(f"the arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object")
    return arguments


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            rule = "a name has up to 128 letters, digits and _ - . : /"
            raise msr.LoadError(f"{tool.origin} gives a tool named {tool.name!r}, but {rule}")
        if (other := found.setdefault(tool.name, tool)) is not tool:
            raise msr.LoadError(
                f"{other.origin} and {tool.origin} both give a tool '{tool.name}'; "
                "rename a function, or give a server a prefix"
            )
    return found
