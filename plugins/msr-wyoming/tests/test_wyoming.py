"""The `wyoming` package's own client, on loopback."""

import asyncio
import contextlib
import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.error import Error
from wyoming.event import Event, async_read_event
from wyoming.info import Describe, Info, SelectProgram
from wyoming.ping import Ping
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

import msr_framework as msr
from msr_framework._cli import main
from msr_wyoming import _client
from msr_wyoming._offers import Offers
from msr_wyoming._server import Server

TOYS = Path(__file__).with_name("toys")


@pytest.fixture(scope="module")
def engines():
    with msr.Engine.load(TOYS / "both.toml") as both, msr.Engine.load(TOYS / "bare.toml") as bare:
        yield {"both": both, "bare": bare}


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


@contextlib.asynccontextmanager
async def connected(engines, max_clients=8):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(Server(Offers(engines, ["en", "de"]), max_clients).serve(listener))
        try:
            async with AsyncTcpClient(*listener.getsockname()) as client:
                yield client
        finally:
            serving.cancel()
            await asyncio.wait([serving])
    await until(lambda: not any(engine.status().live for engine in engines.values()))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def ask(client, *messages, last):
    for message in messages:
        await client.write_event(message if isinstance(message, Event) else message.event())
    events = []
    while not events or events[-1].type != last:
        events.append(await client.read_event())
        assert events[-1] is not None, events
    return events


