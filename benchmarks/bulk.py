"""Times `submit` and `results` on a large batch, with no service, and the release's `submit`.

    python -m benchmarks.bulk [--rows N] [--rounds N] [--input KIND] [--output KIND]

Each is a whole command, start-up included, on a Redis with a folder as storage.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

import batchmill
from batchmill.protocol import (
    Completion,
    QueueOptions,
    RawChoice,
    Row,
    StoredResult,
    Usage,
    record_for,
)
from batchmill.store import Connection, StagedBatch, all_parcels
from batchmill_router.local.private_redis import private_redis
from benchmarks.release import OURS, PYTHON, RELEASE, ROOT, environment_for, run_in, trees
from benchmarks.rounds import Figures, Target, alternate, print_table, print_targets, ratios
from benchmarks.services import connection_of
from benchmarks.setting import Setting

ROWS = 500_000
INPUTS = ("short", "documents", "table")
OUTPUTS = ("jsonl", "jsonl.gz", "csv", "parquet")
INSTRUCTION = "Say whether this review is good or bad. Answer with one word, and nothing else."
CLIENT = "import batchmill; from benchmarks import services; client = batchmill.Client({!r}); "


def submit_and_export(setting: Setting) -> list[Target]:
    return measure(ROWS, setting.rounds)


def measure(rows: int, rounds: int, kind: str = "short", extension: str = "jsonl") -> list[Target]:
    with (
        trees() as found,
        queue_of(found[RELEASE]) as (_, old_url),
        queue_of(ROOT) as (folder, url),
        batchmill.Client(url) as client,
    ):
        submit = ("submit", "submit", *write_input(folder, kind, rows), "--model", "m")
        finished: list[str] = []

        def ours() -> Figures:
            id, figures = timed(ROOT, url, *submit)
            if not finished:
                finished.append(client._thread.run(answered(connection_of(client), id)))
            client.batch(id).delete()
            output = str(folder / f"out.{extension}")
            return figures | timed(ROOT, url, "export", "results", finished[0], "-o", output)[1]

        def released() -> Figures:
            id, figures = timed(found[RELEASE], old_url, *submit)
            run_in(found[RELEASE], CLIENT.format(old_url) + f"client.batch({id!r}).delete()")
            return figures

        results = alternate({OURS: ours, RELEASE: released}, rounds)
    print_table(f"Submitting and exporting {rows:,} rows ({kind}, {extension})", results)
    what = f"Submit {rows:,} rows, times as fast as {RELEASE}"
    return [Target(what, ratios(results, "submit s", RELEASE, OURS), "≥ 1.5")]


@contextmanager
def queue_of(tree: Path) -> Iterator[tuple[Path, str]]:
    """A folder, and the URL of a Redis whose storage is in it."""
    with (
        tempfile.TemporaryDirectory(prefix="bulk-") as name,
        private_redis(folder := Path(name)) as url,
    ):
        storage = str(folder / "storage")
        run_in(tree, CLIENT.format(url) + f"services.use_storage(client, {storage!r})")
        yield folder, url


def write_input(folder: Path, kind: str, rows: int) -> list[str]:
    """The arguments that name it."""
    if kind == "table":
        with (path := folder / "in.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["id", "text"])
            table.writerows(enumerate(reviews(rows)))
        return [str(path), "--system", INSTRUCTION, "--prompt", "{{ text }}", "--id-column", "id"]
    draw = random.Random(1)
    with (path := folder / "in.jsonl").open("w") as file:
        for number, text in enumerate(reviews(rows)):
            if kind == "documents":  # shuffled, with six questions each on average
                text = f"Document {draw.randrange(rows // 6)}. ".ljust(20) * 40 + text
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 16}
            line = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions"}
            file.write(json.dumps(line | {"body": body}) + "\n")
    return [str(path)]


def reviews(rows: int) -> Iterator[str]:
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioubcdfglmnrst", k=draw.randint(2, 9))) for _ in range(9999)]
    return (" ".join(draw.choices(words, k=draw.randint(6, 20))) for _ in range(rows))


async def answered(connection: Connection, batch: str) -> str:
    """A copy of a batch in which every row has a result, in the order that they would run in."""
    staged = StagedBatch(connection, QueueOptions())
    async for parcel in all_parcels(connection, batch):
        rows = [row for row, _ in parcel.rows]
        await staged.add(parcel.name, rows, list(map(answer, rows)))
    return (await staged.publish(""))[0]


def answer(row: Row) -> StoredResult:
    text = msgspec.json.decode(row.body)["messages"][-1]["content"][-48:]
    message = {"role": "assistant", "content": text, "reasoning": None, "tool_calls": None}
    choice = {"index": 0, "message": message, "finish_reason": "stop", "flags": []}
    usage = {"prompt_tokens": 50, "completion_tokens": 16, "total_tokens": 66}
    about = {"id": f"chatcmpl-{row.index:024x}", "object": "chat.completion", "model": "m"}
    body = msgspec.json.encode(about | {"choices": [choice], "usage": usage})
    raw = RawChoice([300 * byte for byte in text[::3].encode()], text, "stop")
    return record_for(row, Completion(body, Usage(50, 0, 16), raw=(raw,), fingerprint="fp"), 1)


def timed(tree: Path, url: str, step: str, *arguments: str) -> tuple[str, Figures]:
    """A command's output. Its CPU time and its memory include those of its children."""
    command = [*PYTHON, "-c", "from batchmill.cli import main; main()", *arguments]
    started, before = time.monotonic(), os.times()
    with psutil.Popen(
        [*command, "--redis", url],
        env=environment_for(tree),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        peak = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children()]))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.2)
        seconds, cpu = time.monotonic() - started, sum(os.times()[2:4]) - sum(before[2:4])
        if process.returncode:
            sys.exit(f"batchmill {arguments[0]} failed")
        figures = {f"{step} s": seconds, f"{step} CPU s": cpu, f"{step} MB": peak / 2**20}
        return process.stdout.read().strip(), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--input", choices=INPUTS, default=INPUTS[0])
    parser.add_argument("--output", choices=OUTPUTS, default=OUTPUTS[0])
    given = parser.parse_args()
    print_targets(measure(given.rows, given.rounds, given.input, given.output))


if __name__ == "__main__":
    main()
