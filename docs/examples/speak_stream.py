"""Text from the application, spoken while it is still being written.

some-program | python docs/examples/speak_stream.py speech.wav
"""

import sys
import threading
from collections.abc import Iterable

import msr_framework as msr


def speak(engine: msr.Engine, pieces: Iterable[str]) -> msr.AudioStreamChannel:
    """Returns at once. The channel gives audio as soon as there is a clause to say."""
    text, audio = msr.StreamChannel(), msr.AudioStreamChannel()
    engine.submit({"request:text": text}, msr.Sinks(audio=audio))

    def write() -> None:
        try:
            for piece in pieces:
                text.push(piece)
        except BaseException:
            # Closing would pass a broken text off as a whole one.
            text.cancel()
            raise
        text.close()

    threading.Thread(target=write, daemon=True).start()
    return audio


def main(path: str) -> None:
    with msr.Engine.load("speak") as engine:
        audio = speak(engine, sys.stdin)
        for chunk in audio:
            print(f"{chunk.duration:.1f} s of speech", flush=True)
        audio.save(path)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
