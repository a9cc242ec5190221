"""The config of `agent.loop`."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs
from attrs import validators

import msr_framework as msr


def _key(default: Any, text: str, *checks: Any) -> Any:
    return attrs.field(default=default, validator=list(checks) or None, metadata={"help": text})


@attrs.frozen(kw_only=True)
class ServerConfig:
    command: tuple[str, ...] = _key((), "The program and its arguments. It runs in the topology's folder.")
    env: Mapping[str, str] = _key(attrs.Factory(dict), "Environment variables for the program.")
    pass_env: tuple[str, ...] = _key((), "The names of our environment variables that the program gets too.")
    url: str | None = _key(None, "The address of a server that speaks streamable HTTP.")
    api_key_env: str | None = _key(None, "The environment variable that holds the url's bearer token.")
    tools: tuple[str, ...] | None = _key(None, "The tools that the model gets. By default all.")
    prefix: str = _key("", "What is put before the name of each tool.")

    def __attrs_post_init__(self) -> None:
        if bool(self.command) == (self.url is not None):
            raise ValueError("an MCP server takes either a command or a url")
        if self.url is None:
            if self.api_key_env is not None:
                raise ValueError("api_key_env goes with a url; a command takes pass_env")
        elif self.env or self.pass_env:
            raise ValueError("env and pass_env go with a command; a url takes api_key_env")
        elif (parts := urlsplit(self.url)).scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the url must begin with http:// or https:// and a host")


@attrs.frozen(kw_only=True)
class Config:
    llm: msr.Callee = attrs.field(default=msr.Callee("llm"), metadata={"help": "The language model's stage."})
    tools: tuple[msr.FunctionName, ...] = _key((), "Functions, each as FILE.py:name or module:name.")
    mcp: Mapping[str, ServerConfig] = _key(attrs.Factory(dict), "MCP servers: each a command or a url.")
    max_rounds: int = _key(8, "After this many rounds of calls the model must answer.", validators.ge(1))
    tool_timeout: float = _key(60.0, "The seconds that a call may take.", validators.gt(0))
    start_timeout: float = _key(60.0, "The seconds that an MCP server may take to start.", validators.gt(0))
    max_result_characters: int = _key(6000, "A longer result is cut, and says so.", validators.ge(1))
