"""The list of batches, the fleet and the usage, in a browser."""

import pytest
from playwright.sync_api import expect

from batchmill_router.intake import validation
from tests.support.browser import HOSTILE, card, follow, press, shows
from tests.support.http import create, line, sdk
from tests.support.queue import numbered, until

pytestmark = pytest.mark.slow


def listed(page):
    return page.get_by_role("table", name="Batches").locator(".lead a")


def test_a_batch_appears_is_steered_and_goes(visit, ada, rig):
    def choose(action):
        page.get_by_label("Actions for nightly").click()
        press(page, action)

    shows(page := visit(), "No batches yet")
    batch = ada.submit(numbered(3), key="nightly")
    entry = page.get_by_role("row", name="nightly")
    shows(entry, "Queued", "0% of 3 rows", "Waiting", "ada")
    choose("Pause")
    shows(entry, "Paused")
    choose("Priority…")
    page.get_by_label("Priority", exact=True).fill("-4")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    shows(entry, "Priority -4")
    assert (batch.status().state, batch.status().priority) == ("paused", -4)

    for action in ("Cancel…", "Delete…"):
        choose(action)
        page.keyboard.press("Enter")  # the safe button has the focus
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(page.get_by_label("Actions for nightly")).to_be_focused()
    assert batch.status().state == "paused"
    choose("Cancel…")
    press(page, "Cancel the batch")
    shows(entry, "Cancelled")
    rig.add_replica()
    batch.retry()
    shows(entry, "Completed", "100% of 3 rows")
    choose("Delete…")
    press(page, "Delete the batch")
    shows(page, "No batches yet")
    assert list(ada.batches()) == []


def test_a_file_that_is_being_read_is_not_shown_as_a_wait(visit, base_url, monkeypatch):
    monkeypatch.setattr(validation, "FOR_ALL", 0)
    with sdk(base_url) as api:
        create(api, [line("a")])
    shows(page := visit(), "Reading file")
    expect(page.locator("main")).not_to_contain_text("Waiting")
    follow(page, "in.jsonl")
    shows(page, "The file is being read")
    expect(page.locator("main")).not_to_contain_text("Why it waits")
    monkeypatch.setattr(validation, "FOR_ALL", 1)
    shows(page, "Queued", "Why it waits")


def test_a_refused_change_says_why_and_keeps_its_dialog(visit, ada, client):
    batch = client.batch(ada.submit(numbered(1)).id)
    batch.set_priority(-2)
    batch.pause()
    press(page := visit(f"/batches/{batch.id}"), "Resume")
    shows(page.locator("#toasts"), "an admin has paused it")
    press(page, "Priority…")
    page.get_by_label("Priority", exact=True).fill("3")
    press(page, "Change")
    shows(page.get_by_role("dialog").get_by_role("alert"), "an admin has lowered it")
    expect(page.get_by_role("button", name="Change")).to_be_focused()
    assert (batch.status().state, batch.status().priority) == ("paused", -2)


def test_filters_and_pages_are_kept_in_the_address(visit, ada):
    batches = [ada.submit(numbered(1), key=f"job {n}") for n in range(27)]
    batches[12].cancel()
    expect(listed(page := visit())).to_have_count(25)
    follow(page, "Older")
    expect(listed(page)).to_have_text(["job 1", "job 0"])
    page.get_by_label("Search by name").fill("JOB 1 ")
    expect(listed(page)).to_have_count(11)
    page.get_by_label("State").select_option("cancelled")
    expect(listed(page)).to_have_text(["job 12"])
    page.reload()
    expect(listed(page)).to_have_text(["job 12"])
    page.get_by_label("Search by name").fill("nothing")
    follow(page, "Clear the filters")
    expect(listed(page)).to_have_count(25)


def test_names_and_metadata_stay_text(visit, base_url, rig):
    with sdk(base_url) as api:
        create(api, [line("a", model=HOSTILE)], metadata={"name": HOSTILE, HOSTILE[:60]: HOSTILE})
        create(api, [line("a")], metadata={"__proto__": "inherited"})
    page = visit(f"/batches?search={HOSTILE[:9]}")
    expect(listed(page)).to_have_text([HOSTILE])
    follow(page, HOSTILE)
    shows(page.get_by_role("heading", level=1), HOSTILE)
    shows(page.locator(".byline"), HOSTILE[:60] + HOSTILE)
    assert page.title() == f"{HOSTILE} · Batchmill"
    press(page, "Delete…")
    shows(page.get_by_role("dialog"), HOSTILE)
    press(page, "Delete the batch")
    shows(page.locator("#toasts"), HOSTILE)
    follow(page, "in.jsonl")
    shows(page, "__proto__inherited")


def test_only_an_admin_sees_other_owners_and_the_fleet(visit, ada, client, rig):
    rig.add_replica()
    used = ada.submit(numbered(2), key="hers").wait().usage
    client.submit(numbered(1), key="theirs", owner="bob").wait()
    tokens = used.prompt_tokens + used.completion_tokens

    expect(listed(page := visit())).to_have_text(["hers"])
    expect(page.get_by_role("link", name="Fleet")).to_have_count(0)
    follow(page, "Usage")
    shows(card(page, "ada"), f"{tokens} of 100K tokens today")
    expect(page.locator("main")).not_to_contain_text("bob")
    shows(visit("/fleet"), "Not allowed")
    shows(visit("/batches?owner=bob"), "Not allowed")

    expect(listed(page := visit(owner="ops"))).to_have_text(["theirs", "hers"])
    page.get_by_label("Owner").fill("bob")
    expect(listed(page)).to_have_text(["theirs"])
    follow(page, "Usage")
    shows(card(page, "ada"), f"{tokens} of 100K")
    shows(card(page, "bob"), "with no quota")
    expect(page.locator(".plots h2")).to_have_text(["ada", "bob", "ops"])
    expect(page.locator(".plot .top")).to_have_text([f"{tokens} tokens a day"] * 2)
    rig.stop_replica(next(iter(rig.workers)))
    until(lambda: ada.submit(numbered(7), key="waits").status().waiting)
    follow(page, "Fleet")
    shows(entry := page.get_by_role("row").last, "0 ready")
    expect(entry.get_by_role("cell").nth(2)).to_have_text("7")
    rig.add_replica()
    shows(entry, "1 ready")
