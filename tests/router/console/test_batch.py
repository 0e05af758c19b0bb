"""One batch and its rows, in a browser."""

import json

import pyarrow.parquet
import pytest
from playwright.sync_api import expect

from tests.support.browser import HOSTILE, card, download, follow, press, rows_are, shows
from tests.support.files import read_csv
from tests.support.queue import json_lines, numbered, row
from tests.support.store import stored_answers

pytestmark = pytest.mark.slow

CUT = [row("one two three", custom_id=f"cut{n}", max_tokens=1) for n in range(2)]


def test_from_a_wait_to_a_flag_to_its_rows_and_their_rerun(visit, ada, rig):
    batch = ada.submit([*numbered(3), *CUT, row("x", custom_id="bad", temperature=-1)])
    page = visit(f"/batches/{batch.id}")
    shows(page, "Why it waits", batch.status().waiting)
    expect(page.get_by_role("button", name="Rerun")).to_be_disabled()
    rig.add_replica()
    shows(page.locator(".byline"), "Completed")
    expect(page.get_by_role("img", name="Throughput over time")).to_be_visible()
    shows(page.get_by_role("row", name="r1"), "row 1row 1")
    before = {result.custom_id: result.body for result in batch.results()}

    card(page, "Errors").get_by_role("link").click()
    rows_are(page, ["bad"])
    shows(page.get_by_role("row", name="bad"), "temperature")
    press(page, "Rerun these rows…")
    shows(page.get_by_role("dialog"), "No row can run again", "leaves out 1 row refused")
    expect(page.get_by_role("button", name="Rerun", exact=True)).to_have_count(0)
    page.keyboard.press("Enter")
    for count in ("1 token: 2 rows", "Reached the limit 2", "Cut short 2"):
        follow(page, "Clear the filters")
        expect(page.get_by_role("table", name="Rows").get_by_role("link")).to_have_count(6)
        follow(page, count)
        rows_are(page, ["cut0", "cut1"])
    page.reload()
    follow(page, "cut0")
    shows(card(page, "Answer"), "Cut short", "A limit on tokens")
    shows(page.locator(".byline"), f"Batch{batch.id}")
    press(page, "Next row")
    shows(page.get_by_role("heading", level=1), "cut1")
    expect(page.get_by_role("button", name="Next row")).to_be_focused()
    page.go_back()
    expect(page.get_by_role("link", name="cut1")).to_be_focused()

    press(page, "Rerun these rows…")
    shows(dialog := page.get_by_role("dialog"), "Rerun 2 rows?")
    dialog.get_by_label("Max tokens").fill("20")
    dialog.get_by_label("Model").select_option("alias")
    press(dialog, "Rerun")
    shows(page, "No answer is flagged.", "No row matches", "Last rerun2 rows")
    press(page, "Rerun these rows…")
    shows(dialog, "No row can run again", "No row matches.")
    press(dialog, "Go back")
    follow(page, "Clear the filters")
    press(page, "Rerun all rows…")
    shows(dialog, "Rerun 5 rows?", "leaves out 1 row")
    expect(dialog.get_by_label("Model").locator(":checked")).to_have_text("As before")
    changed = {r.custom_id: r.content for r in batch.results() if r.body != before[r.custom_id]}
    assert changed == {"cut0": "one two three", "cut1": "one two three"}


def test_a_slow_rerun_dialog_does_not_open_over_another_view(visit, ada, rig):
    (batch := ada.submit([row("x" * 300 + " its own end")])).cancel()
    page, held = visit(f"/batches/{batch.id}"), []
    shows(page.get_by_role("table"), "its own end")
    page.route("**/v1/models", lambda route: held.append(route))
    press(page, "Rerun all rows…")
    follow(page, "Usage")
    shows(page, "No tokens were used")
    with page.expect_request_finished(lambda request: request.url.endswith("/models")):
        held.pop().continue_()
    follow(page, "Batches")
    shows(page, "Cancelled")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_paging_and_searching(visit, ada, rig):
    rig.add_replica()
    (batch := ada.submit(numbered(120))).wait()
    links = (page := visit(f"/batches/{batch.id}")).get_by_role("table").get_by_role("link")
    expect(links).to_have_count(50)
    seen = first = links.all_text_contents()
    for size in (50, 20):
        follow(page, "Next")
        expect(links.first).not_to_have_text(seen[-50])
        expect(links).to_have_count(size)
        seen = seen + links.all_text_contents()
    assert sorted(seen) == sorted(f"r{n}" for n in range(120))
    follow(page, "Previous")
    rows_are(page, seen[50:100])
    follow(page, "First")
    rows_are(page, first)
    page.get_by_label("Search prompts").fill("ROW 119 ")
    rows_are(page, ["r119"])
    page.reload()
    rows_are(page, ["r119"])


