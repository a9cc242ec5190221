import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest

import msr_framework as msr

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("msr_live")

QUESTION = Path(__file__).parents[4] / "docs/examples/question.ogg"
WATCH = """
window.tracks = [];
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wishes) => {
  if (window.refusal) throw new DOMException("", window.refusal);
  const stream = window.question ? await onDemand() : await open(wishes);
  window.tracks.push(...stream.getTracks());
  // For the tests that type, and must not be interrupted.
  if (window.silent) stream.getTracks()[0].enabled = false;
  return stream;
};
// A microphone that is silent until `say` is called.
async function onDemand() {
  const context = new AudioContext();
  const file = Uint8Array.from(atob(question), (c) => c.charCodeAt(0));
  const buffer = await context.decodeAudioData(file.buffer);
  const microphone = context.createMediaStreamDestination();
  const silence = new ConstantSourceNode(context, { offset: 0 });
  silence.connect(microphone);
  silence.start();
  window.say = () => {
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(microphone);
    begin.call(source);
    return new Promise((resolve) => (source.onended = resolve));
  };
  return microphone.stream;
}
// A server that hangs gets nothing, and so says nothing.
const transmit = WebSocket.prototype.send;
WebSocket.prototype.send = function (text) {
  window.socket = this;
  if (!window.hung) transmit.call(this, text);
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


def begin_silent(page):
    """The page's `say()` then asks a question, and resolves when that is over."""
    page.evaluate("(sound) => (window.question = sound)", base64.b64encode(QUESTION.read_bytes()).decode())
    page.click("#hands-free")
    expect(page.locator("#state")).to_have_text("Listening")


def count_words(turn):
    return [len(turn.locator(part).text_content().split()) for part in (".words", ".unheard")]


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
    kept, unheard = count_words(cut)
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


def test_dropped_turns_are_faded_and_a_typed_message_that_fails_goes_back_into_the_box(page, serve):
    page.visit(serve("talk", {"stages.count.config.max_turns": 3}).url)
    page.uncheck("#speak")
    begin_muted(page)
    for index, words in enumerate(["one", "and two", "now comes three"]):
        page.ask(words)
        expect(page.locator(".assistant").nth(index)).to_have_attribute("aria-busy", "false")
    expect(page.locator(".note")).to_contain_text("no longer sees the oldest turns")
    expect(page.locator(".user.forgotten .words").first).to_have_text("one")
    page.ask("crash")
    expect(page.locator("#problem")).to_contain_text("it was told to")
    page.expect_in_box("crash")
    expect(page.locator("#log")).not_to_contain_text("crash")
    expect(page.ask("a last try now").locator(".words")).to_have_text(re.compile(r"Saw:3,1,4$"))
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
    page.change_listing(server, lambda model: model.update(routes=["/v1/chat/completions"]))
    page.visit(server.url)
    expect(page.locator("#record")).to_be_visible()
    expect(page.locator("#hands-free")).to_be_hidden()


def test_a_question_that_hands_free_cuts_short_is_known_and_its_picture_is_marked(page, server, media):
    page.visit(server.url)
    page.upload("a.png", "image/png", media.png(4, 3))
    page.upload("clip.wav", "audio/wav", media.wav(1))
    page.hold_next_answer()
    page.ask("first")
    begin_muted(page)
    expect(page.locator(".user .heard")).to_have_text("1.0 seconds of sound")
    expect(page.locator(".unseen img")).to_be_visible()
    expect(page.locator(".note")).to_contain_text("the chat's words, but not its pictures")
    expect(page.ask("second").locator(".words")).to_have_text("1.0 seconds of sound first second")
    page.click("#hands-free")
    expect(page.locator(".unseen, .note")).to_have_count(0)


def test_words_count_as_heard_when_they_are_played_again(page, serve):
    page.visit(serve("talk", {"stages.count.config.length": 5}).url)
    begin_muted(page)
    # In the page, so that it happens at each reply's first sound, however slow the test is.
    page.evaluate("""() => {
      let count = 0;
      const replayFirst = () => {
        const buttons = document.querySelectorAll(".assistant .tools :nth-child(2)");
        if (buttons.length > count && count++ < 2) buttons[0].click();
      };
      new MutationObserver(replayFirst).observe(document, { childList: true, subtree: true });
    }""")
    first, second = (page.locator(".assistant").nth(index) for index in range(2))
    expect(page.ask("go")).to_contain_text("Play again")
    expect(page.locator("#state")).to_have_text("Muted")
    page.ask("and on")
    expect(second.locator(".unheard")).to_contain_text("word")
    assert count_words(first) == [6, 0]
    second.get_by_role("button", name="Play again").click()
    expect(second.locator(".unheard")).to_be_empty()
    expect(page.ask("last").locator(".words")).to_contain_text("Saw:1,6,2,6,1")


