import json
import re
from pathlib import Path

import numpy as np
import pytest

import msr_framework as msr

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("msr_live")

QUESTION = Path(__file__).parents[4] / "docs/examples/question.ogg"
WATCH = """
window.tracks = [];
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wishes) => {
  if (window.refusal) throw new DOMException("", window.refusal);
  const stream = await open(wishes);
  window.tracks.push(...stream.getTracks());
  // For the tests that type, and must not be interrupted.
  if (window.silent) stream.getTracks()[0].enabled = false;
  return stream;
};
const started = [];
const { start: begin, stop: cut } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (at) {
  started.push({ at, length: this.buffer.duration, context: this.context });
  begin.call(this, at);
};
window.secondsHeard = () => {
  const heard = ({ at, length, context }) =>
    Math.min(length, context.currentTime - context.outputLatency - at);
  return started.reduce((sum, piece) => sum + Math.max(0, heard(piece)), 0);
};
addEventListener("keydown", () => (window.heardAtKey = secondsHeard()), true);
AudioBufferSourceNode.prototype.stop = function () {
  window.heardAtStop ??= secondsHeard();
  cut.call(this);
};
window.states = [];
new MutationObserver((changes) => window.states.push(...changes.map(({ oldValue }) => oldValue))).observe(
  document, { subtree: true, attributeFilter: ["data-state"], attributeOldValue: true });
"""


