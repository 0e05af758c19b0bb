import csv
import io

import httpx
import pytest
from playwright.sync_api import expect

from batchmill_router.api.routes import quality
from tests.support.browser import (
    HOSTILE,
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
from tests.support.queue import until
from tests.support.votes import ASKED, larger_service, votes

pytestmark = pytest.mark.slow
# Each row's id, gold, confidence, and the answers of two models.
ROWS = ["a 1 0.99 yes yes", "b 1 0.6 no yes", "c 0 0.9 no no", "d 0 0.7 yes no", "e 1 1 yes no"]
RECORDS = [
    dict(zip(("n", "gold", "sure", "small", "large"), row.split(), strict=True)) for row in ROWS
]
RECORDS += [RECORDS[0] | {"n": "f", "gold": HOSTILE}, RECORDS[0] | {"n": "g", "sure": "1 " * 3000}]


@pytest.fixture
def labelled(ada, rig):
    rig.add_replica()
    (batch := ada.submit(RECORDS, model="m", id_column="n", **ASKED)).wait()
    return batch


def click_through(page):
    shows(page, "Accuracy42.9%", "Accuracy of", "could be chance", "No answer1")
    shows(card(page, "Labels"), "yes450.0%50.0%")
    shows(card(page, "Confusions"), HOSTILE)
    assert fits(page)
    for name, ids in (
        ("1, answered no: 1 row", ["b"]),
        ("1, answered with nothing: 1 row", ["g"]),
        ("From 75.0% sure: 4 rows", ["b", "d", "g"]),
    ):
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("table", name="Rows").get_by_role("link")).to_have_count(len(ids))
        assert (
            sorted(page.get_by_role("table", name="Rows").get_by_role("link").all_inner_texts())
            == ids
        )
        page.go_back()


def test_a_batch_is_scored_and_a_click_shows_the_rows(labelled, visit):
    page = visit(f"/batches/{labelled.id}", viewport=PHONE)
    shows(page, "GPU-seconds")
    follow(page, "Score")
    page.get_by_label("Right labels").select_option("gold")
    press(page, "Score")
    shows(page, "no gold label is ever an answer")
    page.get_by_label("Other answers").select_option("large")
    page.get_by_label("What the labels stand for").fill("1=yes, 0=no")
    press(page, "Score")
    click_through(page)
    follow(page, "0, answered yes: 1 row")
    rows_are(page, ["d"])


def test_view_scores_two_files(labelled, ada, tmp_path):
    labelled.write("a.csv")
    swapped = [each | {"small": each["large"]} for each in RECORDS]
    ada.submit(swapped, model="m", id_column="n", **ASKED).write("b.parquet")
    with viewing(
        "a.csv", tmp_path, "b.parquet", "--gold", "gold", "--relabel", "1=yes,0=no"
    ) as address:
        origin, _, place = address.partition("/console#")
        with tabs(origin) as visit:
            click_through(page := visit(place, owner=None))
            shows(page, "Accuracy of b.parquet57.1%")


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_batch_is_escalated_from_its_page(ada, rig, url, visit, monkeypatch, is_lost):
    rig.add_replica()
    larger = larger_service(url)
    (batch := ada.submit(votes(300), model="m", **ASKED)).wait()
    if is_lost:  # as when the API restarts while the sample runs
        monkeypatch.setattr(quality, "SAMPLE_SECONDS", 0)
    press(page := visit(f"/batches/{batch.id}"), "Escalate…")
    page.get_by_label("Larger model").select_option("large")
    page.get_by_label("Agreement").fill("90")
    press(page.get_by_role("dialog"), "Escalate")
    shows(its := card(page, "Escalation to large"), "not certified yet")
    larger.add_replica("large")
    if is_lost:
        press(its, "Go on")
    until(lambda: batch.status().escalation.done)
    page.reload()
    shows(its, "At least 9", "is not truth")
    lines = csv.DictReader(io.StringIO(download(page, "CSV").path().read_text("utf-8-sig")))
    escalated = sum(line["model"] == "large" for line in lines)
    follow(its, str(escalated))
    shows(page, f"Counts within {escalated} of 300 rows")
    follow(page, "Usage")
    shows(page.get_by_role("table", name="Usage by day"), "GPU-seconds", "Cost")


def test_another_owner_can_neither_score_nor_escalate(labelled, base_url):
    with httpx.Client(headers={"authorization": "Bearer bob-secret"}, trust_env=False) as bob:
        path = f"{base_url}/batches/{labelled.id}"
        replies = (
            bob.get(f"{path}/score?gold=gold"),
            bob.post(f"{path}/escalate", json={"model": "m"}),
        )
    assert [reply.status_code for reply in replies] == [404, 404]
