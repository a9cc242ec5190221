"""Who gets a line, what a bad event does to it, and how it ends."""

import functools
import gc
import json
import random
import socket
import threading
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import msr_framework as msr
from msr_live._listener import Listener
from msr_live._realtime.formats import Encoder
from msr_live._realtime.talk import Talk
from msr_live._state import State

pytestmark = pytest.mark.slow

PAGE = "http://localhost:5173"


def user(*content, **fields):
    return {"item": {"type": "message", "role": "user", "content": list(content), **fields}}


def heard(**fields):
    return {"session": {"audio": {"input": fields}}}


UPDATE, CREATE, INPUT = "session.update", "conversation.item.create", "session.audio.input"
BAD_EVENTS = [
    ("nonsense", {}, "invalid_value", "type"),
    (["a", "list"], {}, "invalid_value", "type"),
    (None, {}, "missing_required_parameter", "type"),
    ("output_audio_buffer.clear", {}, "unsupported", "type"),
    ("input_audio_buffer.append", {}, "missing_required_parameter", "audio"),
    ("input_audio_buffer.append", {"audio": "nöt base64"}, "invalid_value", "audio"),
    (UPDATE, {"session": []}, "invalid_value", "session"),
    (UPDATE, {"session": {"modalities": ["text"]}}, "unknown_parameter", "session.modalities"),
    (UPDATE, {"session": {"audio": 3}}, "invalid_value", "session.audio"),
    (UPDATE, {"session": {"truncation": "disabled"}}, "invalid_value", "session.truncation"),
    (UPDATE, {"session": {"tools": [{"type": "mcp"}]}}, "invalid_value", "session.tools[0].type"),
    (UPDATE, {"session": {"model": "other"}}, "model_not_found", None),
    (UPDATE, heard(format={"type": "audio/pcm", "rate": 16000}), "invalid_value", f"{INPUT}.format"),
    (UPDATE, heard(turn_detection={"threshold": 2}), "invalid_value", f"{INPUT}.turn_detection.threshold"),
    (CREATE, user({"type": "input_image", "image_url": "data:,"}), "invalid_value", "item.content[0].type"),
    (CREATE, user({"type": "input_text"}), "missing_required_parameter", "item.content[0].text"),
    (CREATE, user(id="taken"), "item_create_duplicate_item_id", None),
    (CREATE, user() | {"previous_item_id": "none"}, "unknown_id", None),
    (CREATE, {"item": {"type": "function_call_output", "call_id": "none", "output": ""}}, "unknown_id", None),
    ("conversation.item.retrieve", {"item_id": "none"}, "item_retrieve_invalid_item_id", None),
    ("conversation.item.delete", {"item_id": "none"}, "item_delete_invalid_item_id", None),
    ("conversation.item.truncate", {"item_id": "taken", "audio_end_ms": 0}, "invalid_value", None),
    ("conversation.item.truncate", {"item_id": "taken", "audio_end_ms": -1}, "invalid_value", "audio_end_ms"),
    ("response.create", {"response": {"temperature": 1}}, "unknown_parameter", "response.temperature"),
    ("response.create", {"response": {"input": [{"type": "x"}]}}, "invalid_value", "response.input[0].type"),
    ("response.cancel", {}, "response_cancel_not_active", None),
]


def test_a_bad_event_gets_an_error_with_its_id_and_the_line_carries_on(line):
    line.add("Hello.", id="taken")
    for kind, fields, code, param in BAD_EVENTS:
        error = line.refusal(kind, **fields)
        assert (error.code, error.param) == (code, param), error
    for text in ("", "{", "[]", b"\xff\x00", '{"type": "\\ud800"}', "[" * 10):
        line.connection.send_raw(text)
        assert line.expect("error").error.code == "invalid_json"
    assert line.ask("Still here.").status == "completed"


def test_events_sent_at_once_are_answered_in_their_order(line):
    for number in range(20):
        line.send(CREATE, **user(id=f"item{number}"))
        line.send(UPDATE, session={})
    expected = ["conversation.item.added", "conversation.item.done", "session.updated"] * 20
    assert [line.next().type for _ in expected] == expected


def talk_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("msr-live")]


