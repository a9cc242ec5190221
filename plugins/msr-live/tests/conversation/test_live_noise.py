"""Sounds that are not speech start no turn, and do not hide one."""

import numpy as np
import pytest

from msr_live import SpeechStarted, SpeechStopped

RATE = 16000
SECONDS = 12
_TIME = np.arange(SECONDS * RATE) / RATE


def hiss(rng):
    return rng.standard_normal(len(_TIME))


def rumble(rng):
    spectrum = np.fft.rfft(hiss(rng))
    return np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + 20))


def hum(rng):
    mains = rng.choice([50, 60])
    return sum(np.sin(2 * np.pi * mains * n * _TIME + rng.uniform(0, 6)) / n for n in range(1, 12))


def clicks(rng):
    sound = np.zeros(len(_TIME))
    sound[rng.integers(len(_TIME), size=40)] = 1
    return np.convolve(sound, rng.standard_normal(300) * np.exp(-np.arange(300) / 50), "same")


def _tune(rng, *, note_seconds, decay, vibrato=0.0, chord=(0,)):
    time, notes = _TIME[: int(note_seconds * RATE)], []
    for step in rng.choice([0, 2, 4, 5, 7, 9, 11, 12], int(SECONDS / note_seconds)):
        phase = 2 * np.pi * time + vibrato * np.sin(2 * np.pi * 5.5 * time) / 5.5
        pitches = [196 * 2 ** ((step + above) / 12) for above in chord]
        note = sum(np.sin(pitch * n * phase) / n for pitch in pitches for n in range(1, 9))
        notes.append(note * np.exp(-decay * time) * np.minimum(1, 100 * np.minimum(time, time[::-1])))
    return np.concatenate(notes)


def plucked(rng):
    return _tune(rng, note_seconds=0.25, decay=8)


def organ(rng):
    return _tune(rng, note_seconds=0.6, decay=0, chord=(0, 4, 7))


def violin(rng):
    return _tune(rng, note_seconds=0.4, decay=1, vibrato=0.01)


def band(rng):
    drum = hiss(rng) * np.exp(-30 * (_TIME % 0.5))
    return plucked(rng) + 0.4 * organ(rng) + drum


NOISES = [hiss, rumble, hum, clicks, plucked, organ, violin, band]


def noise(make, peak=0.5, seed=0):
    sound = make(np.random.default_rng(seed))
    return (sound * peak / np.abs(sound).max()).astype(np.float32)


@pytest.mark.parametrize("make", NOISES)
def test_it_starts_no_turn(talk, ears, make):
    for seed, peak in enumerate([0.5, 0.03, 0.03]):
        talk.say(noise(make, peak, seed), 1)
    assert talk.unread() == [] and not ears.heard


@pytest.mark.parametrize("make", NOISES)
def test_a_question_over_it_is_one_turn(talk, question, weighed, make):
    sound = noise(make, 0.05)
    sound[3 * RATE :][: len(question)] += question
    talk.say(sound)
    started, stopped = (e for e in weighed() if isinstance(e, SpeechStarted | SpeechStopped))
    assert (started.at, stopped.at) == pytest.approx((3, 3 + len(question) / RATE), abs=0.3)


def test_it_does_not_interrupt_a_reply(talk, writer):
    writer.held_after = 2
    talk.send_text("story")
    talk.say(*(noise(make)[: 3 * RATE] for make in NOISES))
    writer.held_after = None
    assert talk.until()[-1].status == "completed"
