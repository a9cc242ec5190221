import contextlib
import json
import shutil
from pathlib import Path

import pytest

import msr_framework as msr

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


class Playground:
    """A Playwright page, with the steps that most tests take."""

    def __init__(self, page):
        self._page = page

    def __getattr__(self, name):
        return getattr(self._page, name)

    def visit(self, url):
        self.goto(url)
        self.wait_for_selector("#stages li")

    def ask(self, words=""):
        self.wait_for_selector("#send:enabled")
        if words:
            self.fill("#prompt", words)
        self.click("#send")
        return self.locator(".assistant").last

    def upload(self, name, media_type, data):
        with self.expect_file_chooser() as chooser:
            self.click("#upload")
        chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})
        self.get_by_role("button", name=f"Remove {name}").wait_for()

    def hold_next_answer(self):
        """As if the server were slow to begin it."""
        self.route("**/v1/chat/*", lambda route: None, times=1)

    def change_listing(self, server, change):
        """Calls `change` with the `msr` of each model that the page will be told of."""
        listing = json.loads(server.fetch("/v1/models").body)
        for model in listing["data"]:
            change(model["msr"])
        self.route("**/v1/models", lambda route: route.fulfill(json=listing))

    def expect_in_box(self, text, *names):
        from playwright.sync_api import expect

        expect(self.locator("#prompt")).to_have_value(text)
        expect(self.locator("#attachments span")).to_have_text(list(names))


@pytest.fixture(scope="module")
def launch():
    """Gives a Chromium with these flags beside the usual ones."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield lambda *flags: driver.chromium.launch(executable_path=chromium, args=[*FLAGS, *flags])


@pytest.fixture(scope="module")
def browser(launch):
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def context(browser):
    """Shared, since a new one is slow to start and the page stores nothing."""
    with browser.new_context() as context:
        yield context


@pytest.fixture
def page(context):
    """Every test also shows that the page raises nothing, breaks no policy and asks no other host."""
    faults, urls = [], []
    with context.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.add_init_script(COUNT_SOUND)
        yield Playground(page)
    assert faults == []
    assert all(url.removeprefix("blob:").startswith(("http://127.0.0.1:", "data:")) for url in urls)


@pytest.fixture
def serve(serving):
    """Starts a server on one of this folder's topologies."""

    def start(name, overrides=None, **options):
        engine = msr.Engine.load(Path(__file__).with_name("toys") / f"{name}.toml", overrides=overrides)
        return stack.enter_context(serving({name: engine}, **options))

    with contextlib.ExitStack() as stack:
        yield start
