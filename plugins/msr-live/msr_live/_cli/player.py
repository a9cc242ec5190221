"""The loudspeaker of `msr run --play`."""

import time

import msr_framework as msr
from msr_live._cli.devices import NoDevice, NoSound, Speaker


class Player:
    def __init__(self, name: str | None) -> None:
        try:
            self._speaker = Speaker(name)
            self._speaker.start()
        except NoDevice as error:
            advice = "Connect one, or write the sound to a file with --out-audio"
            raise msr.MediaError(f"this machine has no speaker. {advice}") from error
        except NoSound as error:
            raise msr.MediaError(str(error)) from error
        self._resampler = msr.Resampler(self._speaker.rate)

    def play(self, audio: msr.Audio) -> None:
        self._speaker.play("", self._resampler.push(audio))

    def finish(self) -> None:
        self._speaker.play("", self._resampler.flush())
        while self._speaker.has_more or self._speaker.quiet_seconds <= 0:
            if not self._speaker.stream.active:
                raise msr.MediaError("the speaker stopped before the end; was it unplugged?")
            time.sleep(0.02)

    def close(self) -> None:
        self._speaker.close()
