"""Subtitles for a video of eleven minutes, and recordings that change language, with whisper-base."""

import contextlib
import functools
import http.server
import re
import shutil
import subprocess
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from benchmarks import clips

import msr_framework as msr

RATE = clips.RATE
SECONDS = 660
#: The sound starts after the picture, as it may in an edited video.
DELAY = 1.5
LAST = "That is the end of our programme, so good night to everyone."
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def soundtrack():
    """Talk with music now and then, and the (start, text) of each sentence."""
    parts, spoken = [clips.music(12)], []
    while (time := sum(map(len, parts)) / RATE) < SECONDS:
        turn = len(spoken)
        spoken.append((DELAY + time, text := clips.SENTENCES[turn % len(clips.SENTENCES)]))
        parts.append(clips.speak(text))
        parts.append(clips.music(45, turn) if turn % 30 == 29 else np.zeros(RATE // 2, np.float32))
    return np.concatenate([*parts, clips.speak(LAST)]), [*spoken, (DELAY + time, LAST)]


def write_video(path, samples):
    with av.open(path, "w") as container:
        picture = container.add_stream("libvpx", rate=1, width=64, height=48)
        sound = container.add_stream("libopus", rate=48000, layout="mono")
        for second in range(int(DELAY + len(samples) / RATE) + 1):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), second % 256, np.uint8))
            frame.pts = second
            container.mux(picture.encode(frame))
            if len(part := samples[second * RATE : (second + 1) * RATE]):
                frame = av.AudioFrame.from_ndarray(part[None], format="flt", layout="mono")
                frame.sample_rate, frame.time_base, frame.pts = (
                    RATE,
                    Fraction(1, RATE),
                    int((DELAY + second) * RATE),
                )
                container.mux(sound.encode(frame))
        container.mux(picture.encode(None) + sound.encode(None))


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """A folder with film.webm and its subtitles in both formats, the spoken sentences, and the length."""
    folder = tmp_path_factory.mktemp("film")
    samples, spoken = soundtrack()
    write_video(folder / "film.webm", samples)
    command = [sys.executable, "-m", "msr_framework", "run", "transcribe", "--audio", "film.webm"]
    for name in ("film.srt", "film.vtt"):
        subprocess.run([*command, "--out-subtitles", name], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder, spoken, DELAY + len(samples) / RATE


def check(cues, spoken, length):
    """`cues` are (start, end, text), as a player read them."""
    times = [time for start, end, _ in cues for time in (start, end)]
    assert times == sorted(times) and times[0] > DELAY + 11 and length - 0.7 < times[-1] <= length + 0.05
    assert all(end - start <= 7.001 and max(map(len, text.splitlines())) <= 42 for start, end, text in cues)
    said, read = sum(len(text.split()) for _, text in spoken), sum(len(text.split()) for _, _, text in cues)
    # The sentences come round again every few minutes.
    gaps = [
        start - at
        for at, sentence in spoken
        for start, _, text in cues
        if text.replace("\n", " ")[:14] == sentence[:14] and abs(start - at) < 20
    ]
    print(f"{len(cues)} cues, {read} words for {said}; {len(gaps)} begin a sentence,", end=" ")
    print(f"{min(gaps):+.2f} to {max(gaps):+.2f} s from it, and the last {gaps[-1]:+.2f} s")
    assert read == pytest.approx(said, rel=0.02)
    assert len(gaps) > len(spoken) / 2 and max(map(abs, gaps)) < 1
    assert "everyone" in cues[-1][2]


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH")
@pytest.mark.parametrize("name", ["film.srt", "film.vtt"])
@pytest.mark.timeout(1800)
def test_ffmpeg_puts_the_subtitles_into_the_video_and_they_stay_in_step(film, name):
    folder, spoken, length = film
    command = f"ffmpeg -v warning -y -i film.webm -i {name} -c:v copy -c:a copy -c:s srt both.mkv".split()
    assert subprocess.run(command, cwd=folder, check=True, capture_output=True).stderr == b""
    with av.open(folder / "both.mkv") as video:
        packets = [packet for packet in video.demux(subtitles=0) if packet.size]
        check(
            [(p.pts / 1000, (p.pts + p.duration) / 1000, bytes(p).decode()) for p in packets], spoken, length
        )


@contextlib.contextmanager
def served(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


# As a blob, since seeking needs ranges, which Python's own server does not give.
SEEK = """async (time) => {
  const video = document.querySelector("video"), track = video.textTracks[0];
  const once = (name) => new Promise((done) => video.addEventListener(name, done, { once: true }));
  video.src = URL.createObjectURL(await (await fetch("film.webm")).blob());
  await once("loadeddata");
  video.currentTime = time;
  await once("seeked");
  while (!track.activeCues?.length) await new Promise((done) => setTimeout(done, 50));
  return [track.activeCues[0].text, [...track.cues].map((cue) => [cue.startTime, cue.endTime, cue.text])];
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.timeout(1800)
def test_chromium_shows_the_last_sentence_while_it_is_spoken(film):
    from playwright.sync_api import sync_playwright

    folder, spoken, length = film
    (folder / "index.html").write_text('<video><track default kind="subtitles" src="film.vtt"></video>')
    with served(folder) as url, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS).new_page()
        page.goto(url)
        showing, cues = page.evaluate(SEEK, spoken[-1][0] + 0.6)
    assert "That is the end" in showing.replace("\n", " ")
    check(cues, spoken, length)


@pytest.mark.parametrize("order", ["en de", "de en", "en de en"])
def test_the_language_may_change_within_one_window(order):
    german = "Ich wohne in einer kleinen Stadt. Wir haben ein Haus und einen Garten mit vielen Blumen."
    sounds = {"en": clips.speak(clips.SENTENCES[9]), "de": clips.speak_foreign(german, "de")}
    samples = np.concatenate([np.pad(sounds[code], (0, RATE // 3)) for code in order.split()])
    with msr.Engine.load("transcribe") as engine:
        text = engine.generate(audio=msr.Audio(samples, RATE)).transcript
    expected = {"en": "She folded .*? rain", "de": "Ich .*? Garten.*?"}
    assert re.fullmatch(r"\W+".join(expected[code] for code in order.split()) + r"\W*", text), text
