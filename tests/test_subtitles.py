"""The kind `segments`, the subtitle writer, and `msr run --out-subtitles`."""

import io
import itertools
import json
import random
import re
import subprocess
import sys

import av
import pytest

import msr_framework as msr

LONG = (
    "After the engine cooled, the mechanic found a crack along the bottom of the radiator. "
    "He told us that the repair would take most of the afternoon, so we walked into town for lunch."
)


def segment(start, end, text, **more):
    return {"start": start, "end": end, "text": text, **more}


def cues(segments, format="srt"):
    """(start, end, lines), as FFmpeg reads them back."""
    with av.open(io.BytesIO(msr.format_subtitles(segments, format).encode())) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [(p.pts / 1000, (p.pts + p.duration) / 1000, bytes(p).decode().splitlines()) for p in packets]


def test_both_formats_to_the_letter():
    segments = [segment(0, 1.5, " Grüß dich. "), segment(2, 3, " "), segment(3599.9996, 3603.04, "Bye.")]
    assert msr.format_subtitles(segments, "srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nGrüß dich.\n\n2\n01:00:00,000 --> 01:00:03,040\nBye.\n\n"
    )
    assert msr.format_subtitles(segments, "vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nGrüß dich.\n\n01:00:00.000 --> 01:00:03.040\nBye.\n\n"
    )
    assert (msr.format_subtitles([], "srt"), msr.format_subtitles([], "vtt")) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_each_cue_begins_with_its_speaker_within_the_width(format):
    shown = cues([segment(0, 12, LONG, speaker="Dr Who"), segment(12, 13, "Yes.", speaker=0)], format)
    assert shown.pop()[2] == ["0: Yes."] and len(shown) > 2
    assert all(lines[0].startswith("Dr Who: ") and max(map(len, lines)) <= 42 for *_, lines in shown)
    assert " ".join(" ".join(lines).removeprefix("Dr Who: ") for *_, lines in shown) == LONG


def test_a_speakers_name_stays_text_on_one_line_and_leaves_room_for_words():
    def text(speaker):
        return msr.format_subtitles([segment(0, 1, "Good day.", speaker=speaker)], "vtt").splitlines()[3:-1]

    assert text("<b>\n\nA") == ["&lt;b&gt; A: Good day."]
    assert text("x" * 50) == ["x" * 50 + ": Good day."]
    assert text(None) == text(" ") == ["Good day."]


def test_a_long_segment_is_split_after_a_sentence_at_its_words_own_times():
    starts = [0.2 * i + 3 * (i >= 15) for i in range(len(LONG.split()))]
    words = [{"word": w, "start": at, "end": at + 0.2} for w, at in zip(LONG.split(), starts, strict=True)]
    shown = cues([segment(0, words[-1]["end"], LONG, words=words)])
    before, after = next(pair for pair in itertools.pairwise(shown) if pair[1][2][0].startswith("He told"))
    assert (before[1], after[0]) == (3.0, 6.0)


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize("seed", range(10))
def test_cues_are_readable_in_order_and_lose_no_letter(format, seed):
    draw, segments, time = random.Random(seed), [], 0
    texts = [LONG, "Yes.", "今天的天气很好，我们一起去公园散步吧。" * 5, "วันนี้อากาศดีมาก" * 9, "x" * 200]
    for text in draw.choices(texts, k=12):
        start = time + draw.choice([0, 0.3, 5])
        time = start + draw.choice([0, 0.4, 6, 29])
        segments.append(segment(start, time, text))
    shown = cues(segments, format)
    letters = "".join(line for _, _, lines in shown for line in lines)
    assert letters.replace(" ", "") == "".join(one["text"] for one in segments).replace(" ", "")
    assert all(0 < end - start <= 7.001 and len(lines) <= 2 for start, end, lines in shown)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(shown))
    for line in (line for _, _, lines in shown for line in lines):
        assert len(re.sub("[\u0e31\u0e34-\u0e4e]", "", line)) <= (21 if "天" in line else 42)
        assert line[0] not in "，。\u0e31\u0e35\u0e49"


def test_a_brief_cue_stays_on_into_a_pause_but_not_past_the_last_segment():
    shown = cues([segment(0, 0.2, "A"), segment(0.5, 0.7, "B"), segment(5, 5.2, "C")])
    assert [cue[:2] for cue in shown] == [(0, 0.5), (0.5, 1.5), (5, 5.2)]


def test_text_stays_text():
    segments = [segment(0, 2, "<b>R&D</b>\r\n\r\n{\\an8} a --> b")]
    assert cues(segments, "vtt")[0][2] == ["&lt;b&gt;R&amp;D&lt;/b&gt; {\\an8} a --&gt; b"]
    with av.open(io.BytesIO(msr.format_subtitles(segments, "srt").encode())) as file:
        styled = [part.ass.decode() for packet in file.demux() if packet.size for part in packet.decode()]
    assert len(styled) == 1 and "b>R&D<" in styled[0] and "{\\" not in styled[0]


@pytest.mark.parametrize(
    ("segments", "cause"),
    [
        ("text", "a list of segments"),
        ([{"start": 0, "end": 1}], "segment 0 is not a mapping with a 'text'"),
        ([segment(0, 1, "a"), segment(2, 1, "b")], "segment 1 needs seconds"),
        ([segment(0, float("nan"), "a")], "segment 0 needs seconds"),
        ([segment(0, 1, "a", words=[{"word": "a", "start": "0", "end": 1}])], "word 0 needs seconds"),
    ],
)
def test_what_is_not_segments_is_refused(segments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        msr.format_subtitles(segments)


STEPS = """
from collections.abc import Iterator
from typing import Annotated
import msr_framework as msr

@msr.stage
def timed(text: str, transcription: dict | None = None) -> Iterator[Annotated[list, msr.Kind("segments")]]:
    for at, word in enumerate(text.split()):
        yield [{"start": 2 * at, "end": 2 * at + 1, "text": f"{word} {transcription['timestamps']}"}]
"""
TOPOLOGY = """
schema_version = 1
terminals.segments = "timed:segments"
lanes.main.device = "cpu"
[stages.timed]
runner = "steps.py:timed"
inputs.text = "request:text"
inputs.transcription = "request:transcription"
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "topology.toml").write_text(TOPOLOGY)
    command = [sys.executable, "-m", "msr_framework", "run", "topology.toml", "--text", "één two"]
    return lambda *more: subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command_asks_for_word_times_and_writes_the_joined_segments(run, tmp_path):
    done = run("--out-subtitles", "out.VTT", "--json")
    assert json.loads(done.stdout)["outputs"] == {"segments": "out.VTT"}, done.stderr
    expected = msr.format_subtitles([segment(0, 1, "één word"), segment(2, 3, "two word")], "vtt")
    assert (tmp_path / "out.VTT").read_text("utf-8") == expected


def test_the_command_refuses_an_unknown_suffix_before_it_loads(run):
    done = run("--out-subtitles", "out.sub")
    assert done.returncode == 2 and ".srt" in done.stderr and "loaded" not in done.stderr
