"""Filters combine, and mean the same in the list, the counts, a rerun, a download and `view`."""

import pytest
from playwright.sync_api import expect

from batchmill.follow import browsing
from tests.support.browser import (
    PHONE,
    card,
    download,
    fits,
    follow,
    press,
    rows_are,
    shows,
    tabs,
    viewing,
)
from tests.support.files import read_csv
from tests.support.http import create, line, sdk
from tests.support.queue import row

pytestmark = pytest.mark.slow


@pytest.fixture
def labelled(ada, rig, monkeypatch):
    """Two sure "yes", and five "maybe" whose ids end in their confidence, in percent."""
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", 0)
    engine = rig.engines[rig.add_replica()]
    ids = ["a55", "b25", "c52", "d85", "e21"]
    rows = [row("yes", custom_id=f"yes{n}") for n in range(2)]
    rows += [row("maybe", custom_id=id) for id in ids]
    (batch := ada.submit(rows, choices=["yes", "maybe"], confidence=True)).wait()
    for id in ids:
        engine.certainty = int(id[1:]) / 100 + 0.001
        batch.retry(text=id, overrides={"seed": int(id[1:])})
        batch.wait()
    return batch


def narrow_down(page):
    page.get_by_label("Order").select_option(label="Least sure first")
    rows_are(page, ["e21", "b25", "c52", "a55", "d85", "yes0", "yes1"])
    follow(card(page, "Label: answer"), "maybe 5")
    shows(page, "Counts within 5 of 7 rows")
    follow(card(page, "Confidence"), "50\N{EN DASH}60% sure 2")
    rows_are(page, ["c52", "a55"])
    expect(card(page, "Label: answer").get_by_role("link")).to_have_text(["maybe2"])
    follow(page, "Remove the filter 50\N{EN DASH}60% sure")
    rows_are(page, ["e21", "b25", "c52", "a55", "d85"])
    page.get_by_label("Below").fill("54")
    rows_are(page, ["e21", "b25", "c52"])
    follow(page, "b25")
    press(page, "Next row")
    shows(page.get_by_role("heading", level=1), "c52")
    follow(page, "Rows")
    shows(page, "Counts within 3 of 7 rows: answer: maybe · Below 54% sure")
    expect(page.get_by_label("Below")).to_have_value("54")


def test_filters_combine_in_the_list_the_counts_a_download_and_a_rerun(visit, labelled):
    narrow_down(page := visit(f"/batches/{labelled.id}", viewport=PHONE))
    assert fits(page)
    page.get_by_label("Search prompts").fill("5")
    rows_are(page, ["b25", "c52"])
    saved = read_csv(download(page, "CSV", "raw text").path())
    assert [each["custom_id"] for each in saved] == ["b25", "c52"]
    assert all(each["raw"].startswith("maybe") for each in saved)
    assert len(read_csv(download(page, "CSV", "Only these rows").path())) == 7

    before = {result.custom_id: result.attempts for result in labelled.results()}
    press(page, "Rerun these rows…")
    shows(page.get_by_role("dialog"), "Rerun 2 rows?")
    press(page, "Rerun")
    shows(page.locator("#toasts"), "Rerunning 2 rows.")
    again = [r.custom_id for r in labelled.results() if r.attempts > before[r.custom_id]]
    assert again == ["b25", "c52"]


def test_filters_combine_in_an_output_file(labelled, tmp_path):
    labelled.write(file := tmp_path / "out.jsonl")
    with viewing(file, tmp_path) as origin, tabs(origin) as visit:
        narrow_down(visit(owner=None))


def test_a_download_is_named_after_the_batchs_file(visit, base_url, rig):
    rig.add_replica()
    with sdk(base_url) as api:
        batch = create(api, [line("a")])
    assert download(visit(f"/batches/{batch.id}"), "CSV").suggested_filename == "in-results.csv"
