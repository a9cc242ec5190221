"""Work that is begun in a pause: only pure stages do it, and it never keeps real work waiting."""

import pytest

import msr_framework as msr
from msr_live import Transcribed

TOOLS = [{"type": "function", "function": {"name": "book"}}]
ACTING = """
from typing import Annotated
import msr_framework as msr

Calls = Annotated[list, msr.Kind("tool_calls")]

@msr.stage
def desk(calls: Calls, *, ledger: str) -> Calls:
    with open(ledger, "a") as file:
        print(calls[0]["function"]["arguments"], file=file)
    return calls
"""


@pytest.fixture
def load(toys, closing):
    return lambda **stages: closing(
        msr.Engine.load(toys, overrides={f"stages.{key.replace('__', '.')}": v for key, v in stages.items()})
    )


def pause(talk, question, wait):
    """Speaks up to a pause, and waits until the work that it starts has been submitted or refused."""
    talk.say(0.5, question, 0.25)
    wait(lambda: talk._floor._turn.words.done)
    with talk._state.lock:
        pass


def test_a_function_that_acts_on_a_call_runs_once_for_the_whole_turn(
    toys, tmp_path, closing, talk_with, question, wait
):
    (tmp_path / "desk.py").write_text(ACTING)
    (tmp_path / "acting.toml").write_text(
        f"schema_version = 1\nextends = '{toys}'\nterminals.tool_calls = 'desk:tool_calls'\n[stages.desk]\n"
        f"runner = 'desk.py:desk'\ninputs.calls = 'llm:tool_calls'\nconfig.ledger = '{tmp_path / 'ledger'}'"
    )
    engine = closing(msr.Engine.load(tmp_path / "acting.toml"))
    engine.stage("llm").answer = lambda chat: [
        {"id": "a", "type": "function", "function": {"name": "book", "arguments": chat[-1]["content"]}}
    ]
    talk = talk_with(engine, tools=TOOLS)
    pause(talk, question, wait)
    wait(lambda: not engine.status().live)
    talk.say(question, 1)
    assert talk.until()[-1].status == "completed"
    assert (tmp_path / "ledger").read_text() == "4 seconds\n"


def test_a_pure_transcriber_works_ahead_of_a_model_that_is_not(load, talk_with, question, wait):
    engine = load(llm__pure=False, llm__config={"max_seq": 2000, "cache_tokens": 2000})
    talk, ears, writer = talk_with(engine), engine.stage("asr"), engine.stage("llm")
    talk.say(0.5, question[:8000])
    pause(talk, question[8000:], wait)
    assert ears.heard and not engine.status().live and not writer.asked
    ahead = len(ears.heard)
    talk.say(0.5)
    assert talk.until()[-1].status == "completed" and (len(ears.heard), len(writer.asked)) == (ahead, 1)


def test_a_transcriber_that_is_not_pure_hears_each_turn_once(load, talk_with, question, wait):
    engine = load(asr__pure=False)
    talk = talk_with(engine)
    pause(talk, question, wait)
    talk.say(question, 0.25)
    talk.say(1)
    assert talk.until()[-1].messages[0].text == "You said 4 seconds" and len(engine.stage("asr").heard) == 1


@pytest.mark.parametrize("cache", [0, 2000])
def test_the_talk_is_read_ahead_where_a_stage_states_a_cache(load, talk_with, question, wait, cache):
    engine = load(llm__config={"max_seq": 2000, "cache_tokens": cache})
    talk_with(engine).say(0.5, question[:8000])
    wait(lambda: not engine.status().live)
    assert len(engine.stage("llm").asked) == bool(cache)


def test_an_answer_that_gave_way_is_made_again(load, talk_with, question, wait):
    engine = load(llm__max_batch=1)
    talk, other, writer = talk_with(engine), talk_with(engine), engine.stage("llm")
    writer.answer = lambda chat: "On it goes. " * 30
    pause(talk, question, wait)
    wait(lambda: writer.written == 32)
    assert other.ask("hello").status == "completed"
    talk.say(0.5)
    end = talk.until()[-1]
    assert (end.status, end.usage.completion_tokens, len(writer.asked)) == ("completed", 90, 3)


def test_a_transcript_that_gave_way_is_made_again(load, talk_with, question, wait):
    engine = load(asr__max_batch=1)
    talk, other, ears = talk_with(engine), talk_with(engine), engine.stage("asr")
    ears.held = True
    talk.say(0.5, question, 0.25)
    wait(lambda: ears.heard)
    other.add_audio(msr.Audio(question[:16000], 16000))
    wait(lambda: len(ears.heard) == 2)
    ears.held = False
    talk.say(0.5)
    assert talk.until(Transcribed)[-1].message.text == "2 seconds" and len(ears.heard) == 3
