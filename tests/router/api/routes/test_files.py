import random

import httpx
import openai
import pytest

import batchmill
from batchmill.store import delete_due, files
from tests.support.http import (
    ADA,
    FORM,
    OPENING,
    create,
    download,
    ended,
    line,
    running_api,
    sdk,
    start_upload,
    upload,
)
from tests.support.queue import leftover_keys, until, use_storage


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1000)


@pytest.mark.parametrize("stored", [False, True], ids=["redis", "storage"])
def test_a_file_survives_a_restart_and_leaves_nothing(url, client, raw, tmp_path, stored):
    use_storage(client, str(tmp_path) if stored else None)
    content = b"@" + random.Random(0).randbytes(10_500)
    with running_api(url) as before:
        file = upload(sdk(before), content, name="données 文.jsonl")
    assert bool(list(tmp_path.glob("file-*/*"))) == stored
    with running_api(url) as after:
        api = sdk(after)
        assert api.files.wait_for_processing(file.id) == file
        assert (file.filename, file.bytes) == ("données 文.jsonl", len(content))
        assert api.files.content(file.id).content == content
        assert api.files.delete(file.id).deleted
        with pytest.raises(openai.NotFoundError):
            api.files.content(file.id)
    assert (leftover_keys(raw), list(tmp_path.iterdir())) == ([], [])


def test_files_page_in_either_order_even_while_they_are_deleted(served):
    batch = ended(served, create(served, [line("a"), line("b", temperature="hot")]))
    later = [upload(served, b"x").id for _ in range(3)]
    results = [batch.error_file_id, batch.output_file_id]
    oldest_first = [batch.input_file_id, *results, *later]
    assert [f.id for f in served.files.list(limit=2, order="asc")] == oldest_first
    assert [f.id for f in served.files.list(purpose="batch_output")] == results[::-1]
    assert [served.files.delete(f.id).id for f in served.files.list(limit=2)] == oldest_first[::-1]
    assert served.files.list().data == []


def test_a_file_over_the_limit_is_refused_before_it_is_sent(url, raw):
    with running_api(url, max_upload_bytes=5000) as base_url:
        with start_upload(base_url, 10**12, b"") as plain:
            assert plain.recv(100).startswith(b"HTTP/1.1 413")
        unsized = iter([OPENING, b"x" * 3000, b"x" * 3000])
        reply = httpx.post(f"{base_url}/files", headers=ADA | FORM, content=unsized)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "file_too_large")
        assert leftover_keys(raw) == []
        assert upload(sdk(base_url), b"x" * 5000).bytes == 5000


def test_an_upload_that_breaks_off_leaves_nothing(base_url, client, raw, tmp_path):
    use_storage(client, str(tmp_path))
    with start_upload(base_url, 100_000, OPENING + b"x" * 5000):
        until(lambda: list(tmp_path.glob("file-*/*")))
        assert sdk(base_url).files.list().data == []
    until(lambda: not leftover_keys(raw))
    assert list(tmp_path.iterdir()) == []


async def test_the_upload_of_a_process_that_died_is_swept(connection, raw, monkeypatch):
    monkeypatch.setattr(files, "IDLE_SECONDS", 0)
    abandoned = await files.Upload(connection, "file-1", "ada").__aenter__()
    await abandoned.write(b"x" * 1500)
    await abandoned._writing
    assert leftover_keys(raw)
    await delete_due(connection)
    assert leftover_keys(raw) == []


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": {}}, "multipart/form-data"),
        ({"files": {"file": b"x"}}, "`purpose` must be 'batch'"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, "`purpose` must be"),
        ({"files": {"purpose": (None, "batch")}}, "no `file`"),
        ({"files": {"file": (None, "in.jsonl")}}, "file=@PATH"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "twice"),
        ({"files": {"file": b"x"}, "data": {"colour": "red"}}, "`colour`"),
        ({"content": OPENING + b"x", "headers": FORM}, "cut short"),
        ({"content": b"--edgy nonsense", "headers": FORM}, "multipart form"),
    ],
)
def test_a_bad_form_is_refused_with_its_cause(base_url, raw, form, cause):
    reply = httpx.post(f"{base_url}/files", **form | {"headers": ADA | form.get("headers", {})})
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert leftover_keys(raw) == []


def without_rows(batch):
    return batch.model_copy(update={"batchmill": batch.batchmill | {"has_rows": False}})


def test_files_go_at_their_time_and_the_batch_object_stays(served, client):
    soon = {"anchor": "created_at", "seconds": 1}
    file = upload(served, b"x", expires_after=soon)
    assert file.expires_at == file.created_at + 1
    batch = ended(served, create(served, [line("a")], output_expires_after=soon))
    until(lambda: not next(client.batches()).has_rows)
    until(lambda: [f.id for f in served.files.list()] == [batch.input_file_id])
    assert served.batches.retrieve(batch.id) == without_rows(batch)


def test_results_go_when_both_of_their_files_are_deleted(served, client):
    batch = ended(served, create(served, [line("a"), line("b", temperature="hot")]))
    served.files.delete(batch.output_file_id)
    with pytest.raises(openai.NotFoundError):
        served.files.content(batch.output_file_id)
    assert len(download(served, batch.error_file_id)) == 1
    served.files.delete(batch.error_file_id)
    until(lambda: not next(client.batches()).has_rows)
    assert served.batches.list().data == [without_rows(batch)]
    handle = client.batch(batch.id)
    assert (handle.status().succeeded, handle.status().failed) == (1, 1)
    with pytest.raises(batchmill.InvalidInput, match="they were deleted"):
        list(handle.results())
    handle.delete()
    assert served.batches.list().data == list(client.batches()) == []