@pytest.fixture(scope="module")
def browser(launch, tmp_path_factory):
    """Its microphone asks a question every few seconds, so a machine that misses one meets the next."""
    rate, path = 48000, tmp_path_factory.mktemp("microphone") / "question.wav"
    question = msr.Audio.load(QUESTION).mono(rate).samples.numpy()
    msr.Audio(np.pad(question, (rate // 2, 2 * rate)), rate).save(path)
    with launch(f"--use-file-for-fake-audio-capture={path}") as browser:
        yield browser


@pytest.fixture
def page(page):
    page.add_init_script(WATCH)
    page.sent = []
    page.on(
        "websocket", lambda socket: socket.on("framesent", lambda text: page.sent.append(json.loads(text)))
    )
    return page


def begin_muted(page):
    page.evaluate("window.silent = true")
    page.click("#hands-free")
    expect(page.locator("#state")).to_have_text("Muted")


def microphone_is_off(page):
    return page.evaluate("tracks.every((track) => track.readyState === 'ended')")


def test_a_recording_holds_a_talk_that_goes_on_by_typing(page, serve, eventually):
    server = serve("talk", api_key="a/key=(with) odd%characters")
    page.goto(server.url)
    page.fill("#key", "a/key=(with) odd%characters")
    page.press("#key", "Enter")
    expect(page.ask("three typed words")).to_have_attribute("aria-busy", "false")
    page.press("#hands-free", "Enter")
    # The typed turn, its reply, and two spoken turns with a reply between them.
    answer = page.locator(".assistant", has_text=re.compile(r"Saw:3,1,\d+,1,\d+")).first
    expect(answer).to_contain_text("Play again", timeout=90_000)
    expect(page.locator(".user .heard", has_text="a question").nth(1)).to_be_visible()
    expect(page.locator("#timings")).to_contain_text("First audio")
    expect(page.locator("#state")).to_have_text("Listening")
    assert "listening thinking speaking" in " ".join(filter(None, page.evaluate("states")))
    assert page.evaluate("tracks[0].getSettings().echoCancellation") is True
    page.get_by_role("button", name="End hands-free").click()
    expect(page.locator("#live")).to_be_hidden()
    assert microphone_is_off(page)
    eventually(server.idle)
    expect(page.ask("more").locator(".words")).to_have_text(re.compile(r"Saw:3,1,\d+,1,\d+"))
    expect(page.locator("#notice")).to_be_hidden()


def test_speech_over_a_reply_cuts_it_where_it_was_heard(page, serve):
    page.visit(serve("talk", {"stages.count.config.length": 199}).url)
    page.click("#hands-free")
    cut = page.locator(".assistant", has=page.locator(".words", has_text="word"), has_text="Interrupted")
    cut = cut.filter(has=page.locator(".unheard", has_text="word")).first
    expect(cut).to_be_visible(timeout=90_000)
    kept, unheard = (len(cut.locator(part).text_content().split()) for part in (".words", ".unheard"))
    assert kept + unheard == 200
    later = page.locator(".assistant .words", has_text=re.compile(rf"Saw:[\d,]*,{kept},\d+\b"))
    expect(later.first).to_be_visible(timeout=90_000)
    # All 40 s had arrived, and each word takes 0.2 s.
    ends = [event["audio_end_ms"] for event in page.sent if event["type"] == "conversation.item.truncate"]
    assert any(abs(end / 200 - kept) < 3 for end in ends)
    assert kept < 100


def test_the_cut_is_at_the_time_that_was_played(page, serve):
    page.visit(serve("talk", {"stages.count.config.length": 499}).url)
    begin_muted(page)
    page.ask("go")
    expect(page.locator(".assistant")).to_contain_text("100.0 s")
    page.wait_for_function("() => secondsHeard() > 1")
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .unheard")).to_contain_text("word")
    expect(page.locator("#state")).to_have_text("Muted")
    (end,) = [event["audio_end_ms"] for event in page.sent if event["type"] == "conversation.item.truncate"]
    assert 0 < page.evaluate("heardAtKey") - 0.02 <= end / 1000 <= page.evaluate("heardAtStop") + 0.02


def test_the_voice_and_the_choice_to_speak_reach_the_talk(page, serve):
    page.visit(serve("talk").url)
    page.select_option("#voice", "slow")
    expect(page.ask("typed")).to_contain_text("0.7 s")
    begin_muted(page)
    expect(page.ask("live")).to_contain_text("0.7 s")
    page.select_option("#voice", "quick")
    page.ask("other")
    expect(page.locator(".assistant").nth(2)).to_contain_text("0.2 s")
    page.uncheck("#speak")
    expect(page.locator("#voice")).to_be_hidden()
    page.ask("silent")
    expect(answer := page.locator(".assistant").nth(3)).to_have_attribute("aria-busy", "false")
    expect(answer.get_by_role("button")).to_have_text(["Copy"])


def test_a_failed_reply_and_dropped_turns_are_told_and_the_talk_goes_on(page, serve):
    page.visit(serve("talk", {"stages.count.config.max_turns": 3}).url)
    page.uncheck("#speak")
    begin_muted(page)
    for index, words in enumerate(["one", "and two", "now comes three"]):
        page.ask(words)
        expect(page.locator(".assistant").nth(index)).to_have_attribute("aria-busy", "false")
    expect(page.locator(".note")).to_contain_text("no longer sees the oldest turns")
    expect(page.locator(".user.forgotten").first).to_have_text("one")
    page.ask("crash")
    expect(page.locator("#problem")).to_contain_text("it was told to")
    page.ask("again")
    expect(page.locator(".assistant")).to_have_count(4)


@pytest.mark.parametrize(
    ("refusal", "words"),
    [("NotAllowedError", "does not let this page use the microphone"), ("NotFoundError", "No microphone")],
)
def test_a_refused_microphone_is_explained(page, serve, refusal, words):
    page.visit(serve("talk").url)
    page.evaluate(f"window.refusal = '{refusal}'")
    page.click("#hands-free")
    expect(page.locator("#problem")).to_contain_text(words)
    expect(page.locator("#live")).to_be_hidden()
    page.evaluate("window.refusal = null; window.silent = true")
    page.click("#retry")
    expect(page.locator("#state")).to_have_text("Muted")


def test_a_server_that_stops_is_explained_and_frees_the_microphone(page, serving):
    with serving({"talk": msr.Engine.load(Path(__file__).with_name("toys") / "talk.toml")}) as server:
        page.visit(server.url)
        begin_muted(page)
        expect(page.ask("hello")).to_contain_text("Saw:1")
    expect(page.locator("#problem")).to_contain_text("The line to the server was lost")
    assert microphone_is_off(page)
    page.click("#retry")
    expect(page.locator("#problem")).to_contain_text("The server cannot be reached")
    assert microphone_is_off(page)
    expect(page.locator(".turn")).to_have_count(2)


def test_a_server_with_no_room_says_so(page, serve):
    server = serve("talk", options={"max_talks": 1})
    page.visit(server.url)
    with server.client.realtime.connect(model="talk") as other:
        other.recv()
        page.click("#hands-free")
        expect(page.locator("#problem")).to_contain_text("no room for another talk")


def test_it_is_offered_only_for_a_model_that_listens_and_a_transcriber_takes_dictation(page, server):
    page.visit(server.url)
    for name in ("plain", "say"):
        page.select_option("#model", name)
        expect(page.locator("#hands-free")).to_be_hidden()
        expect(page.locator("#voice")).to_be_hidden()
    page.select_option("#model", "hear")
    page.click("#hands-free")
    expect(page.locator(".user .heard").first).to_contain_text("seconds of sound", timeout=90_000)
    expect(page.locator("#notice")).to_be_hidden()
    page.select_option("#model", "omni")
    expect(page.locator("#live")).to_be_hidden()
    assert microphone_is_off(page)


def test_a_microphone_that_is_connected_late_is_heard(page, server):
    # On a busy machine the audio thread runs the worklet before the page has given it an input.
    page.add_init_script("""
      const connect = AudioNode.prototype.connect;
      MediaStreamAudioSourceNode.prototype.connect = function (target) {
        setTimeout(() => connect.call(this, target), 500);
      };
    """)
    page.visit(server.url)
    page.select_option("#model", "hear")
    page.click("#hands-free")
    expect(page.locator(".user .heard").first).to_contain_text("seconds of sound", timeout=90_000)


def test_it_is_hidden_on_a_server_without_the_route(page, server):
    listing = json.loads(server.fetch("/v1/models").body)
    listing["data"][0]["msr"]["routes"].remove("/v1/realtime")
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    page.visit(server.url)
    expect(page.locator("#record")).to_be_visible()
    expect(page.locator("#hands-free")).to_be_hidden()
