"""A real service on Ray Serve is stopped and started under an open page."""

import pytest
from playwright.sync_api import expect

from batchmill.config import HttpConfig, ModelConfig, ServiceConfig
from batchmill_router.local.launcher import LocalRay
from tests.support.browser import rows_are, shows, tabs
from tests.support.processes import free_port
from tests.support.queue import MODEL, numbered, row
from tests.support.simulated import REPLICA

pytestmark = pytest.mark.ray


def test_an_open_page_says_that_the_service_is_away_and_recovers(client, url, tmp_path):
    config = ServiceConfig({"m": ModelConfig(MODEL)}, http=HttpConfig(port=(port := free_port())))
    rows = [*numbered(40), row(f"hold {tmp_path}/go", custom_id="held")]
    batch = client.submit(rows, model="m")
    with tabs(f"http://127.0.0.1:{port}") as visit:
        with LocalRay(config, url, tmp_path, replica=REPLICA) as service:
            service.wait_until_ready()
            shows(page := visit(f"/batches/{batch.id}", owner=None), "Rows done40")
            page.get_by_role("link", name="r39").scroll_into_view_if_needed()
            expect(page.get_by_role("heading", level=1)).not_to_be_in_viewport()
        notice = page.get_by_text("This may be out of date").first
        expect(notice).to_be_in_viewport()
        (tmp_path / "go").touch()
        with LocalRay(config, url, tmp_path, replica=REPLICA) as service:
            service.wait_until_ready()
            shows(page, "Completed", "Rows done41")
            expect(notice).to_have_count(0)
            page.get_by_label("Search prompts").fill("hold")
            rows_are(page, ["held"])
