"""Fair share counts work, so rows with many choices cannot hold all of a replica."""

from collections import Counter

import pytest

from batchmill.protocol.stored import Row
from batchmill.store.queue.seats import SEAT_BYTES, seats_of
from tests.support.queue import numbered, row, until


@pytest.mark.parametrize(
    ("fields", "seats"),
    [
        ({"body": b"{}"}, 1),
        ({"body": b'{"n":8}'}, 8),
        ({"body": b'{"n":256}'}, 64),
        ({"body": b'{"tools":[{"n":9}]}'}, 1),
        ({"body": b'{"n":8}', "changes": b'{"n":2}'}, 2),
        ({"body": b'{"n":8}', "redo": (1, 5, 6)}, 3),
        ({"body": b'{"n":2,"beam_width":6}', "redo": (1,)}, 6),
        ({"body": b'{"beam_width":6}', "changes": b'{"beam_width":1}'}, 1),
        ({"body": b'{"return_context_logits":true}'}, 64),
        ({"body": b'{"return_generation_logits":false}'}, 1),
        ({"body": b" " * (2 * SEAT_BYTES)}, 3),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_rows_seats(fields, seats):
    assert seats_of(Row(0, 1, "r", **fields)) == seats


def test_two_owners_get_like_numbers_of_seats_whatever_their_n(rig, client):
    wide = client.submit(numbered(200, n=256), owner="ann")
    plain = client.submit(numbered(5000), owner="bob")
    rows = Counter()
    for parcel in rig.claim("replica", 1024):
        rows[parcel.lease.batch] += len(parcel.done)
    assert rows == {wide.id: 8, plain.id: 512}


def test_an_owner_whose_rows_use_more_tokens_gets_fewer_of_them(rig, client):
    long = client.submit([row("word " * 1000)] * 2000, owner="ann")
    short = client.submit(numbered(2000), owner="bob")
    rig.add_replica()
    short.wait()
    assert long.cancel().succeeded < 500


def test_a_plain_batch_passes_rows_of_256_choices(rig, client):
    engine = rig.engines[rig.add_replica(max_num_seqs=64, seconds=0.01)]
    wide = client.submit(numbered(2000, n=256), owner="ann")
    until(lambda: engine.sequences)
    assert client.submit(numbered(640), owner="bob").wait().succeeded == 640
    until(lambda: wide.status().succeeded)
    assert wide.cancel().succeeded < 200
    assert {len(r.choices) for r in wide.results() if not r.error} == {256}


def test_a_retry_with_a_larger_n_takes_no_more_seats(rig, client):
    wide = client.submit(numbered(4096), owner="ann")
    wide.cancel()
    wide.retry(overrides={"n": 256})
    engine = rig.engines[rig.add_replica(max_num_seqs=64, seconds=0.01)]
    until(lambda: engine.sequences)
    assert client.submit(numbered(640), owner="bob").wait().succeeded == 640
    assert engine.sequences < 64 * 256  # bob did not wait for the first parcel


def test_a_parcel_that_runs_a_part_at_a_time_ends_whole(served):
    batch = served.submit(numbered(200, max_tokens=1))
    batch.wait()
    batch.retry(flags=["truncated"], overrides={"n": 40})
    assert [(len(r.choices), r.attempts) for r in batch.results()] == [(40, 2)] * 200
