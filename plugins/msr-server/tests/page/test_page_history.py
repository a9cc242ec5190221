"""What is on the screen is what the model is given."""

import pytest

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect


def said(server):
    return [message["content"] for message in server.engines["omni"].stage("echo").seen["messages"]]


def test_a_question_that_is_stopped_before_its_answer_is_known_with_its_files(page, server, media):
    page.visit(server.url)
    page.upload("a.png", "image/png", media.png(4, 3))
    page.upload("clip.wav", "audio/wav", media.wav(1))
    page.hold_next_answer()
    page.ask("first")
    page.click("#stop")
    expect(page.locator(".user")).to_contain_text("Not transcribed yet")
    expect(page.ask("second").locator(".words")).to_have_text("4 by 3 1.0 seconds of sound first second")
    expect(page.locator(".user .heard").first).to_have_text("1.0 seconds of sound")


def test_files_of_a_stopped_question_that_prove_wrong_are_marked_and_block_nothing(page, server):
    page.visit(server.url)
    page.upload("a.png", "image/png", b"words")
    page.upload("b.wav", "audio/wav", b"words")
    page.hold_next_answer()
    page.ask("first")
    page.click("#stop")
    expect(page.ask("second").locator(".words")).to_have_text("first second")
    expect(page.locator(".note")).to_contain_text("“a.png” could not be used")
    expect(page.locator(".user .recording").first).to_contain_text("no words from this recording")


def test_the_chat_and_the_draft_outlast_a_change_of_model(page, server, media):
    page.visit(server.url)
    expect(page.ask("one")).to_have_attribute("aria-busy", "false")
    page.upload("a.png", "image/png", media.png(4, 3))
    page.fill("#prompt", "two")
    page.press("#model", "ArrowDown")
    expect(page.locator(".note")).to_contain_text("plain takes each message by itself")
    expect(page.locator(".forgotten .words")).to_have_text(["one", "one"])
    page.ask()
    expect(page.locator("#problem")).to_have_text("plain takes no pictures.")
    page.select_option("#model", "hear")
    page.upload("clip.wav", "audio/wav", media.wav(2))
    page.ask()
    expect(page.locator("#timings")).to_contain_text("Done")
    page.expect_in_box("two", "a.png")
    page.select_option("#model", "omni")
    expect(page.locator(".forgotten, .note")).to_have_count(0)
    expect(page.ask().locator(".words")).to_have_text("4 by 3 2.0 seconds of sound two")
    assert said(server) == ["one", "one"]


def test_a_picture_that_another_replaces_is_marked(page, server, media):
    page.visit(server.url)
    page.upload("a.png", "image/png", media.png(4, 3))
    expect(page.ask("what").locator(".words")).to_have_text("4 by 3 what")
    expect(page.ask("more").locator(".words")).to_have_text("4 by 3 more")
    expect(page.locator(".unseen, .note")).to_have_count(0)
    page.upload("b.png", "image/png", media.png(8, 6))
    expect(page.ask("now").locator(".words")).to_have_text("8 by 6 now")
    expect(page.locator(".note")).to_contain_text("takes one picture")
    expect(page.locator(".unseen img")).to_have_attribute("alt", "a.png")
    expect(page.locator(".unseen").get_by_text("The model does not see this")).to_be_visible()
    expect(page.ask("and").locator(".words")).to_have_text("8 by 6 and")


def test_a_recording_that_a_model_cannot_hear_again_is_marked(page, agent_server, actor, media):
    page.visit(agent_server.url)
    page.upload("clip.wav", "audio/wav", media.wav(1))
    expect(page.ask()).to_contain_text("Hello.")
    expect(page.locator(".user")).to_contain_text("agent does not hear this recording with later messages")


@pytest.mark.parametrize("stated", [True, False], ids=["context known", "context unknown"])
def test_old_turns_go_when_they_leave_an_answer_no_room(page, serve, stated):
    page.visit(serve("cramped", {"stages.cramped.config.stated": stated}).url)
    page.ask("a" + " word" * 13)
    page.ask("b" + " word" * 5)
    # With the 28 tokens before it, this leaves room for one.
    expect(page.ask("c" + " word" * 10).locator(".words")).to_have_text("bc . . .")
    expect(page.locator(".forgotten")).to_have_count(2)
    expect(page.locator("#log")).not_to_contain_text("Cut off")


def test_room_is_made_ahead_and_a_limit_on_the_answer_alone_costs_no_turns(page, serve):
    page.visit(serve("cramped", {"stages.cramped.config.most": 2}).url)
    page.ask("a" + " word" * 9)
    expect(page.ask("b" + " word" * 9)).to_contain_text("ab .Cut off at the token limit")
    expect(page.locator(".forgotten")).to_have_count(0)
    expect(page.ask("c" + " word" * 5).locator(".words")).to_have_text("abc .")
    expect(page.locator(".forgotten").first).to_contain_text("a word")
    expect(page.ask("d").locator(".words")).to_have_text("cd .")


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
    page.expect_in_box("one two three four five")
    expect(page.ask("b").locator(".words")).to_have_text("a / b")
