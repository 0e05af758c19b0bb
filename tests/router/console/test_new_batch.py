"""Making a batch from a file, and the playground, in a browser."""

import json

import pytest
from playwright.sync_api import expect

from batchmill.config import ModelConfig
from tests.support.browser import HOSTILE, card, choose_file, follow, press, rows_are, shows, tabs
from tests.support.http import jsonl, line, running_api
from tests.support.queue import MODEL, add_text, until

pytestmark = pytest.mark.slow

PREVIEW = "3. See what the model gets"
DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def test_drop_write_check_try_and_start(visit, ada, rig):
    rig.add_replica()
    page = visit("/new")
    table = "id,the text\n" + "".join(f"n{n},review {n}\n" for n in range(25))
    shows(page, "Drop a file")
    page.evaluate(DROP, ["reviews.csv", table])
    expect(page.get_by_role("columnheader")).to_have_text(["id", "the text"])
    (prompt := page.get_by_label("Prompt", exact=True)).fill("Rate {{ txet }}")
    shows(card(page, PREVIEW).get_by_role("alert"), "txet")
    prompt.fill("Rate ")
    press(page, "the text")
    page.get_by_label("Name the rows by").select_option("id")
    shows(card(page, PREVIEW), "<|im_start|>user\nRate review 0<|im_end|>")
    counted = card(page, PREVIEW).get_by_text("Line 2: ").inner_text()

    press(page, "Try ten rows")
    rows_are(page, [f"n{n}" for n in range(10)])
    shows(page.get_by_role("row", name="n9"), "Rate review 9Rate review 9")
    page.get_by_label("Max tokens").fill("50")
    follow(page, "n9")
    follow(page.locator("main"), "New batch")
    shows(page, "before your last change")
    page.reload()
    shows(page, "before your last change")
    page.get_by_label("Max tokens").fill("")
    expect(page.get_by_text("before your last change")).to_have_count(0)
    expect(prompt).to_have_value('Rate {{ row["the text"] }}')
    rows_are(page, [f"n{n}" for n in range(10)])
    press(page, "Start the batch")
    shows(page.get_by_role("heading", level=1), "reviews.csv")
    shows(page, "Completed", "100% of 25")
    (status,) = until(lambda: len(left := list(ada.batches())) == 1 and left)
    results = list(ada.batch(status.id).results())
    assert [r.content for r in results] == [f"Rate review {n}" for n in range(25)]
    assert counted == f"Line 2: {results[0].usage.prompt_tokens} tokens"

    follow(page, "New batch")
    choose_file(page, f"{HOSTILE}.jsonl".replace("/", ""), json.dumps({HOSTILE: f"cell {HOSTILE}"}))
    shows(card(page, "1. Choose a file"), HOSTILE[:28], f"cell {HOSTILE}")
    shows(page.get_by_role("columnheader"), HOSTILE)
    press(page, HOSTILE)
    shows(card(page, PREVIEW), f"user\ncell {HOSTILE}<|im_end|>")

    choose_file(page, "requests.jsonl", jsonl([line("a"), line("b", temperature=-1)]))
    shows(card(page, PREVIEW), "1 of the first 2 rows would fail", "temperature")
    press(page, "Start the batch")
    shows(page, "Completed", "Failed1")


def test_a_file_that_cannot_be_read_says_why(visit):
    page = visit("/new")
    choose_file(page, "broken.parquet", "no Parquet")
    shows(page.get_by_role("alert"), "broken.parquet")
    choose_file(page, "header.csv", "name,body\n")
    shows(page.get_by_role("alert"), "no records")
    choose_file(page, "excel.csv", "name,body\nZoë,Genève\n".encode("cp1252"))
    shows(page.get_by_role("alert"), "encoding")
    page.get_by_text("Not UTF-8?").click()
    page.get_by_label("Encoding").fill("cp1252")
    page.keyboard.press("Enter")
    expect(page.get_by_role("cell")).to_have_text(["Zoë", "Genève"])
    expect(page.get_by_label("What to do")).to_have_value("prompt")


def test_the_playground_offers_only_models_that_write_text(url, tmp_path):
    (tmp_path / "modules.json").write_text("[]")
    models = {"embedder": ModelConfig(str(tmp_path)), "m": ModelConfig(MODEL, aliases=["alias"])}
    with running_api(url, models=models) as base_url, tabs(base_url) as visit:
        expect(visit("/playground").get_by_role("option")).to_have_text(["m", "alias"])


def test_the_playground_shows_an_answer_as_it_is_written(visit, rig, tmp_path):
    def send(text):
        page.get_by_label("Message", exact=True).fill(text)
        page.keyboard.press("Control+Enter")

    engine = rig.engines[rig.add_replica()]
    answer = card(page := visit("/playground"), "Answer")
    (script := tmp_path / "script").write_text(f"{HOSTILE} and so on and so forth")
    send(f"say {script}")
    shows(answer, HOSTILE, "Writing…")
    press(page, "Stop")
    shows(answer, HOSTILE, "Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_focused()
    until(lambda: engine.running == 0)
    press(page, "Send")
    shows(answer, "Writing…")
    add_text(script, " to the end.")
    shows(answer, "to the end.", "Ended by itself")

    page.get_by_label("Max tokens").fill("1")
    send("one two")
    shows(answer, "Cut short", "Reached the limit", "1 written")
    page.get_by_text("More settings").click()
    page.get_by_label("Other request fields").fill('{"n": 2}')
    press(page, "Send")
    shows(answer, "Answer 1", "Answer 2", "2 written")
    expect(answer.locator(".answer")).to_have_text(["one", "one"])
    page.get_by_label("Other request fields").fill(json.dumps({HOSTILE[:28]: 1}))
    press(page, "Send")
    shows(answer.get_by_role("alert"), HOSTILE[:28])
