import pytest

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect


def test_a_wrong_file_is_named_and_the_message_is_kept(page, server, media):
    page.visit(server.url)
    expect(page.ask("before")).to_contain_text("before")
    page.upload("a.png", "image/png", media.png(4, 3))
    page.upload("notes.wav", "audio/wav", b"words")
    page.ask("what is this")
    expect(page.locator("#problem")).to_contain_text("“notes.wav” could not be used")
    expect(page.locator("#problem")).to_contain_text("not audio")
    expect(page.locator("#problem")).not_to_contain_text("messages[")
    page.expect_in_box("what is this", "a.png", "notes.wav")
    expect(page.locator(".turn")).to_have_count(2)
    page.get_by_role("button", name="Remove notes.wav").click()
    page.click("#retry")
    expect(page.locator(".assistant .words")).to_have_text(["before", "4 by 3 what is this"])
    expect(page.locator("#notice")).to_be_hidden()
    page.expect_in_box("")


def test_a_wrong_file_to_transcribe_is_named(page, server):
    page.visit(server.url)
    page.select_option("#model", "hear")
    page.upload("notes.txt", "text/plain", b"words")
    page.ask()
    expect(page.locator("#problem")).to_contain_text("“notes.txt” could not be used")
    page.expect_in_box("", "notes.txt")


def test_a_stopped_server_is_explained_and_can_be_tried_again(page, server, media):
    page.visit(server.url)
    page.upload("a.png", "image/png", media.png(4, 3))
    page.route("**/v1/**", lambda route: route.abort("connectionrefused"))
    page.ask("hello")
    expect(page.locator("#problem")).to_have_text(
        "The server cannot be reached. Check that it is still running."
    )
    page.expect_in_box("hello", "a.png")
    page.unroute("**/v1/**")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".turn .words")).to_have_text(["hello", "4 by 3 hello"])


def test_a_key_is_asked_for_until_one_works_and_the_chat_goes_on(page, start, media):
    page.goto(start("omni", api_key="secret").url)
    expect(page.locator("#problem")).to_contain_text("needs its API key")
    page.fill("#prompt", "early")
    page.press("#prompt", "Enter")
    expect(page.locator("#key")).to_be_focused()
    page.click("#clear")
    expect(page.locator("#problem")).to_be_visible()
    page.expect_in_box("early")
    page.fill("#key", "sécret’")
    page.press("#key", "Enter")
    expect(page.locator("#problem")).to_contain_text("That API key is wrong")
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    expect(page.ask("before")).to_have_attribute("aria-busy", "false")
    # As if the server had been restarted with another.
    page.evaluate("document.getElementById('key').value = 'stale'")
    page.upload("a.png", "image/png", media.png(4, 3))
    page.ask("hello")
    expect(page.locator("#problem")).to_contain_text("That API key is wrong")
    expect(page.locator("#key")).to_be_focused()
    page.fill("#key", "secret")
    page.press("#key", "Enter")
    expect(page.locator("#unlock")).to_be_hidden()
    page.expect_in_box("hello", "a.png")
    page.ask()
    expect(page.locator(".assistant .words")).to_have_text(["before", "4 by 3 hello"])


def test_an_answer_that_breaks_off_stays_out_of_the_history(page, server):
    page.visit(server.url)
    expect(page.ask("one pause crash")).to_contain_text("Broke off")
    expect(page.locator("#problem")).to_contain_text("The server failed to answer")
    expect(page.locator("#problem")).to_contain_text("it was told to")
    page.expect_in_box("one pause crash")
    page.ask("two")
    expect(page.locator(".turn .words")).to_have_text(["two", "two"])
    assert server.engines["omni"].stage("echo").seen["messages"] == [{"role": "user", "content": "two"}]


def test_a_server_that_goes_away_during_an_answer_is_explained(page, server):
    page.visit(server.url)
    half = 'data: {"choices": [{"delta": {"content": "one"}}]}\n\n'
    page.route("**/v1/chat/*", lambda route: route.fulfill(body=half), times=1)
    expect(page.ask("one two")).to_contain_text("Broke off")
    expect(page.locator("#problem")).to_contain_text("The connection to the server broke")
    page.click("#retry")
    expect(page.locator(".turn .words")).to_have_text(["one two", "one two"])


def test_after_a_failure_or_stop_the_panel_shows_only_what_is_known_of_that_request(page, server):
    page.visit(server.url)
    page.ask("one")
    expect(page.locator("#stages .on b")).to_have_text(["echo", "tone"])
    page.ask("crash")
    expect(page.locator("#timings dt")).to_have_text(["Failed"])
    expect(page.locator("#stages .on")).to_have_count(0)
    expect(page.locator("#stages [data-stage=tone]")).to_contain_text("no output seen")
    # The voice has no word for dots.
    expect(page.ask(". " * 50_000)).to_contain_text(". .")
    page.click("#stop")
    expect(page.locator("#timings dt")).to_have_text(["First text", "Stopped"])
    expect(page.locator("#stages .on b")).to_have_text(["echo"])
    expect(page.locator("#stages .unknown b")).to_have_text(["tone"])


def test_files_are_held_to_the_limit_of_the_route_that_they_take(page, server, media):
    page.change_listing(server, lambda model: model["limits"].update(body_bytes=2**20, upload_bytes=2**21))
    page.visit(server.url)
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))

    def choose(name, seconds):
        page.set_input_files("#file", {"name": name, "mimeType": "audio/wav", "buffer": media.wav(seconds)})

    # It is within the body's limit, but not once it is in base64.
    choose("a.wav", 59)
    expect(page.locator("#problem")).to_contain_text("That is 0.9 MiB, and the server takes 0.8 MiB")
    page.select_option("#model", "hear")
    choose("b.wav", 140)
    expect(page.locator("#problem")).to_contain_text("“b.wav” was not attached. That is 2.1 MiB")
    choose("c.wav", 100)
    page.expect_in_box("", "c.wav")
    page.select_option("#model", "omni")
    page.ask()
    expect(page.locator("#problem")).to_contain_text("That is 1.5 MiB")
    assert posts == []
    page.select_option("#model", "hear")
    page.ask()
    expect(page.locator(".heard")).to_have_text("100.0 seconds of sound")
