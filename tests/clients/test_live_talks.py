"""Each voice framework holds two spoken turns on /v1/realtime, given only an address, a model and a key."""

import asyncio
import logging
import time

import openai
import pytest
from agents.realtime import RealtimeAgent, RealtimeRunner
from livekit import agents as livekit
from livekit import rtc
from livekit.agents.voice import io as livekit_io
from livekit.plugins import openai as livekit_openai
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner

MODEL, KEY, RATE = "voice-chat", "secret", 24_000
INSTRUCTIONS = "Answer in one short sentence."
CAPITALS = {"France": "Paris", "Italy": "Rome"}
#: The bytes of 20 ms.
PIECE = 960


@pytest.fixture(scope="module")
def url(serve):
    small = "--set", "stages.llm.artifact=hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    # With Piper's random variation, Whisper mishears a question now and then.
    steady = "--set", "stages.tts.config.noise_scale=0", "--set", "stages.tts.config.noise_w_scale=0"
    return serve(MODEL, "speak", "--api-key", KEY, *small, *steady)


@pytest.fixture(scope="module")
def socket_url(url):
    return f"{url.replace('http', 'ws', 1)}/realtime"


@pytest.fixture(scope="module")
def questions(url):
    with openai.OpenAI(base_url=url, api_key=KEY) as client:
        texts = [f"What is the capital of {country}?" for country in CAPITALS]
        say = client.audio.speech.create
        return [say(model="speak", voice="alloy", input=t, response_format="pcm").content for t in texts]


class Person:
    """Asks each question at the pace of speech, and notes what the framework tells its application."""

    def __init__(self, questions):
        self.questions = questions
        self.heard, self.replies, self.errors = [], [], []
        self.sound = [0] * len(questions)
        self.turn = 0

    def listen(self, sound):
        self.sound[self.turn] += len(sound)

    async def microphone(self):
        for turn, question in enumerate(self.questions):
            self.turn = turn
            for start in range(0, len(question), PIECE):
                yield question[start : start + PIECE]
                await asyncio.sleep(0.02)
            deadline = time.monotonic() + 120
            while len(self.replies) <= self.turn and not self.errors and time.monotonic() < deadline:
                yield bytes(PIECE)
                await asyncio.sleep(0.02)

    def check(self):
        assert not self.errors
        for pair, heard, reply in zip(CAPITALS.items(), self.heard, self.replies, strict=True):
            assert pair[0] in heard and pair[1] in reply
        assert min(self.sound) > RATE, "each reply has more than half a second of sound"


@pytest.fixture
def person(questions, caplog):
    yield Person(questions)
    # Frameworks log an event that they cannot read, and go on.
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def test_the_agents_sdk(socket_url, person):
    async def watch(session):
        words = ""
        async for event in session:
            match event.type:
                case "audio":
                    person.listen(event.audio.data)
                case "error":
                    person.errors.append(event.error)
                case "raw_model_event" if event.data.type == "transcript_delta":
                    words += event.data.delta
                case "history_updated":
                    asked = [item for item in event.history if item.role == "user"]
                    person.heard = [item.content[0].transcript for item in asked]
                case "agent_end":
                    person.replies.append(words)
                    words = ""

    async def talk():
        runner = RealtimeRunner(RealtimeAgent(name="Guide", instructions=INSTRUCTIONS))
        config = {"url": f"{socket_url}?model={MODEL}", "api_key": KEY}
        async with await runner.run(model_config=config) as session:
            watching = asyncio.create_task(watch(session))
            async for piece in person.microphone():
                await session.send_audio(piece)
        await watching

    asyncio.run(talk())
    person.check()


