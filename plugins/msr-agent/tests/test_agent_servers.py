"""MCP servers, as real processes."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import msr_framework as msr

PROGRAM = [sys.executable, "server.py"]


def call(engine, name, **arguments):
    return engine.generate(prompt=json.dumps([[[name, arguments]]])).steps[1]["content"]


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def test_servers_start_at_load_die_alone_and_stop_at_close(load, toys, monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("SECRET", "no")
    before = children()
    one = {"command": PROGRAM, "pass_env": ["PASSED"], "tools": ["about", "broken"]}
    engine = load(mcp={"one": one, "two": {"command": PROGRAM, "prefix": "two_"}})
    pid, value = call(engine, "about", variable="PASSED").split()
    assert int(pid) in children() and value == "yes"
    assert call(engine, "about", variable="SECRET") == f"{pid} None"
    names = [tool["function"]["name"] for tool in toys.asked[0]["tools"]]
    assert names == ["add", "about", "broken", "two_about", "two_broken", "two_die"]
    assert call(engine, "broken").startswith("Error in broken: ")
    for name in ("two_die", "two_about"):
        assert call(engine, name).startswith(f"Error in {name}: the MCP server 'two' ")
    assert call(engine, "about").startswith(pid) and call(engine, "add", a=1) == "2"
    engine.close()
    assert children() <= before


def test_a_server_over_http_gets_its_key_and_may_go_away(load, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        server = subprocess.Popen(
            [*PROGRAM, str(number)], cwd=Path(__file__).parent / "toys", pass_fds=[number]
        )
    try:
        with pytest.raises(msr.LoadError, match="the MCP server 'web' did not start"):
            load(mcp={"web": {"url": url}})
        monkeypatch.setenv("KEY", "sesame")
        engine = load(mcp={"web": {"url": url, "api_key_env": "KEY"}})
        assert call(engine, "about") == f"{server.pid} None"
    finally:
        server.kill()
        server.wait()
    assert call(engine, "about").startswith("Error in about: ") and call(engine, "add", a=1) == "2"


@pytest.mark.parametrize(
    ("server", "text"),
    [
        ({"command": ["./no-such-program"]}, "no-such-program"),
        ({"command": [sys.executable, "-c", "pass"]}, "did not start"),
        ({"command": [sys.executable, "-c", "import time; time.sleep(60)"]}, "start_timeout"),
        ({"command": PROGRAM, "pass_env": ["MSR_UNSET"]}, "MSR_UNSET is not set"),
    ],
)
def test_one_that_does_not_start_fails_the_load_and_is_not_left_behind(load, server, text):
    before = children()
    with pytest.raises(msr.LoadError, match=text):
        load(mcp={"bad": server}, start_timeout=1)
    assert children() <= before


@pytest.mark.parametrize("server", [{}, {"url": "ftp://x"}, {"command": ["x"], "api_key_env": "K"}])
def test_a_mistake_in_a_servers_table_is_found_before_the_load(load, server):
    with pytest.raises(msr.TopologyError, match=r"stages\.agent\.config\.mcp\.bad: "):
        load(mcp={"bad": server})
