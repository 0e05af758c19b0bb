"""Caches over HTTP: for uploads, and out of other owners' reach."""

import httpx
import msgspec
import pytest

import batchmill
from batchmill.protocol import QueueOptions, Row
from batchmill.store import Hits
from batchmill.submit import lookup
from batchmill.transport import wire
from tests.support.http import ADA, answers, create, download, ended, line
from tests.support.queue import GOOD, numbered, until

BOB = {"authorization": "Bearer bob-secret"}


def test_an_upload_takes_from_a_cache_and_adds_to_it(served, rig, base_url):
    lines = [line(f"r{n}", f"row {n}") for n in range(5)]
    with batchmill.Client(base_url, api_key="ada-secret") as client:
        client.submit(numbered(3), cache="c").wait()
        batch = ended(served, create(served, lines, extra_body={"cache": "c"}))
        assert (batch.batchmill["cache"], batch.batchmill["reused"]) == ("c", 3)
        written = download(served, batch.output_file_id)
        assert answers(written) == {f"r{n}": f"row {n}" for n in range(5)}
        assert sum(each["batchmill"].get("reused", False) for each in written) == 3
        assert client.submit(numbered(5), cache="c").status().reused == 5
    assert sum(engine.sequences for engine in rig.engines.values()) == 5


def test_an_upload_with_a_bad_name_for_its_cache_is_refused_at_once(api):
    with pytest.raises(Exception, match="the cache must be a name"):
        create(api, [line("a")], extra_body={"cache": ""})


def test_no_owner_can_see_read_or_delete_anothers_cache(served, base_url, raw, monkeypatch):
    with batchmill.Client(base_url, api_key="ada-secret") as ada:
        ada.submit(numbered(2), cache="c").wait()
        until(lambda: ada.caches()[0].answers)
    (segment,) = raw.zrange("batchmill:segment-ages", 0, -1)
    with httpx.Client(base_url=base_url, headers=BOB) as http:
        assert http.get("caches").json()["data"] == []
        assert http.delete("caches", params={"name": "c"}).status_code == 404
        index, hers = f"{wire.QUEUE}/segments/{segment}/index", {"name": "c", "owner": "ada"}
        for method, path in [("GET", "caches"), ("DELETE", "caches"), ("GET", index)]:
            assert http.request(method, path, params=hers).status_code == 403
        assert http.get(f"{wire.QUEUE}/segments", params=hers).status_code == 403
        assert msgspec.msgpack.decode(http.get(index, params=hers, headers=ADA).content)
        assert not msgspec.msgpack.decode(http.get(index, params=hers | {"owner": "bob"}).content)

    def hits(self):  # of a client that knows where her answer to its first row is
        return [("m", Hits(segment, 0, [slot]), [0])]

    monkeypatch.setattr(lookup.CacheLookup, "hits", hits)
    monkeypatch.setattr(lookup, "MISSES", "SELECT ?")
    for slot in (0, 1):  # noqa: B007
        with batchmill.Client(base_url, api_key="bob-secret") as bob:
            batch = bob.submit(numbered(1), cache="c")
            assert [result.reused for result in batch.results()] == [False]


async def test_a_batch_whose_label_its_cache_could_not_read_is_refused(base_url):
    async with batchmill.AsyncClient(base_url, api_key="bob-secret") as bob:
        staged = bob._transport.stage(QueueOptions(cache="c", labels={"cache": "nightly"}))
        await staged.add("m", [Row(0, 1, "a", GOOD.encode())], [])
        with pytest.raises(batchmill.InvalidInput, match="the label `cache`"):
            await staged.publish("digest")
        await staged.discard()
