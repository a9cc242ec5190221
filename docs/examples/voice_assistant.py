"""A multi-turn voice assistant that can be interrupted. Its history keeps only what was spoken.

    python docs/examples/voice_assistant.py QUESTION.wav [QUESTION.wav ...]

Each file is one turn, and Enter interrupts the reply. The speaker here only waits for as long as the audio
would take: give `Assistant` your own `play` to hear it.
"""

import sys
import threading
from collections.abc import Callable

import msr_framework as msr

SYSTEM_PROMPT = "You are a voice assistant. Answer in a few short sentences."
#: One more terminal: the pieces of text that the voice speaks, one for each chunk of audio.
OVERRIDES = {"terminals.pieces": "sentences:text"}

#: Plays a piece of text's audio, and stops early once the event is set.
Play = Callable[[str, msr.Audio, threading.Event], object]


class Assistant:
    def __init__(self, engine: msr.Engine, play: Play) -> None:
        self.engine, self.play = engine, play
        self.history = [{"role": "system", "content": SYSTEM_PROMPT}]
        self._interrupted = threading.Event()
        self._request: msr.Request | None = None

    def answer(self, question: msr.Audio) -> msr.Response:
        """Speak the reply to one question, until it ends or is interrupted."""
        self._interrupted = interrupted = threading.Event()
        # The capacity keeps the voice from synthesising far beyond what may ever be heard.
        sinks = msr.Sinks(
            transcript=msr.StreamChannel(), pieces=msr.StreamChannel(), audio=msr.StreamChannel(2)
        )
        payload = {"request:audio": question, "request:messages": list(self.history)}
        self._request = request = self.engine.submit(payload, sinks)
        spoken = []
        try:
            for audio, piece in zip(sinks.audio, sinks.pieces, strict=False):
                if not interrupted.is_set():
                    self.play(piece, audio, interrupted)
                if interrupted.is_set():
                    break
                spoken.append(piece)
        finally:
            request.cancel()
        if heard := "".join(sinks.transcript).strip():
            self.history.append({"role": "user", "content": heard})
            self.history.append({"role": "assistant", "content": "".join(spoken).strip()})
        return request.result()

    def interrupt(self) -> None:
        """Barge-in: call this from any thread when the user starts to speak."""
        self._interrupted.set()
        if self._request is not None:
            self._request.cancel()


def pretend_to_play(piece: str, audio: msr.Audio, interrupted: threading.Event) -> None:
    print(piece, end="", flush=True)
    interrupted.wait(audio.duration)


def main(files: list[str]) -> None:
    questions = [msr.Audio.load(file) for file in files]
    with msr.Engine.load("voice-chat", overrides=OVERRIDES) as engine:
        assistant = Assistant(engine, pretend_to_play)

        def listen_for_enter() -> None:
            for _ in sys.stdin:
                assistant.interrupt()

        threading.Thread(target=listen_for_enter, daemon=True).start()
        for question in questions:
            assistant.answer(question)
            print()
        for message in assistant.history:
            print(f"{message['role']}: {message['content']}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
