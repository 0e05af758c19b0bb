import json

import openai
import pytest
from openai.types import Batch

from batchmill.config import OwnerConfig
from batchmill.follow import pages
from batchmill.protocol.requests.rows import CHAT_URL, TEXT_URL
from batchmill.store import Connection, files
from tests.support.http import (
    answers,
    batch_when,
    create,
    download,
    ended,
    jsonl,
    line,
    results,
    running_api,
    sdk,
    upload,
)
from tests.support.queue import numbered, row, until


def retry(api, batch, **body):
    return api.post(f"/batches/{batch.id}/retry", cast_to=Batch, body=body)


def drain(api, batch, cursor="", limit=7):
    """The results after `cursor` that are there now, and the last page."""
    lines, page = [], {"has_more": True, "cursor": cursor}
    while page["has_more"]:
        page = results(api, batch, after=page["cursor"], limit=limit)
        assert len(page["data"]) <= limit
        lines += page["data"]
    return lines, page


def test_http_and_the_client_see_the_same_batches(served, client):
    lines = [line(f"r{n}", f"row {n}", model="alias") for n in range(150)]
    ours = ended(served, create(served, lines, metadata={"job": "nightly"}))
    status = client.batch(ours.id).status()
    assert (status.owner, status.succeeded) == ("ada", ours.request_counts.completed)
    assert (ours.model, ours.metadata, ours.error_file_id) == ("alias", {"job": "nightly"}, None)
    assert ours.usage.output_tokens == status.usage.completion_tokens > 0
    assert ours.expires_at == ours.created_at + 86400

    theirs = client.submit(numbered(150), owner="ada")
    client.submit(numbered(1), owner="bob")
    expected = [(f"r{n}", f"row {n}") for n in range(150)]
    for batch in (ours, ended(served, theirs)):
        assert list(answers(download(served, batch.output_file_id)).items()) == expected
    assert [batch.id for batch in served.batches.list(limit=1)] == [theirs.id, ours.id]

    client.batch(ours.id).delete()
    assert [batch.id for batch in served.batches.list()] == [theirs.id]


def test_a_bad_request_costs_only_its_row(served):
    lines = [
        line("fine"),
        line("path", model="/etc/models/other"),
        line("template", chat_template="{{ 1 }}"),
        line("code", trust_remote_code=True),
    ]
    batch = ended(served, create(served, lines))
    assert (batch.status, batch.request_counts.failed) == ("completed", 3)
    refused = [each["response"] for each in download(served, batch.error_file_id)]
    assert [(r["status_code"], r["body"]["error"]["param"]) for r in refused] == [
        (404, "model"),
        (400, "chat_template"),
        (400, "trust_remote_code"),
    ]
    assert ended(served, create(served, lines[1:])).output_file_id is None


@pytest.mark.parametrize(
    ("content", "endpoint", "problems"),
    [
        (b"", CHAT_URL, [("empty_file", None)]),
        (b"\xef\xbb\xbf\r\n\n", CHAT_URL, [("empty_file", None)]),
        ([line("a"), "", "{oops", line("a")], CHAT_URL, [("invalid_json_line", 3), ("duplicate_custom_id", 4)]),  # noqa: E501
        ([line("a"), line("b", url=TEXT_URL)], CHAT_URL, [("url_mismatch", 2)]),
        ([row("bare"), line("b", url=TEXT_URL)], TEXT_URL, [("url_mismatch", 1)]),
        ([line("a", url="/v1/moderations")], CHAT_URL, [("url_mismatch", 1)]),
        (b'{"messages": "caf\xe9"}', CHAT_URL, [("invalid_json_line", 1)]),
        (["no"] * 500, CHAT_URL, [("invalid_json_line", n + 1) for n in range(100)]),
    ],
)  # fmt: skip
def test_a_malformed_file_fails_by_line_and_queues_nothing(
    api, client, content, endpoint, problems
):
    batch = ended(api, create(api, content, endpoint=endpoint))
    assert batch.status == "failed" and batch.failed_at
    assert [(error.code, error.line) for error in batch.errors.data] == problems
    (status,) = client.batches()
    assert (status.state, status.total) == ("failed", 0)
    assert batch.errors.data[0].message in status.error


def test_a_body_that_does_not_fit_the_right_url_costs_only_its_row(served):
    lines = [line("fine", url=TEXT_URL), line("null", None, TEXT_URL), {"prompt": None}]
    batch = ended(served, create(served, lines, endpoint=TEXT_URL))
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 1, "failed": 2}


def test_a_file_as_windows_saves_it_reads_the_same_across_any_chunk_edge(served, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1)
    rows = [json.dumps(row(text), ensure_ascii=False) for text in ("文\u2028é", "two")]
    batch = ended(served, create(served, "\r\n\r\n".join(rows).encode("utf-8-sig")))
    output = download(served, batch.output_file_id)
    assert answers(output) == {"line-1": "文\u2028é", "line-3": "two"}


