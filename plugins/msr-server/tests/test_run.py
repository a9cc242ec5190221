"""/v1/run, /openapi.json and `msr_outputs`."""

import base64
import io
import json
import shutil
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlencode

import av
import jsonschema
import pytest
import torch
from odd_requests import form, form_of, wav
from PIL import Image

import msr_framework as msr
import msr_server
from msr_framework._cli import main
from msr_server import _limits
from msr_server._requests import outputs as written

KINDS = "/v1/run/kinds"
ROOT = Path(__file__).parents[3]
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(serving, engines):
    with serving(engines("kinds", "omni", "timed", "vectors")) as handle:
        yield handle


def url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def file_in(data_url, media_type):
    head, _, data = data_url.partition(",")
    assert head == f"data:{media_type};base64"
    return base64.b64decode(data)


def answer_of(answer):
    assert answer.status == 200, answer.body
    return json.loads(answer.body)


def events_of(data):
    return [json.loads(event.removeprefix(b"data: ")) for event in data.strip().split(b"\n\n")]


def test_the_answer_is_what_the_command_prints(server, capsys):
    topology = str(Path(__file__).with_name("toys") / "kinds.toml")
    outputs = ["--output=words", "--output=given"]
    assert main(["run", topology, "--input=note=Hi", "--input=extra=[1, 2]", *outputs, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    served = answer_of(server.fetch(KINDS, {"note": "Hi", "extra": [1, 2], "outputs": ["words", "given"]}))
    assert served["outputs"] == {"words": "Hi", "given": {"extra": [1, 2]}}
    assert list(served) == list(printed) and list(served["timings"]) == list(printed["timings"])
    assert all(served[key] == printed[key] for key in printed.keys() - {"request_id", "timings"})


def test_json_and_both_kinds_of_form_give_each_kind_to_its_stage(server):
    segments = [{"start": 0.0, "end": 1.0, "text": "Hi"}]
    values = {"loud": True, "extra": 3, "messages": MESSAGES, "segments": segments}
    values |= {"tokens": [1, 2], "embeds": [[1, 0.5]]}
    parts = [(name, json.dumps(value)) for name, value in values.items()]
    parts += [("note", "é\r\n42"), ("options.a", "1"), ("options.b", "x"), ("lines", "a"), ("lines[]", "b")]
    body = values | {"note": "é\n42", "options": {"a": 1, "b": "x"}, "lines": ["a", "b"], "photo": None}
    encoded = {"Content-Type": "application/x-www-form-urlencoded"}
    for request in [(body,), (body, encoded), form_of([*parts, ("photo", "")]), (urlencode(parts), encoded)]:
        assert answer_of(server.fetch(KINDS, *request))["outputs"] == {
            "words": "É\n42",
            "given": {
                "extra": 3,
                "options": {"a": 1, "b": "x"},
                "messages": MESSAGES,
                "segments": segments,
                "tokens": ["torch.int64", [1, 2]],
                "embeds": ["torch.float32", [[1.0, 0.5]]],
            },
            "box": {"corner": [1, 2], "area": None},
            "shouts": "AB",
        }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_may_come_as_a_file_however_it_was_saved(server, encoding):
    request = form_of([("note", "é\r\nb\r\n".encode(encoding)), ("outputs", "words, given")])
    assert answer_of(server.fetch(KINDS, *request))["outputs"] == {"words": "é\nb", "given": {}}


@pytest.mark.parametrize("as_form", [False, True])
def test_media_go_in_and_come_out(server, media, as_form):
    pixels = torch.arange(18, dtype=torch.uint8).reshape(2, 3, 3)
    Image.fromarray(pixels.numpy()).save(photo := io.BytesIO(), "PNG")
    files = {"photo": photo.getvalue(), "sound": wav([0.25] * 800)}
    album = [media.png(4, 1), media.png(5, 1)]
    body = {name: url(data) for name, data in files.items()} | {"album": list(map(url, album))}
    request = form_of([*files.items(), *(("album", data) for data in album)]) if as_form else (body,)
    outputs = answer_of(server.fetch(KINDS, *request))["outputs"]
    assert torch.equal(msr.load_image(file_in(outputs["flipped"], "image/png")), pixels.flip(1))
    assert torch.equal(
        torch.cat([msr.load_image(file_in(it, "image/png")) for it in outputs["halves"]]), pixels
    )
    assert msr.Audio.load(file_in(outputs["echo"], "audio/wav")).samples.tolist() == [0.25] * 1600
    with av.open(io.BytesIO(file_in(outputs["film"], "video/mp4"))) as film:
        assert len(list(film.decode(video=0))) == 3
    assert outputs["widths"] == [4, 5]


def test_a_stream_has_each_chunk_and_then_the_answers_other_keys(server, media):
    body = {"sound": url(media.wav(1)), "lines": list("abcd"), "outputs": ["echo", "shouts"]}
    *chunks, last = events_of(server.fetch(KINDS, body | {"stream": True}).body)
    assert [it["chunk"] for it in chunks if it["terminal"] == "shouts"] == list("ABCD")
    sounds = [file_in(it["chunk"], "audio/wav") for it in chunks if it["terminal"] == "echo"]
    assert [msr.Audio.load(sound).duration for sound in sounds] == [1, 1]
    assert last["ok"] and last.keys() == answer_of(server.fetch(KINDS, body)).keys() - {"outputs"}


def test_a_stages_failure_is_a_500_or_a_streams_last_event(server):
    whole = server.fetch(KINDS, {"note": "crash"})
    assert whole.status == 500 and "'describe'" in json.loads(whole.body)["error"]["message"]
    first, last = events_of(server.fetch(KINDS, {"note": "crash", "stream": True}).body)
    assert (first["chunk"], last) == ("so far", json.loads(whole.body))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(server, eventually, stream):
    with server.connect() as connection:
        connection.request("POST", "/v1/run/omni", json.dumps({"prompt": "forever", "stream": stream}))
        eventually(lambda: not server.idle())
    eventually(lambda: server.idle() and server.metric("msr_held_bytes") == 0)


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"nope": 1}, "nope", "has no field 'nope'; it has note, loud"),
        ({"note": 1}, None, "request:note takes kind 'text'"),
        ({"outputs": ["nope"]}, "outputs", "has no terminal 'nope'; it has words"),
        ({"outputs": "words"}, "outputs", "valid list"),
        ({"outputs": []}, "outputs", "must name a terminal"),
        ({"outputs": ["echo"]}, None, "cannot be reached without request:sound"),
        ({"stream": "yes"}, "stream", "valid boolean"),
        ({"photo": "photo.png"}, "photo", "the server fetches nothing"),
        ({"sound": "http://127.0.0.1:1/a.wav"}, "sound", "the server fetches nothing"),
        ({"photo": [url(b"x")]}, "photo", "must be a base64 data URL"),
        ({"album": [url(b"x")]}, "album[0]", "not an image"),
        ({"album": [url(b"x")] * 65}, "album[64]", "can hold 64 images, not 65"),
        ({"tokens": [0.5]}, "tokens", "list of whole numbers"),
        ({"embeds": [[1], [1, 2]]}, "embeds", "lists of one length"),
        ({"embeds": [1e308]}, "embeds", "list of numbers"),
        ({"lines": ["x" * 2_000_001] * 2}, "lines", "the limit is 4,000,000"),
        (b"[]", None, "must be a JSON object"),
        ([("note", "a"), ("note", "b")], "note", "given twice"),
        ([("options", "{}"), ("options.a", "1")], "options", "given twice"),
        ([("messages", "[{")], "messages", "'messages' takes JSON: not valid JSON"),
        ([("note", b"\xe9")], "note", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(server, body, param, cause):
    answer = server.fetch(KINDS, *(form_of(body) if isinstance(body, list) else [body]))
    error = json.loads(answer.body)["error"]
    assert (answer.status, error["param"]) == (400, param) and cause in error["message"]


def test_only_a_form_that_waits_on_disk_may_be_larger_than_a_body(server, media, monkeypatch):
    monkeypatch.setattr(_limits, "BODY_BYTES", 1000)
    request = form_of([("sound", media.wav(1))])
    assert server.fetch(KINDS, *request).status == 200
    assert server.fetch(KINDS, {"sound": url(media.wav(1))}).status == 413
    assert server.fetch("/v1/chat/completions", *request).status == 413


def test_a_model_lists_its_fields_and_terminals_and_openapi_describes_its_requests_and_answers(server, media):
    fields, terminals = server.client.models.retrieve("kinds").msr["run"].values()
    assert [name for name, it in (fields | terminals).items() if it["list"]] == ["lines", "widths"]
    assert server.client.models.retrieve("timed").msr["run"]["fields"]["audio"]["required"]
    paths = answer_of(server.fetch("/openapi.json"))["paths"]
    assert list(paths) == [f"/v1/run/{name}" for name in server.engines]
    picture, operation = url(media.png(2, 2)), paths[KINDS]["post"]
    body = {"note": "a", "lines": ["a"], "photo": picture, "album": [picture], "sound": url(media.wav(1))}
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate(body, schema)
    for wrong in ({"note": 1}, {"nope": 1}, {"outputs": ["nope"]}):
        assert not jsonschema.Draft202012Validator(schema).is_valid(wrong)
    answer = answer_of(server.fetch(KINDS, body))
    assert answer["outputs"].keys() == terminals.keys()
    jsonschema.validate(answer, operation["responses"]["200"]["content"]["application/json"]["schema"])


@pytest.mark.parametrize("stream", [False, True])
def test_chat_responses_and_transcription_give_further_terminals(server, media, stream):
    def last_of(answer):
        return list(answer)[-1] if stream else answer

    more = {"stream": stream, "extra_body": {"msr_outputs": ["audio", "text"]}}
    chat = last_of(server.chat("one two", **more))
    response = last_of(server.client.responses.create(model="omni", input="one two", **more))
    for extras in (chat.msr, (response.response if stream else response).msr):
        assert list(extras) == ["outputs"] and extras["outputs"]["text"] == "one two"
        assert msr.Audio.load(file_in(extras["outputs"]["audio"], "audio/wav")).duration == 0.4
    more["extra_body"] = {"msr_outputs": ["text"], "msr_details": True}
    heard = last_of(server.client.audio.transcriptions.create(model="omni", file=("a", media.wav(1)), **more))
    assert heard.msr["outputs"] == {"text": "1.0 seconds of sound"} and heard.msr["timings"]


def test_further_terminals_must_exist_and_have_a_place_in_the_answer(server, media):
    unknown = server.fetch(
        "/v1/chat/completions", {"model": "omni", "messages": MESSAGES, "msr_outputs": ["x"]}
    )
    as_text = {"model": "omni", "response_format": "text", "msr_outputs": "text"}
    for answer in (unknown, server.fetch("/v1/audio/transcriptions", *form(as_text, media.wav(1)))):
        assert (answer.status, json.loads(answer.body)["error"]["param"]) == (400, "msr_outputs")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_gets_a_meetings_transcript_summary_and_actions(serving, tmp_path):
    (tmp_path / "meeting.wav").write_bytes(wav([1.0] * 100_000, 1000))
    toys = {"asr": "ears", "llm": "secretary"}
    overrides = {
        f"stages.{stage}.runner": f"{ROOT}/tests/example_toys.py:{toy}" for stage, toy in toys.items()
    }
    with serving(msr_server.load_engines([str(ROOT / "docs/examples/minutes")], overrides)) as server:
        command = [
            "curl",
            "-qsSf",
            "--noproxy",
            "*",
            f"{server.url}/v1/run/minutes",
            "-F",
            "audio=@meeting.wav",
        ]
        whole = json.loads(subprocess.check_output(command, cwd=tmp_path))["outputs"]
        *chunks, last = events_of(subprocess.check_output([*command, "-F", "stream=true"], cwd=tmp_path))
    assert whole["transcript"].count("Point") == 100 and whole["summary"].startswith("#0# to #99#")
    assert whole["actions"][0] == {"who": "Ann", "what": "#0#"} and last["ok"]
    streamed = {name: [it["chunk"] for it in chunks if it["terminal"] == name] for name in whole}
    assert [*map("".join, (streamed["summary"], streamed["transcript"])), *streamed["actions"]] == [
        *whole.values()
    ]


@pytest.mark.parametrize("shape", [(40_000,), (100, 384), (2, 2, 20_000)])
def test_a_large_tensor_is_written_in_pieces_with_nothing_lost(shape):
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    tensor.view(-1)[-1] = torch.nan
    expected = json.loads(json.dumps(tensor.tolist()).replace("NaN", "null"))
    assert json.loads(written.dumps([tensor, tensor.numpy()])) == [expected, expected]


def test_only_an_answer_with_large_tensors_is_written_off_the_event_loop(server, monkeypatch):
    threads, dumps = [], written.dumps
    monkeypatch.setattr(written, "dumps", lambda it: threads.append(threading.get_ident()) or dumps(it))
    for limit in (1 << 20, 1 << 20, 4):
        monkeypatch.setattr(written, "_PIECE_BYTES", limit)
        answer = answer_of(server.fetch("/v1/run/vectors", {"text": "hello"}))
        assert answer["outputs"] == {"embedding": [[5, 2, 1]]}
    assert threads[0] == threads[1] != threads[2]
