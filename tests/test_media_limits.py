import io
import tracemalloc

import av
import numpy as np
import pytest
import torch
from odd_requests import wav
from PIL import Image

import msr_framework as msr


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (wav(np.zeros(800), 999), "its sample rate is 999 Hz"),
        (wav(np.zeros(800), 1_000_001), "its sample rate is 1,000,001 Hz"),
        (wav(np.zeros(650), channels=65), "it has 65 channels, and the limit is 64"),
        (wav([*np.zeros(16_000), 0, -np.inf], channels=2), "its sample at 1.00 s is -inf"),
        (wav(np.r_[np.zeros(1_600_000), 3e38]), r"its sample at 200.00 s is 3e\+38"),
    ],
    ids=["slow", "fast", "wide", "infinite", "huge"],
)
def test_sound_that_no_recorder_makes_is_refused_with_the_cause(file, cause):
    with pytest.raises(msr.MediaError, match=cause):
        msr.Audio.load(file)


@pytest.mark.slow
def test_a_large_recording_shrinks_as_it_is_decoded_and_a_small_one_is_kept(monkeypatch):
    tone = np.sin(np.arange(48_000 * 120) / 9)
    file = wav(np.stack([tone, 0.5 * tone], 1), 48_000, 2)
    whole = msr.Audio.load(file)
    assert torch.equal(msr.Audio.load(file, shrink_to=16_000).samples, whole.samples)
    monkeypatch.setattr("msr_framework._media.audio._SHRINK_PAST_BYTES", 5 << 20)
    tracemalloc.start()
    try:
        shrunk = msr.Audio.load(file, shrink_to=16_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shrunk.sample_rate == 16_000 and peak < len(file)
    torch.testing.assert_close(shrunk.samples, whole.mono(16_000).samples)
    assert msr.Audio.load(file, shrink_to=96_000).sample_rate == 48_000


def test_a_long_recording_whose_header_has_no_length_is_refused_without_being_decoded(monkeypatch):
    with av.open(file := io.BytesIO(), "w", format="webm", container_options={"live": "1"}) as container:
        stream = container.add_stream("libopus", rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 480_000), np.float32), "flt", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    with av.open(io.BytesIO(file.getvalue())) as container:
        assert container.duration is None
    assert msr.Audio.load(file.getvalue(), max_seconds=10.1).duration == pytest.approx(10, abs=0.05)
    monkeypatch.delattr("msr_framework._media.audio_decoding._blocks")
    with pytest.raises(msr.MediaError, match="longer than the limit of 8 seconds"):
        msr.Audio.load(file.getvalue(), max_seconds=8)


def test_progress_learns_the_size_before_decoding_and_can_stop_it(monkeypatch):
    file, sizes = wav(np.zeros((96_000, 2)), 48_000, 2), []
    assert {msr.Audio.load(file, progress=sizes.append).samples.nbytes} == set(sizes) and len(sizes) > 2
    monkeypatch.setattr("msr_framework._media.audio._SHRINK_PAST_BYTES", 1000)
    assert msr.Audio.load(file, shrink_to=8000, progress=sizes.append).samples.nbytes == sizes[-1] == 64_000
    monkeypatch.delattr("msr_framework._media.audio_decoding._blocks")
    with pytest.raises(ZeroDivisionError):
        msr.Audio.load(file, progress=lambda size: size / 0)


def test_pixels_are_counted_from_the_header():
    Image.effect_noise((300, 200), 50).save(file := io.BytesIO(), "PNG")
    assert msr.count_pixels(file.getvalue()[:100]) == 60_000
    with pytest.raises(msr.MediaError, match="not an image"):
        msr.count_pixels(b"words")
