"""Audio, image and video files."""

import gc
import io
import itertools
import struct
import wave
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import msr_framework as msr


def tone(rate, channels=1, seconds=1.0):
    samples = 0.5 * torch.sin(2 * torch.pi * 440 * torch.arange(int(rate * seconds)) / rate)
    return msr.Audio(samples if channels == 1 else samples.expand(channels, -1), rate)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22050, 2), (96000, 2)])
@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".ogg", ".webm", ".M4A"])
def test_every_format_keeps_pitch_loudness_and_length(tmp_path, suffix, rate, channels):
    tone(rate, channels).save(tmp_path / f"a{suffix}")
    loaded = msr.Audio.load(tmp_path / f"a{suffix}")
    heard = loaded.mono(16000).samples
    assert loaded.samples.ndim == channels and loaded.duration == pytest.approx(1, abs=0.03)
    assert torch.fft.rfft(heard[:16000], 16000).abs().argmax() == 440
    assert heard[1000:15000].std() == pytest.approx(0.5 / 2**0.5, rel=0.08)


@pytest.mark.parametrize("channels", [1, 2, 6, 10])
@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_wav_of_any_depth_keeps_its_channels_apart(width, channels):
    levels = np.arange(channels) / 16
    one_frame = b"".join(
        (int(x * 256**width / 2) + 128 * (width == 1)).to_bytes(width, "little") for x in levels
    )
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((channels, width, 11025, 0, "NONE", ""))
        file.writeframes(one_frame * 500)
    audio = msr.Audio.load(data.getvalue())
    assert audio.sample_rate == 11025
    assert audio.samples.reshape(channels, 500)[:, -1].tolist() == levels.tolist()


def test_resampling_keeps_the_length():
    assert [len(tone(44100, 2, seconds).mono(16000).samples) for seconds in (0, 3)] == [0, 48000]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"just some text" * 50, "not audio"),
        (b"ffconcat version 1.0\nfile other.wav\n", "not audio"),
        (None, "No such file"),
    ],
    ids=["empty", "text", "playlist", "missing"],
)
def test_a_bad_audio_file_is_named_with_its_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    tone(8000).save("other.wav")
    if content is not None:
        (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(msr.MediaError, match=f"cannot read bad.wav: .*{cause}"):
        msr.Audio.load("bad.wav")


def test_audio_past_a_limit_is_refused(tmp_path):
    tone(8000, seconds=5).save(tmp_path / "long.flac")
    for limit in (1, 4.9):
        with pytest.raises(msr.MediaError, match=f"limit of {limit} seconds"):
            msr.Audio.load(tmp_path / "long.flac", max_seconds=limit)
    with (tmp_path / "huge.wav").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(msr.MediaError, match="limit is 2 GiB"):
        msr.Audio.load(tmp_path / "huge.wav")


def test_samples_that_would_be_misread_are_refused():
    with pytest.raises(TypeError, match="floats from -1 to 1"):
        msr.Audio(np.zeros(5, np.int16), 8000)
    with pytest.raises(ValueError, match=r"\[channels, n\]"):
        msr.Audio(np.zeros((500, 2)), 8000)


def test_a_failed_save_leaves_the_old_file_and_no_part_of_a_new_one(tmp_path, monkeypatch):
    def interrupted(self):
        yield next(frames(self))
        raise KeyboardInterrupt

    frames = msr.Audio._frames
    (tmp_path / "a.wav").write_bytes(b"old")
    monkeypatch.setattr(msr.Audio, "_frames", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tone(8000, seconds=20).save(tmp_path / "a.wav")
    with pytest.raises(msr.MediaError, match=r"did you mean '\.wav'"):
        tone(8000).save(tmp_path / "a.wave")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a.wav", b"old")]


def encoded(image, kind, **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.fixture
def picture():
    pixels = np.full((32, 48, 3), 255, np.uint8)
    pixels[:16, :16] = 80
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "PNG"),
        ("RGB", "AVIF"),
        ("RGBA", "AVIF"),
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "WEBP"),
        ("P", "PNG"),
        ("LA", "PNG"),
    ],
)
def test_any_colour_mode_gives_the_same_rgb(picture, mode, kind):
    converted = picture.quantize() if mode == "P" else picture.convert(mode)
    loaded = msr.load_image(encoded(converted, kind, quality=100, lossless=True))
    assert loaded.dtype == torch.uint8 and np.allclose(loaded.int(), np.asarray(picture), atol=2)


