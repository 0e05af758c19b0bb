"""Prefix ordering and parcel sizes. tests/service/test_vllm.py counts vLLM's cached tokens."""

import random
from itertools import groupby

import msgspec
import pytest

from batchmill.processes import ProcessPool
from batchmill.protocol.errors import Refusal
from batchmill.protocol.stored import Row, record_for
from batchmill.submit import packing
from batchmill.submit.packing import PARCEL_ROWS, Packer
from batchmill.submit.preparing import sort_key
from tests.support.queue import passage, row, tool


class Collected(list):
    cache = None

    async def add(self, name, rows, records):
        self.append((name, rows, records))


async def packed(requests):
    """Each parcel, as the places of its rows in the input."""
    parcels = Collected()
    packer = Packer(parcels)
    for index, request in enumerate(requests):
        body = msgspec.json.encode(request)
        packer.add("m", Row(index, index + 1, str(index), body), sort_key(body))
    await packer.flush(ProcessPool(0))
    places = [[row.index for row in rows] for _, rows, _ in parcels]
    assert sorted(index for parcel in places for index in parcel) == list(range(len(requests)))
    return places


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


SHARING = {
    "a system prompt": lambda n, own: chat(("system", passage(n)), ("user", own)),
    "tools": lambda n, own: row(own, tools=[tool(n)]),
    "a document": lambda n, own: row(passage(n) + own),
    "a document after a common system prompt": lambda n, own: chat(
        ("system", passage("all", 30)), ("user", passage(n) + own)
    ),
    "a document in parts": lambda n, own: row(
        [{"type": "text", "text": passage(n)}, {"type": "text", "text": own}]
    ),
    "an image": lambda n, own: row(
        [{"type": "image_url", "image_url": {"url": passage(n)}}, {"type": "text", "text": own}]
    ),
    "earlier turns": lambda n, own: chat(("user", "Hi"), ("assistant", passage(n)), ("user", own)),
    "a completion's prompt": lambda n, own: {"prompt": passage(n) + own},
    "token ids": lambda n, own: {"prompt_token_ids": [n] * 200 + list(own.encode())},
}


@pytest.mark.parametrize("make", SHARING.values(), ids=SHARING)
async def test_rows_that_share_a_prefix_land_in_one_parcel_however_far_apart(make):
    documents = 500
    rows = [make(n, passage(f"question {q}", 2)) for q in range(6) for n in range(documents)]
    parcels = [[index % documents for index in parcel] for parcel in await packed(rows)]
    runs = [(n, len(list(run))) for parcel in parcels for n, run in groupby(parcel)]
    assert sorted(runs) == [(n, 6) for n in range(documents)]


