import hashlib

import openai
import pytest

from batchmill.protocol import CHAT_URL
from batchmill.store import files
from tests.support.http import answers, download, ended, jsonl, line
from tests.support.queue import use_storage

CONTENT = jsonl(line(f"r{n}", f"row {n}") for n in range(40))


def start(api, size=None):
    about = {"filename": "in.jsonl", "mime_type": "application/jsonl", "purpose": "batch"}
    return api.uploads.create(bytes=size or len(CONTENT), **about)


@pytest.mark.parametrize("storage", [False, True])
def test_the_sdks_chunked_upload_gives_a_file_that_runs(
    served, client, storage, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "CHUNK_BYTES", 700)
    if storage:
        use_storage(client, str(tmp_path / "storage"))
    (path := tmp_path / "in.jsonl").write_bytes(CONTENT)
    options = {
        "mime_type": "text/plain",
        "purpose": "batch",
        "md5": hashlib.md5(CONTENT).hexdigest(),
    }
    file = served.uploads.upload_file_chunked(file=path, part_size=1500, **options).file
    assert (file.bytes, served.files.content(file.id).content) == (len(CONTENT), CONTENT)
    batch = served.batches.create(input_file_id=file.id, endpoint=CHAT_URL, completion_window="1h")
    lines = download(served, ended(served, batch).output_file_id)
    assert answers(lines) == {f"r{n}": f"row {n}" for n in range(40)}


def test_parts_come_in_any_order_and_only_those_named_are_the_file(api):
    upload = start(api)
    late, early, again = (
        api.uploads.parts.create(upload.id, data=data).id
        for data in (CONTENT[100:], CONTENT[:100], CONTENT[:100])
    )
    assert list(api.files.list()) == []
    for wrong, cause in [
        ({"part_ids": [early]}, "100 bytes"),
        ({"part_ids": [early, late, "part_x"]}, "no part"),
        ({"part_ids": [early, early, late]}, "twice"),
        ({"part_ids": [late, early], "md5": hashlib.md5(CONTENT).hexdigest()}, "MD5"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            api.uploads.complete(upload.id, **wrong)
    done = api.uploads.complete(upload.id, part_ids=[again, late])
    assert api.uploads.complete(upload.id, part_ids=[again, late]).file == done.file
    assert (done.status, api.files.content(done.file.id).content) == ("completed", CONTENT)
    with pytest.raises(openai.ConflictError):
        api.uploads.parts.create(upload.id, data=b"x")


def test_a_cancelled_upload_takes_no_more_and_one_too_large_does_not_start(api):
    upload = start(api)
    api.uploads.parts.create(upload.id, data=CONTENT)
    assert api.uploads.cancel(upload.id).status == "cancelled"
    with pytest.raises(openai.NotFoundError):
        api.uploads.parts.create(upload.id, data=CONTENT)
    with pytest.raises(openai.APIStatusError, match="over the limit"):
        start(api, 1 << 40)
