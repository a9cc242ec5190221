import re
import wave

import numpy as np
import pytest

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
    assert page.evaluate("secondsPlayed") == pytest.approx(0.6)
    answer.get_by_role("button", name="Play again").click()
    assert page.evaluate("secondsPlayed") == pytest.approx(1.2)


def test_markup_in_a_prompt_a_reply_a_file_name_or_a_label_shows_as_text(page, media):
    markup = "<img src=x onerror=alert(1)> <b>bold</b> &amp;"
    page.upload("<u>clip.wav", "audio/wav", media.wav(1))
    expect(page.ask(markup).locator(".words")).to_have_text(f"1.0 seconds of sound {markup}")
    expect(page.locator(".user .words")).to_have_text(markup)
    expect(page.locator(".user small")).to_contain_text("<u>clip.wav")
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
    expect(page.locator("#record")).to_have_text("Finish and send")
    page.wait_for_timeout(700)
    page.click("#record")
    expect(page.locator(".user .heard").first).to_have_text(re.compile(r"\d\.\d seconds of sound"))
    expect(page.ask("again").locator(".words")).to_have_text("again")
    heard = page.locator(".user .heard").first.text_content()
    history = server.engines["omni"].stage("echo").seen["messages"]
    assert [message["content"] for message in history] == [heard, heard, "again"]
    assert page.evaluate("secondsPlayed") == 0


def test_a_picture_stays_in_view_until_another_replaces_it(page, media):
    page.upload("a.png", "image/png", media.png(4, 3))
    expect(page.ask("what").locator(".words")).to_have_text("4 by 3 what")
    expect(page.ask("more").locator(".words")).to_have_text("4 by 3 more")
    page.upload("b.png", "image/png", media.png(8, 6))
    expect(page.ask("now").locator(".words")).to_have_text("8 by 6 now")
    expect(page.locator(".note")).to_contain_text("takes one picture")
    expect(page.ask("and").locator(".words")).to_have_text("8 by 6 and")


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
    expect(answer := page.ask()).to_have_attribute("aria-busy", "false")
    assert copied(answer.get_by_role("button", name="Copy")) == "2.0 seconds of sound"
    expect(answer.get_by_role("button")).to_have_text("Copied")


def test_models_that_only_speak_or_only_transcribe_work_too(page, media):
    page.select_option("#model", "say")
    expect(page.locator("#record")).to_be_hidden()
    expect(page.ask("one two")).to_contain_text("0.4 s")
    page.select_option("#model", "hear")
    page.upload("clip.wav", "audio/wav", media.wav(2))
    expect(page.ask().locator(".words")).to_have_text("2.0 seconds of sound")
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


def test_the_page_asks_for_the_key_of_a_server_that_has_one(page, start):
    page.goto(start("plain", api_key="secret").url)
    expect(page.locator("#notice")).to_contain_text("needs its API key")
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    expect(page.ask("hello").locator(".words")).to_have_text("hello")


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
