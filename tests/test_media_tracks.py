"""The sound of videos, of files that were cut off, and of channels that cancel."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import msr_framework as msr

RATE = 48000


def sine(hertz, seconds):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(RATE * seconds)) / RATE)).astype(np.float32)


def pitch(audio):
    return torch.fft.rfft(audio.mono().samples[:RATE], RATE).abs().argmax()


def muxed(kind, codec, *tracks, picture=None, default=None, lost=(0, 0), delay=0, **options):
    """A file's bytes. The sound starts `delay` seconds late, and lacks the packets in the span `lost`."""
    with av.open(data := io.BytesIO(), "w", format=kind, options=options) as container:
        video = picture and container.add_stream(picture, rate=25, width=32, height=32)
        streams = [container.add_stream(codec, rate=RATE, layout="mono") for _ in tracks]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        packets = []
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), int(delay * RATE)
            sound = stream.encode(frame) + stream.encode(None)
            packets += [one for one in sound if not lost[0] < (one.pts or 0) * one.time_base < lost[1]]
        if video:
            for index in range(int(25 * (len(tracks[0]) / RATE + min(delay, 5)))):
                frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
                frame.pts = index
                packets += video.encode(frame)
            packets += video.encode(None)
        container.mux(sorted(packets, key=lambda one: (one.dts or 0) * one.time_base))
    return data.getvalue()


VIDEOS = [
    ("avi", "libmp3lame", "mpeg4"),
    ("avi", "pcm_u8", "mpeg4"),
    ("mpegts", "aac", "libx264"),
    ("mpegts", "ac3", "mpeg2video"),
    ("mpeg", "mp2", "mpeg1video"),
    ("vob", "ac3", "mpeg2video"),
    ("mp4", "aac", "libx264"),
    ("flv", "aac", "libx264"),
    ("flv", "libmp3lame", "flv"),
    ("flv", "aac", None),
    ("ac3", "ac3", None),
    ("eac3", "eac3", None),
]


@pytest.mark.parametrize(("kind", "codec", "picture"), VIDEOS)
def test_the_sound_of_a_video_or_a_broadcast_loads_whole(kind, codec, picture, caplog):
    audio = msr.Audio.load(muxed(kind, codec, sine(440, 2), picture=picture))
    assert (pitch(audio), audio.duration) == (440, pytest.approx(2, abs=0.1))
    assert not caplog.records


@pytest.mark.parametrize(("kind", "codec"), [("matroska", "libopus"), ("mp4", "aac")])
@pytest.mark.parametrize(("default", "hertz"), [(None, 300), (0, 300), (1, 500), (2, 700)])
def test_the_track_flagged_as_default_is_taken_or_else_the_first(kind, codec, default, hertz):
    tracks = [sine(one, 1.1) for one in (300, 500, 700)]
    assert pitch(msr.Audio.load(muxed(kind, codec, *tracks, default=default))) == hertz


@pytest.mark.parametrize(("kind", "codec"), [("matroska", "pcm_u8"), ("mp4", "aac"), ("mpegts", "mp2")])
def test_sound_that_starts_after_the_picture_keeps_its_place(kind, codec):
    samples = msr.Audio.load(muxed(kind, codec, sine(440, 1), picture="mpeg4", delay=1.5)).samples
    assert (samples.abs() > 0.1).nonzero()[0] / RATE == pytest.approx(1.5, abs=0.06)


def test_sound_after_a_dropout_keeps_its_place():
    audio = msr.Audio.load(muxed("matroska", "libopus", sine(440, 4), picture="mpeg4", lost=(1, 2)))
    assert audio.duration == pytest.approx(4, abs=0.05)
    assert not audio.samples[int(1.1 * RATE) : int(1.9 * RATE)].any()


def test_a_gap_of_days_is_refused_as_too_long():
    data = muxed("matroska", "libopus", sine(440, 1), picture="mpeg4", delay=1e6, live="1")
    with pytest.raises(msr.MediaError, match="limit of 60 seconds"):
        msr.Audio.load(data, max_seconds=60)


