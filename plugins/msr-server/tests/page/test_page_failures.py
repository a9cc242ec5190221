import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def expect_kept(page, text, *names):
    expect(page.locator("#prompt")).to_have_value(text)
    expect(page.locator("#attachments span")).to_have_text(list(names))


def test_a_wrong_file_is_named_and_the_message_is_kept(page, server, media):
    page.visit(server.url)
    expect(page.ask("before")).to_contain_text("before")
    page.upload("a.png", "image/png", media.png(4, 3))
    page.upload("notes.wav", "audio/wav", b"words")
    page.ask("what is this")
    expect(page.locator("#problem")).to_contain_text("“notes.wav” could not be used")
    expect(page.locator("#problem")).to_contain_text("not audio")
    expect(page.locator("#problem")).not_to_contain_text("messages[")
    expect_kept(page, "what is this", "a.png", "notes.wav")
    expect(page.locator(".turn")).to_have_count(2)
    page.get_by_role("button", name="Remove notes.wav").click()
    page.click("#retry")
    expect(page.locator(".assistant .words")).to_have_text(["before", "4 by 3 what is this"])
    expect(page.locator("#notice")).to_be_hidden()
    expect_kept(page, "")


def test_a_wrong_file_to_transcribe_is_named(page, server):
    page.visit(server.url)
    page.select_option("#model", "hear")
    page.upload("notes.txt", "text/plain", b"words")
    page.ask()
    expect(page.locator("#problem")).to_contain_text("“notes.txt” could not be used")
    expect_kept(page, "", "notes.txt")


def test_a_stopped_server_is_explained_and_can_be_tried_again(page, server, media):
    page.visit(server.url)
    page.upload("a.png", "image/png", media.png(4, 3))
    page.route("**/v1/**", lambda route: route.abort("connectionrefused"))
    page.ask("hello")
    expect(page.locator("#problem")).to_have_text(
        "The server cannot be reached. Check that it is still running."
    )
    expect_kept(page, "hello", "a.png")
    page.unroute("**/v1/**")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".turn .words")).to_have_text(["hello", "4 by 3 hello"])


def test_a_key_that_is_wrong_is_asked_for_and_the_chat_goes_on(page, start, media):
    page.goto(start("omni", api_key="secret").url)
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
    expect_kept(page, "hello", "a.png")
    page.ask()
    expect(page.locator(".assistant .words")).to_have_text(["before", "4 by 3 hello"])


def test_an_answer_that_breaks_off_stays_out_of_the_history(page, server):
    page.visit(server.url)
    expect(page.ask("one pause crash")).to_contain_text("Broke off")
    expect(page.locator("#problem")).to_contain_text("The server failed to answer")
    expect(page.locator("#problem")).to_contain_text("it was told to")
    expect_kept(page, "one pause crash")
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


def test_a_chat_that_is_too_long_loses_its_oldest_turns_and_says_so(page, serve):
    page.visit(serve("album", {"stages.recount.config.max_words": 4}).url)
    for word in "abc":
        page.ask(word)
    expect(page.ask("d").locator(".words")).to_have_text("a / b / c / d")
    expect(page.locator(".note")).to_have_count(0)
    expect(page.ask("e").locator(".words")).to_have_text("c / d / e")
    expect(page.locator(".note")).to_contain_text("no longer sees the oldest turns")
    expect(page.locator(".user.forgotten .words")).to_have_text(["a", "b"])
    expect(page.ask("f g h i").locator(".words")).to_have_text("f g h i")
    expect(page.locator("#notice")).to_be_hidden()


def test_a_message_that_can_never_fit_costs_the_chat_nothing(page, serve):
    page.visit(serve("album", {"stages.recount.config.max_words": 4}).url)
    page.ask("a")
    page.ask("one two three four five")
    expect(page.locator("#problem")).to_contain_text("too long for the model, even by itself")
    expect_kept(page, "one two three four five")
    expect(page.ask("b").locator(".words")).to_have_text("a / b")
