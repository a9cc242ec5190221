import base64
import io
import re
import wave

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def page(page, server):
    page.visit(server.url)
    return page


def test_a_typed_question_is_answered_aloud_with_its_route_and_timings(page):
    answer = page.ask("one two three")
    expect(answer.locator(".words")).to_have_text("one two three")
    expect(page.locator("#timings dt")).to_have_text(["Queued", "First text", "First audio", "Done"])
    expect(page.locator("#stages .on b")).to_have_text(["echo", "tone"])
    expect(page.locator("#stages .off b")).to_have_text(["ears", "eyes"])
    expect(page.locator("#shares th")).to_have_text(["waited", "worked", "echo", "tone"])
    assert page.evaluate("secondsPlayed") == pytest.approx(0.6)
    answer.get_by_role("button", name="Play again").click()
    assert page.evaluate("secondsPlayed") == pytest.approx(1.2)


def test_markup_in_a_prompt_a_reply_a_file_name_or_a_label_shows_as_text(page, media):
    markup = "<img src=x onerror=alert(1)> <b>bold</b> &amp;"
    page.upload("<u>clip.wav", "audio/wav", media.wav(1))
    expect(page.ask(markup).locator(".words")).to_have_text(f"1.0 seconds of sound {markup}")
    expect(page.locator(".user .words")).to_have_text(markup)
    expect(page.locator(".user .recording")).to_contain_text("<u>clip.wav")
    expect(page.locator("#label")).to_have_text("<i>Everything</i>")
    expect(page.locator("#log img, #log b, #log u, #label i")).to_have_count(0)


def test_the_answer_shows_while_it_streams_and_stop_ends_it(page, server, eventually):
    answer = page.ask("pause " * 500)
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
    expect(page.locator("#record")).to_have_text("Finish")
    page.wait_for_timeout(700)
    page.click("#record")
    expect(page.locator(".user .heard").first).to_have_text(re.compile(r"\d\.\d seconds of sound"))
    expect(page.ask("again").locator(".words")).to_have_text("again")
    heard = page.locator(".user .heard").first.text_content()
    history = server.engines["omni"].stage("echo").seen["messages"]
    assert [message["content"] for message in history] == [heard, heard, "again"]
    assert page.evaluate("secondsPlayed") == 0


def test_each_picture_stays_in_its_own_message(page, media, serve):
    page.visit(serve("album").url)
    page.upload("a.png", "image/png", media.png(4, 3))
    expect(page.ask("first").locator(".words")).to_have_text("[4 by 3] first")
    with page.expect_file_chooser() as chooser:
        page.click("#upload")
    sizes = {"b.png": (8, 6), "wrong.png": (1, 1), "c.png": (2, 5)}
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": media.png(*size)} for name, size in sizes.items()]
    )
    expect(page.locator("#attachments button")).to_have_count(3)
    page.get_by_role("button", name="Remove wrong.png").click()
    page.ask("second")
    expect(page.ask("third").locator(".words")).to_have_text(
        "[4 by 3] first / [8 by 6] [2 by 5] second / third"
    )
    assert [turn.locator("img").count() for turn in page.locator(".user").all()] == [1, 2, 0]


def test_speech_is_saved_as_a_wav_file(page):
    answer = page.ask("one two three")
    expect(answer).to_contain_text("0.6 s")
    expect(answer).to_have_attribute("aria-busy", "false")
    with page.expect_download() as download:
        answer.get_by_role("button", name="Save").click()
    assert download.value.suggested_filename == "speech.wav"
    with wave.open(str(download.value.path())) as file:
        assert file.getparams()[:3] == (1, 2, 24000)
        assert file.getnframes() == pytest.approx(0.6 * 24000, abs=24)
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    assert np.abs(np.fft.rfft(samples, 24000)).argmax() == 440


def test_a_transcript_a_reply_and_the_chat_are_copied(page, media):
    def copied(button):
        button.click()
        return page.evaluate("navigator.clipboard.readText()")

    page.context.grant_permissions(["clipboard-read"])
    page.upload("clip.wav", "audio/wav", media.wav(1))
    expect(answer := page.ask("<b>")).to_have_attribute("aria-busy", "false")
    assert copied(answer.get_by_role("button", name="Copy")) == "1.0 seconds of sound <b>"
    assert copied(page.locator(".user button")) == "1.0 seconds of sound\n<b>"
    assert copied(page.locator("#copy")) == "You: 1.0 seconds of sound\n<b>\n\nomni: 1.0 seconds of sound <b>"
    page.select_option("#model", "hear")
    page.upload("clip.wav", "audio/wav", media.wav(2))
    page.ask()
    expect(transcript := page.locator(".user").nth(1)).to_have_attribute("aria-busy", "false")
    assert copied(transcript.get_by_role("button", name="Copy")) == "2.0 seconds of sound"
    expect(transcript.get_by_role("button")).to_have_text("Copied")


