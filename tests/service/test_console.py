"""The console against everything real: `batchmill serve`, Ray Serve and vLLM."""

import pytest

from tests.support.browser import card, choose_file, download, follow, press, rows_are, shows, tabs
from tests.support.files import read_csv
from tests.support.http import sdk

pytestmark = pytest.mark.engine


@pytest.fixture(autouse=True)
def remove_upload(service):
    """Other tests of this service count the files that expire."""
    yield
    with sdk(service.url) as api:
        for file in list(api.files.list()):
            if file.filename == "countries.csv":
                api.files.delete(file.id)


def test_from_a_file_to_mended_answers(service):
    assert service.watched.event("service_ready")["console"] == f"{service.url[:-3]}/console"
    with tabs(service.url) as visit:
        choose_file(page := visit("/new"), "countries.csv", "country\nFrance\nJapan\n")
        page.get_by_label("Prompt", exact=True).fill("What is the capital of {{ country }}?")
        page.get_by_label("Name the rows by").select_option("country")
        page.get_by_label("Max tokens").fill("2")
        page.get_by_label("Temperature").fill("0")
        shows(page, "What is the capital of France?<|im_end|>", "Context1,024")
        press(page, "Start the batch")
        shows(page, "Completed")
        follow(page, "Cut short 2")
        rows_are(page, ["France", "Japan"])
        press(page, "Rerun these rows…")
        shows(page.get_by_role("dialog"), "Rerun 2 rows?")
        page.get_by_label("Max tokens").fill("12")
        press(page, "Rerun")
        page.get_by_role("link", name="Remove the filter").click()
        shows(page.get_by_role("table"), "Paris", "Tokyo")
        saved = read_csv(download(page, "CSV").path())
        assert [each["country"] for each in saved] == ["France", "Japan"]
        assert "Paris" in saved[0]["content"] and "Tokyo" in saved[1]["content"]
        follow(page, "France")
        shows(card(page, "Raw text"), "Paris")

        follow(page, "Playground")
        page.get_by_label("Message", exact=True).fill("What is the capital of Italy?")
        page.get_by_label("Max tokens").fill("12")
        page.get_by_label("Temperature").fill("0")
        press(page, "Send")
        shows(card(page, "Answer"), "Rome", "tokens read")