def test_labels_and_confidence_are_counted(visit, ada, rig):
    rig.add_replica(certainty=0.25)
    rows = [row(text, custom_id=f"r{n}") for n, text in enumerate(["yes", "maybe", "yes", HOSTILE])]
    (batch := ada.submit(rows, choices=["yes", "maybe", HOSTILE], confidence=True)).wait()
    page = visit(f"/batches/{batch.id}")
    follow(card(page, "Label: answer"), "yes 2")
    rows_are(page, ["r0", "r2"])
    follow(card(page, "Label: answer"), "yes 2")
    follow(card(page, "Label: answer"), f"{HOSTILE} 1")
    rows_are(page, ["r3"])
    shows(page.locator(".chips"), HOSTILE)
    press(page, "Rerun these rows…")
    shows(page.get_by_role("dialog"), HOSTILE)
    page.keyboard.press("Escape")
    follow(page, "Clear the filters")
    shows(card(page, "Label: answer"), "maybe")
    card(page, "Confidence").get_by_role("link").first.click()
    rows_are(page, ["r1"])
    follow(page, "r1")
    shows(card(page, "Answer"), "answer: 2", "% sure")


def test_downloads_have_every_row_in_input_order(visit, ada, rig, base_url, tmp_path):
    rig.add_replica()
    (batch := ada.submit([row("x", custom_id="bad", n=0), *numbered(12)])).wait()
    page = visit(f"/batches/{batch.id}")
    readers = {
        "JSONL": lambda path: json_lines(path.read_text()),
        "CSV": read_csv,
        "Parquet": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
    }
    for name, read in readers.items():
        saved = download(page, name)
        assert saved.url.startswith(f"{base_url}/batches/{batch.id}/content?")
        assert "secret" not in saved.url
        assert saved.suggested_filename == f"{batch.id}.{name.lower()}"
        saved.save_as(path := tmp_path / saved.suggested_filename)
        assert [each["custom_id"] for each in read(path)] == ["bad", *(f"r{n}" for n in range(12))]

    press(page, "Download…")
    batch.delete()
    press(page.get_by_role("dialog"), "Download")
    shows(page.locator("#toasts"), f"there is no batch '{batch.id}'")


def test_a_paused_batch_advises_its_button_and_a_rerun_counts_its_unfinished_rows(visit, ada):
    batch = ada.submit([*numbered(3), row("x", custom_id="bad", n=0)])
    press(page := visit(f"/batches/{batch.id}?text=row+1"), "Pause")
    shows(page, "the Resume button lets it go on")
    press(page, "Cancel…")
    press(page, "Cancel the batch")
    expect(page.get_by_role("button", name="Download…")).to_be_focused()
    press(page, "Rerun these rows…")
    shows(page.get_by_role("dialog"), "Rerun 3 rows?", "includes 2 unfinished rows")
    press(page, "Rerun")
    shows(page.locator("#toasts"), "Rerunning 3 rows.")
    expect(page.get_by_label("Order")).to_be_hidden()
    expect(page.locator(".rows :focus")).to_be_enabled()


def test_every_part_of_a_row_is_shown_and_stays_text(visit, client):
    def said(where):
        return f"{where} {HOSTILE}"

    call = {"name": said("tool"), "arguments": json.dumps({"id": 2**60 + 1})}
    calls = [{"id": "c", "type": "function", "function": call}]
    picture = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/tracker.png"}}
    messages = [
        {"role": said("role"), "content": [{"type": "text", "text": said("part")}, picture]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "user", "content": said("question")},
    ]
    request = {"messages": messages, "stop": [said("stop")]}
    message = {"content": said("answer"), "reasoning": said("thought"), "tool_calls": calls}
    raw = f"<think>{said('thought')}</think>" + said("ans\N{BEL}wer")
    answered = (said("id"), request, {said("column"): said("cell")}, message, raw)
    id = client._thread.run(stored_answers(client._transport.connection, [answered], ["sanitized"]))

    page = visit(f"/batches/{id}")
    shows(page.get_by_role("table"), *map(said, ["id", "question", "answer"]), "Characters removed")
    follow(page, said("id"))
    shows(card(page, "Conversation"), *map(said, ["role", "part", "tool", "question"]), "tracker")
    shows(card(page, "Settings"), "stop <img")
    shows(card(page, "The row's own data"), said("column"), said("cell"))
    shows(card(page, "Answer"), *map(said, ["thought", "answer", "tool"]), str(2**60 + 1))
    shows(card(page, "Raw text"), said("thought"))
    expect(page.get_by_role("deletion")).to_have_text(["<think>", "</think>", "U+0007"])


def test_a_refused_row_of_any_shape_can_be_read(visit, ada):
    shapes = [HOSTILE, [None, 3, {"role": {}, "content": {"text": 1}, "tool_calls": [7]}], {}]
    rows = [{"custom_id": f"r{n}", "messages": each} for n, each in enumerate(shapes)]
    batch = ada.submit([*rows, row("x", custom_id="r3", **{HOSTILE: 1})])
    follow(page := visit(f"/batches/{batch.id}"), "r0")
    for result in batch.results():
        shows(page.get_by_role("heading", level=1), result.custom_id)
        shows(page.get_by_role("alert"), result.error.message)
        press(page, "Next row")
    shows(page.locator("#toasts"), "last row")
