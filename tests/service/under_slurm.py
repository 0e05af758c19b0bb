"""The example's job array under a real Slurm, with real vLLM. It needs root: `make check-slurm`."""

import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest

from tests.deploy.kubernetes import running
from tests.support.cluster import eventually
from tests.support.models import SMALL
from tests.support.queue import BATCHMILL, MODEL, ROOT, write_rows

pytestmark = pytest.mark.timeout(2400)

TASKS, FILES, ROWS, PATIENCE = 4, 8, 80, 1500
ENGINE = json.dumps(SMALL | {"enforce_eager": True, "max_model_len": 256, "max_num_seqs": 8})
# The node claims more cores than it may have, so that all the tasks run on it at once.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=300000
PartitionName=all Nodes=ALL Default=YES
"""


def slurm(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else print(done.stderr) or ""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "run it as `make check-slurm` does"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm resolves no name unless the machine has an address that is not the loopback's.
    subprocess.run(["ip", "address", "add", "10.77.1.1/32", "dev", "lo"], check=True)
    (folder := tmp_path / "slurm").mkdir()
    (folder / "spool").mkdir()
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
    (folder / "key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", str(Path(BATCHMILL).parent), os.pathsep)
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files]
    with ExitStack() as stack:
        stack.enter_context(running(munge, folder / "munged.log"))
        eventually((folder / "munge.sock").exists, 30)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(running([daemon, "-D"], folder / f"{daemon}.log"))
        eventually(lambda: slurm("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield
        slurm("scancel", "--partition=all")
        eventually(lambda: not slurm("squeue", "--noheader"), 90)


def test_four_tasks_on_one_node_write_each_row_once_though_one_is_requeued(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for file in range(FILES):
        write_rows(Path(f"in/{file}.jsonl"), [{"n": file * ROWS + n} for n in range(ROWS)])
    job = slurm(
        *("sbatch", "--parsable", f"--array=0-{TASKS - 1}", "--gres=none", "--output=%a.log"),
        *(ROOT / "examples/job_array.sbatch", "in/*.jsonl", "-o", "out/", "--model", MODEL),
        *("--prompt", "Count on from {{ n }}.", "--set", "max_tokens=12", "--engine-args", ENGINE),
    )
    eventually(lambda: slurm("squeue", "-h", "-o%T").split() == ["RUNNING"] * TASKS, 60)

    def answered():
        log = Path("1.log").read_text() if Path("1.log").exists() else ""
        return max(map(int, re.findall(r'"done": (\d+)', log)), default=0)

    share = FILES * ROWS // TASKS
    eventually(lambda: answered() >= share // 3, PATIENCE)
    before = answered()
    assert before < share
    slurm("scontrol", "requeue", f"{job}_1")
    eventually(lambda: slurm("squeue", "-h", "-o%T", f"--jobs={job}_1") == "PENDING", 90)
    slurm("scontrol", "update", f"JobId={job}_1", "StartTime=now")
    eventually(lambda: not slurm("squeue", "--noheader"), PATIENCE)

    print(Path("1.log").read_text())
    ended = re.findall(r"JobState=(\w+).*?Restarts=(\d)", slurm("scontrol", "show", "job"), re.S)
    assert sorted(ended) == [("COMPLETED", "0")] * (TASKS - 1) + [("COMPLETED", "1")]
    table = pyarrow.parquet.read_table("out/").to_pydict()
    assert sorted(table["n"]) == list(range(FILES * ROWS))
    assert all(table["content"])
    assert Path("out/_manifest.json").exists()
    assert int(re.findall(r'"reused": (\d+)', Path("1.log").read_text())[-1]) >= before
    left = [
        p for p in psutil.process_iter(["environ"]) if "SLURM_JOB_ID" in (p.info["environ"] or {})
    ]
    assert left == []
