import re
import shutil

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # No name resolves, so the browser cannot reach past loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
COUNT_SOUND = """
window.secondsPlayed = 0;
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (...when) {
  window.secondsPlayed += this.buffer.duration;
  start.apply(this, when);
};
"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=20_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser, server):
    """Every test also shows that the page raises nothing, breaks no policy and asks no other host."""
    faults, urls = [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.add_init_script(COUNT_SOUND)
        page.goto(server.url)
        expect(page.locator("#stages li")).to_have_count(4)
        yield page
    assert faults == []
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


def ask(page, words=""):
    expect(page.locator("#send")).to_be_enabled()
    if words:
        page.fill("#prompt", words)
    page.click("#send")
    return page.locator(".assistant").last


def upload(page, name, media_type, data):
    with page.expect_file_chooser() as chooser:
        page.click("#upload")
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


def test_a_typed_question_is_answered_aloud_with_its_route_and_timings(page):
    answer = ask(page, "one two three")
    expect(answer.locator(".words")).to_have_text("one two three")
    expect(page.locator("#timings dt")).to_have_text(["Queued", "First text", "First audio", "Done"])
    expect(page.locator("#stages .on b")).to_have_text(["echo", "tone"])
    expect(page.locator("#stages .off b")).to_have_text(["ears", "eyes"])
    assert page.evaluate("secondsPlayed") == pytest.approx(0.6)
    answer.get_by_role("button", name="Play again").click()
    assert page.evaluate("secondsPlayed") == pytest.approx(1.2)


def test_markup_in_a_prompt_a_reply_a_file_name_or_a_label_shows_as_text(page, media):
    markup = "<img src=x onerror=alert(1)> <b>bold</b> &amp;"
    upload(page, "<u>clip.wav", "audio/wav", media.wav(1))
    expect(ask(page, markup).locator(".words")).to_have_text(f"1.0 seconds of sound {markup}")
    expect(page.locator(".user .words")).to_have_text(markup)
    expect(page.locator(".user small")).to_contain_text("<u>clip.wav")
    expect(page.locator("#label")).to_have_text("<i>Everything</i>")
    expect(page.locator("#log img, #log b, #log u, #label i")).to_have_count(0)


def test_the_answer_shows_while_it_streams_and_stop_ends_it(page, server, eventually):
    answer = ask(page, "pause " * 500)
    expect(answer).to_contain_text("pause pause")
    assert not server.idle()
    expect(answer).to_contain_text("Play again")
    page.click("#stop")
    expect(answer).to_contain_text("Stopped")
    expect(page.locator("#stop")).to_be_disabled()
    eventually(server.idle)


def test_a_recording_is_heard_and_stays_in_the_history_as_words(page, server):
    page.uncheck("#speak")
    page.click("#record")
    expect(page.locator("#record")).to_have_text("Finish and send")
    page.wait_for_timeout(700)
    page.click("#record")
    expect(page.locator(".heard")).to_have_text(re.compile(r"\d\.\d seconds of sound"))
    expect(ask(page, "again").locator(".words")).to_have_text("again")
    heard = page.locator(".heard").text_content()
    history = server.engines["omni"].stage("echo").seen["messages"]
    assert [message["content"] for message in history] == [heard, heard, "again"]
    assert page.evaluate("secondsPlayed") == 0


def test_a_picture_stays_in_view_until_another_replaces_it(page, media):
    upload(page, "a.png", "image/png", media.png(4, 3))
    expect(ask(page, "what").locator(".words")).to_have_text("4 by 3 what")
    expect(ask(page, "more").locator(".words")).to_have_text("4 by 3 more")
    upload(page, "b.png", "image/png", media.png(8, 6))
    expect(ask(page, "now").locator(".words")).to_have_text("8 by 6 now")


def test_models_that_only_speak_or_only_transcribe_work_too(page, media):
    page.select_option("#model", "say")
    expect(page.locator("#record")).to_be_hidden()
    expect(ask(page, "one two")).to_contain_text("0.4 s")
    page.select_option("#model", "hear")
    upload(page, "clip.wav", "audio/wav", media.wav(2))
    expect(ask(page)).to_have_text("2.0 seconds of sound")
    expect(page.locator("#timings")).to_contain_text("First transcript")


def test_conditions_and_skipped_stages_are_shown(page, start):
    page.goto(start("branches").url)
    expect(page.locator(".condition")).to_have_text(
        ['runs unless prompt equals "<b>"', 'runs when prompt equals "<b>"']
    )
    expect(ask(page, "<b>").locator(".words")).to_have_text("not that")
    expect(page.locator("#stages .skipped b")).to_have_text(["echo"])
    expect(page.locator("#stages .on")).to_contain_text("reads a constant")
    expect(ask(page, "hello").locator(".words")).to_have_text("hello")
    expect(page.locator("#stages .skipped b")).to_have_text(["refusal"])


def test_a_failure_is_shown(page):
    expect(ask(page, "one crash").locator(".error")).to_contain_text("it was told to")
    upload(page, "notes.wav", "audio/wav", b"words")
    expect(ask(page).locator(".error")).to_contain_text("not audio")


def test_the_page_asks_for_the_key_of_a_server_that_has_one(page, start):
    page.goto(start("plain", api_key="secret").url)
    expect(page.locator("#notice")).to_contain_text("needs its API key")
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    expect(ask(page, "hello").locator(".words")).to_have_text("hello")
