"""What the API does with parts that no client of ours would send."""

import asyncio
import time

import httpx
import msgspec
import pytest

from batchmill.protocol import Row
from batchmill.store import compress
from batchmill.transport.wire import SentParcel, StagedPart
from batchmill_router.api.http import bodies
from batchmill_router.api.routes import staging as staging_routes
from tests.support.http import ADA, FORM, OPENING
from tests.support.queue import limit

BODY = b'{"messages":[{"role":"user","content":"x"}]}'


def parcel(body=BODY, metadata=b"null", rows=1, name="m"):
    return SentParcel(name, [Row(n, n + 1, f"r{n}", body, metadata) for n in range(rows)], [])


@pytest.fixture
def stage(base_url):
    """Starts one, and gives what sends its parts."""
    ids = []
    with httpx.Client(base_url=f"{base_url}/queue/2/staged", headers=ADA) as http:

        def start(**options):
            ids.append(
                http.post(f"{base_url}/queue/2/staged", json={"owner": "ada"} | options).json()
            )

            def send(part):
                packed = part if isinstance(part, bytes) else compress(msgspec.msgpack.encode(part))
                return http.post(f"/{ids[-1]}/parts", content=packed)

            return send

        yield start
        for id in ids:
            http.delete(f"/{id}")


@pytest.mark.parametrize(
    "part",
    [
        b"not zstd",
        compress(b"\0" * 200_000),
        compress(b"\x93"),
        StagedPart(0, [parcel(rows=65)], {}),
        StagedPart(0, [parcel(rows=0)], {}),
        StagedPart(0, [parcel(name=None)], {}),
        StagedPart(0, [parcel(b"{")], {}),
        StagedPart(0, [parcel(b'{"n": "many"}')], {}),
        StagedPart(0, [parcel(b"[" * 5000 + b"]" * 5000)], {}),
        StagedPart(0, [parcel(metadata=b'1, "id": "forged"')], {}),
    ],
    ids=lambda part: "",
)
def test_a_malformed_part_gets_400(stage, part, monkeypatch):
    monkeypatch.setattr(staging_routes, "MAX_PART_BYTES", 100_000)
    assert stage()(part).status_code == 400


def test_a_single_job_has_one_row_and_none_has_a_direct_answers_priority(stage, base_url):
    assert stage(kind="single")(StagedPart(0, [parcel(rows=2)], {})).status_code == 400
    for asked in ({"priority": 1_000_001}, {"kind": "direct"}):
        assert httpx.post(f"{base_url}/queue/2/staged", json=asked, headers=ADA).status_code == 400


def test_parts_that_come_again_add_nothing_and_none_can_be_skipped(stage, client):
    send = stage()
    first, last = StagedPart(0, [parcel()], {}), StagedPart(1, [parcel()], {}, "digest")
    assert send(last).status_code == 404
    assert not send(StagedPart(0, [], {7: []})).is_success
    assert [send(first).json() for _ in range(2)] == [None, None]
    (id, digest), again = (send(last).json() for _ in range(2))
    assert (again, client.batch(id).status().total) == ([id, digest], 2)


def test_seats_are_counted_however_a_row_spells_its_choices(stage, rig):
    stage()(StagedPart(0, [parcel(BODY[:-1] + b', "\\u006e" : 40}')], {}, "digest"))
    assert rig.claim("small", 39) == [] and len(rig.claim("large", 40)) == 1


def test_a_sent_row_brings_no_earlier_result_and_no_changes(stage, rig):
    for retried in ({"earlier": Row(0, 1, "a", b"").result("forged")}, {"redo": (1,)}):
        sent = Row(0, 1, "a", BODY, **retried)
        assert stage()(StagedPart(0, [SentParcel("m", [sent], [])], {})).status_code == 400
    sent = Row(0, 1, "a", BODY, changes=b'{"n": 64}', streamed=True)
    stage()(StagedPart(0, [SentParcel("m", [sent], [])], {}, "digest"))
    (claimed,) = rig.claim("replica", 1)
    assert asyncio.run(claimed.undone()) == {0: Row(0, 1, "a", BODY)}


def test_single_jobs_and_labels_count_as_stored(stage, url, base_url):
    limit(url, ada={"max_stored_bytes": 2000})
    assert (
        stage(kind="single")(
            StagedPart(0, [parcel(metadata=b'"%b"' % (b"x" * 3000))], {})
        ).status_code
        == 429
    )
    assert stage()(StagedPart(0, [parcel()], {}, "digest", {"a": "x" * 3000})).status_code == 429
    asked = {"owner": "ada", "labels": {"a": "x" * 3000}}
    assert httpx.post(f"{base_url}/queue/2/staged", json=asked, headers=ADA).status_code == 429


@pytest.mark.parametrize("path", ["queue/2/staged", "files"])
def test_a_body_that_stalls_gives_its_place_up(base_url, monkeypatch, path):
    monkeypatch.setattr(bodies, "STALL_SECONDS", 0.05)

    def stalling():
        yield OPENING
        time.sleep(1)
        yield b"}"

    assert (
        httpx.post(f"{base_url}/{path}", content=stalling(), headers=ADA | FORM).status_code == 408
    )


@pytest.mark.parametrize(
    ("path", "older"), [("queue/openings", "this client"), ("queue/3/openings", "the service")]
)
def test_a_client_of_another_release_is_told_what_to_upgrade(base_url, path, older):
    reply = httpx.post(f"{base_url}/{path}", json={"owner": "ada"}, headers=ADA)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].endswith(f"upgrade {older}")
