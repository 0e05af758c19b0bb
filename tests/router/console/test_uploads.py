"""What goes wrong between a file and its batch, in a browser."""

import io

import openpyxl
import pytest
from playwright.sync_api import expect

from batchmill.config import OwnerConfig
from tests.support.browser import PHONE, card, choose_file, follow, press, rows_are, shows, tabs
from tests.support.http import running_api, sdk, upload
from tests.support.queue import Rig, limit, until

pytestmark = pytest.mark.slow

# The API has no tokenizer to load for another service's model, which keeps these tests short.
NEW = "/new?model=other&prompt={{+text+}}"
TABLE = "id,text\na,one\nb,two\n"


@pytest.fixture(autouse=True)
def other(url):
    (service := Rig(url, {"other": "other"}, "another")).add_replica("other")
    yield
    service.close()


def test_a_start_whose_reply_is_lost_makes_one_batch(visit, ada):
    def start_and_lose_the_reply():
        choose_file(page, "a.csv", TABLE)
        page.route("**/v1/batches", lambda route: (route.fetch(), route.abort()), times=1)
        press(page, "Start the batch")
        shows(page.get_by_role("alert"), "did not answer")

    page = visit(NEW)
    start_and_lose_the_reply()
    page.reload()
    press(page, "Start the batch")
    shows(page, "Created")
    (only,) = ada.batches()
    assert only.id in page.url

    page.goto(f"{page.url.partition('#')[0]}#{NEW}")
    start_and_lose_the_reply()
    page.get_by_label("Max tokens").fill("5")
    press(page, "Start the batch")
    shows(page.get_by_role("alert"), "earlier press did start a batch")
    assert len(list(ada.batches())) == 2
    press(page, "Start the batch")
    shows(page, "Created")
    assert len(list(ada.batches())) == 3


def test_a_mended_file_keeps_the_form_and_a_phone_shows_the_prompts_error(visit):
    choose_file(page := visit(NEW, viewport=PHONE), "a.csv", TABLE)
    page.get_by_label("The answer is").select_option("choices")
    page.get_by_label("Name the rows by").select_option("id")
    typed = {"Choices, one": "one\ntwo", "Max tokens": "7", "Name of the batch": "nightly"}
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    choose_file(page, "mended.csv", TABLE.replace("id", "key"))
    shows(page, "mended.csv")
    for label, text in (typed | {"Name the rows by": "id"}).items():
        expect(page.get_by_label(label)).to_have_value(text)
    shows(page.get_by_role("alert"), "no column `id`")

    page.get_by_label("Name the rows by").select_option("key")
    (prompt := page.get_by_label("Prompt", exact=True)).fill("{{ txet }}")
    prompt.evaluate("field => field.scrollIntoView({block: 'center'})")
    expect(page.locator("form").get_by_text("no column `txet`")).to_be_in_viewport(ratio=1)


def test_uploads_are_seen_deleted_and_replaced_under_a_quota(url):
    owners = {"ada": OwnerConfig(max_stored_bytes=100_000)}
    table = "text\n" + "a line of text\n" * 4000
    limit(url, **owners)
    with running_api(url, owners=owners) as base_url, tabs(base_url) as visit, sdk(base_url) as api:
        kept = upload(api, table.encode(), "by a script.csv")
        choose_file(page := visit(f"{NEW}&file={kept.id}"), "first.csv", table)
        shows(page.get_by_role("alert"), "first.csv was not uploaded", "max_stored_bytes")
        follow(page, "See what you store")
        shows(card(page, "ada"), "Stored60 kB of 100 kB")
        press(page, "Delete by a script.csv")
        press(page, "Delete the upload")
        shows(card(page, "ada"), "Stored0 bytes of 100 kB")
        expect(page.locator("main")).to_be_focused()
        page.go_back()
        for name in ("first.csv", "second.csv"):
            choose_file(page, name, table)
            shows(page, f"{name} · 60 kB")
        assert [file.filename for file in api.files.list()] == ["second.csv"]


def test_a_workbook_with_title_lines_and_another_sheet_gets_its_form(visit):
    book = openpyxl.Workbook()
    for cells in (["Spring survey"], ["Exported on Monday"], ["id", "text"], ["a", "one"]):
        book.active.append(cells)
    book.create_sheet("Notes").append(["Ask Bob"])
    book.save(content := io.BytesIO())
    choose_file(page := visit(NEW), "survey.xlsx", content.getvalue())
    expect(page.get_by_role("columnheader")).to_have_text(["id", "text"])
    page.get_by_label("Name the rows by").select_option("id")
    press(page, "Start the batch")
    shows(page, "Completed")
    shows(page.get_by_role("row", name="one"), "aoneone")


def test_a_repeated_id_fails_one_row_as_the_preview_says(visit):
    choose_file(page := visit(f"{NEW}&id_column=id"), "a.csv", TABLE + "a,three\n")
    shows(page, "1 of the first 3 rows would fail")
    press(page, "Start the batch")
    shows(page, "Completed", "Answered2")
    follow(page, "Id used twice 1")
    rows_are(page, ["line-4"])


def test_a_file_that_can_never_fit_the_quota_says_so(visit, url):
    limit(url, ada=OwnerConfig(max_pending_rows=500))
    choose_file(page := visit(NEW), "a.csv", "text\n" + "".join(f"row {n}\n" for n in range(600)))
    press(page, "Start the batch")
    shows(page.get_by_role("alert"), "did not become a batch", "600", "500", "never")


def test_a_cache_is_named_in_the_form_and_deleted_under_usage(visit, ada):
    name = "<b>night</b> & day"
    for table, known in ((TABLE, "0 rows"), (TABLE + "c,three\n", "2 rows")):
        choose_file(page := visit(NEW), "a.csv", table)
        page.get_by_label("Cache").fill(name)
        press(page, "Start the batch")
        shows(page, "Completed", f"Cache{name}", f"Known to it{known}")
    until(lambda: ada.caches()[0].answers == 3)
    follow(page, "Usage")
    shows(page.get_by_role("table", name="Caches of answers"), f"{name}ada3")
    press(page, f"Delete the cache {name}")
    page.get_by_role("button", name="Delete the cache", exact=True).click()
    expect(page.get_by_role("table", name="Caches of answers")).to_have_count(0)
    assert ada.caches() == []
