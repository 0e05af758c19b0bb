"""Does harm to each part of a real service while batches run, then checks every result.

    python -m tests.chaos.harness --rows 100000 --faults 50 --seed 1

Each fault comes with a batch of its own, and strikes once that batch is under way, whether or not
the service has got over the earlier ones. The seed fixes the faults, not their timing.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from unittest import mock

import psutil
import redis

import batchmill
from batchmill.config import SOCKET_NAME, ServiceConfig, socket_url
from batchmill.config.model import ModelConfig, Replicas
from batchmill.store.queue.leases import LEASE_SECONDS
from batchmill.store.queue.staging import StagedBatch
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis
from tests.chaos.dying import kill_after
from tests.support.damage import HARMS, Objects
from tests.support.failover import failed_over
from tests.support.lossy import LossyProxy
from tests.support.queue import (
    BATCHMILL,
    MODEL,
    ROOT,
    leftover_keys,
    row,
    until,
    use_storage,
    write_rows,
)
from tests.support.simulated import REPLICA

PARTS = {
    "replica": lambda p: "ServeReplica:batchmill:model" in " ".join(p.cmdline()),
    "engine": lambda p: p.name() == "cat",
    "router": lambda p: "ServeReplica:batchmill:router" in " ".join(p.cmdline()),
    "head": lambda p: p.name() == "gcs_server",
    "redis": lambda p: p.name() == "redis-server" and p.ppid() == os.getpid(),
    "client": None,
}
ALL_PARTS = PARTS | {"api": lambda p: "ServeReplica:batchmill:api" in " ".join(p.cmdline())}
# Each takes the place of its batch's first row, and has the outcome that is given.
BAD_ROWS = {
    "unstorable": (row("x", structured_outputs={"json": '{"$ref": "\\ud800"}'}), "invalid_request"),
    "wide": (row("wide", n=256, temperature=1), "wide"),
    "engine-killing": (row("die"), "engine_killer"),
    "replica-killing": (row("die-hard"), "engine_killer"),
}
KINDS = [
    *product(("kill", "freeze"), PARTS),
    *product(["row"], BAD_ROWS),
    *product(["damage"], ("rows", "results")),
    ("fail over", "redis"),
    *product(["kill"], ("during a retry", "during the migration")),
]
PATIENCE = 300


class Chaos:
    def __init__(self, folder, seed, longest_freeze):
        self.folder, self.longest_freeze = folder, longest_freeze
        self.random = random.Random(seed)
        self.others = set(psutil.Process().children(recursive=True))
        self.direct = self.proxy = None  # Redis's own URL, and what stands in front of it
        self.thaws = []
        self.expected = defaultdict(dict)  # batch -> row -> its outcome, if that is not its text
        self.rows_rerun = self.rows_retried = 0

    def victim(self, part):
        found = []
        for process in set(psutil.Process().children(recursive=True)) - self.others:
            with suppress(psutil.Error):
                running = process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
                if running and ALL_PARTS[part](process):
                    found.append(process)
        return random.choice(found) if found else None

    def strike(self, action, process, seconds):
        def send(number):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

        send(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        if action == "freeze":
            self.thaws.append(threading.Timer(seconds, send, [signal.SIGCONT]))
            self.thaws[-1].start()

    def submit(self, url, number, size, action, first):
        """Submit as a cron job would: by key, again and again until it succeeds."""
        rows = rows_of(number, size)
        rows[0] |= first
        path = write_rows(self.folder / "in.jsonl", rows)
        arguments = [BATCHMILL, "submit", "--model", "m", "--key", str(number), "--redis", url]

        def strike_in_mid_upload():
            """A command whose very first call gets no reply ends at once, before it is struck."""
            process = psutil.Popen(
                [*arguments, "/dev/stdin"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
            )
            struck = False
            with suppress(BrokenPipeError), process.stdin as pipe:  # an open pipe keeps it waiting
                pipe.write(path.read_bytes() + b"\n" * (1 << 17))
                pipe.flush()
                self.strike(action, process, 2)
                struck = True
            process.wait()
            return struck

        def attempt():
            return subprocess.run([*arguments, path], capture_output=True, text=True).stdout.strip()

        if action:
            until(strike_in_mid_upload, PATIENCE)
        return until(attempt, PATIENCE)

    def fault(self, client, url, number, size, action, part):
        delay = self.random.uniform(0, 0.5)
        seconds = self.random.uniform(1, self.longest_freeze)
        if part == "replica":  # outlast its leases, so that it wakes up stale
            seconds += LEASE_SECONDS
        if (action, part) == ("damage", "rows"):
            return self.submit_damaged(client, number, size)
        if part == "during a retry":
            return self.kill_a_retry(client, number, size)
        first = {}
        if action == "row":
            first, self.expected[number][0] = BAD_ROWS[part]
        to_client = action if part == "client" else None
        batch = client.batch(self.submit(url, number, size, to_client, first))
        if action == "damage":
            self.damage_results_and_retry(batch)
        elif part == "during the migration":  # in a Redis and a working folder of its own
            module = [sys.executable, "-m", "tests.chaos.migration"]
            seed = str(self.random.randrange(1 << 32))
            subprocess.run(
                [*module, seed], cwd=ROOT, stdout=subprocess.DEVNULL, check=True, timeout=PATIENCE
            )
        elif part in PARTS and not to_client:
            until(lambda: batch.status().succeeded, PATIENCE)
            time.sleep(delay)
            if action == "fail over":
                with failed_over(self.proxy, self.folder):
                    so_far = batch.status().succeeded
                    until(lambda: batch.status().succeeded > min(so_far, size - 1), PATIENCE)
            else:
                self.strike(action, until(lambda: self.victim(part), PATIENCE), seconds)
        return batch

    def damage(self, batch, kind):
        """Returns the indexes of the rows in the parcel that it has struck."""
        objects = Objects(self.direct, batch, self.folder / "storage")
        until(objects.all_sealed, PATIENCE)
        lost = sorted(each.index for each in objects.rows_in(0))
        objects.harm(kind, 0, self.random.choice(list(HARMS.values())), self.random)
        return lost

    def submit_damaged(self, client, number, size):
        publish = StagedBatch.publish

        async def damage_first(staged, *arguments):
            await staged.stage(leaving=0)
            self.expected[number] = dict.fromkeys(self.damage(staged.id, "rows"), "row_damaged")
            return await publish(staged, *arguments)

        with mock.patch.object(StagedBatch, "publish", damage_first):
            return client.submit(rows_of(number, size), model="m", key=str(number))

    def damage_results_and_retry(self, batch):
        batch.wait(3 * PATIENCE)
        lost = self.damage(batch.id, "results")
        assert [r.line - 1 for r in batch.results() if r.error] == lost
        batch.retry()
        self.rows_rerun += len(lost)

    def kill_a_retry(self, client, number, size):
        """Every other row is cut short, and passes `check` only with the retry's setting."""
        rows = rows_of(number, size)
        for chosen in rows[1::2]:
            chosen["max_tokens"] = 1
        batch = client.submit(rows, model="m", key=str(number))
        batch.wait(3 * PATIENCE)
        first = list(batch.results())
        assert ["truncated" in r.flags for r in first] == [n % 2 == 1 for n in range(size)]

        parcels = Objects(self.direct, batch.id, self.folder / "storage").parcels
        longer = ("--flag", "truncated", "--set", "max_tokens=100")
        reopened = self.random.randint(1, max(1, parcels // 4))
        # Not through the proxy: were its first reply lost, it would end before it is killed.
        kill_after("reopen", reopened, "retry", batch.id, *longer, "--redis", self.direct)
        left = batch.status()
        assert left.retrying and 0 < left.pending < size // 2, left

        status = batch.wait(3 * PATIENCE)
        assert list(batch.results())[::2] == first[::2]
        assert status.replaced_usage == sum((r.usage for r in first[1::2]), batchmill.Usage())
        assert not status.flags.get("truncated")
        self.rows_retried += size // 2
        return batch


def rows_of(batch, size):
    return [row(text_of(batch, n), custom_id=str(n), temperature=0) for n in range(size)]


def text_of(batch, number):
    """Every fourth row has twins, and in a large batch the last value fills several parcels."""
    if number % 4 == 3:
        return f"batch {batch} value {min(number // 16, 100)}"
    return f"batch {batch} row {number}"


def check(batch, number, size, followed, expected):
    """Returns the batch's results, after checking them against its rows and its counters."""
    results = list(batch.results())
    assert [(r.custom_id, r.content or r.error.code) for r in results] == [
        (str(n), expected.get(n, text_of(number, n))) for n in range(size)
    ], [r.error for r in results if r.error][:3]
    assert sorted(followed, key=lambda r: r.line) == results
    status, failed = batch.status(), sum(bool(r.error) for r in results)
    assert (status.state, status.succeeded, status.failed) == ("completed", size - failed, failed)
    assert status.usage == sum((r.usage for r in results), batchmill.Usage())
    shared = [r.usage for r in results if r.shared]
    assert (status.shared, status.shared_usage) == (len(shared), sum(shared, batchmill.Usage()))
    assert shared
    return results


def run(folder, rows, faults, seed, longest_freeze=30, kinds=KINDS):
    started = time.monotonic()
    chaos = Chaos(folder, seed, longest_freeze)
    plan = []
    while len(plan) < faults:
        plan += chaos.random.sample(kinds, len(kinds))
    sizes = [len(range(n, rows, faults)) for n in range(faults)]
    engine = {"process": True, "seconds": 0.1}
    model = ModelConfig(MODEL, engine=engine, replicas=Replicas(min=2), stall_seconds=4)

    with ExitStack() as stack:
        followers = stack.enter_context(ThreadPoolExecutor(faults))
        direct = stack.enter_context(private_redis(folder))
        real = (folder / SOCKET_NAME).resolve()
        proxy = stack.enter_context(LossyProxy(real.with_name("lossy"), real, random.Random(seed)))
        url, chaos.direct, chaos.proxy = socket_url(proxy.socket), direct, proxy
        client = stack.enter_context(batchmill.Client(url))
        use_storage(client, str(folder / "storage"))
        config = ServiceConfig({"m": model})
        service = stack.enter_context(LocalRay(config, url, folder, replica=REPLICA))
        stack.callback(lambda: [thaw.join() for thaw in chaos.thaws])
        service.wait_until_ready()

        proxy.chance = 0.01
        batches, following = [], []
        for number, (size, (action, part)) in enumerate(zip(sizes, plan, strict=False)):
            batches.append(chaos.fault(client, url, number, size, action, part))
            following.append(followers.submit(list, batches[-1].as_completed()))
            print(f"{time.monotonic() - started:4.0f} s  {action} {part}", flush=True)
        followed = [future.result(3 * PATIENCE) for future in following]
        for thaw in chaos.thaws:  # stale replicas get their chance to do harm
            thaw.join()

        attempts, errors, total = Counter(), Counter(), batchmill.Usage()
        for n, batch in enumerate(batches):
            total += batch.status().replaced_usage
            for result in check(batch, n, sizes[n], followed[n], chaos.expected[n]):
                attempts[result.attempts] += 1
                errors.update([result.error.code] if result.error else [])
                total += result.usage
        answers = rows - errors.total() + chaos.rows_rerun + chaos.rows_retried
        assert [(each.succeeded, each.usage) for each in client.usage(by=[])] == [(answers, total)]
        shared = sum(batch.status().shared for batch in batches)
        assert {status.id for status in client.batches()} == {batch.id for batch in batches}

        for batch in batches:
            batch.delete()
        raw = stack.enter_context(redis.Redis.from_url(direct, decode_responses=True))
        for staged in raw.zrange("batchmill:expiry", 0, -1):  # of killed clients; skip their wait
            raw.zadd("batchmill:expiry", {staged: 0}, xx=True)
        until(lambda: not leftover_keys(raw), PATIENCE)
        assert list((folder / "storage").iterdir()) == []
        service.check()
    return {
        "rows": rows,
        "faults": dict(sorted(Counter(" ".join(kind) for kind in plan[:faults]).items())),
        "shared": shared,
        "replies_dropped": proxy.dropped,
        "errors": dict(errors),
        "damaged_results_rerun": chaos.rows_rerun,
        "rows_of_killed_retries": chaos.rows_retried,
        "rows_by_attempts": dict(sorted(attempts.items())),
        "seconds": round(time.monotonic() - started),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rows", "faults", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    scratch = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"logs are in {scratch}")
    print(json.dumps(run(scratch, **vars(parser.parse_args())), indent=2))
