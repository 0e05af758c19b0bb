"""Running a table again after 1% of its rows have changed, beside Curator.

Each has its server up, on the same paced engine, and the whole of the user's command is timed.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec
import pyarrow
from pyarrow import parquet

from benchmarks import paced, workloads
from benchmarks.contenders import BATCHMILL, separate_peer
from benchmarks.paced_servers import MODEL, Server, server_with_storage, vllm_server
from benchmarks.release import OURS, PYTHON, ROOT, environment_for
from benchmarks.rounds import Figures, Results, Target, alternate, print_table, ratios
from benchmarks.setting import Setting

ROWS, OUTPUT_TOKENS = 20_000, 4
THEIRS = "Curator"
FIRST, SAME, CHANGED = "the first run", "no row has changed", "1% of the rows have changed"
# Curator's script turns off what it would send or fetch. This holds even if that misses something.
ONLY_LOOPBACK = (
    *("unshare", "--net", *(["--map-root-user"] if os.getuid() else [])),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)

Command = Callable[[str, str], list[str]]  # from the paths of the input and the output


def compare(setting: Setting) -> list[Target]:
    command = [*PYTHON, "-m", __name__, msgspec.json.encode(setting).decode(), str(ROWS)]
    if "curator" not in setting.without:
        separate_peer("curator")
        command = [*ONLY_LOOPBACK, *command]
    # `subprocess.run` would kill it at Ctrl-C, before it had stopped its servers.
    with subprocess.Popen(command, env=environment_for(ROOT), stdout=subprocess.PIPE) as child:
        printed, _ = child.communicate()
    if child.returncode:
        sys.exit("cache-rerun failed; beside Curator, it needs Linux's `unshare` and `ip`")
    found: dict[str, Results] = json.loads(printed)
    for case, results in found.items():
        print_table(f"A table of {ROWS:,} short labels, `h100-8b`: {case}", results)
    if THEIRS not in found[CHANGED]:
        return []
    gains = ratios(found[CHANGED], "s", THEIRS, OURS)
    return [Target("A rerun with 1% of rows changed: times as fast as Curator", gains, "≥ 10")]


class Job:
    """One contender's table, which goes through the same changes as the other's."""

    def __init__(self, server: Server, command: Command, texts: list[str], folder: Path) -> None:
        self._server, self._command, self._texts = server, command, list(texts)
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._draw = random.Random(0)
        self.answers: list[list[str]] = []  # of each run

    def run(self, changes: int = 0) -> Figures:
        # The paced worker's answer follows from a prompt's length, so a stale answer shows.
        changed = self._draw.sample(range(len(self._texts)), changes)
        for row in changed:
            self._texts[row] = f"Revised: {self._texts[row]}"
        source, output = self._folder / "in.parquet", self._folder / "out.parquet"
        ids = list(range(len(self._texts)))
        parquet.write_table(pyarrow.table({"id": ids, "text": self._texts}), source)

        command = self._command(str(source), str(output))
        home = {"HOME": str(self._folder), "CURATOR_CACHE_DIR": str(self._folder / "cache")}
        with (log := self._folder / "log").open("w") as file:
            began = time.time()
            done = subprocess.run(command, env=os.environ | home, stdout=file, stderr=file)
            seconds = time.time() - began
        if done.returncode:
            sys.exit(log.read_text()[-5000:])

        self._check(parquet.read_table(output).sort_by("id").to_pydict(), changed)
        steps = self._server.steps_since(began)
        return {
            "s": seconds,
            "rows sent to the engine": sum(step.new_sequences for step in steps),
            "s of steps": sum(step.end - step.start for step in steps),
        }

    def _check(self, table: dict[str, list[str]], changed: list[int]) -> None:
        if table["text"] != self._texts or not all(table["content"]):
            sys.exit("an output does not have each row of its input once, with an answer")
        self.answers.append([answer.strip() for answer in table["content"]])
        pairs = zip(*self.answers[-2:], strict=True)
        if [row for row, pair in enumerate(pairs) if pair[0] != pair[-1]] != sorted(changed):
            sys.exit("the answers that changed are not those of the rows that did")


def _measure(setting: Setting, rows: int) -> dict[str, Results]:
    requests = workloads.labels(rows, OUTPUT_TOKENS)
    texts = [request["messages"][1]["content"] for request in requests]
    fields = dict(requests[0])
    system = fields.pop("messages")[0]["content"]
    engine = paced.ENGINE | setting.engine

    def batchmill_run(source: str, output: str) -> list[str]:
        command = [BATCHMILL, "run", source, "-o", output, "--url", ours.url, "--model", MODEL]
        command += ["--system", system, "--prompt", "{{ text }}"]
        return command + [f"--set={name}={json.dumps(value)}" for name, value in fields.items()]

    def curator(source: str, output: str) -> list[str]:
        script = separate_peer("curator")
        return [*script, theirs.url, MODEL, system, json.dumps(fields), source, output]

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        ours = stack.enter_context(server_with_storage(setting.folder, engine))
        jobs = {OURS: Job(ours, batchmill_run, texts, folder)}
        if "curator" not in setting.without:
            named = engine | {"served_model_name": MODEL}
            theirs = stack.enter_context(vllm_server(setting.folder, named))
            jobs[THEIRS] = Job(theirs, curator, texts, folder)

        def timed(changes: int, rounds: int) -> Results:
            return alternate({n: partial(job.run, changes) for n, job in jobs.items()}, rounds)

        # That nothing is sent while no row has changed shows that each one's cache is on.
        found = {FIRST: timed(0, 1), SAME: timed(0, 1), CHANGED: timed(rows // 100, setting.rounds)}
    if any(job.answers != jobs[OURS].answers for job in jobs.values()):
        sys.exit(f"{OURS} and {THEIRS} wrote different answers")
    return found


if __name__ == "__main__":
    print(json.dumps(_measure(msgspec.json.decode(sys.argv[1], type=Setting), int(sys.argv[2]))))
