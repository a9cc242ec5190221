"""The agent in a talk, at a terminal and behind the server. None of them knows it by name."""

import io
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import msr_live
from msr_framework._cli import main

TOYS = Path(__file__).parent / "toys"
ADD = '[[["add", {"a": 20}], ["add", {"a": 30}]]]'


def until(talk, kind):
    return next(event for event in iter(lambda: talk.next_event(20), None) if isinstance(event, kind))


def test_a_follow_up_sees_the_calls_and_results(load, toys):
    with msr_live.Conversation(load()) as talk:
        talk.send_text(ADD)
        assert until(talk, msr_live.ToolRan).result == "21"
        until(talk, msr_live.ReplyEnded)
        # The model numbers its calls from 0 again.
        talk.send_text('[[["add", {"a": 1}]]]')
        assert until(talk, msr_live.ReplyEnded).messages[0].text.endswith("Results: 21 31 2")
        assert len({message.tool_call_id for message in talk.messages if message.role == "tool"}) == 3
    roles = [message["role"] for message in toys.asked[2]["talk"]]
    assert roles == ["user", "assistant", "tool", "tool", "assistant", "user"]


def test_a_call_that_has_run_stays_when_its_reply_is_interrupted(load):
    with msr_live.Conversation(load("add", "sleep")) as talk:
        talk.send_text('[[["add", {"a": 1}]], [["sleep", {}]]]')
        until(talk, msr_live.ToolRan)
        talk.interrupt()
        assert [message.text for message in talk.messages if message.role == "tool"] == ["2"]


def test_a_reply_that_outgrows_the_context_goes_on_with_fewer_turns_and_runs_no_tool_twice(
    load, toys, monkeypatch
):
    with msr_live.Conversation(load()) as talk:
        talk.send_text("[]")
        until(talk, msr_live.ReplyEnded)
        monkeypatch.setattr(toys, "context", 4)
        talk.send_text(ADD)
        assert until(talk, msr_live.ReplyEnded).messages[0].text == "Wait.\n\nResults: 21 31"
    assert sorted(toys.ran) == [(20, 1), (30, 1)]


def test_msr_chat_shows_the_calls(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{ADD}\n[]\n"))
    assert main(["chat", str(TOYS)]) == 0
    out, err = capsys.readouterr()
    assert out.count("Results: 21 31\n") == 2 and '[add {"a": 20}: 21]' in err


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, "-m", "msr_framework", "serve", TOYS, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://[\d.:]+", next(line for line in server.stderr if "Serving" in line))[0]
        finally:
            server.terminate()


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.slow
def test_an_openai_client_needs_no_code(client):
    def chat(words, **more):
        return client.chat.completions.create(
            model="toys", messages=[{"role": "user", "content": words}], **more
        )

    choice = chat(ADD).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Wait.\n\nResults: 21 31", "stop")
    assert client.responses.create(model="toys", input=ADD).output_text == choice.message.content
    assert chat(ADD, tool_choice="none").choices[0].message.content == "Results:"
    assert chat(ADD, extra_body={"msr_details": True}).msr["steps"][2]["content"] == "31"
    theirs = chat('[[["wave", {}]]]', tools=[{"type": "function", "function": {"name": "wave"}}]).choices[0]
    assert (theirs.finish_reason, theirs.message.tool_calls[0].function.name) == ("tool_calls", "wave")
    for stream in (False, True):
        with pytest.raises(openai.APIError if stream else openai.BadRequestError) as refusal:
            list(chat('"too long"', stream=stream))
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.slow
def test_the_socket_adds_the_steps_to_the_conversation_and_asks_the_client_for_nothing(client, url):
    def ask(words):
        content = [{"type": "input_text", "text": words}]
        line.conversation.item.create(item={"type": "message", "role": "user", "content": content})
        line.response.create()
        events = [line.recv()]
        while events[-1].type not in ("response.done", "error"):
            events.append(line.recv())
        return events

    with client.with_options(websocket_base_url=f"ws{url[4:]}/v1").realtime.connect(model="toys") as line:
        events = ask(ADD)
        added = [event.item for event in events if event.type == "conversation.item.added"]
        assert [item.output for item in added if item.type == "function_call_output"] == ["21", "31"]
        assert [
            event.type for event in events if "function_call" in event.type or "buffer" in event.type
        ] == []
        assert [item.type for item in events[-1].response.output] == ["message"]
        assert ask("[]")[-1].response.output[0].content[0].text == "Results: 21 31"