async def test_groups_inside_a_large_group_stay_together_and_whole():
    rows = [
        chat(("system", passage(f"task {task}")), ("user", passage(n) + str(q)))
        for task in range(5)
        for n in range(100)
        for q in range(5)
    ]
    places = list(range(len(rows)))
    random.Random(0).shuffle(places)
    parcels = [[places[i] for i in parcel] for parcel in await packed([rows[p] for p in places])]
    tasks = [task for task, _ in groupby(place // 500 for parcel in parcels for place in parcel)]
    assert sorted(tasks) == list(range(5))
    assert {len(list(run)) for p in parcels for _, run in groupby(i // 5 for i in p)} == {5}


@pytest.mark.parametrize("opening", ["", passage("common", 10)])
async def test_rows_with_nothing_of_their_own_in_common_keep_the_order_of_the_input(opening):
    parcels = await packed([row(opening + passage(n)) for n in range(3000)])
    assert [index for parcel in parcels for index in parcel] == list(range(3000))


async def test_each_turn_of_a_growing_conversation_fills_parcels_like_any_row():
    parcels = await packed([row(passage(n // 100, 1 + n % 100)) for n in range(4000)])
    assert len(parcels) < 200


@pytest.mark.parametrize("text", [str, lambda n: passage("common") + str(n)])
async def test_parcels_are_small_in_a_small_batch_and_at_the_end_of_a_large_one(text):
    assert {len(parcel) for parcel in await packed([row(text(n)) for n in range(40)])} == {1}
    sizes = [len(parcel) for parcel in await packed([row(text(n)) for n in range(10_000)])]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[100], sizes[-32:]) == (PARCEL_ROWS, [1] * 32)


async def test_a_group_may_outgrow_a_parcels_bytes_but_not_without_limit(monkeypatch):
    monkeypatch.setattr(packing, "PARCEL_BYTES", 1000)
    monkeypatch.setattr(packing, "GROUP_BYTES", 3000)
    for blocks, sizes in ((6, {6}), (16, {3})):
        rows = [row(passage(n, blocks) + str(q)) for q in range(6) for n in range(100)]
        assert {len(parcel) for parcel in await packed(rows)} == sizes


def runs_in(parcels, name_of):
    return [(n, len(list(run))) for parcel in parcels for n, run in groupby(map(name_of, parcel))]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 0.0}, {"seed": 0}])
@pytest.mark.parametrize("opening", ["", passage("common")])
async def test_repeats_whose_answer_cannot_differ_are_one_parcel_even_in_a_small_batch(
    fields, opening
):
    parcels = await packed([row(f"{opening}{n % 5}", **fields) for n in range(100)])
    assert runs_in(parcels, lambda index: index % 5) == [(n, 20) for n in range(5)]


async def test_a_longer_run_fills_consecutive_parcels():
    parcels = await packed([row("a", seed=1) if n % 4 else row(str(n)) for n in range(200)])
    assert [len(parcel) for parcel in parcels[:5]] == [1, 64, 64, 22, 1]


async def test_a_run_is_not_split_by_the_seats_of_the_rows_before_it():
    rows = [row("wide", n=60), *[row("a", seed=1)] * 8, *(row(str(n)) for n in range(3000))]
    assert (await packed(rows))[1][:8] == list(range(1, 9))


@pytest.mark.parametrize("fields", [{}, {"temperature": 1}, {"seed": -1}, {"seed": None}])
async def test_sampled_repeats_are_next_to_each_other_but_spread_like_any_rows(fields):
    parcels = await packed([row(str(n % 2), **fields) for n in range(60)])
    assert parcels == [[n] for n in (*range(0, 60, 2), *range(1, 60, 2))]


async def test_runs_that_share_a_document_stay_together_within_a_parcels_rows():
    rows = [row(passage(n) + str(q), seed=1) for _ in "abcd" for q in "12345" for n in range(200)]
    parcels = await packed(rows)
    assert sorted(runs_in(parcels, lambda index: index % 200)) == [(n, 20) for n in range(200)]
    assert {length for _, length in runs_in(parcels, lambda index: index % 1000)} == {4}


async def test_the_longest_answers_start_first_and_no_limit_counts_as_longest():
    limits = [{"max_tokens": 5}, {"max_completion_tokens": 90.0}, {}, {"max_tokens": 90}]
    parcels = await packed([row(passage(n), **limits[n % 4]) for n in range(8)])
    assert [index for parcel in parcels for index in parcel] == [2, 6, 1, 3, 5, 7, 0, 4]


async def test_a_null_field_counts_as_absent():
    rows = [row("a", max_tokens=5, max_completion_tokens=None), row("b", max_tokens=None)]
    assert await packed([*rows, {"prompt": "c", "messages": None}]) == [[1], [2], [0]]


async def test_the_longest_start_first_without_parting_rows_that_share_a_prefix():
    def ask(task, n):
        request = chat(("system", passage("all") + passage(task)), ("user", passage(n // 2)))
        return request | {"max_tokens": 1 + n + 10 * (task * 3 % 5)}

    rows = [ask(task, n) for n in range(200) for task in range(5)]
    order = [index for parcel in await packed(rows) for index in parcel]
    assert [task for task, _ in groupby(index % 5 for index in order)] == [3, 1, 4, 2, 0]
    assert [pair for pair, _ in groupby(i // 10 for i in order)] == [*range(99, -1, -1)] * 5


async def test_models_and_refused_rows_get_parcels_of_their_own():
    parcels = Collected()
    packer = Packer(parcels)
    kinds = [("a", False), ("b", False), (None, True)]
    for index in range(400):
        name, refused = kinds[index % 3]
        each = Row(index, index + 1, str(index), b'{"seed": %d}' % index if name else b"")
        packer.add(
            name, each, record_for(each, Refusal("no"), 0) if refused else sort_key(each.body)
        )
    await packer.flush(ProcessPool(0))
    for name, rows, records in parcels:
        assert {kinds[each.index % 3] for each in rows} == {(name, bool(records))}
        assert [r.index for r in records] in ([], [each.index for each in rows])
    assert sorted(each.index for _, rows, _ in parcels for each in rows) == list(range(400))
