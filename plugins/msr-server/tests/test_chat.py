import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import msr_framework as msr

ROUTE = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


def spoken(name):
    return {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": name}}


def text(words):
    return {"type": "text", "text": words}


def seen(server):
    return server.engines["omni"].stage("echo").seen


def converse(server, *messages, model="omni"):
    return server.client.chat.completions.create(model=model, messages=list(messages))


def user(*parts):
    return {"role": "user", "content": list(parts)}


def refusal(call):
    with pytest.raises(openai.BadRequestError) as caught:
        call()
    assert caught.value.type == "invalid_request_error"
    return caught.value


def test_a_reply_has_its_text_usage_and_finish_reason(server):
    reply = server.chat("naïve café 你好")
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.model) == ("naïve café 你好", "stop", "omni")
    assert reply.usage.to_dict() == {"prompt_tokens": 3, "completion_tokens": 3, "total_tokens": 6}
    assert reply.model_extra == {}


@pytest.mark.parametrize("param", ["max_tokens", "max_completion_tokens"])
def test_a_reply_cut_at_its_limit_says_so(server, param):
    [choice] = server.chat("one two three", **{param: 2}).choices
    assert (choice.message.content, choice.finish_reason) == ("one two", "length")


def test_a_stream_joins_to_the_reply_and_ends_with_usage_if_asked(server):
    *chunks, last = server.chat("one two\n\nthree", stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "one two\n\nthree"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 2)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert all(chunk.choices and chunk.usage is None for chunk in server.chat("one", stream=True))


def test_text_keeps_leaving_while_the_reply_is_written(server):
    with server.chat("forever", stream=True) as stream:
        pieces = [next(stream).choices[0].delta.content for _ in range(5)]
    assert set("".join(pieces).split()) == {"on"}
    assert all(pieces[1:])


def test_the_clients_stream_helper_assembles_a_spoken_reply(server):
    with server.client.chat.completions.stream(model="omni", messages=HELLO, **spoken("pcm16")) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.audio.transcript, choice.finish_reason) == ("hello", "stop")
    assert choice.message.audio.id == server.chat("hello", **spoken("wav")).choices[0].message.audio.id


def test_sampling_parameters_reach_the_topology_and_unset_ones_do_not(server):
    ours = {"top_k": 5, "min_tokens": 1, "repetition_penalty": 1.5}
    server.chat("a", temperature=0, top_p=0.5, seed=7, stop="x", max_tokens=None, extra_body=ours)
    assert seen(server)["sampling"] == {"temperature": 0, "top_p": 0.5, "seed": 7, "stop": ["x"], **ours}
    server.chat("a")
    assert "sampling" not in seen(server)


def test_speech_in_gives_speech_out_with_its_transcript(server, media):
    [choice] = server.chat([media.audio_part(1.5)], **spoken("wav")).choices
    assert (choice.message.content, choice.message.audio.transcript) == (None, "1.5 seconds of sound")
    with wave.open(io.BytesIO(base64.b64decode(choice.message.audio.data))) as sound:
        assert (sound.getframerate(), sound.getnchannels(), sound.getnframes()) == (24000, 1, 19200)


def test_streamed_speech_equals_the_unstreamed(server, media):
    question = [media.audio_part(1.5), text("pause please")]
    whole = server.chat(question, **spoken("pcm16")).choices[0].message.audio
    chunks = server.chat(question, stream=True, **spoken("pcm16"))
    deltas = [chunk.choices[0].delta.to_dict().get("audio", {}) for chunk in chunks]
    sounds = [base64.b64decode(delta["data"]) for delta in deltas if delta.get("data")]
    assert len(sounds) >= 6
    assert b"".join(sounds) == base64.b64decode(whole.data)
    assert "".join(delta.get("transcript", "") for delta in deltas) == whole.transcript


@pytest.mark.parametrize("name", ["mp3", "flac", "opus", "aac"])
def test_a_spoken_reply_comes_in_the_format_asked_for(server, name):
    data = server.chat("a b c d e", **spoken(name)).choices[0].message.audio.data
    assert msr.Audio.load(base64.b64decode(data)).duration == pytest.approx(1, abs=0.1)


def test_an_image_and_a_recording_join_the_last_turn(server, media):
    system = {"role": "system", "content": "Be brief."}
    reply = converse(server, system, user(text("and"), media.image_part(4, 3), media.audio_part(1)))
    assert reply.choices[0].message.content == "4 by 3 1.0 seconds of sound and"
    assert seen(server)["messages"] == [system]


def test_earlier_recordings_become_their_transcripts(server, media):
    reply = {"role": "assistant", "content": "Yes."}
    converse(server, user(media.audio_part(2), text("see?")), reply, user(media.audio_part(1)))
    assert seen(server)["messages"] == [{"role": "user", "content": "2.0 seconds of sound\nsee?"}, reply]
    assert seen(server)["transcript"] == "1.0 seconds of sound"


def test_an_earlier_image_is_still_seen(server, media):
    turns = user(media.image_part(4, 3), text("look")), {"role": "assistant", "content": "Yes."}
    assert converse(server, *turns, user(text("colour?"))).choices[0].message.content == "4 by 3 colour?"


def test_a_spoken_reply_can_be_sent_back_whole_or_by_its_id(server):
    message = server.chat("très bien", **spoken("wav")).choices[0].message
    for earlier in (message, {"role": "assistant", "audio": {"id": message.audio.id}}):
        converse(server, *HELLO, earlier, *HELLO)
        assert seen(server)["messages"][1] == {"role": "assistant", "content": "très bien"}


