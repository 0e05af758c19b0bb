"""Kills a row program, the API, Redis or a replica at random points, and checks the table.

    python -m tests.chaos.programs --rows 20000 --faults 24 --seed 1

A program that is killed is started again, over the other transport. No other kill may end it.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from batchmill.config import HttpConfig, ServiceConfig
from batchmill.config.model import ModelConfig, Replicas
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis
from tests.chaos.harness import PATIENCE, Chaos
from tests.support.queue import MODEL, ROOT, until
from tests.support.simulated import REPLICA


class Runs:
    def __init__(self, folder, rows, places):
        """`places` are environments that each say where the queue is."""
        self.folder, self.rows, self.places = folder, rows, cycle(places)

    def start(self, cache):
        command = [sys.executable, "-m", "tests.chaos.row_program", self.folder, str(self.rows)]
        self.place = next(self.places)
        return subprocess.Popen([*command, cache], cwd=ROOT, env=os.environ | self.place)

    def table(self, process, cache):
        assert process.wait(3 * PATIENCE) == 0
        return json.loads((self.folder / f"{cache}.json").read_text())

    def log(self, cache):
        path = self.folder / f"{cache}.log"
        return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def recorded(self, cache):
        return len({number for event, number in self.log(cache) if event == "recorded"})


def disturb(runs, faults, kill, draw):
    """`kill` ends a part by its name. Each fault waits until this run has got somewhere new."""
    calm = runs.table(runs.start("calm"), "calm")
    process, struck, so_far = runs.start("shaken"), Counter(), 0
    marks = sorted(draw.sample(range(1, runs.rows * 9 // 10), len(faults)))
    try:
        for part, mark in zip(faults, marks, strict=True):
            wanted = min(max(mark, so_far + 1), runs.rows)
            until(lambda: process.poll() or runs.recorded("shaken") >= wanted, PATIENCE)  # noqa: B023
            time.sleep(draw.uniform(0, 0.1))
            if process.poll() is not None:
                break
            struck[f"{part}, with {'HTTP' if 'BATCHMILL_URL' in runs.place else 'Redis'}"] += 1
            if part == "program":
                process.kill()
                process.wait()
                process = runs.start("shaken")
            else:
                kill(part)
            so_far = runs.recorded("shaken")
        shaken = runs.table(process, "shaken")
    finally:
        process.kill()

    assert shaken | {"drawn": None} == calm | {"drawn": None}
    assert {*shaken["fits"]} == {True, None}
    recorded, cut_short = set(), -runs.rows
    for event, number in runs.log("shaken"):
        assert event == "recorded" or number not in recorded, f"the step of {number} ran again"
        recorded |= {number} if event == "recorded" else set()
        cut_short += event == "ran"
    assert runs.table(runs.start("shaken"), "shaken") == shaken
    return {"faults": dict(sorted(struck.items())), "steps_killed_before_recording": cut_short}


def run(folder, rows, faults, seed):
    started, draw, chaos = time.monotonic(), random.Random(seed), Chaos(folder, seed, 1)
    plan = []
    while len(plan) < faults:
        plan += draw.sample(["program", "api", "redis", "replica"], 4)
    with socket.create_server(("127.0.0.1", 0)) as free:
        http = HttpConfig(port=free.getsockname()[1])
    model = ModelConfig(MODEL, engine={"seconds": 0.05}, replicas=Replicas(min=2))

    def kill(part):
        chaos.strike("kill", until(lambda: chaos.victim(part), PATIENCE), 0)

    with ExitStack() as stack:
        url = stack.enter_context(private_redis(folder))
        config = ServiceConfig({"m": model}, storage=str(folder / "storage"), http=http)
        stack.enter_context(LocalRay(config, url, folder, replica=REPLICA)).wait_until_ready()
        runs = Runs(folder, rows, [{"BATCHMILL_REDIS_URL": url}, {"BATCHMILL_URL": http.url}])
        report = disturb(runs, plan[:faults], kill, draw)
    return {"rows": rows, **report, "seconds": round(time.monotonic() - started)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rows", "faults", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    scratch = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"logs are in {scratch}")
    print(json.dumps(run(scratch, **vars(parser.parse_args())), indent=2))
