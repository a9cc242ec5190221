"""The tools of an MCP server."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import httpx2
import mcp
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

import msr_framework as msr
from msr_agent._config import ServerConfig
from msr_agent._tool import Tool, ToolError, describe

_log = logging.getLogger("msr_agent")


class Server:
    """Made and used on the toolbox's loop. One task holds the connection, from its start to its end."""

    def __init__(self, name: str, config: ServerConfig, folder: Path, timeout: float) -> None:
        self._name, self._config, self._folder, self._timeout = name, config, folder, timeout
        self._client: mcp.Client | None = None
        self._stopping = asyncio.Event()
        # The package shuts a program down safely under this kind of cancel, and not under asyncio's.
        self._starting = anyio.move_on_after(timeout)
        self.tools: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold())

    async def stop(self) -> None:
        """A program gets the end of its input, and is killed with its children if that does not end it."""
        self._stopping.set()
        if not self.tools.done():
            self._starting.cancel()
        await self._task

    async def _hold(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(self._starting)
                self._client = await stack.enter_async_context(self._connected())
                tools = self._chosen(await self._listed(self._client))
                self._starting.deadline = float("inf")
                self.tools.set_result(tools)
                await self._stopping.wait()
            why = f"it did not answer in {self._timeout:g} s (start_timeout)"
        except Exception as error:
            why = describe(error)
        self._client = None
        if not self.tools.done():
            self.tools.set_exception(msr.LoadError(f"the MCP server '{self._name}' did not start: {why}"))
        elif not self._stopping.is_set():
            _log.warning("the MCP server '%s' is lost: %s", self._name, why)

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[mcp.Client]:
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            if config.url is None:
                env = {name: _variable(name) for name in config.pass_env} | dict(config.env)
                command, *args = config.command
                program = mcp.StdioServerParameters(command=command, args=args, env=env, cwd=self._folder)
                # The stream that Python began with has a file, which one put in its place may lack.
                transport = stdio_client(program, errlog=sys.__stderr__ or sys.stderr)
            else:
                key = config.api_key_env and _variable(config.api_key_env).strip()
                if key and not (key.isascii() and key.isprintable()):
                    # The error for such a header would repeat the key.
                    raise ToolError(f"{config.api_key_env} holds characters that a header cannot")
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                # Each call has `tool_timeout`, which a limit on reading would cut short.
                http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=None))
                await stack.enter_async_context(http)
                transport = streamable_http_client(
                    config.url, http_client=http, keep_open_on_network_error=True
                )
            yield await stack.enter_async_context(mcp.Client(transport))

    async def _listed(self, client: mcp.Client) -> list[types.Tool]:
        page = await client.list_tools()
        found = list(page.tools)
        while page.next_cursor is not None:
            page = await client.list_tools(cursor=page.next_cursor)
            found += page.tools
        return found

    def _chosen(self, listed: list[types.Tool]) -> list[Tool]:
        names, wanted = [tool.name for tool in listed], self._config.tools
        if unknown := [name for name in wanted or () if name not in names]:
            raise ToolError(f"it has no tool '{unknown[0]}'; its tools are {', '.join(names)}")
        return [
            Tool(
                name=self._config.prefix + tool.name,
                description=tool.description or "",
                parameters=tool.input_schema,
                call=functools.partial(self._call, tool.name),
                origin=f"the MCP server '{self._name}'",
            )
            for tool in listed
            if wanted is None or tool.name in wanted
        ]

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if self._client is None:
            raise ToolError(f"the MCP server '{self._name}' is not running")
        try:
            result = await self._client.call_tool(name, arguments)
        except mcp.MCPError as error:
            raise ToolError(f"the MCP server '{self._name}' failed: {error}") from error
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text or "the server gave no reason")
        return text


def _variable(name: str) -> str:
    if name not in os.environ:
        raise ToolError(f"the environment variable {name} is not set")
    return os.environ[name]


def _as_text(part: types.ContentBlock) -> str:
    match part:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"{part.name}: {part.uri}"
    return f"[a part of the type {part.type}, which cannot be shown]"