def test_pipecat(socket_url, person):
    async def talk():
        settings = OpenAIRealtimeLLMService.Settings(model=MODEL, system_instruction=INSTRUCTIONS)
        service = OpenAIRealtimeLLMService(base_url=socket_url, api_key=KEY, settings=settings)
        user, assistant = LLMContextAggregatorPair(context := LLMContext())
        worker = PipelineWorker(Pipeline([user, service, assistant]))
        worker.set_reached_downstream_filter((frames.TTSAudioRawFrame,))
        worker.add_event_handler("on_frame_reached_downstream", lambda _, frame: person.listen(frame.audio))
        worker.add_event_handler("on_pipeline_error", lambda _, frame: person.errors.append(frame.error))
        assistant.add_event_handler(
            "on_assistant_turn_stopped", lambda _, turn: person.replies.append(turn.content)
        )
        await (runner := WorkerRunner(handle_sigint=False)).add_workers(worker)
        running = asyncio.create_task(runner.run())
        # A Pipecat application opens with the model's greeting, which is when the service reads its context.
        await worker.queue_frame(frames.LLMRunFrame())
        async with asyncio.timeout(120):
            while not (person.replies or person.errors):
                await asyncio.sleep(0.02)
        person.replies, person.sound[0] = [], 0
        async for piece in person.microphone():
            await worker.queue_frame(frames.InputAudioRawFrame(piece, RATE, 1))
        await worker.stop_when_done()
        await running
        person.heard = [message["content"] for message in context.messages if message["role"] == "user"]

    asyncio.run(talk())
    person.check()


class Microphone(livekit_io.AudioInput):
    def __init__(self, person):
        super().__init__(label="microphone")
        self.pieces, self.finished = person.microphone(), asyncio.Event()

    async def __anext__(self):
        if (piece := await anext(self.pieces, None)) is None:
            self.finished.set()
            raise StopAsyncIteration
        return rtc.AudioFrame(piece, RATE, 1, len(piece) // 2)


class Speaker(livekit_io.AudioOutput):
    """Plays in no time."""

    def __init__(self, person):
        super().__init__(label="speaker", capabilities=livekit_io.AudioOutputCapabilities(pause=False))
        self.person, self.seconds = person, 0

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.seconds:
            self.on_playback_started(created_at=time.time())
        self.seconds += frame.duration
        self.person.listen(frame.data.tobytes())

    def flush(self):
        super().flush()
        if self.seconds:
            self.on_playback_finished(playback_position=self.seconds, interrupted=False)
        self.seconds = 0

    def clear_buffer(self):
        pass


def test_livekit_agents(url, person):
    def note(event):
        if event.item.type == "message":
            (person.heard if event.item.role == "user" else person.replies).append(event.item.text_content)

    async def talk():
        model = livekit_openai.realtime.RealtimeModel(base_url=url, model=MODEL, api_key=KEY)
        async with livekit.AgentSession(llm=model) as session:
            session.input.audio = microphone = Microphone(person)
            session.output.audio = Speaker(person)
            session.on("conversation_item_added", note)
            session.on("error", person.errors.append)
            await session.start(livekit.Agent(instructions=INSTRUCTIONS))
            await microphone.finished.wait()
        await model.aclose()

    asyncio.run(talk())
    person.check()


def test_livekits_transcriber_on_a_transcription_session(url, person):
    async def watch(stream):
        async for event in stream:
            if event.type == livekit.stt.SpeechEventType.FINAL_TRANSCRIPT:
                person.replies.append(event.alternatives[0].text)

    async def talk():
        # Outside a LiveKit job, this gives the plugin its HTTP client.
        async with livekit.utils.http_context.open():
            transcriber = livekit_openai.STT(base_url=url, api_key=KEY, use_realtime=True)
            async with transcriber, transcriber.stream() as stream:
                watching = asyncio.create_task(watch(stream))
                async for piece in person.microphone():
                    stream.push_frame(rtc.AudioFrame(piece, RATE, 1, len(piece) // 2))
            await watching

    asyncio.run(talk())
    assert all(country in heard for country, heard in zip(CAPITALS, person.replies, strict=True))
