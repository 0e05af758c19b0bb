"""Times a rerun of rows that a cache knows, and measures its memory as the cache grows.

    python -m benchmarks.cache known [--rows N] [--rounds N]
    python -m benchmarks.cache memory [--rows N]

Each step is a whole command, on a Redis with a folder as storage. No model runs: the answers are
put into the cache by its own writer, in the order in which a batch would have run them.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import msgspec
import redis
from msgspec.structs import replace

import batchmill
from batchmill.protocol import DEFAULT_OWNER, ModelIdentity, Row
from batchmill.store import Connection, Origin, all_parcels, create_cache, entry_of, fleet, writing
from batchmill.submit import request_hash
from benchmarks import bulk
from benchmarks.release import OURS, RELEASE, ROOT, run_in, trees
from benchmarks.rounds import Figures, Target, alternate, print_table, print_targets, ratios
from benchmarks.services import connection_of
from benchmarks.setting import Setting

ROWS = 1_000_000
FEW = 1000  # rows of a small batch
GROWTH = 10
CACHE = "answers"
KNOWN, UNCACHED = "Known rows", f"{OURS} without a cache"
IDENTITY = ModelIdentity(*["0" * 16] * len(ModelIdentity.__struct_fields__))
IDENTITY = replace(IDENTITY, adapter="")
# In the release's own code, since its queue has another format.
ANSWERED_IN_RELEASE = """
from benchmarks import bulk
print(client._thread.run(bulk.answered(client._connection, {!r})))
"""


def known_rows(setting: Setting) -> list[Target]:
    return time_known(ROWS, setting.rounds)


def memory(setting: Setting) -> list[Target]:
    return measure_memory(ROWS)


def time_known(rows: int, rounds: int) -> list[Target]:
    with (
        trees() as found,
        bulk.queue_of(found[RELEASE]) as (_, old_url),
        _served() as (folder, url),
    ):
        submit = ("submit", "submit", *bulk.write_input(folder, "short", rows), "--model", "m")
        output, old = str(folder / "out.jsonl"), bulk.CLIENT.format(old_url)
        with batchmill.Client(url) as client:
            connection, first = connection_of(client), bulk.timed(ROOT, url, *submit)[0]
            client._thread.run(_fill_from(connection, first))
            finished = {ROOT: client._thread.run(bulk.answered(connection, first))}
            client.batch(first).delete()
        first = bulk.timed(found[RELEASE], old_url, *submit)[0]
        finished[found[RELEASE]] = run_in(found[RELEASE], old + ANSWERED_IN_RELEASE.format(first))

        def both(tree: Path, at: str, *cache: str) -> Figures:
            id, figures = bulk.timed(tree, at, *submit, *cache)
            exported = id if cache else finished[tree]
            figures |= bulk.timed(tree, at, "export", "results", exported, "-o", output)[1]
            _check(output, rows, bool(cache))
            run_in(tree, bulk.CLIENT.format(at) + f"client.batch({id!r}).delete()")
            return {"s": figures["submit s"] + figures["export s"]} | figures

        contenders = {
            KNOWN: lambda: both(ROOT, url, "--cache", CACHE),
            UNCACHED: lambda: both(ROOT, url),
            RELEASE: lambda: both(found[RELEASE], old_url),
        }
        results = alternate(contenders, rounds)
    print_table(f"Submitting and exporting {rows:,} rows", results)
    what = f"{rows:,} known rows, times the time of submit and export"
    return [
        Target(f"{what} in {RELEASE}", ratios(results, "s", KNOWN, RELEASE), "≤ 1"),
        Target(f"{what} without a cache", ratios(results, "s", KNOWN, UNCACHED), ""),
    ]


def measure_memory(rows: int) -> list[Target]:
    """Every row of each input is known."""
    results = {f"{size:,} answers": [_memory_at(size)] for size in (rows, GROWTH * rows)}
    print_table("A rerun as its cache grows", results)
    small, large = results
    return [
        Target(f"{what}, {large} / {small}", ratios(results, what, large, small), "about 1")
        for what in ("submit MB", "small submit MB")
    ]


def _memory_at(rows: int) -> Figures:
    with (
        _served() as (folder, url),
        batchmill.Client(url) as client,
        redis.Redis.from_url(url) as raw,
    ):
        (path,) = bulk.write_input(folder, "short", rows)
        before, started = raw.info("memory")["used_memory"], time.monotonic()
        with Path(path).open() as lines:
            bodies = (msgspec.json.encode(json.loads(line)["body"]) for line in lines)
            each = (Row(index, 0, "", body) for index, body in enumerate(bodies))
            client._thread.run(_fill(connection_of(client), each))
        print(f"filled {rows:,} in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
        stored = sum(file.stat().st_size for file in folder.glob("storage/segment_*/*"))
        figures = {
            "Redis bytes an answer": (raw.info("memory")["used_memory"] - before) / rows,
            "storage bytes an answer": stored / rows,
        }
        submit = ("submit", path, "--model", "m", "--cache", CACHE)
        for step, limit in {"small submit": FEW, "submit": rows}.items():
            id, timed = bulk.timed(ROOT, url, step, *submit, "--limit", str(limit))
            if client.batch(id).status().reused != limit:
                sys.exit("the cache did not know every row")
            figures |= {name: value for name, value in timed.items() if "CPU" not in name}
        return figures


@contextmanager
def _served() -> Iterator[tuple[Path, str]]:
    """A queue on which a replica seems to have loaded the model, so that no router is asked."""
    with bulk.queue_of(ROOT) as (folder, url):
        replica = fleet.ReplicaInfo("replica", "service", "m", "ready", identity=IDENTITY)
        with batchmill.Client(url) as client:
            for member in (fleet.ServiceInfo("service", {"m": "m"}), replica):
                client._thread.run(fleet.heartbeat(connection_of(client), member, 86400))
        yield folder, url


async def _fill_from(connection: Connection, batch: str) -> None:
    waiting: list[Row] = []
    async for parcel in all_parcels(connection, batch):
        waiting += [row for row, _ in parcel.rows]
        if len(waiting) >= 16_384:
            await _fill(connection, waiting)
            waiting.clear()
    await _fill(connection, waiting)


async def _fill(connection: Connection, rows: Iterable[Row]) -> None:
    cache, origin = (
        await create_cache(connection, DEFAULT_OWNER, CACHE),
        Origin(replace(IDENTITY, context="")),
    )
    async with writing(connection, cache, waits=True) as writer:
        for row in rows:
            key = request_hash(msgspec.json.decode(row.body))
            writer.add(origin, entry_of(key, "m", b"", bulk.answer(row), fixed=True))
            if writer.is_full:
                await writer.flush()
        await writer.flush()


def _check(output: str, rows: int, are_known: bool) -> None:
    with Path(output).open("rb") as lines:
        for text, line in islice(zip(bulk.reviews(rows), lines, strict=True), 0, None, 97):
            result = msgspec.json.decode(line)
            said = result["response"]["body"]["choices"][0]["message"]["content"]
            if (said, result["batchmill"].get("reused", False)) != (text[-48:], are_known):
                sys.exit(f"the result of {result['custom_id']} is wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("known", "memory"))
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    is_timed = given.what == "known"
    print_targets(time_known(given.rows, given.rounds) if is_timed else measure_memory(given.rows))


if __name__ == "__main__":
    main()
