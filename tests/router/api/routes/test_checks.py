"""Looking at the start of an upload. Rendering it is in tests/router/console/test_new_batch.py."""

import httpx
import pytest

from tests.support.http import ADA, ended, upload

TABLE = b"id,text\n" + b"".join(b"%d,%s\n" % (n, b"x" * 100_000) for n in range(60))
ASKED = {"prompt": "{{ text }}", "endpoint": "/v1/chat/completions", "completion_window": "1h"}


@pytest.fixture
def http(base_url):
    with httpx.Client(base_url=base_url, headers=ADA, timeout=60) as opened:
        yield opened


def test_a_sample_is_bounded_and_is_only_for_the_files_owner(api, http):
    id = upload(api, TABLE, "t.csv").id
    found = http.get(f"/files/{id}/records").json()
    assert (found["columns"], len(found["data"])) == (["id", "text"], 10)
    asked = {"input_file_id": id, "prompt": "{{ text }}", "model": "unknown"}
    rows = http.post("/batches/check", json=asked).json()["data"]
    assert [row["error"]["code"] for row in rows] == ["model_not_found"] * 21
    bob = {"authorization": "Bearer bob-secret"}
    assert http.post("/batches/check", json=asked, headers=bob).status_code == 404


def test_a_limit_takes_rows_from_the_start_of_a_file(served):
    def run(limit):
        body = ASKED | {"limit": limit}
        given = {name: body.pop(name) for name in ("endpoint", "completion_window")}
        return ended(served, served.batches.create(input_file_id=id, **given, extra_body=body))

    id = upload(served, TABLE, "t.csv").id
    assert run(3).request_counts.total == 3
    assert run(59).request_counts.total == 59
    assert run(101).request_counts.total == 60
