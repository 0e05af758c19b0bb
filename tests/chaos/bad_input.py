"""Sends mutated rows and damages stored objects, beside a second owner's plain batch.

    python -m tests.chaos.bad_input --rounds 300 --seed 1

A round depends only on its own seed, so `--rounds 1` with the seed that failed repeats it.
"""

import argparse
import json
import logging
import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import redis
import structlog

import batchmill
from batchmill.store import verify
from batchmill.submit import packing
from batchmill_router.local.private_redis import private_redis
from tests.support.damage import HARMS, Objects
from tests.support.mutations import mutated_lines
from tests.support.queue import Rig, leftover_keys, numbered, row, until, use_storage, write_rows

ROWS = 200
PATIENCE = 120
LOST = ("row_damaged", "result_damaged")


def code_of(result):
    return result.error.code if result.error else "ok"


def each_once(batch):
    """Its results in input order, after checking that the other reader gives the same."""
    results = list(batch.results())
    assert len(results) == ROWS
    assert all(result.line in (number, 0) for number, result in enumerate(results, 1))
    assert Counter(r.custom_id for r in batch.as_completed()) == Counter(
        r.custom_id for r in results
    )
    return results


def one_round(url, folder, seed):
    chance = random.Random(seed)
    in_folder = chance.random() < 0.7
    harms = list(HARMS.values())
    path = write_rows(folder / "in.jsonl", [row("first"), *mutated_lines(chance, ROWS - 1)])
    rig = Rig(url)
    with batchmill.Client(url) as client:
        use_storage(client, str(folder / "storage") if in_folder else None)
        with mock.patch.object(packing, "SPREAD", chance.choice([2, 8, packing.SPREAD])):
            batch = client.submit(path, model="m", owner="ann")
        plain = client.submit(numbered(ROWS), model="m", owner="bob")
        objects = Objects(url, batch.id, folder / "storage")
        lines = [{each.line for each in objects.rows_in(n)} for n in range(objects.parcels)]

        def damage(kind, most):
            """Returns the lines of the parcels that it has struck."""
            struck = chance.sample(range(objects.parcels), chance.randint(0, most))
            for number in struck:
                objects.harm(kind, number, chance.choice(harms), chance)
            return set().union(*(lines[number] for number in struck))

        no_rows = damage("rows", 3)
        if no_ids := chance.random() < 0.15:
            objects.harm("ids", 0, chance.choice(harms), chance)
        for _ in range(2):  # the rig's own `stall_seconds` is less than a slow row may take
            rig.add_replica(stall_seconds=PATIENCE)
        assert [r.content for r in plain.results()] == [f"row {n}" for n in range(ROWS)]
        batch.wait(PATIENCE)
        first = dict(enumerate(each_once(batch), 1))
        assert {n for n, r in first.items() if code_of(r) in LOST} <= no_rows
        assert [r.error for r in first.values() if code_of(r) == "internal_error"] == []
        assert max(len(r.error.message) for r in first.values() if r.error) < 2100
        assert batch.status().usage == sum((r.usage for r in first.values()), batchmill.Usage())

        until(objects.all_sealed)
        no_results = damage("results", 3)
        for number, result in enumerate(each_once(batch), 1):
            assert result == first[number] or (number in no_results and code_of(result) in LOST)
        found = client._thread.run(verify(client._transport.connection, batch.id))
        assert bool(found.findings) == bool(no_rows or no_results or no_ids)

        batch.retry()
        status = batch.wait(PATIENCE)
        last = each_once(batch)
        for number, result in enumerate(last, 1):
            if number not in no_rows and not first[number].error:
                assert result.content == first[number].content
        assert status.usage == sum((r.usage for r in last), batchmill.Usage())
        assert status.succeeded == sum(not r.error for r in last) == ROWS - status.failed
        assert all(worker.working for worker in rig.workers.values())
        assert not rig.tasks[0].done()
        until(objects.all_sealed)
        rig.close()
        batch.delete()
        plain.delete()
    with redis.Redis.from_url(url, decode_responses=True) as raw:
        assert leftover_keys(raw) == []
    return Counter(map(code_of, first.values())) + Counter(results_damaged=len(no_results))


def run(url, folder, rounds, seed):
    """Returns how many rows ended each way."""
    outcomes = Counter()
    for number in range(seed, seed + rounds):
        try:
            outcomes += one_round(url, folder, number)
        except BaseException as error:
            error.add_note(f"in the round with seed {number}, whose rows are in {folder}")
            raise
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rounds", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    scratch = Path(tempfile.mkdtemp(prefix="bad-input-"))
    print(f"the log is in {scratch}")
    log = (scratch / "log").open("w")
    logging.basicConfig(stream=log)
    structlog.configure(logger_factory=structlog.WriteLoggerFactory(log))
    with private_redis(scratch) as queue:
        print(json.dumps(run(queue, scratch, **vars(parser.parse_args())), indent=2))
