"""The form, on a topology that no route of OpenAI's serves."""

import json
import re
import wave

import pytest

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)><u>a</u>"


@pytest.fixture
def served(page, serve):
    page.visit((server := serve("everything")).url)
    return server


def box(page, name):
    return page.get_by_label(name, exact=True).and_(page.locator("#form *"))


def shown(page, terminal):
    return page.locator(f"[data-terminal={terminal}]")


def run(page, status="Done"):
    page.click("#run")
    expect(page.locator("#run-status")).to_have_text(status)


def saved(page, terminal):
    with page.expect_download() as download:
        shown(page, terminal).get_by_role("button", name="Save").click()
    return download.value.path()


def choose(page, field, files):
    files = [{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files]
    page.set_input_files(f"[data-field={field}] input", files)


def test_every_kind_of_field_reaches_its_stage_as_it_was_entered(page, served, media):
    expect(page.locator("#composer, #views").locator("visible=true")).to_have_count(0)
    box(page, "text").fill(" two\nlines ")
    box(page, "extra").fill("plain words")
    box(page, "brief").select_option("false")
    box(page, "names").fill("ann\n\nbo")
    page.click("#more summary")
    box(page, "options").fill('{"seed": 9007199254740993}')
    choose(page, "clip", [("wrong.wav", "audio/wav", media.wav(1))])
    choose(page, "clip", [("right.wav", "audio/wav", media.wav(2))])
    choose(page, "photos", [(f"{n}.png", "image/png", media.png(n, 3)) for n in (4, 5, 6)])
    page.get_by_role("button", name="Remove 5.png").click()
    run(page)
    assert shown(page, "said").locator(".words").text_content() == " two\nlines "
    expect(shown(page, "loud").locator("li")).to_have_text(["ANN", "BO"])
    assert json.loads(saved(page, "given").read_text()) == {
        "extra": "plain words",
        "brief": False,
        "options": "{'seed': 9007199254740993}",
        "clip": 2,
        "photos": [[3, 4], [3, 6]],
    }
    box(page, "names").fill('["a\\nb", "c"]')
    page.get_by_role("checkbox", name="loud").check()
    run(page)
    expect(page.locator(".output li")).to_have_text(["A\nB", "C"])
    expect(page.locator(".output h3")).to_have_text(["loud"])


def test_every_kind_of_terminal_is_shown_and_markup_stays_text(page, served):
    for name in ("scene", "text", "names", "extra"):
        box(page, name).fill(MARKUP)
    run(page)
    expect(shown(page, "said").locator(".words")).to_have_text(MARKUP)
    expect(shown(page, "lines").locator("td")).to_have_text(
        ["0:00.0–0:01.5", MARKUP, "1:01.0–1:02.5", MARKUP]
    )
    expect(shown(page, "rows").locator("th, td")).to_have_text([MARKUP, "count", "a", "1", MARKUP, "2"])
    expect(shown(page, "vector")).to_contain_text("shape 2 × 384")
    expect(page.locator("#outputs u, #outputs img:not([alt^=crops])")).to_have_count(0)
    for terminal, tag, name, value in [
        ("crops", "img", "naturalWidth", 41),
        ("film", "video", "videoWidth", 48),
        ("sound", "audio", "duration", 1),
    ]:
        expect(shown(page, terminal).locator(tag).last).to_have_js_property(name, value)
    with wave.open(str(saved(page, "sound"))) as file:
        assert (file.getframerate(), file.getnframes()) == (16000, 16000)
    assert json.loads(saved(page, "vector").read_text()) == [[0.25] * 384] * 2


def test_a_terminal_that_gave_nothing_is_named(page, served):
    box(page, "text").fill("silence")
    run(page, "Done. Nothing came from said")
    expect(page.locator(".output h3")).to_have_text(["given"])


def test_the_keyboard_runs_and_stops_a_stream_and_what_had_come_stays(page, served, eventually):
    page.keyboard.type("first\nforever")
    page.keyboard.press("Control+Enter")
    expect(shown(page, "said")).to_contain_text("first ...")
    assert not served.idle()
    page.keyboard.press("Escape")
    expect(page.locator("#run-status")).to_have_text("Stopped, so these outputs are not complete")
    eventually(served.idle)
    expect(shown(page, "said")).to_contain_text("first ...")
    expect(page.locator(":focus")).to_have_value("first\nforever")
    expect(page.locator("#notice")).to_be_hidden()


def test_a_mistake_or_a_failure_is_told_and_nothing_entered_is_lost(page, served):
    box(page, "text").fill("first\ncrash")
    run(page, "Failed, so these outputs are not complete")
    expect(page.locator("#problem")).to_contain_text("stage 'tell' failed")
    page.click("#more summary")
    box(page, "options").fill("{unknown: 1}")
    page.click("#more summary")
    page.click("#retry")
    expect(page.locator("#problem")).to_contain_text("“options” is not valid JSON")
    expect(page.locator(":focus[aria-invalid=true]")).to_have_value("{unknown: 1}")
    box(page, "options").fill('{"unknown": 1}')
    run(page, "Failed")
    expect(page.locator("#problem")).to_contain_text("there is no option 'unknown'")
    expect(box(page, "text")).to_have_value("first\ncrash")


def test_a_recording_is_finished_by_run_and_is_not_replaced_by_a_file(page, served, media):
    box(page, "text").fill("a")
    page.get_by_role("button", name="Record").click()
    page.wait_for_timeout(700)
    run(page)
    expect(shown(page, "given")).to_contain_text(re.compile(r'"clip": \d'))
    choose(page, "clip", [("other.wav", "audio/wav", media.wav(1))])
    page.click("#run")
    expect(page.locator("#problem")).to_have_text("“clip” takes one recording. Remove the others.")
    expect(page.locator(".file span")).to_have_text(["Recording", "other.wav"])


def test_a_chat_model_has_a_form_too_and_both_keep_what_was_typed(page, server):
    page.visit(server.url)
    page.fill("#prompt", "a draft")
    page.click("#as-form")
    box(page, "prompt").fill("one two")
    run(page)
    page.select_option("#model", "hear")
    page.expect_in_box("a draft")
    page.click("#as-form")
    page.click("#run")
    expect(page.locator("#problem")).to_have_text("“audio” is required.")
    page.select_option("#model", "omni")
    expect(box(page, "prompt")).to_have_value("one two")
    expect(shown(page, "text").locator(".words")).to_have_text("one two")
    page.click("#as-chat")
    page.expect_in_box("a draft")


def test_the_panel_shows_each_stages_wait_and_work_as_the_server_gives_them(page, served):
    stages = {
        "tell": {"start": 0, "wait": 1, "work": 2, "held": 4},
        "loud": {"start": 1, "wait": 5, "work": 1},
    }
    timings = {"queued": 0, "first_chunk": {}, "total": 10, "busy": {}, "stages": stages, "outside": 1}
    last = {"ok": True, "skipped": [], "terminal_reasons": {}, "usage": {}, "timings": timings}
    page.route("**/v1/run/*", lambda route: route.fulfill(body=f"data: {json.dumps(last)}\n\n"), times=1)
    run(page)
    assert [" ".join(row.split()) for row in page.locator("#shares tr").all_inner_texts()[1:]] == [
        "tell held back 4.00 s 1.00 s 2.00 s",
        "loud 5.00 s 1.00 s",
        "in no stage 1.00 s 0 ms",
    ]
    widths = page.locator("#shares tr:nth-child(3) i").evaluate_all("all => all.map(it => it.style.width)")
    assert widths == ["30%", "50%", "10%"]


def test_on_a_phone_nothing_is_wider_than_the_screen(page, served, media):
    for name in ("scene", "text", "names", "extra"):
        box(page, name).fill("x" * 300)
    choose(page, "clip", [("y" * 200 + ".wav", "audio/wav", media.wav(1))])
    run(page)
    for width, height in [(320, 568), (844, 390)]:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("main").evaluate("main => main.scrollWidth") == width
        outputs = page.locator("#outputs").bounding_box()
        assert page.locator("aside").bounding_box()["y"] >= outputs["y"] + outputs["height"]
