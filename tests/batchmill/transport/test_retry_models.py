"""A retry's model holds for the rows that it chose, and for no others."""

import pytest

import batchmill
from tests.support.queue import Rig, limit, row, until

MENDED = {"stop_token_ids": []}


@pytest.fixture
def others(url, rig):
    rig.add_replica()
    return Rig(url, {"large": "large", "huge": "huge"}, "other")


def failing(count):
    return [
        row(f"row {n}", stop_token_ids=[10**8], metadata={"set": "abc"[n % 3] * 3})
        for n in range(count)
    ]


@pytest.mark.parametrize("first", ["matches no row", "is refused"])
def test_a_retry_that_moves_no_row_leaves_no_model_behind(client, others, url, first):
    others.add_replica("large")
    batch = client.submit(failing(3), model="m")
    batch.wait()
    if first == "is refused":
        limit(url, default={"max_pending_rows": 0})
        with pytest.raises(batchmill.QuotaExceeded):
            batch.retry(model="large")
        limit(url)
    else:
        assert batch.retry(model="large", flags=["truncated"]).done
    batch.retry(overrides=MENDED)
    assert [result.body["model"] for result in batch.results()] == ["m"] * 3


def test_rows_of_one_parcel_each_keep_their_own_model(client, others, operator):
    engines = {name: others.engines[others.add_replica(name)] for name in ("large", "huge")}
    batch = client.submit(failing(600), model="m")
    for text, model in (("bbb", "large"), ("ccc", "huge")):
        batch.wait()
        batch.retry(text=text, model=model)
    batch.wait()
    batch.retry(overrides=MENDED)
    found = [(result.content, result.body["model"]) for result in batch.results()]
    assert found == [(f"row {n}", ("m", "large", "huge")[n % 3]) for n in range(600)]
    assert [engine.sequences for engine in engines.values()] == [200, 200]
    assert batch.wait().succeeded == 600 and batch.verify().findings == []
    assert {model.backlog for model in operator.fleet()} == {0}


def test_a_parcel_that_waits_for_its_second_model_can_be_cancelled_and_moved(
    client, others, operator
):
    batch = client.submit(failing(600), model="m")
    batch.wait()
    batch.retry(text="bbb", model="large")
    batch.cancel()
    batch.retry(overrides=MENDED)
    until(lambda: batch.status().succeeded)
    batch.cancel()
    batch.retry(model="alias")
    assert [result.content for result in batch.results()] == [f"row {n}" for n in range(600)]
    assert {model.backlog for model in operator.fleet()} == {0}