def test_sixteen_bit_grey_is_scaled_and_transparency_lies_on_white():
    grey = Image.fromarray(np.full((2, 2), 0x8000, np.uint16))
    assert msr.load_image(encoded(grey, "PNG")).unique().tolist() == [128]
    assert msr.load_image(encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG")).unique().tolist() == [255]


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phones_rotation_tag_is_applied(picture, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture, kind, exif=exif)
    assert np.array_equal(msr.load_image(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_a_bad_image_is_named_with_its_cause(picture):
    cases = {
        "80 megapixels": encoded(Image.new("1", (9000, 9000)), "PNG"),
        "not an image": b"GIF is not how this starts",
        "truncated": encoded(picture.resize((400, 400)), "JPEG")[:-900],
    }
    for cause, data in cases.items():
        with pytest.raises(msr.MediaError, match=cause):
            msr.load_image(data)


def test_a_damaged_avif_is_a_media_error(picture):
    data = encoded(picture.resize((400, 400)), "AVIF")
    for damaged in (data[:100], data[:-60], data[:-60] + bytes(60)):
        with pytest.raises(msr.MediaError, match="cannot read the image data"):
            msr.load_image(damaged)


def test_a_saved_video_is_h264_with_every_frame(tmp_path):
    frames = (torch.arange(5, dtype=torch.uint8) * 50)[:, None, None, None].expand(5, 32, 48, 3)
    msr.Video(frames, 12.5).save(tmp_path / "v.mp4")
    with av.open(tmp_path / "v.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate) == (
            "h264",
            "yuv420p",
            12.5,
        )
        decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
    assert np.allclose(decoded.astype(int), frames, atol=3)
    with pytest.raises(msr.MediaError, match="even width and height"):
        msr.Video(frames[:, :31], 8).save(tmp_path / "odd.mp4")


def saved(audio, path):
    audio.save(path)
    return path.read_bytes()


def test_mp3s_with_old_tags_padding_or_a_second_recording_load_in_full(tmp_path, caplog):
    mono, stereo = saved(tone(44100), tmp_path / "a.mp3"), saved(tone(44100, 2), tmp_path / "b.mp3")
    latin_tag = b"TAG" + "Café".encode("latin-1").ljust(125, b"\0")
    files = [mono + latin_tag, mono + bytes(500), mono + mono, bytearray(mono + stereo)]
    assert [msr.Audio.load(data).duration for data in files] == pytest.approx([1, 1, 2, 2], abs=0.1)
    assert not caplog.records


def test_a_wav_with_a_latin_1_title_loads(tmp_path):
    title = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0Caf\xe9\0\0"
    assert (
        msr.Audio.load(saved(tone(8000), tmp_path / "a.wav").replace(b"data", title + b"data", 1)).duration
        == 1
    )


@pytest.mark.parametrize("suffix", [".mp3", ".webm", ".wav"])
def test_half_a_file_loads_with_a_warning(tmp_path, suffix, caplog):
    data = saved(tone(44100, seconds=4), tmp_path / f"a{suffix}")
    assert msr.Audio.load(data[: len(data) // 2]).duration < 2.5
    assert "may be cut short: its header says 4.0 s" in caplog.text


def test_a_mistyped_camera_tag_does_not_stop_the_rotation(picture):
    orientation = struct.pack("<HHII", 0x112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    assert msr.load_image(encoded(picture, "JPEG", exif=exif)).shape == (48, 32, 3)


@pytest.mark.parametrize("rates", [(48000, 16000), (22050, 24000), (8000, 44100), (16000, 16000)])
@pytest.mark.parametrize("sizes", [(1,), (0, 7, 160), (480, 4801), (100_000,)])
def test_a_resamplers_chunks_join_to_the_whole_however_the_stream_is_cut(rates, sizes):
    whole = torch.rand(2, 2000 if sizes == (1,) else 70_000, generator=torch.Generator().manual_seed(0)) - 0.5
    resampler = msr.Resampler(rates[1])
    for samples in (whole, whole[:, :5], whole[:, :0]):
        parts, start = [], 0
        for size in itertools.cycle(sizes):
            parts.append(resampler.push(msr.Audio(samples[:, start : start + size], rates[0])))
            if (start := start + size) >= samples.shape[1]:
                break
        parts.append(resampler.flush())
        assert {part.sample_rate for part in parts} == {rates[1]}
        expected = msr.Audio(samples, rates[0]).mono(rates[1]).samples
        assert torch.equal(torch.cat([part.samples for part in parts]), expected)


def test_a_resampler_refuses_a_change_of_rate_within_a_stream():
    resampler = msr.Resampler(16000)
    resampler.push(msr.Audio(torch.zeros(10), 8000))
    with pytest.raises(ValueError, match="from 8000 to 16000 Hz"):
        resampler.push(msr.Audio(torch.zeros(10), 16000))


@pytest.mark.slow
def test_resamplers_start_no_threads_and_are_freed_without_the_collector(tmp_path):
    def graphs():
        return sum(type(thing) is av.filter.Graph for thing in gc.get_objects())

    def threads():
        return set(Path("/proc/self/task").glob("*"))

    sound = tone(24000, seconds=0.1)
    data = saved(sound, tmp_path / "a.flac")
    gc.collect()
    gc.disable()
    try:
        graphs_before, threads_before = graphs(), threads()
        resamplers = [msr.Resampler(16000) for _ in range(5)]
        assert all(len(resampler.push(sound).samples) for resampler in resamplers)
        assert graphs() == graphs_before + 5 and threads() <= threads_before
        resamplers[0].flush()
        del resamplers
        msr.Audio.load(data).mono(8000)
        assert graphs() == graphs_before
    finally:
        gc.enable()