@pytest.mark.parametrize("politely", [True, False])
def test_hanging_up_cancels_the_work_and_frees_every_slot(served, question, politely):
    before = talk_threads()
    line = served.call()
    line.play(question, 1)
    line.expect("response.done")
    line.add("Forever.")
    line.connection.response.create(response={"conversation": "none"})
    line.connection.response.create()
    line.expect("response.output_audio.delta")
    assert served.engines["voice"].status().live
    if politely:
        line.connection.close()
    else:
        line.connection._connection.socket.shutdown(socket.SHUT_RDWR)
    served.wait_until_idle()
    for thread in set(talk_threads()) - set(before):
        thread.join(60)
        assert not thread.is_alive()


def test_a_client_that_stops_reading_is_dropped(served, monkeypatch):
    monkeypatch.setattr("msr_live._realtime.connection.SEND_SECONDS", 0.5)
    line = served.call(websocket_connection_options={"max_queue": 1, "close_timeout": 0})
    line.add("Forever.")
    line.connection.response.create()
    line.expect("response.output_audio.delta")
    served.wait_until_idle()
    with pytest.raises(ConnectionClosed):
        line.expect("response.done")


def test_clients_that_stop_reading_hold_no_slot_and_lose_nothing(served):
    lines = [served.call(websocket_connection_options={"max_queue": 1, "close_timeout": 0}) for _ in "abcd"]
    for line in lines:
        line.add("Forever.")
        line.connection.response.create(response={"max_output_tokens": 500})
        line.expect("response.output_audio.delta")
    served.wait_until_idle()
    assert served.call().ask("Hello.").status == "completed"
    lines[0].send("input_audio_buffer.clear")
    assert len(lines[0].sound(lines[0].expect("response.done").response)) == 250 * 48_000
    assert lines[0].next().type == "input_audio_buffer.cleared"


def ends_for_a_shutdown(line):
    error = line.expect("error").error
    with pytest.raises(ConnectionClosed) as closed:
        line.next()
    return (error.type, error.code, closed.value.rcvd.code) == ("server_error", "server_shutting_down", 1012)


def test_a_stopping_server_lets_a_reply_end_and_closes_an_idle_line_at_once(served, caplog):
    idle, busy, model = served.call(), served.call(), served.stage("model")
    model.held = True
    busy.add("Take your time.")
    busy.connection.response.create()
    busy.expect("response.created")
    stopped = served.begin_to_stop()
    assert ends_for_a_shutdown(idle) and not stopped.done()
    model.held = False
    response = busy.expect("response.done").response
    assert (response.status, len(busy.sound(response))) == ("completed", 72_000) and ends_for_a_shutdown(busy)
    stopped.result(60)
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_a_reply_that_outlasts_the_grace_ends_as_failed(served, line, monkeypatch):
    monkeypatch.setattr("msr_server._limits.DRAIN_SECONDS", 0.1)
    line.update(output_modalities=["text"])
    line.add("Forever.")
    line.connection.response.create()
    line.expect("response.output_text.delta")
    served.begin_to_stop()
    details = line.expect("response.done").response.status_details
    assert (details.type, details.error.code) == ("failed", "server_shutting_down") and ends_for_a_shutdown(
        line
    )
    served.wait_until_idle()


def test_dropped_talks_leave_no_thread_and_no_sound_to_the_garbage_collector(served, question):
    def drop_a_talk():
        line = served.call()
        line.ask("Hello.")
        line.play(question, 0.2, piece=48_000)
        line.update()
        line.connection._connection.socket.shutdown(socket.SHUT_RDWR)

    def left():
        kinds = (Talk, State, Listener, Encoder, msr.Resampler)
        return [type(thing) for thing in gc.get_objects() if type(thing) in kinds]

    gc.collect()
    before = len(left()), len(talk_threads())
    gc.disable()
    try:
        for _ in range(3):
            drop_a_talk()
        deadline = time.monotonic() + 60
        while len(left()) > before[0] or len(talk_threads()) > before[1]:
            assert time.monotonic() < deadline, left()
            time.sleep(0.1)
    finally:
        gc.enable()


