"""Sessions, items, responses and tools."""

import pytest

pytestmark = pytest.mark.slow

WEATHER = {"type": "function", "name": "weather", "description": "The forecast.", "parameters": {}}
CLOCK = {"type": "function", "name": "clock"}


def told(served):
    return [turn["content"] for turn in served.stage("model").chat]


def test_an_update_changes_only_what_it_names_and_a_bad_one_nothing(line):
    line.update({"turn_detection": {"silence_duration_ms": 900}}, {"speed": 1.5}, instructions="Be brief.")
    line.refusal("session.update", session={"instructions": "Lost.", "max_output_tokens": 0})
    session = line.update({"turn_detection": {"threshold": 0.7}}, {"voice": "ash"})
    turns, output = session.audio.input.turn_detection, session.audio.output
    assert (turns.silence_duration_ms, turns.threshold, output.speed, output.voice) == (900, 0.7, 1.5, "ash")
    assert (session.instructions, session.model) == ("Be brief.", "voice")
    line.send("session.update", session=session.to_dict())
    assert line.expect("session.updated").session == session


def test_what_clients_send_unasked_is_accepted(served, line):
    heard = {
        "turn_detection": {"type": "semantic_vad", "eagerness": "auto"},
        "noise_reduction": {"type": "far_field"},
    }
    hints = {"model": "gpt-realtime-mini", "tracing": "auto", "truncation": "auto", "prompt": None}
    session = line.update(heard, {"voice": "marin", "speed": 1}, **hints)
    assert session.audio.input.turn_detection.type == "semantic_vad"
    assert line.sound(line.ask("Hello."))
    assert "speech" not in served.stage("tone").seen


def test_a_voice_that_the_topology_has_is_used_at_the_speed_asked_for(served, line):
    line.update(spoken={"voice": {"id": "low"}, "speed": 1.25})
    line.ask("Hello.")
    assert served.stage("tone").seen["speech"] == {"voice": "low", "speed": 1.25}


def test_a_responses_own_settings_hold_for_it_alone(served, line):
    line.update(instructions="Usual.")
    own = {"instructions": "Once.", "output_modalities": ["text"], "max_output_tokens": 2}
    short = line.ask("one two three", metadata={"for": "me"}, **own)
    assert (short.status, short.status_details.reason) == ("incomplete", "max_output_tokens")
    assert short.output[0].content[0].text == line.of("response.output_text.done")[0].text == "one two"
    assert short.metadata == line.of("response.created")[0].response.metadata == {"for": "me"}
    assert (told(served)[0], line.sound(short)) == ("Once.", b"")
    usual = line.ask("one two three")
    assert (usual.status, usual.metadata, usual.output_modalities) == ("completed", None, ["audio"])
    assert told(served)[0] == "Usual."


def test_items_keep_the_clients_ids_and_go_where_it_says(served, line):
    assert line.add("Second.", id="b").previous_item_id is None
    assert line.add("Wrong.", id="x").previous_item_id == "b"
    assert line.add("First.", "system", id="a", after="root").previous_item_id is None
    assert line.add("Third.", "assistant", id="c", after="b").previous_item_id == "b"
    line.connection.conversation.item.delete(item_id="x")
    assert line.expect("conversation.item.deleted").item_id == "x"
    assert line.item("c").content[0].text == "Third."
    line.ask("Fourth.")
    assert told(served) == ["First.", "Second.", "Third.", "Fourth."]


def test_a_response_outside_the_conversation_leaves_it_alone(served, line):
    line.add("Kept.", id="kept")
    extra = {"type": "message", "role": "system", "content": [{"type": "input_text", "text": "Aside."}]}
    items = [extra, {"type": "item_reference", "id": "kept"}]
    line.connection.response.create(response={"conversation": "none", "input": items})
    events = line.until("response.done")
    assert not [event for event in events if event.type.startswith("conversation.")]
    assert (events[-1].response.conversation_id, told(served)) == (None, ["Aside.", "Kept."])
    line.ask("Next.")
    assert told(served) == ["Kept.\nNext."]


def test_tool_calls_follow_the_words_and_their_results_are_answered(served, line):
    line.update(tools=[WEATHER, CLOCK])
    said, *calls = line.ask("Let me look.").output
    assert said.content[0].transcript == "Let me look."
    assert [(call.name, call.arguments) for call in calls] == [
        (n, '{"city": "Köln"}') for n in ("weather", "clock")
    ]
    for index, call in enumerate(calls, 1):
        own = [
            e
            for e in line.events
            if call.id in (getattr(e, "item_id", 0), getattr(getattr(e, "item", 0), "id", 0))
        ]
        assert [event.type for event in own] == [
            "response.output_item.added",
            "conversation.item.added",
            "response.function_call_arguments.delta",
            "response.function_call_arguments.done",
            "conversation.item.done",
            "response.output_item.done",
        ]
        assert (own[0].output_index, own[1].previous_item_id) == (index, [said, *calls][index - 1].id)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": f"From {call.name}."}
        line.connection.conversation.item.create(item=result)
    line.connection.response.create()
    assert line.expect("response.done").response.output[0].content[0].transcript == "From clock."
    assert [turn["role"] for turn in served.stage("model").chat] == ["user", "assistant", "tool", "tool"]


def test_a_tool_choice_reaches_the_model(served, line):
    line.ask("Go.", tools=[CLOCK], tool_choice=CLOCK, parallel_tool_calls=False)
    seen, clock = served.stage("model").seen, {"type": "function", "function": {"name": "clock"}}
    assert (seen["tools"], seen["sampling"]) == (
        [clock],
        {"tool_choice": clock, "parallel_tool_calls": False},
    )


def test_a_talk_longer_than_the_context_loses_its_oldest_items_and_the_client_is_told(served, line):
    line.update(instructions="Stay.", output_modalities=["text"])
    for turn in range(12):
        assert line.ask(f"turn {turn} " * 5).status == "completed"
    chat, deleted = told(served), [event.item_id for event in line.of("conversation.item.deleted")]
    assert (chat[0], chat[-1]) == ("Stay.", "turn 11 " * 5)
    assert deleted and len(chat) == 24 - len(deleted)
    assert deleted == [event.item.id for event in line.of("conversation.item.added")][: len(deleted)]


@pytest.mark.parametrize(("text", "cause"), [("Crash.", "it was told to"), ("word " * 200, "too long")])
def test_a_failed_response_names_the_cause_and_the_next_one_works(line, text, cause):
    failed = line.ask(text)
    assert failed.status == "failed" and cause in failed.status_details.error.message
    assert line.ask("Hello.").status == "completed"


def test_one_response_runs_at_a_time_until_it_is_cancelled(served, line):
    line.add("Forever.")
    line.connection.response.create()
    started = line.expect("response.created").response
    assert line.refusal("response.create").code == "conversation_already_has_active_response"
    line.connection.response.cancel(response_id=started.id)
    assert line.expect("response.done").response.status_details.reason == "client_cancelled"
    served.wait_until_idle()


def test_a_topology_with_text_alone_answers_in_text_and_says_what_it_lacks(serve):
    line = serve("typed").call()
    assert line.update(tools=[CLOCK]).output_modalities == ["text"]
    assert line.ask("Hello.").output[0].content[0].text == "Hello."
    assert "cannot listen" in line.refusal("input_audio_buffer.append", audio="AAAA").message
    assert "cannot speak" in line.refusal("session.update", session={"output_modalities": ["audio"]}).message
    assert (
        "cannot call tools" in line.refusal("response.create", response={"tool_choice": "required"}).message
    )