def test_media_that_a_topology_cannot_take_are_refused_and_never_dropped(server, media):
    picture, sound = media.image_part(4, 3), media.audio_part(0.1)
    cases = [
        ("plain", [user(picture)], "no image input"),
        ("plain", [user(sound)], "no audio input"),
        ("plain", HELLO * 2, "no history"),
        ("omni", [user(picture), user(picture)], "one image, not 2"),
        ("omni", [user(sound, sound)], "one recording"),
        ("omni", [user(sound)] * 65, "64 recordings"),
        ("omni", [user(picture), {"role": "assistant", "content": "a"}], "must be the user's"),
        ("omni", [{"role": "system", "content": [picture]}, *HELLO], "only the user's"),
        ("omni", [{"role": "assistant", "audio": {"id": "audio_1"}}, *HELLO], "not an id from this server"),
    ]
    for model, messages, cause in cases:
        assert cause in refusal(lambda m=model, t=messages: converse(server, *t, model=m)).message


def test_a_topology_with_only_a_prompt_takes_one_message(server):
    assert server.chat("hello", "plain").choices[0].message.content == "hello"
    assert refusal(lambda: server.chat("hello", "plain", temperature=1)).param == "temperature"
    assert refusal(lambda: server.chat("hello", "plain", **spoken("wav"))).param == "modalities"


def test_an_image_is_never_fetched_or_opened(server, media, tmp_path):
    (file := tmp_path / "a.png").write_bytes(media.png(2, 2))
    for url in (f"{server.url}/page/icon.svg", file.as_uri(), str(file)):
        error = refusal(lambda url=url: server.chat([{"type": "image_url", "image_url": {"url": url}}]))
        assert (error.code, error.param) == ("invalid_image_url", "messages[0].content[0].image_url")


@pytest.mark.parametrize(
    ("data", "cause"), [("", "empty"), ("a$b", "base64"), ("é", "base64"), ("aGVsbG8=", "not audio")]
)
def test_a_bad_recording_is_refused_with_the_cause(server, data, cause):
    part = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    assert cause in refusal(lambda: server.chat([part], stream=True)).message


def test_base64_in_lines_and_a_body_with_a_byte_order_mark_are_read(server, media):
    part = {"type": "input_audio", "input_audio": {"data": base64.encodebytes(media.wav(1)).decode()}}
    answer = server.fetch(ROUTE, json.dumps({"model": "omni", "messages": [user(part)]}).encode("utf-8-sig"))
    assert json.loads(answer.body)["choices"][0]["message"]["content"] == "1.0 seconds of sound"


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"n": 2}, "n"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        ({"response_format": {"type": ["xml"]}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"modalities": ["video"]}, "modalities[0]"),
        ({"modalities": ["text", "audio"]}, "audio"),
        ({"audio": {"voice": "alloy", "format": "wav"}}, "modalities"),
        ({"model": None}, "model"),
        ({"model": "say"}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "a", "tool_call_id": "b"}]}, "messages[0].tool_call_id"),
        ({"messages": [user({"type": "file"})]}, "messages[0].content[0]"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, change, param):
    answer = server.fetch(ROUTE, {"model": "omni", "messages": HELLO} | change)
    error = json.loads(answer.body)["error"]
    assert (answer.status, error["param"], set(error)) == (400, param, {"message", "type", "param", "code"})


def test_parameters_that_ask_for_nothing_are_accepted(server):
    idle = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "user": "u", "logit_bias": None}
    assert (
        server.chat("hello", response_format={"type": "text"}, **idle).choices[0].message.content == "hello"
    )


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"top_p": NaN}', b'{"model": "\\ud800"}', b"[" * 9999], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    answer = server.fetch(ROUTE, body)
    assert answer.status == 400
    assert "JSON" in json.loads(answer.body)["error"]["message"]


def test_a_stages_refusal_is_400_even_for_a_stream(server):
    assert "top_k must be" in refusal(lambda: server.chat("a", stream=True, extra_body={"top_k": -1})).message


def test_an_unknown_model_is_404_and_lists_the_models(server):
    with pytest.raises(openai.NotFoundError, match="omni, plain") as caught:
        server.chat("a", "gpt")
    assert caught.value.code == "model_not_found"


def test_a_failed_request_is_500_or_an_error_event_that_names_the_stage(server):
    with pytest.raises(openai.InternalServerError, match="echo"):
        server.chat("one crash")
    stream = server.chat("one crash", stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "one"]
    with pytest.raises(openai.APIError, match="echo"):
        next(stream)


def test_details_give_the_route_the_timings_and_what_was_heard(server, media):
    details = server.chat([media.audio_part(1)], extra_body={"msr_details": True}).msr
    assert details["route"] == {"stages": ["ears", "echo"], "edges": [["ears:text", "echo:transcript"]]}
    assert details["transcript"] == "1.0 seconds of sound"
    assert 0 < details["timings"]["first_chunk"]["text"] <= details["timings"]["total"]


def test_requests_at_once_get_their_own_replies(server):
    prompts = [f"reply {n} " * 5 + "end" for n in range(24)]
    with ThreadPoolExecutor(12) as pool:
        assert [reply.choices[0].message.content for reply in pool.map(server.chat, prompts)] == prompts