def recording(rate=16000, width=2, channels=1, frame=b"\x00\x40"):
    chunk = AudioChunk(rate, width, channels, frame * (rate // 10))
    return [AudioStart(rate, width, channels), *[chunk] * 15, AudioStop()]


async def heard(client, *messages):
    return Transcript.from_event((await ask(client, *messages, last="transcript"))[0]).text


def spelt(events):
    return "".join(map(chr, np.frombuffer(b"".join(event.payload or b"" for event in events), "<i2")))


@in_a_loop
async def test_info_has_one_program_of_each_sort_with_every_model_and_voice(engines):
    async with connected(engines | {"again": engines["both"]}) as client:
        info = Info.from_event((await ask(client, SelectProgram("msr"), Describe(), last="info"))[0])
    (asr,), (tts,) = info.asr, info.tts
    assert [model.name for model in asr.models] == ["both", "bare", "again"]
    assert [voice.name for voice in tts.voices] == ["plain", "loud", "bare", "again/plain", "again/loud"]
    assert asr.models[0].languages == tts.voices[0].languages == ["en", "de"]
    assert asr.installed and tts.installed and tts.supports_synthesize_streaming


@in_a_loop
async def test_one_connection_transcribes_many_times_and_keeps_no_earlier_wish(engines):
    async with connected(engines) as client:
        wish = Transcribe(language="de", transcript_names=["Ada"], transcript_terms=["lamp"])
        assert await heard(client, wish, *recording()) == "1.5 s at 16000 Hz [0.5] de Ada lamp"
        assert await heard(client, *recording()) == "1.5 s at 16000 Hz [0.5]"
        assert await heard(client, Transcribe(), AudioStart(16000, 2, 1), AudioStop()) == ""


@pytest.mark.parametrize(
    ("width", "frame"), [(1, b"\xc0\x60"), (2, b"\0\x40\0\xe0"), (3, b"\0\0\x40\0\0\xe0")], ids=str
)
@in_a_loop
async def test_other_widths_rates_and_channels_reach_the_stage(engines, width, frame):
    async with connected(engines) as client:
        assert await heard(client, *recording(48000, width, 2, frame)) == "1.5 s at 48000 Hz [0.5, -0.25]"


@pytest.mark.parametrize(("model", "ending"), [("both", " en-GB"), ("bare", "")])
@in_a_loop
async def test_hints_that_a_topology_refuses_are_left_out_with_a_warning(engines, model, ending, caplog):
    async with connected(engines) as client:
        wish = Transcribe(name=model, language="en-GB", transcript_names=["unwelcome"])
        assert await heard(client, wish, *recording()) == "1.5 s at 16000 Hz [0.5]" + ending
    assert "without the names and terms" in caplog.text


@in_a_loop
async def test_a_whole_text_is_spoken_in_the_chosen_voice(engines):
    async with connected(engines) as client:
        text, voice = "Grüße. " * 400, SynthesizeVoice(name="loud", speaker="two")
        events = await ask(client, Synthesize(text, voice), last="audio-stop")
        assert AudioStart.from_event(events[0]) == AudioStart(22050, 2, 1) and spelt(events) == text
        assert engines["both"].stage("tts").speech == {"voice": "loud", "speaker": "two"}
        assert spelt(await ask(client, Synthesize("Hi", SynthesizeVoice("bare")), last="audio-stop")) == "Hi"
        silence = await ask(client, Synthesize(""), last="audio-stop")
        assert [event.type for event in silence] == ["audio-start", "audio-stop"]


@in_a_loop
async def test_a_stream_is_spoken_before_it_ends_and_its_whole_text_is_not_spoken_again(engines):
    async with connected(engines) as client:
        first = await ask(client, SynthesizeStart(), SynthesizeChunk("One. "), last="audio-chunk")
        ending = SynthesizeChunk("Two."), Synthesize("One. Two."), SynthesizeStop()
        rest = await ask(client, *ending, last="synthesize-stopped")
        assert (spelt(first), spelt(rest)) == ("One. ", "Two.")
        types = [event.type for event in first + rest]
        assert types == ["audio-start", "audio-chunk", "audio-chunk", "audio-stop", "synthesize-stopped"]
        assert spelt(await ask(client, Synthesize("Three."), last="audio-stop")) == "Three."
        only_whole = SynthesizeStart(), Synthesize("Four."), SynthesizeStop()
        assert spelt(await ask(client, *only_whole, last="synthesize-stopped")) == "Four."


@in_a_loop
async def test_a_client_that_leaves_a_quiet_stream_has_its_request_cancelled(engines):
    async with connected(engines) as client:
        await ask(client, SynthesizeStart(), SynthesizeChunk("One. "), last="audio-chunk")
        assert engines["both"].status().live == 1
        await client.disconnect()
        await until(lambda: not engines["both"].status().live)


@in_a_loop
async def test_a_client_that_stops_reading_pauses_its_voice_and_is_then_dropped(engines, monkeypatch, caplog):
    monkeypatch.setattr(_client, "PATIENCE_SECONDS", 1.0)
    (stage := engines["both"].stage("tts")).hums = 0
    async with connected(engines) as client:
        await ask(client, Synthesize("~"), last="audio-chunk")
        await until(lambda: "read nothing for 1 s" in caplog.text and not engines["both"].status().live)
        # Half a MiB each, of which the sockets' own buffers take some.
        assert stage.hums < 100


@in_a_loop
async def test_a_client_that_goes_quiet_is_dropped(engines, monkeypatch):
    monkeypatch.setattr(_client, "PATIENCE_SECONDS", 0.1)
    async with connected(engines) as client:
        (error,) = await ask(client, SynthesizeStart(), last="error")
        assert error.data == {"text": "the client sent nothing for 0.1 s", "code": "timeout"}


@in_a_loop
async def test_a_client_too_many_is_told_so_and_the_first_is_still_served(engines, caplog):
    async with connected(engines, max_clients=1) as client:
        async with AsyncTcpClient(client.host, client.port) as other:
            assert "--max-clients" in (await ask(other, Describe(), last="error"))[0].data["text"]
        (pong,) = await ask(client, Event("detect"), Event("detect"), Ping("here"), last="pong")
        assert pong.data == {"text": "here"} and caplog.text.count("unknown events, like 'detect'") == 1


SAMPLE, MEBIBYTE = AudioChunk(16000, 2, 1, bytes(2)), bytes(1 << 20)
WRONG = {
    "the models are both, bare": [Transcribe(name="other"), *recording()],
    "the voices are plain, loud, bare": [Synthesize("Hi", SynthesizeVoice("other"))],
    "the only one is msr": [SelectProgram("other")],
    "these ears cannot do that": [Transcribe(language="xx"), *recording()],
    "'fr' is not offered": [Transcribe(name="bare", language="fr")],
    "'nl' is not offered": [Synthesize("Hi", SynthesizeVoice(language="nl"))],
    "speech": [Synthesize("Hi", SynthesizeVoice("bare", speaker="two"))],
    "it was told to": [SynthesizeStart(), SynthesizeChunk("Oh!")],
    "not 'ssml'": [Synthesize("<speak/>", text_format="ssml")],
    "20,000 characters": [Synthesize("a" * 20_001)],
    "the text is over": [SynthesizeStart(), *[SynthesizeChunk("a" * 10_001)] * 2],
    "300 s": [AudioChunk(1000, 2, 1, MEBIBYTE)],
    "32 MiB": [AudioChunk(48000, 4, 2, MEBIBYTE)] * 33,
    "'rate' must be from": [AudioChunk(0, 2, 1, bytes(2))],
    "changed from": [SAMPLE, AudioChunk(8000, 2, 1, bytes(2))],
    "not whole frames": [AudioChunk(16000, 2, 1, bytes(3)), AudioStop()],
    "or audio-stop, not synthesize": [SAMPLE, Synthesize("Hi")],
    "or synthesize-stop, not audio-chunk": [SynthesizeStart(), SAMPLE],
    "no request begun": [SynthesizeChunk("Hi")],
    "'text' must be text, not 7": [Synthesize(7)],
    "lists of texts": [Transcribe(transcript_terms=[7])],
}


@pytest.mark.parametrize("cause", WRONG)
@in_a_loop
async def test_an_error_names_its_cause_and_ends_the_connection(engines, cause):
    async with connected(engines) as client:
        error = Error.from_event((await ask(client, *WRONG[cause], last="error"))[-1])
        assert cause in error.text and error.code != "server_error"
        assert await client.read_event() is None


MALFORMED = {
    "GET / HTTP": b"GET / HTTP/1.1\r\n",
    "JSON object": b"[" * 100_000 + b"\n",
    "in UTF-8": b'{"type": "ping", "data": {"text": "\\ud800"}}\n',
    "'type' must be text, and is missing": b"{}\n",
    "header is over": b" " * 300_000,
    "'data_length' must be from": b'{"type": "ping", "data_length": 300000}\n',
    "'payload_length' must be from": b'{"type": "audio-chunk", "payload_length": 5000000}\n',
}


@pytest.mark.parametrize("cause", MALFORMED)
@in_a_loop
async def test_a_malformed_or_huge_event_is_refused_before_the_rest_of_it_comes(engines, cause):
    async with connected(engines) as client:
        reader, writer = await asyncio.open_connection(client.host, client.port)
        with contextlib.closing(writer):
            writer.write(MALFORMED[cause])
            assert cause in Error.from_event(await async_read_event(reader)).text


def test_the_command_serves_on_loopback_and_stops_with_a_stream_open():
    async def talk(port):
        async with AsyncTcpClient("127.0.0.1", port, read_timeout=60) as client:
            info = Info.from_event((await ask(client, Describe(), last="info"))[0])
            assert info.asr[0].models[0].languages == ["pt-BR"]
            assert (
                spelt(await ask(client, SynthesizeStart(), SynthesizeChunk("Oi"), last="audio-chunk")) == "Oi"
            )
            process.terminate()
            assert await client.read_event() is None

    line = [
        sys.executable,
        "-m",
        "msr_framework",
        "wyoming",
        TOYS / "both.toml",
        "--port=0",
        "--language=pt-BR",
    ]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(said for said in process.stderr if said.startswith("Serving"))
            asyncio.run(talk(int(re.fullmatch(r"Serving both at tcp://127\.0\.0\.1:(\d+)\n", ready)[1])))
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_the_command_says_why_it_cannot_start(capsys):
    assert main(["wyoming", str(TOYS / "neither.toml"), "--port=0"]) == 2
    assert "'neither' neither transcribes nor speaks" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["wyoming", str(TOYS / "both.toml"), f"--port={taken.getsockname()[1]}"]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
    for flag, value in [("--host", ""), ("--language", "en,de"), ("--max-clients", "0")]:
        with pytest.raises(SystemExit):
            main(["wyoming", "missing.toml", flag, value])
        assert f"error: {flag} " in capsys.readouterr().err