def test_an_idle_line_is_told_why_it_ends(served, monkeypatch):
    impatient = functools.partial(Talk, idle_seconds=0.1)
    monkeypatch.setattr("msr_live._realtime.receiving.Talk", impatient)
    line = served.call()
    assert line.expect("error").error.code == "idle"
    with pytest.raises(ConnectionClosed):
        line.next()


def test_a_full_server_says_so_until_a_talk_ends(serve):
    served = serve("voice", options={"max_talks": 1})
    first = served.call()
    assert "--max-talks" in served.dial().expect("error").error.message
    first.connection.close()
    deadline = time.monotonic() + 60
    while served.dial().next().type != "session.created":
        assert time.monotonic() < deadline


def test_openais_name_means_the_model_that_both_listens_and_replies(serve):
    served = serve("typed", "voice", "ears", aliases={"quiet": "typed"})
    assert [served.call(name).session.model for name in ("gpt-realtime", "quiet")] == ["voice", "typed"]
    assert all("/v1/realtime" in model.msr["routes"] for model in served.client.models.list())
    assert served.call("ears").session.type == "transcription"
    assert "?model=NAME" in served.call().refusal(UPDATE, session={"model": "typed"}).message
    line = served.dial("vioce")
    assert "the models are typed, voice, ears" in line.expect("error").error.message
    with pytest.raises(ConnectionClosed):
        line.next()


def test_the_key_is_checked_in_a_header_or_a_subprotocol_and_so_is_the_origin(serve):
    served = serve("voice", api_key="key", allow_origins=[PAGE])

    def from_page(origin, key):
        protocols = ["realtime", f"openai-insecure-api-key.{key}"]
        try:
            with connect(f"{served.address}/realtime", origin=origin, subprotocols=protocols) as page:
                return page.subprotocol, json.loads(page.recv(60))["type"]
        except InvalidStatus as refusal:
            return refusal.response.status_code

    assert served.call().session.type == "realtime"
    with pytest.raises(InvalidStatus, match="401"):
        served.call(extra_headers={"Authorization": "Bearer wrong"})
    assert from_page(PAGE, "key") == ("realtime", "session.created")
    assert (from_page(PAGE, "wrong"), from_page("http://localhost:5174", "key")) == (401, 403)


def spoiled(value, rng):
    """The same JSON with one value, at any depth, replaced by an odd one."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = spoiled(value[key], rng)
        return copy
    return rng.choice([None, True, -1, 1e308, 10**400, "", "é" * 300, [], [[]], {}, {"type": []}, {"id": 1}])


def test_no_wrong_value_ends_the_line(served):
    line, rng = served.call(), random.Random(0)
    spoken = line.ask("Hello.").output[0].id
    tools = {"tools": [{"type": "function", "name": "f", "parameters": {}}], "tool_choice": "auto"}
    session = line.session.to_dict() | tools
    text = user({"type": "input_text", "text": "Hello."}, id="mine")
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    response = {"input": [text["item"]], "metadata": {"a": "b"}, "audio": {"output": {"voice": "ash"}}}
    events = [
        (UPDATE, {"session": session}),
        (CREATE, text),
        (CREATE, user({"type": "input_audio", "audio": "AAAA"})),
        (CREATE, {"item": call, "previous_item_id": "root"}),
        ("conversation.item.truncate", {"item_id": spoken, "content_index": 0, "audio_end_ms": 1}),
        ("input_audio_buffer.append", {"audio": "AAAA", "event_id": "e"}),
        ("response.create", {"response": response | tools | {"max_output_tokens": 1}}),
    ]
    for kind, fields in events * 100:
        line.connection.send_raw(json.dumps(spoiled({"type": kind, **fields}, rng)))
    line.send("input_audio_buffer.clear")
    while line.next().type != "input_audio_buffer.cleared":
        pass
    assert len(line.of("error")) > 300


def test_an_event_past_the_limits_on_json_is_refused_and_the_line_goes_on(line):
    for value, cause in ((f"[{'0,' * 50_000}0]", "50,000 values"), ("[" * 65 + "]" * 65, "64 levels")):
        line.connection.send_raw(f'{{"type": "session.update", "session": {{"tracing": {value}}}}}')
        error = line.expect("error").error
        assert error.code == "request_too_large" and cause in error.message
    assert line.ask("Hello.").status == "completed"