def test_an_idempotency_key_gives_the_same_batch(api):
    order = {"input_file_id": upload(api, [line("a", model="m")]).id, "endpoint": CHAT_URL}
    order["extra_headers"] = {"Idempotency-Key": "nightly"}
    first, again = (api.batches.create(**order, completion_window="24h") for _ in range(2))
    assert [batch.id for batch in api.batches.list()] == [first.id] == [again.id]
    with pytest.raises(openai.ConflictError) as conflict:
        api.batches.create(**order, completion_window="1h")
    assert conflict.value.response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    "wrong",
    [
        {"endpoint": "/v1/moderations"},
        {"completion_window": "tomorrow"},
        {"completion_window": "999d"},
        {"metadata": {"count": 1}},
        {"output_expires_after": {"anchor": "created_at", "seconds": 0}},
        {"priority": 10**7},
        {"schema": "/etc/hostname"},
        {"owner": "bob"},
    ],
)
def test_a_wrong_parameter_is_named(api, wrong):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(api, [line("a")], extra_body=wrong)
    assert [refusal.value.param] == list(wrong)


@pytest.mark.parametrize("max_partial", [128, 1])
def test_results_come_once_each_while_a_batch_runs(served, tmp_path, monkeypatch, max_partial):
    monkeypatch.setattr(pages, "MAX_PARTIAL_PARCELS", max_partial)
    held = {f"r{n}" for n in (0, 70, 140)}
    ids = [f"r{n}" for n in range(200)]
    batch = create(served, [line(id, f"hold {tmp_path}/go" if id in held else id) for id in ids])
    batch_when(served, batch, lambda now: now.request_counts.completed == 197)
    early, page = drain(served, batch)
    assert early and not page["done"]
    if max_partial > 1:
        assert sorted(answers(early)) == sorted(set(ids) - held)
    assert drain(served, batch, page["cursor"])[0] == []

    (tmp_path / "go").touch()
    ended(served, batch)
    late, page = drain(served, batch, page["cursor"])
    assert page["done"]
    assert sorted(each["custom_id"] for each in early + late) == sorted(ids)
    for cursor in ("nonsense", "é", results(served, create(served, [line("a")]))["cursor"]):
        with pytest.raises(openai.BadRequestError):
            results(served, batch, after=cursor)


def test_a_cancelled_batch_accounts_for_every_row_and_a_retry_resumes_it(api, rig, tmp_path):
    rig.add_replica(max_num_seqs=200)
    ids = [f"r{n}" for n in range(150)]
    lines = [line(id, f"hold {tmp_path}/go" if n % 2 else id) for n, id in enumerate(ids)]
    batch = batch_when(api, create(api, lines), lambda now: now.request_counts.completed == 75)
    _, running = drain(api, batch)
    with pytest.raises(openai.ConflictError):
        retry(api, batch)

    cancelled = api.batches.cancel(batch.id)
    assert api.batches.cancel(batch.id) == cancelled
    never_ran, page = drain(api, batch, running["cursor"])
    assert page["done"]
    assert sorted(never_ran, key=lambda each: each["batchmill"]["line"]) == download(
        api, cancelled.error_file_id
    )
    assert [each["error"]["code"] for each in never_ran] == ["batch_cancelled"] * 75

    (tmp_path / "go").touch()
    completed = ended(api, retry(api, batch))
    assert list(answers(download(api, completed.output_file_id))) == ids
    assert sorted(each["custom_id"] for each in drain(api, batch)[0]) == sorted(ids)
    with pytest.raises(openai.NotFoundError):
        api.files.retrieve(cancelled.output_file_id)
    with pytest.raises(openai.ConflictError, match="from the start"):
        results(api, batch, after=page["cursor"])
    with pytest.raises(openai.ConflictError):
        api.batches.cancel(batch.id)


def test_a_retry_reruns_flagged_rows_with_new_settings(served):
    lines = [line("cut", "one two three four", max_tokens=2), line("whole", "one")]
    batch = ended(served, create(served, jsonl(lines)))
    assert batch.batchmill["flags"] == {"truncated": 1}
    download(served, batch.output_file_id)
    for wrong in ({"flags": ["odd"]}, {"overrides": {"top_p": 7}}):
        with pytest.raises(openai.BadRequestError):
            retry(served, batch, **wrong)
    batch = ended(served, retry(served, batch, flags=["truncated"], overrides={"max_tokens": 50}))
    expected = {"cut": "one two three four", "whole": "one"}
    assert answers(download(served, batch.output_file_id)) == expected
    lines = until(lambda: (found := drain(served, batch))[1]["done"] and found[0])
    assert len(lines) == 2 and answers(lines) == expected


def test_a_page_of_everyones_batches_reads_no_more_than_it_shows(url, client, monkeypatch):
    ids = [client.submit([row("x")], model="m", owner=f"o{n}").id for n in range(30)][::-1]
    run, read = Connection.run, []

    async def noting(connection, script, *payloads, **named):
        reply = await run(connection, script, *payloads, **named)
        read.extend(reply if script == "list" else ())
        return reply

    monkeypatch.setattr(Connection, "run", noting)
    with running_api(url, "ops:secret", owners={"ops": OwnerConfig(admin=True)}) as base_url:
        page = sdk(base_url, "secret").batches.list(
            limit=3, after=ids[9], extra_query={"owner": "*"}
        )
    assert ([batch.id for batch in page.data], len(read)) == (ids[10:13], 4)
