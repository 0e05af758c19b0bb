import json

import pytest

from batchmill.store import all_parcels
from batchmill.submit.repeats import request_hash
from tests.support.queue import row, write_rows

SCHEMA = {"properties": {"why": {}, "label": {}}}
WITH_SCHEMA = {
    "a tool": lambda s: row("x", tools=[{"function": {"name": "f", "parameters": s}}]),
    "a format": lambda s: row("x", response_format={"json_schema": {"name": "n", "schema": s}}),
    "a structure": lambda s: row("x", structured_outputs={"json": s}),
    "a template's argument": lambda s: row("x", chat_template_kwargs={"a": s, "b": 1}),
    "a past call": lambda s: {
        "messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": s}}]}]
    },
}


def turned(value, but=None):
    if isinstance(value, list):
        return [turned(each, but) for each in value]
    if isinstance(value, dict) and value is not but:
        return {name: turned(value[name], but) for name in reversed(value)}
    return value


@pytest.mark.parametrize("make", WITH_SCHEMA.values(), ids=WITH_SCHEMA)
def test_the_order_of_keys_counts_only_where_the_model_would_see_it(make):
    assert request_hash(turned(make(SCHEMA), but=SCHEMA)) == request_hash(make(SCHEMA))
    assert request_hash(make(turned(SCHEMA))) != request_hash(make(SCHEMA))


def stored(client, id):
    parcels = client._thread.iterate(all_parcels(client._transport.connection, id))
    return sorted((each for p in parcels for each, _ in p.rows), key=lambda each: each.index)


def test_repeats_for_one_model_are_marked_and_get_the_same_bytes(client):
    same = row("a", model="m", temperature=1)
    rows = [same, row("b", model="m"), turned(same) | {"metadata": 7}, same | {"model": "other"}]
    found = stored(client, client.submit(rows).id)
    assert [each.repeated for each in found] == [True, False, True, False]
    assert (found[2].body, found[2].metadata) == (found[0].body, b"7")


def test_without_dedupe_nothing_is_marked(client, cli, url, tmp_path):
    rows = [row("a", seed=1), turned(row("a", seed=1))]
    batch = client.submit(rows, model="m", dedupe=False)
    path = write_rows(tmp_path / "in.jsonl", rows)
    done = cli("submit", path, "--model", "m", "--no-dedupe", "--json", "--redis", url)
    for id in (batch.id, json.loads(done.stdout)["id"]):
        assert [each.repeated for each in stored(client, id)] == [False, False]


def test_the_hash_that_caches_store_stays_as_it_is():
    request = {"messages": [{"role": "user", "content": "é"}], "temperature": 0, "model": "any"}
    assert request_hash(request).hex() == "8c0a4de477434b824f253406ce3c2594"
