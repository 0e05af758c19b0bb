"""What the API does with calls that no client of ours would send."""

import httpx
import msgspec
import pytest
from msgspec.structs import replace

from batchmill.protocol import Progress, Row
from batchmill.store import STEP_IDENTITY, CallParcel, Calls, Hits, compress
from batchmill_router.api.routes import calls as calls_routes
from tests.support.http import ADA
from tests.support.queue import limit, until

BODY = b'{"messages":[{"role":"user","content":"x"}]}'
CALL = Row(0, 1, "a", BODY, conversation=1)


def calls(*rows, name="m", **more):
    return Calls(Progress(), 0, [CallParcel(name, list(rows), **more)])


@pytest.fixture
def opening(base_url):
    return lambda **options: httpx.post(
        f"{base_url}/queue/2/open-batches", json={"owner": "ada"} | options, headers=ADA
    )


@pytest.fixture
def send(base_url, opening):
    place = f"{base_url}/queue/2/open-batches/{opening(cache='c').json()}/calls"
    return lambda message: httpx.post(
        place, content=compress(msgspec.msgpack.encode(message)), headers=ADA
    )


MALFORMED = {
    "no message": [1],
    "no rows": calls(),
    "a gap": calls(CALL, replace(CALL, index=2)),
    "no model": calls(CALL, name=""),
    "a step with no value": calls(CALL, name=None),
    "an answer of its own": calls(CALL, values=["1"]),
    "long values": calls(CALL, replace(CALL, index=1), name=None, values=["1" * 600] * 2),
    "no JSON": calls(replace(CALL, body=b"{")),
    "a twin's temperature": calls(replace(CALL, body=b'{"temperature":"x"}', repeated=True)),
    "a twin that is a list": calls(replace(CALL, body=b"[]", repeated=True)),
    "inputs": calls(replace(CALL, body=b'{"input":1}', kind="embedding")),
    "inputs in a list": calls(replace(CALL, body=b"[]", kind="embedding")),
    "a long identity": calls(
        CALL, hits=["s", 0, [0], msgspec.to_builtins(replace(STEP_IDENTITY, files="x" * 5000))]
    ),
}


@pytest.mark.parametrize("what", MALFORMED)
def test_malformed_calls_get_400(send, what, monkeypatch):
    monkeypatch.setattr(calls_routes, "MAX_VALUE_CHARACTERS", 1000)
    assert send(MALFORMED[what]).status_code == 400


def test_a_hit_that_the_cache_lacks_runs_and_a_lost_step_is_no_recorded_one(send, client):
    hits = Hits("segment_of_another", 0, [0])
    parcels = [CallParcel("m", [CALL], hits), CallParcel(None, [replace(CALL, index=1)], hits)]
    assert send(Calls(Progress(), 0, parcels)).is_success
    (status,) = client.batches()
    assert (status.pending, status.failed, status.steps, client.usage()) == (1, 1, 0, [])


def test_what_a_program_says_of_its_rows_cannot_break_the_list(send, client, rig, url, raw, cli):
    rig.add_replica()
    send(calls(CALL))
    (status,) = until(lambda: [each for each in client.batches() if each.succeeded])
    raw.hincrby(f"batchmill:batch:{status.id}", "started", -1_000_000)
    send(Calls(Progress(rows=(1 << 40) - 1, begun=1, succeeded=1)))
    assert status.id in cli("list", "--url", url).stdout


def test_a_program_that_made_no_call_has_an_empty_download(send, client, base_url):
    send(Calls(Progress(), close=True))
    (status,) = client.batches()
    for format in ("jsonl", "csv", "parquet"):
        place = f"{base_url}/batches/{status.id}/content?format={format}"
        assert httpx.get(place, headers=ADA, timeout=60).is_success


def test_a_batch_that_is_refused_leaves_nothing_stored(opening, url, raw):
    assert opening(cache="c", labels={"cache": "["}).status_code == 400
    limit(url, ada={"tokens_per_day": 1})
    raw.hset(f"batchmill:ledger:spent:{raw.time()[0] // 86400}", "ada", 1)
    assert opening().status_code == 429
    assert raw.keys("batchmill:holdings:*") == []
