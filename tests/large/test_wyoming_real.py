"""Through `msr wyoming` and the `wyoming` package's client, whisper-tiny hears what Piper says."""

import asyncio
import re
import subprocess
import sys

from wyoming.asr import Transcribe
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop

PIECES = ["The kitchen light", " is on. The front", " door is open."]
TEXT = "".join(PIECES)


async def ask(client, events, last):
    for event in events:
        await client.write_event(event)
    answer = [await client.read_event()]
    while answer[-1].type not in (last, "error"):
        answer.append(await client.read_event())
    assert answer[-1].type == last, answer[-1]
    return answer


async def talk(port):
    async with AsyncTcpClient("127.0.0.1", port, read_timeout=120) as client:
        info = Info.from_event((await ask(client, [Describe().event()], "info"))[0])
        assert [model.name for model in info.asr[0].models] == ["transcribe"]
        assert [voice.name for voice in info.tts[0].voices] == ["en_US-ljspeech-medium"]
        whole = await ask(client, [Synthesize(TEXT).event()], "audio-stop")
        start = [SynthesizeStart().event(), *(SynthesizeChunk(piece).event() for piece in PIECES)]
        streamed = await ask(client, start, "audio-chunk")
        streamed += await ask(
            client, [Synthesize(TEXT).event(), SynthesizeStop().event()], "synthesize-stopped"
        )
        wish = Transcribe(language="en", transcript_terms=["kitchen"]).event()
        for sound in (whole, streamed[:-1]):
            (transcript,) = await ask(client, [wish, *sound], "transcript")
            print(transcript.data["text"])
            assert re.findall(r"\w+", transcript.data["text"].lower()) == re.findall(r"\w+", TEXT.lower())


def test_whisper_hears_once_what_piper_says_whole_and_streamed():
    line = [sys.executable, "-m", "msr_framework", "wyoming", "transcribe", "speak", "--port=0"]
    line += ["--set=stages.asr.artifact=hf:openai/whisper-tiny"]
    line += [f"--set=stages.tts.config.{noise}=0.0" for noise in ("noise_scale", "noise_w_scale")]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (said := process.stderr.readline()).startswith("Serving"):
                print(said, end="")
                assert said, "the server did not start"
            asyncio.run(talk(int(said.rpartition(":")[2])))
        finally:
            process.kill()