def test_models_that_only_speak_or_only_transcribe_work_too(page, media):
    page.select_option("#model", "say")
    expect(page.locator("#record")).to_be_hidden()
    expect(page.ask("one two")).to_contain_text("0.4 s")
    page.select_option("#model", "hear")
    page.upload("clip.wav", "audio/wav", media.wav(2))
    page.ask()
    expect(page.locator(".user .heard").last).to_have_text("2.0 seconds of sound")
    expect(page.locator("#timings")).to_contain_text("First transcript")


def test_conditions_and_skipped_stages_are_shown(page, start):
    page.visit(start("branches").url)
    expect(page.locator(".condition")).to_have_text(
        ['runs unless prompt equals "<b>"', 'runs when prompt equals "<b>"']
    )
    expect(page.ask("<b>").locator(".words")).to_have_text("not that")
    expect(page.locator("#stages .skipped b")).to_have_text(["echo"])
    expect(page.locator("#stages .on")).to_contain_text("reads a constant")
    expect(page.ask("hello").locator(".words")).to_have_text("hello")
    expect(page.locator("#stages .skipped b")).to_have_text(["refusal"])


def test_the_keyboard_alone_sends_stops_and_reaches_the_buttons(page, server, eventually):
    page.keyboard.insert_text("pause " * 500)
    page.keyboard.type("end")
    expect(page.locator("#prompt")).to_have_value(re.compile("pause end$"))
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_contain_text("Play again")
    page.keyboard.press("Escape")
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    eventually(server.idle)
    page.keyboard.press("Shift+Tab")
    expect(page.locator(":focus")).to_have_text("Save")


def test_a_thought_shows_folded_while_it_is_written_and_is_not_sent_back(page, agent_server, actor):
    page.visit(agent_server.url)
    actor.script = [("reasoning", "Let me <i>see"), *[("reasoning", ".")] * 1_000_000]
    answer = page.ask("why")
    expect(answer.locator("summary")).to_contain_text("Thinking")
    expect(answer.locator("details p")).to_be_hidden()
    page.click("#stop")
    actor.script = [("reasoning", "Let me <i>see"), ("text", "Because.")]
    expect(page.ask("well").locator(".words")).to_have_text("Because.")
    answer.get_by_text("Thought · 13 characters").click()
    expect(answer.get_by_text("Let me <i>see")).to_be_visible()
    assert actor.seen["messages"] == [{"role": "user", "content": "why\nwell"}]


def test_pictures_are_pasted_and_dropped_and_one_that_cannot_be_shown_is_named(page, media, serve):
    page.visit(serve("album").url)
    bring = """([how, name, type, data]) => {
      const files = new DataTransfer();
      files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
      const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
      const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
      document.getElementById(how === "paste" ? "prompt" : "log").dispatchEvent(event);
      return event.defaultPrevented;
    }"""
    page.evaluate(bring, ["paste", "a.png", "image/png", base64.b64encode(media.png(4, 3)).decode()])
    page.expect_in_box("", "a.png")
    # The server goes by the bytes, and this is a format that it reads and Chromium does not.
    Image.new("RGB", (8, 6)).save(file := io.BytesIO(), "TIFF")
    assert page.evaluate(bring, ["drop", "b.heic", "", base64.b64encode(file.getvalue()).decode()])
    page.expect_in_box("", "a.png", "b.heic")
    expect(page.ask("both").locator(".words")).to_have_text("[4 by 3] [8 by 6] both")
    expect(page.locator(".user img")).to_have_count(1)
    expect(page.locator(".user .tile")).to_contain_text("b.heic")


def test_a_second_recording_is_kept_beside_the_first_until_the_user_chooses(page, media):
    page.upload("first.wav", "audio/wav", media.wav(1))
    page.click("#record")
    page.get_by_role("button", name="Finish").click()
    expect(page.locator("#problem")).to_contain_text("takes one recording in a message")
    page.expect_in_box("", "first.wav", "Recording")
    page.get_by_role("button", name="Remove Recording").click()
    expect(page.ask().locator(".words")).to_have_text("1.0 seconds of sound")


def test_the_box_grows_with_its_text_and_shrinks_when_it_is_sent(page):
    def height():
        return page.locator("#prompt").bounding_box()["height"]

    low = height()
    page.fill("#prompt", "line\n" * 4)
    assert height() > 4 * low
    page.fill("#prompt", "line\n" * 100)
    assert height() < page.viewport_size["height"] / 3
    page.ask()
    assert height() == pytest.approx(low, abs=1)


def test_on_a_phone_record_stays_put_and_can_be_cancelled_and_the_chat_has_room(page):
    page.fill("#prompt", "kept")
    for width, height in [(320, 568), (390, 844), (667, 375), (844, 390)]:
        page.set_viewport_size({"width": width, "height": height})
        before = page.locator("#record").bounding_box()
        page.click("#record")
        expect(page.locator("#record")).to_have_text("Finish")
        assert page.locator("#record").bounding_box() == before
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#record")).to_have_text("Record")
        assert page.locator("#log").bounding_box()["height"] > height / 2
        assert page.evaluate("document.documentElement.scrollWidth") == width
    page.expect_in_box("kept")
    expect(page.locator(".turn")).to_have_count(0)
