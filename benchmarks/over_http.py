"""Takes rows up and back through a service's URL, with the API killed each way, beside Redis.

    python -m benchmarks.over_http [--rows N] [--rounds N]

Each is a whole command. The storage is a folder, and the model answers at once.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec
import psutil
import redis

import batchmill
from batchmill.config import HttpConfig, ModelConfig, ServiceConfig
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis, short_temp_dir
from benchmarks.bulk import reviews, timed, write_input
from benchmarks.instant import REPLICA
from benchmarks.release import ROOT
from benchmarks.rounds import Figures, Target, alternate, print_table, print_targets, ratios
from benchmarks.services import free_port, use_storage
from benchmarks.setting import Setting

ROWS = 1_000_000
REDIS, KILLED = "Redis", "HTTP, with the API killed"
API_TITLE = "ServeReplica:batchmill:api"
LINE_BYTES = 200  # well under a result's line, so a file of so many a row is not yet whole


def up_and_back(setting: Setting) -> list[Target]:
    return measure(ROWS, setting.rounds)


def measure(rows: int, rounds: int) -> list[Target]:
    http = HttpConfig(port=free_port())
    config = ServiceConfig({"m": ModelConfig(str(ROOT))}, http=http)  # any folder will do
    with (
        tempfile.TemporaryDirectory(dir=short_temp_dir()) as name,
        private_redis(folder := Path(name)) as url,
        batchmill.Client(url) as client,
        redis.Redis.from_url(url) as plain,
        LocalRay(config, url, folder, replica=REPLICA) as service,
    ):
        service.wait_until_ready()
        use_storage(client, str(folder / "storage"))
        source, output = write_input(folder, "short", rows), folder / "out.jsonl"

        def half_is_up() -> bool:
            totals = (plain.hget(key, "total") for key in plain.scan_iter("batchmill:batch:*"))
            return any(int(total or 0) >= rows // 2 for total in totals)

        def some_is_down() -> bool:
            return any(f.stat().st_size > rows * LINE_BYTES for f in folder.glob(".*.part"))

        def one_round(address: str, kills: bool) -> Figures:
            with _killing_the_api(half_is_up) if kills else nullcontext():
                id, up = timed(ROOT, address, "submit", "submit", *source, "--model", "m")
            started = time.monotonic()
            client.batch(id).wait()
            run = {"run s": time.monotonic() - started}
            with _killing_the_api(some_is_down) if kills else nullcontext():
                _, down = timed(ROOT, address, "export", "results", id, "-o", str(output))
            _check(output, rows)
            client.batch(id).delete()
            return up | run | down

        contenders = {REDIS: (url, False), "HTTP": (http.url, False), KILLED: (http.url, True)}
        results = alternate({n: partial(one_round, *c) for n, c in contenders.items()}, rounds)
    print_table(f"{rows:,} rows up and back", results)
    what = "Export over HTTP, times the speed over Redis"
    return [Target(what, ratios(results, "export s", REDIS, "HTTP"), "≥ 0.7")]


@contextmanager
def _killing_the_api(is_time: Callable[[], bool]) -> Iterator[None]:
    over, killed = threading.Event(), list[psutil.Process]()

    def kill() -> None:
        while not (killed or over.wait(0.1)):
            with suppress(FileNotFoundError, psutil.NoSuchProcess):
                for process in psutil.Process().children(recursive=True) if is_time() else ():
                    if API_TITLE in " ".join(process.cmdline()):
                        process.kill()
                        killed.append(process)

    (thread := threading.Thread(target=kill)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    if not killed:
        sys.exit("the command ended before the API was killed; give it more rows")


def _check(output: Path, rows: int) -> None:
    with output.open("rb") as lines:
        for number, (line, text) in enumerate(zip(lines, reviews(rows), strict=True)):
            result = msgspec.json.decode(line)
            content = result["response"]["body"]["choices"][0]["message"]["content"]
            if (result["custom_id"], content) != (f"r{number}", text[: len(content)]):
                sys.exit(f"line {number + 1} is not its row's result")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print_targets(measure(given.rows, given.rounds))


if __name__ == "__main__":
    main()
