"""Times the console in Chromium on a small and a large batch, and what open consoles cost one."""

import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from playwright.sync_api import Browser

import batchmill
from batchmill.config import HttpConfig, ModelConfig, ServiceConfig
from batchmill.protocol import Completion, Row
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis, short_temp_dir
from benchmarks import timed
from benchmarks.browser import chromium
from benchmarks.bulk import reviews
from benchmarks.instant import Instant
from benchmarks.on_simulated import cpu_seconds
from benchmarks.over_http import API_TITLE
from benchmarks.rounds import Figures, Target, alternate, print_table
from benchmarks.services import free_port, use_storage
from benchmarks.setting import Setting

ROWS, FEW_ROWS = 1_000_000, 10_000
RARE_ROWS = 20
VISITS = 7  # in a round, of which the median counts
CONSOLES, WINDOW_SECONDS = 10, 30
ENGINE = {"max_num_seqs": 512, "token_seconds": 0.01}
SERVING = (API_TITLE, "ProxyActor", "redis-server")
# Follows a link, or with none waits for the first table. Gives the milliseconds until it is drawn.
TIMED_CLICK = """async (selector) => {
  const rows = () => document.querySelector(".rows tbody")?.textContent;
  const [before, start] = selector ? [rows(), performance.now()] : [undefined, 0];
  if (selector) document.querySelector(selector).click();
  while (rows() === before) await new Promise((wake) => setTimeout(wake, 1));
  document.body.offsetHeight;
  return performance.now() - start;
}"""
RECENT_REQUESTS = """(ms) => performance.getEntriesByType("resource")
  .filter((entry) => entry.startTime > performance.now() - ms).length"""
STEPS = {
    "open": None,
    "next page": "[data-key=Next]",
    "a common flag": "[data-key='flag:truncated']",
    "no filter": "a.chip",
    "a rare flag": "[data-key='flag:repetition']",
}


class Flagging(Instant):
    """Gives each row the flags that its metadata lists."""

    async def respond(self, row: Row, owner: str) -> Completion:
        flags = msgspec.json.decode(row.metadata)["flags"]
        return replace(await super().respond(row, owner), flags=tuple(flags))


class Replica(timed.TimedReplica):
    @classmethod
    async def load(cls, model: str, config: ModelConfig, *rest: Any) -> Any:
        return await super().load(model, config, *rest) if config.engine else Flagging()


def compare(setting: Setting) -> list[Target]:
    model, rows, rounds = setting.folder, ROWS, setting.rounds
    http = HttpConfig(port=free_port())
    models = {"instant": ModelConfig(model), "timed": ModelConfig(model, ENGINE)}
    config = ServiceConfig(models, http=http)
    with (
        tempfile.TemporaryDirectory(dir=short_temp_dir()) as name,
        private_redis(folder := Path(name)) as url,
        batchmill.Client(url) as client,
        LocalRay(config, url, folder, replica="benchmarks.console:Replica") as service,
        chromium(shutil.which("chromium") or sys.exit("Chromium is not installed")) as browser,
    ):
        service.wait_until_ready()
        use_storage(client, str(folder / "storage"))
        visits: dict[str, Callable[[], Figures]] = {}
        for size in (FEW_ROWS, rows):
            (batch := client.submit(_rows(size), model="instant")).wait()
            address = f"{http.console_url}#/batches/{batch.id}"
            visits[f"{size:,} rows"] = partial(_read, browser, address)
        reading = alternate(visits, rounds)
        print_table("Milliseconds until the rows are drawn", reading)

        batch = client.submit(_rows(rows), model="timed")
        watch = partial(_watched, browser, f"{http.console_url}#/batches/{batch.id}", batch)
        counts = {"no console": 0, f"{CONSOLES} consoles": CONSOLES}
        running = alternate({name: partial(watch, count) for name, count in counts.items()}, rounds)
        print_table(f"A running batch of {rows:,} rows", running)
    targets = [
        Target(
            f"Console, {step}: times as long on {rows:,} rows as on {FEW_ROWS:,}",
            [large[step] / small[step] for small, large in zip(*reading.values(), strict=True)],
            "≤ 2",
        )
        for step in STEPS
    ]
    pairs = zip(*running.values(), strict=True)
    lost = [100 * (1 - watched["rows/s"] / alone["rows/s"]) for alone, watched in pairs]
    return [*targets, Target(f"Percent that {CONSOLES} open consoles slow a batch", lost, "< 2")]


def _rows(count: int) -> Iterator[dict[str, object]]:
    """A hundredth are truncated, and a few others, spread over the batch, repeat themselves."""
    draw = random.Random(0)
    for number, text in enumerate(reviews(count)):
        flags = ["truncated"] * (number % 100 == 99)
        flags += ["repetition"] * (number % (count // RARE_ROWS) == 250)
        request = {"messages": [{"role": "user", "content": text}], "seed": draw.randint(20, 80)}
        yield request | {"max_tokens": 80, "metadata": {"flags": flags}}


def _read(browser: Browser, address: str) -> Figures:
    times: dict[str, list[float]] = {step: [] for step in STEPS}
    for _ in range(VISITS):
        with browser.new_page() as page:
            page.goto(address, wait_until="commit")
            for step, link in STEPS.items():
                times[step].append(page.evaluate(TIMED_CLICK, link))
    return {step: statistics.median(each) for step, each in times.items()}


def _watched(browser: Browser, address: str, batch: batchmill.Batch, consoles: int) -> Figures:
    """Half of them list the unfinished rows, and so read their page anew at each update."""
    pages = [browser.new_page() for _ in range(consoles)]
    for number, page in enumerate(pages):
        page.goto(address + "?where=state:unfinished" * (number % 2))
        page.evaluate(TIMED_CLICK, None)

    def sample() -> tuple[float, int, float]:
        spent = sum(map(cpu_seconds, SERVING))
        return time.monotonic(), batch.status().succeeded, spent

    time.sleep(3)
    before = sample()
    time.sleep(WINDOW_SECONDS)
    seconds, done, spent = (b - a for a, b in zip(before, sample(), strict=True))
    if not batch.status().pending:
        sys.exit("the batch ended while it was measured; give it more rows")
    requests = sum(page.evaluate(RECENT_REQUESTS, WINDOW_SECONDS * 1000) for page in pages)
    for page in pages:
        page.close()
    return {
        "rows/s": done / seconds,
        "requests/s": requests / WINDOW_SECONDS,
        "% of a core in the API, the proxy and Redis": 100 * spent / seconds,
    }
