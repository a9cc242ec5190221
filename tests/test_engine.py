"""`Engine`: joining and leaving, limits, channels and asyncio."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toys import DONE, PATIENCE, STREAM, Gate, ask, eventually, forever, shouter, spell, speller, toy

import msr_framework as msr


def until_cancelled(seat):
    return forever(seat) if seat.inputs["text"].value == "endless" else spell(seat)


def test_requests_on_mixed_routes_from_many_threads_each_get_their_own_result(engine_of, lanes):
    engine = engine_of(speller(), shouter(), lanes=lanes, taps=["spell"], width=3)

    def one(number):
        outputs = [["text"], ["spell"], ["text", "spell"]][number % 3]
        reply = engine.generate(text=f"request {number}", outputs=outputs)
        return [reply[name].lower() for name in outputs] == [f"request {number}"] * len(outputs)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(one, range(200)))


def test_a_newcomer_joins_between_steps_and_waits_for_nobody(engine_of):
    engine = engine_of(
        toy("spell", step_cohort=lambda seats: [until_cancelled(seat) for seat in seats]), width=8
    )
    long = [ask(engine, "endless")[0] for _ in range(7)]
    assert engine.generate(text="short").text == "short"
    assert not any(request.done() for request in long)


def test_generate_gives_every_terminal_in_reach_and_an_engine_never_resets(engine_of):
    reply = engine_of(speller(reset=lambda: 1 / 0), shouter(), taps=["spell"]).generate(text="ab")
    assert (reply.text, reply.spell, reply.response.ok) == ("AB", "ab", True)
    with pytest.raises(AttributeError, match="text, spell"):
        reply.audio  # noqa: B018


def test_timings_tell_queueing_first_chunks_and_busy_time_apart(engine_of):
    timings = engine_of(speller(), shouter(), taps=["spell"]).generate(text="ab").response.timings
    assert 0 < timings.queued < timings.first_chunk["spell"] < timings.first_chunk["text"] < timings.total
    assert list(timings.busy) == ["spell", "shout"] and 0 < sum(timings.busy.values()) < timings.total


def test_progress_reaches_the_request(engine_of):
    request, _ = ask(engine_of(speller(prepare=lambda seat: seat.progress(1, 4))), "a")
    request.result()
    assert request.progress == {"spell": (1, 4)}


def test_past_max_pending_it_is_full_and_free_slots_do_not_count(engine_of):
    engine = engine_of(speller(step=until_cancelled), width=2, max_pending=1)
    running, _, waiting = [ask(engine, text)[0] for text in ("endless", "endless", "a")]
    channel = msr.StreamChannel()
    with pytest.raises(msr.Refused, match="full") as refusal:
        ask(engine, "b", channel)
    eventually(lambda: engine.status().slots_held == {"spell": 2})
    assert refusal.value.retryable and (engine.status().live, engine.status().pending) == (3, 1)
    running.cancel()
    waiting.result(PATIENCE)
    assert list(ask(engine, "b", channel)[1]) == ["b"]


@pytest.mark.parametrize("state", ["running", "queued", "paused", "asleep"])
def test_a_timeout_fails_a_request_wherever_it_is(engine_of, state):
    engine = engine_of(shouter() if state == "asleep" else speller(step=until_cancelled), width=1)
    if state == "queued":
        ask(engine, "endless", timeout=1e9)
    text = {"running": "endless", "asleep": msr.StreamChannel()}.get(state, "abc")
    request, channel = ask(engine, text, msr.StreamChannel(capacity=1), timeout=0.05)
    response = request.result(PATIENCE)
    assert (response.ok, response.failed_stage, channel.reason) == (False, None, "failed")
    assert "timed out after 0.05 s" in response.error


def test_a_full_sink_pauses_its_own_request_alone(engine_of):
    steps = []
    engine = engine_of(speller(step=lambda seat: steps.append(seat.request_id) or spell(seat)))
    request, channel = ask(engine, "abcdefgh", msr.StreamChannel(capacity=2))
    assert engine.generate(text="x" * 50).text == "x" * 50
    assert steps.count(request.request_id) == 2
    assert "".join(channel) == "abcdefgh"


def test_a_readers_cancel_drops_unread_chunks_and_cancels_the_request(engine_of):
    request, channel = ask(engine_of(speller()), "abcdefgh", msr.StreamChannel(capacity=3))
    next(channel)
    channel.cancel()
    assert (list(channel), channel.reason, request.result().ok) == ([], "cancelled", True)


def test_a_failed_channel_raises_after_its_last_chunk(engine_of):
    engine = engine_of(speller(step=lambda seat: seat.fail("no c") if seat.state == 2 else spell(seat)))
    request, channel = ask(engine, "abc")
    request.result()
    assert (next(channel), next(channel)) == ("a", "b")
    with pytest.raises(msr.RequestFailed, match="stage 'spell' failed: no c"):
        next(channel)


def test_a_channel_serves_one_request_and_only_the_runtime_writes_a_sink(engine_of):
    engine = engine_of(speller(step=until_cancelled), shouter(), taps=["spell"])
    _, channel = ask(engine, "endless")
    twice = msr.StreamChannel()
    for sinks in (msr.Sinks(text=channel), msr.Sinks(text=twice, spell=twice)):
        with pytest.raises(msr.Refused, match="serves one request"):
            engine.submit({"request:text": "a"}, sinks)
    for write in (channel.close, lambda: channel.push("x")):
        with pytest.raises(RuntimeError, match="is a sink"):
            write()
    assert list(ask(engine, "a", twice)[1]) == ["A"]


def test_an_application_streams_into_the_graph(engine_of):
    feed = msr.StreamChannel()
    feed.push("early ")
    request, channel = ask(engine_of(shouter()), feed)
    assert next(channel) == "EARLY "
    feed.push("late")
    assert next(channel) == "LATE"
    feed.close()
    assert request.result(PATIENCE).terminal_reasons == {"text": "completed"}
    with pytest.raises(RuntimeError, match="after close"):
        feed.push("more")


def test_a_payload_channel_tells_its_writer_that_the_request_has_ended(engine_of):
    engine, feed = engine_of(shouter()), msr.StreamChannel()
    request, _ = ask(engine, feed)
    feed.push(42)
    assert "request:text takes kind 'text': expected a str" in request.result(PATIENCE).error
    feed.push("dropped")
    assert feed.reason == "failed"
    with pytest.raises(msr.Refused, match="no capacity"):
        ask(engine, msr.StreamChannel(capacity=1))


def test_an_audio_channel_saves_what_was_played_and_what_was_not(engine_of, tmp_path):
    def step(seat):
        for _ in seat.inputs["text"].value:
            seat.emit("text", msr.Audio(torch.zeros(800), 8000))
        return DONE

    engine = engine_of(toy("say", ports={"text": msr.Port("audio")}, step=step))
    _, channel = ask(engine, "abc", msr.AudioStreamChannel(capacity=1))
    next(channel)
    channel.save(tmp_path / "all.wav")
    assert msr.Audio.load(tmp_path / "all.wav").duration == 0.3
    with pytest.raises(msr.MediaError, match="gave no audio"):
        ask(engine, "", msr.AudioStreamChannel())[1].save(tmp_path / "none.wav")
    with pytest.raises(msr.Refused, match="sink is for video"):
        ask(engine, "a", msr.VideoStreamChannel())


def test_hundreds_of_asyncio_readers_need_no_threads(engine_of):
    gate = Gate()
    engine = engine_of(speller(prepare=lambda seat: gate.hold()), shouter(), lanes=2)

    async def one(text):
        request, channel = ask(engine, text, msr.StreamChannel(capacity=1))
        return "".join([chunk async for chunk in channel]), (await request).ok

    async def main():
        threads = threading.active_count()
        everyone = asyncio.gather(*(one(f"text {number}") for number in range(300)))
        await asyncio.sleep(0.01)
        assert threading.active_count() <= threads
        gate.open()
        return await everyone

    assert asyncio.run(main()) == [(f"TEXT {number}", True) for number in range(300)]


@pytest.mark.parametrize("waiting_on", ["request", "channel"])
def test_cancelling_the_awaiting_task_cancels_the_request(engine_of, waiting_on):
    request, channel = ask(engine_of(speller(step=forever)), "a")

    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await (request if waiting_on == "request" else anext(channel))

    asyncio.run(main())
    assert request.result(PATIENCE).terminal_reasons == {"text": "cancelled"}


def test_a_result_that_times_out_leaves_the_request_running(engine_of):
    feed = msr.StreamChannel()
    request, _ = ask(engine_of(toy("wait", inputs=STREAM, step=lambda seat: DONE)), feed)
    with pytest.raises(TimeoutError):
        request.result(0.01)
    feed.close()
    assert request.result(PATIENCE).terminal_reasons == {"text": "completed"}
