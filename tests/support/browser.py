"""Tabs on the console that fail their test on a script's error, or on markup made from text."""

import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

from benchmarks.browser import chromium
from tests.support.processes import Watched, program
from tests.support.queue import BATCHMILL

HOSTILE = """<img src=x onerror=alert(1)><script>alert(2)</script></pre>"'&amp;[a](javascript:0)"""
WIDE, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}
PATIENCE_MS = 120_000  # only keeps a failure from hanging

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def tabs(base_url):
    """Gives a function that opens a place in the console, signed in if given an owner."""
    origin, faults = base_url.removesuffix("/v1"), []

    def note_error(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def note_request(request):
        if not request.url.startswith((f"{origin}/", "data:", "blob:")) or request.url[-2:] == "/x":
            faults.append(request.url)

    def visit(place="/", owner="ada", viewport=WIDE, **options):
        page = browser.new_page(viewport=viewport, **options)
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", note_error)
        page.on("request", note_request)
        page.goto(f"{origin}/console#{place}")
        if owner:
            sign_in(page, f"{owner}-secret")
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        return page

    with chromium(program("chromium")) as browser:
        try:
            yield visit
        finally:
            assert faults == [], faults


@contextmanager
def viewing(file, folder, *options):
    """Gives the address at which `batchmill view` shows the file."""
    with Watched(
        [BATCHMILL, "view", file, *options], folder / "log", stdout=subprocess.PIPE
    ) as viewer:
        yield viewer.process.stdout.readline().decode().strip().removesuffix("/console")


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def follow(scope, name):
    scope.get_by_role("link", name=name, exact=True).click()


def shows(scope, *texts):
    """`scope` is a part of a page, or the page."""
    part = scope.locator("main") if hasattr(scope, "goto") else scope
    for text in texts:
        expect(part).to_contain_text(text)
    expect(part.locator("script, img[src=x], [onerror], [href^=javascript]")).to_have_count(0)


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def rows_are(page, ids):
    expect(page.get_by_role("table", name="Rows").get_by_role("link")).to_have_text(ids)


def choose_file(page, name, text):
    content = text if isinstance(text, bytes) else text.encode()
    file = {"name": name, "mimeType": "text/plain", "buffer": content}
    page.get_by_label("Drop a file here").set_input_files(file)


def download(page, format, *boxes):
    """The browser's own download, after a click on each of the dialog's `boxes`."""
    press(page, "Download…")
    (dialog := page.get_by_role("dialog")).get_by_label("Format").select_option(label=format)
    for label in boxes:
        dialog.get_by_label(label).click()
    with page.expect_download() as started:
        press(dialog, "Download")
    return started.value


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
