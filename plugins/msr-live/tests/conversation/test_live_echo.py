"""The echo canceller of `msr talk`, in a room with a delay and some reverberation."""

import numpy as np
import pytest

import msr_framework as msr
from msr_live._cli.echo import Canceller

RATE, BLOCK = 16000, 320


def decibels(sound, against):
    return 10 * np.log10(sound.var() / against.var())


@pytest.mark.parametrize("head_start", [0, 25])
def test_the_echo_goes_and_a_voice_over_it_stays(question, head_start):
    """The speaker may have started some blocks before the microphone."""
    rng, played = np.random.default_rng(0), np.resize(question, 8 * RATE)
    response = np.r_[np.zeros(1600), 1, 0.03 * rng.standard_normal(2000) * np.exp(-np.arange(2000) / 400)]
    echo = np.fft.irfft(np.fft.rfft(played, 2**18) * np.fft.rfft(response, 2**18))[: len(played)]
    voice = np.r_[np.zeros(7 * RATE), question[::-1][4000 : 4000 + RATE]]
    heard = (echo + voice + rng.standard_normal(len(echo)) / 2000).astype(np.float32)
    canceller, out = Canceller(0.02), []
    for at in range(0, len(heard), BLOCK):
        sent = np.pad(played[at : at + BLOCK], (0 if at else head_start * BLOCK, 0))
        out.append(canceller.push(msr.Audio(heard[at : at + BLOCK], RATE), msr.Audio(sent, RATE)).samples)
    out = np.concatenate(out)
    assert decibels(out[2 * RATE : 7 * RATE], echo) < -25
    assert decibels((out - voice)[7 * RATE :], voice[7 * RATE :]) < -10
