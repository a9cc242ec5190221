"""Fits the scales in msr_live/_ending.py, on sentences and readers that manners.py does not measure on."""

import manners_speech as speech
import numpy as np
from manners import RATE, hear, over_hiss
from scipy.optimize import minimize

import msr_framework as msr
from msr_live import _ending, _wording
from msr_live._listener import Listener
from msr_live._settings import Settings


def as_a_turn(samples):
    listener = Listener()
    for _ in listener.push(msr.Audio(over_hiss(0.5, samples, 0.8), RATE), Settings()):
        while listener.judge():
            pass
    return listener.so_far()


def cases():
    """The sound, and whether more is to come."""
    texts, answers = speech.QUESTIONS["tune"] + speech.REQUESTS["tune"], speech.ANSWERS["tune"]
    yield from ((samples, False) for _, samples in speech.spoken(answers, 3 * len(answers)))
    for sentences, pauses in (speech.spoken(texts, 2 * len(texts)), 600), (speech.recorded("tune"), 150):
        yield from ((speech.trimmed(samples), False) for _, samples in sentences)
        yield from ((before, True) for _, _, before, _, _ in speech.with_pauses(sentences, pauses))


def fit(signs, goes_on):
    """Logistic regression."""
    signed = np.c_[signs, np.ones(len(signs))] * np.where(goes_on, 1, -1)[:, None]
    best = minimize(lambda w: np.logaddexp(0, -signed @ w).sum() + w[:-1] @ w[:-1] / 2, 0 * signed[0])
    weights = best.x[:-1].round(2)
    return tuple(weights.tolist()), float(np.percentile(signs[~goes_on] @ weights, 80).round(2))


if __name__ == "__main__":
    engine, rows = msr.Engine.load("transcribe"), []
    for samples, goes_on in cases():
        text, report = hear(engine, audio := as_a_turn(samples))
        # The scales are asked only about what the wording leaves open.
        is_open = " " in text and report["language"] == "en" and not _wording.is_unfinished(text, "en")
        if is_open and (signs := _ending.signs(audio, text, report["end_probability"])):
            rows.append((signs, goes_on))
    signs, goes_on = map(np.array, zip(*rows, strict=True))
    print(f"_VOICE_ALONE = _Scale{fit(signs[:, :3], goes_on)}")
    print(f"_WITH_TRANSCRIBER = _Scale{fit(signs, goes_on)}")