@pytest.mark.parametrize(
    ("ending", "remark"),
    [
        ("document.getElementById('hands-free').click()", "hands-free ended"),
        ("socket.close()", "line was lost"),
    ],
    ids=["ended", "lost"],
)
def test_a_reply_that_the_end_of_the_talk_cuts_off_keeps_only_what_was_heard(page, serve, ending, remark):
    page.visit(serve("talk", {"stages.count.config.length": 199}).url)
    begin_muted(page)
    expect(answer := page.ask("go")).to_have_attribute("aria-busy", "false")
    page.wait_for_function("() => secondsHeard() > 0.7")
    page.evaluate(ending)
    expect(answer).to_contain_text(remark)
    kept, unheard = count_words(answer)
    assert kept + unheard == 200
    assert kept == pytest.approx(page.evaluate("heardAtStop") / 0.2, abs=2)
    expect(page.ask("more").locator(".words")).to_contain_text(f"Saw:1,{kept},1 ")


def test_a_spoken_question_outlasts_stop_and_the_end_of_the_talk(page, serve, tmp_path, eventually):
    (gate := tmp_path / "gate").touch()
    page.visit((server := serve("talk", {"stages.hear.config.gate": str(gate)})).url)
    begin_silent(page)
    page.evaluate("say()")
    expect(page.locator("#state")).to_have_text("Thinking")
    page.click("#stop")
    expect(page.locator("#state")).to_have_text("Listening")
    gate.unlink()
    expect(page.locator(".heard")).to_have_text("a question")
    eventually(server.idle)
    gate.touch()
    page.evaluate("say()")
    expect(page.locator("#state")).to_have_text("Thinking")
    expect(page.locator(".assistant")).to_have_count(0)
    page.click("#hands-free")
    gate.unlink()
    expect(page.locator(".user .heard")).to_have_text(["a question", "a question"])
    expect(page.ask("typed").locator(".words")).to_have_text("Saw:5")


def test_a_server_that_hangs_is_noticed_and_what_was_said_and_typed_is_kept(page, serve):
    page.clock.install()
    page.visit(serve("talk").url)
    begin_silent(page)
    expect(page.ask("one")).to_have_attribute("aria-busy", "false")
    page.evaluate("window.hung = true; say()")
    page.ask("two")
    page.clock.run_for(6000)
    expect(page.locator("#state")).not_to_have_text(re.compile("Listening|Thinking"))
    page.clock.run_for(10_000)
    expect(page.locator("#problem")).to_contain_text("The server does not answer")
    assert microphone_is_off(page)
    page.expect_in_box("two")
    expect(page.locator(".user").last).to_contain_text("Not transcribed yet")
    page.evaluate("window.hung = false")
    page.click("#retry")
    expect(page.locator(".user .heard").last).to_have_text(re.compile("a question|something else"))
    expect(page.locator("#state")).to_have_text("Listening")
    expect(page.ask().locator(".words")).to_have_text("Saw:1,1,3")


def test_an_agents_calls_are_shown_and_remembered_across_typed_and_live_turns(page, serve):
    def ask(word, results):
        answer = page.ask(word)
        expect(answer.locator(".words")).to_have_text("".join(f"<b>{it}</b>" for it in results))
        expect(answer.locator(".calls summary")).to_have_text(f'look_up {{"word": "{word}"}}')
        expect(answer).to_have_attribute("aria-busy", "false")

    page.visit(serve("clerk").url)
    ask("a", "a")
    expect(page.locator("[data-stage=agent]")).to_contain_text("calls llm")
    expect(page.locator("[data-stage=llm]")).to_have_class("on")
    begin_muted(page)
    ask("b", "ab")
    ask("c", "abc")
    page.get_by_role("button", name="End hands-free").click()
    ask("d", "abcd")
    expect(page.locator("#notice")).to_be_hidden()
