from concurrent.futures import ThreadPoolExecutor

import pytest

import batchmill
from batchmill.submit.chunks import CHUNK_ROWS
from tests.support.queue import numbered, row


def test_a_key_gives_the_same_batch_for_the_same_rows_and_owner(client):
    first = client.submit(numbered(70), model="m", key="k")
    assert client.submit(numbered(70), model="m", key="k").id == first.id
    assert client.submit(numbered(70), model="m", key="k", owner="bob").id != first.id
    for rows, model in ((numbered(71), "m"), (numbered(70), "other")):
        with pytest.raises(batchmill.KeyConflict, match=first.id):
            client.submit(rows, model=model, key="k")
    first.delete()
    assert client.submit(numbered(71), model="m", key="k").id != first.id


def test_racing_submits_with_one_key_make_one_batch(client):
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: client.submit(numbered(300), model="m", key="k").id, range(4)))
    assert ids == {status.id for status in client.batches()}
    assert len(ids) == 1


def test_an_input_that_raises_queues_nothing(client):
    def rows():
        yield from numbered(2 * CHUNK_ROWS + 1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        client.submit(rows(), model="m")
    assert list(client.batches()) == []


def test_strict_queues_nothing_and_names_every_bad_line(client):
    rows = [*numbered(200), {"messages": 1}, row("x", custom_id="r0")]
    with pytest.raises(batchmill.InvalidInput, match=r"(?s)2 of 202 rows.*line 201.*line 202"):
        client.submit(rows, model="m", strict=True)
    assert list(client.batches()) == []


def test_overrides_replace_what_the_rows_say(served):
    rows = [row("one two three", model="gpt-4o", max_completion_tokens=50)]
    (result,) = served.submit(rows, model="alias", overrides={"max_tokens": 2}).results()
    assert (result.content, result.finish_reason) == ("one two", "length")
    assert result.body["model"] == "alias"


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "no rows"),
        ("missing.jsonl", {}, "cannot read missing.jsonl"),
        (row("x"), {}, "not a dict"),
        ([row("x")], {"overrides": {"temprature": 1}}, "did you mean"),
        ([row("x")], {"priority": "high"}, "priority"),
        ([row("x")], {"owner": ""}, "owner"),
    ],
)
def test_a_bad_submit_is_refused_whole(client, rows, options, cause):
    with pytest.raises(batchmill.InvalidInput, match=cause):
        client.submit(rows, model="m", **options)


def test_a_running_service_refuses_an_unknown_name_with_those_it_knows(rig, client):
    with pytest.raises(batchmill.UnknownModel, match="no model 'typo'; it knows 'alias', 'm'"):
        client.submit(numbered(1), model="typo")