@pytest.mark.parametrize("offsets", [("0", "0"), ("0", "30000")])
def test_broadcasts_joined_end_to_end_get_no_silence_for_the_jump_of_their_clock(offsets):
    parts = [muxed("mpegts", "mp2", sine(440, 2), picture="mpeg4", output_ts_offset=one) for one in offsets]
    assert msr.Audio.load(b"".join(parts)).duration == pytest.approx(4, abs=0.1)


CUT = [("flac", "flac", {}), ("adts", "aac", {}), ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"})]
CUT += [(kind, "pcm_s16le", {}) for kind in ("wav", "w64")] + [("wav", "pcm_f32le", {"rf64": "always"})]
CUT += [(kind, "pcm_s16be", {}) for kind in ("au", "aiff", "caf")] + [("wav", "adpcm_ima_wav", {})]
CUT += [("flv", "aac", {}), ("ac3", "ac3", {})]


@pytest.mark.parametrize(("kind", "codec", "options"), CUT)
@pytest.mark.parametrize("share", [0.31, 0.62, 0.99])
def test_a_file_that_was_cut_off_gives_what_decodes_and_a_warning(kind, codec, options, share, caplog):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 6 * RATE).astype(np.float32)
    data = muxed(kind, codec, noise, **options)
    whole = msr.Audio.load(data).samples
    assert not caplog.records
    part = msr.Audio.load(data[: int(len(data) * share)]).samples
    assert len(part) / len(whole) == pytest.approx(share, abs=0.06)
    assert torch.equal(part[:-4096], whole[: len(part) - 4096])
    assert caplog.text.count("may be cut short") == 1


@pytest.mark.parametrize("size", [0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF], ids=hex)
def test_a_wav_that_was_streamed_with_no_length_gives_no_warning(size, caplog):
    head, data, rest = muxed("wav", "pcm_s16le", sine(440, 1)).partition(b"data")
    unknown = size.to_bytes(4, "little")
    assert msr.Audio.load(b"RIFF" + unknown + head[8:] + data + unknown + rest[4:]).duration == 1
    assert not caplog.records


def test_damage_in_the_middle_is_still_an_error():
    data = bytearray(muxed("adts", "aac", sine(440, 4)))
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(range(200)) * 3
    with pytest.raises(msr.MediaError, match="damaged"):
        msr.Audio.load(data)


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile other.ts\n",
    ],
)
def test_a_playlist_of_transport_streams_is_not_followed(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(muxed("mpegts", "mp2", sine(440, 2)))
    (tmp_path / "list.m3u8").write_text(playlist)
    with pytest.raises(msr.MediaError, match="not audio"):
        msr.Audio.load("list.m3u8")


@pytest.mark.parametrize("gains", [(1, -1), (0.8, -1), (1, 1, -1, -1), (1, -1, 0, 0, 0, 0)])
def test_channels_that_would_cancel_are_mixed_as_if_wired_alike(gains):
    voice = torch.from_numpy(sine(440, 1))
    audio = msr.Audio(torch.tensor(gains)[:, None] * voice, RATE)
    torch.testing.assert_close(audio.mono().samples, voice * float(np.abs(gains).mean()))
    resampler = msr.Resampler(16000)
    chunks = [resampler.push(msr.Audio(part, RATE)) for part in audio.samples.split(480, dim=1)]
    joined = torch.cat([chunk.samples for chunk in [*chunks, resampler.flush()]])
    torch.testing.assert_close(joined, audio.mono(16000).samples)


def test_other_channels_give_their_mean():
    left, right = torch.from_numpy(sine(440, 1)), torch.from_numpy(sine(600, 1))
    for pair in ([left, right], [left, 0 * left], [left, right - 0.5 * left], [0 * left, 0 * left]):
        assert torch.equal(msr.Audio(torch.stack(pair), RATE).mono().samples, torch.stack(pair).mean(0))
