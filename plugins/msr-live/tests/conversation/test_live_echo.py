"""The echo canceller of `msr talk`, in a room with a delay and some reverberation."""

import numpy as np
import pytest

import msr_framework as msr
from msr_live._cli.echo import Canceller

RATE, BLOCK = 16000, 320


def decibels(sound, against):
    return 10 * np.log10(sound.var() / against.var() + 1e-12)


def in_a_room(played, voice, delay=0.1, head_start=0):
    """What the canceller gives. The speaker may have started some blocks before the microphone."""
    rng = np.random.default_rng(0)
    tail = 0.03 * rng.standard_normal(2000) * np.exp(-np.arange(2000) / 400)
    response = np.r_[np.zeros(round(delay * RATE)), 1, tail]
    echo = np.fft.irfft(np.fft.rfft(played, 2**18) * np.fft.rfft(response, 2**18))[: len(played)]
    heard = (echo + voice + rng.standard_normal(len(echo)) / 2000).astype(np.float32)
    canceller, out = Canceller(0.02), []
    for at in range(0, len(heard), BLOCK):
        sent = np.pad(played[at : at + BLOCK], (0 if at else head_start * BLOCK, 0))
        out.append(canceller.push(msr.Audio(heard[at : at + BLOCK], RATE), msr.Audio(sent, RATE)).samples)
    return np.concatenate(out)


@pytest.mark.parametrize("head_start", [0, 25])
@pytest.mark.parametrize("seconds", [2, 7])
def test_the_echo_goes_and_a_voice_over_it_stays(question, head_start, seconds):
    played, start = np.resize(question, (seconds + 1) * RATE), seconds * RATE
    voice = np.r_[np.zeros(start), question[::-1][4000 : 4000 + RATE]]
    out = in_a_room(played, voice, head_start=head_start)
    assert decibels(out[:start], played) < -25
    assert decibels(out[min(2, seconds - 1) * RATE : start], played) < -25
    assert decibels((out - voice)[start:], voice[start:]) < -10


@pytest.mark.parametrize("delay", [0.04, 0.13, 0.19, 0.25, 0.4])
def test_no_burst_of_echo_passes_in_a_new_room(question, delay):
    played = np.resize(question, 5 * RATE)
    tenths = in_a_room(played, 0, delay)[: 48 * 1600].reshape(48, -1)
    assert tenths.var(1).max() < played.var() / 1000


def test_a_voice_keeps_its_soft_start_and_nothing_stays_held(question):
    played = np.r_[np.resize(question, 3 * RATE), np.zeros(RATE, np.float32)]
    word, start = question[::-1][5600 : 5600 + RATE], 2 * RATE
    hiss = np.random.default_rng(1).standard_normal(RATE // 10) * word.std() / 6
    out = in_a_room(played, np.r_[np.zeros(start), hiss, word, np.zeros(RATE - len(hiss))])
    assert len(out) == len(played)
    assert out[start : start + len(hiss)] @ hiss > 0.8 * hiss @ hiss


def test_a_soft_answer_is_heard_right_after_a_short_first_reply(question):
    played = np.r_[question[:24000], np.zeros(24000, np.float32)]
    start, answer = 30400, 0.1 * question[::-1][5600:10400]
    out = in_a_room(played, np.r_[np.zeros(start), answer, np.zeros(12800)])
    assert decibels(out[start : start + len(answer)], answer) > -6
