"""What every view has: signing in, loading, failing, the keyboard and a phone's width."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, fits, follow, press, rows_are, shows, sign_in, tabs
from tests.support.http import running_api
from tests.support.queue import numbered, row

pytestmark = pytest.mark.slow


@pytest.fixture
def places(ada, rig, base_url):
    """Every view, with a text that it shows once it has loaded."""
    rig.add_replica()
    long = "unbroken" * 25
    (batch := ada.submit([row(long, custom_id=long, metadata={long: long})], key=long)).wait()
    return {
        "/batches": "Completed",
        f"/batches/{batch.id}": "Answer",
        f"/batches/{batch.id}/rows/0-0": "Raw text",
        "/new?file=none": "Not found",
        "/playground": "Send",
        "/fleet": "1 ready",
        "/usage": "of 100K",
    }


def go(page, place):
    page.goto(f"{page.url.partition('#')[0]}#{place}")


def test_a_shared_address_opens_after_signing_in(visit, ada):
    batch = ada.submit(numbered(2))
    page = visit(f"/batches/{batch.id}?text=row+1", owner=None)
    sign_in(page, "wrong")
    shows(page.get_by_role("alert"), "could not be signed in")
    sign_in(page, " ada-secret ")
    rows_are(page, ["r1"])
    assert page.evaluate("localStorage.length") == 0 and "secret" not in page.url
    press(page, "Sign out")
    page.reload()
    page.get_by_label("Stay signed in").check()
    sign_in(page, "bob-secret")
    shows(page, "Not found")
    page.evaluate("localStorage.setItem(localStorage.key(0), 'revoked')")
    follow(page, "Usage")
    shows(page, "no longer accepts your key")
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_a_local_service_with_no_keys_needs_none(url, client, rig):
    batch = client.submit(numbered(1))
    with running_api(url, keys="") as base_url, tabs(base_url) as visit:
        press(page := visit(f"/batches/{batch.id}", owner=None), "Pause")
        shows(page, "Paused")
        follow(page, "Fleet")
        shows(page, "0 ready")


def test_every_view_loads_fails_recovers_and_fits_a_phone(visit, places):
    page, held = visit("/nowhere", "ops", PHONE), []
    shows(page, "no such page")
    for place, text in places.items():
        page.route("**/v1/**", lambda route: held.append(route))
        go(page, place)
        expect(page.locator("main .loading")).to_be_visible()
        page.route("**/v1/**", lambda route: route.abort())
        while held:
            held.pop().abort()
        shows(page.get_by_role("alert"), "did not answer")
        page.unroute("**/v1/**")
        page.evaluate("document.querySelector('[role=alert] button')?.click()")
        shows(page, text)
        assert fits(page), place
    press(page, "Sign out")
    for place in places:
        go(page, place)
        expect(page.get_by_label("API key")).to_be_visible()


def test_a_view_keeps_what_it_has_while_the_service_is_away(visit, ada):
    """Ray Serve answers a plain 404 while the service starts or stops."""
    ada.submit(numbered(1), key="nightly")
    shows(page := visit(), "nightly")
    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    shows(page, "may be out of date", "502", "nightly")
    page.route("**/v1/**", lambda route: route.fulfill(status=404, body="Path '/v1' not found."))
    shows(page, "may be out of date", "did not answer", "nightly")
    page.unroute("**/v1/**")
    expect(page.locator("main")).not_to_contain_text("may be out of date")


def test_the_keyboard_reaches_a_row_and_keeps_its_place_through_updates(visit, ada, rig):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError("Tab does not reach it")

    ada.submit(numbered(1), key="nightly")
    tab_to(link := (page := visit()).get_by_role("link", name="nightly"))
    rig.add_replica()
    shows(page.get_by_role("table"), "Completed")
    expect(link).to_be_focused()
    for name in ("Ended by itself", "r0"):
        page.keyboard.press("Enter")
        tab_to(page.get_by_role("link", name=name).first)
    page.keyboard.press("Enter")
    shows(page, "Raw text")
