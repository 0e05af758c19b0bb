"""A data set in a real S3 server, whose objects are files under `bucket`."""

import os
import random
import signal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.folders import lines_of, manifest_of, parts_of
from tests.support.processes import Watched, free_port, program, server
from tests.support.queue import BATCHMILL, command, until

pytestmark = pytest.mark.slow

SHARDS, ROWS = 100, 24  # which makes two windows
OUT = "bucket/out"


@pytest.fixture
def environment(tmp_path):
    Path("bucket/in").mkdir(parents=True)
    for number in range(SHARDS):
        ids = range(number * ROWS, (number + 1) * ROWS)
        table = pyarrow.table({"id": ids, "text": [f"row {id}" for id in ids]})
        pyarrow.parquet.write_table(table, f"bucket/in/{number:03}.parquet")
    address = f"127.0.0.1:{(port := free_port())}"
    arguments = [program("rclone"), "serve", "s3", ".", "--addr", address, "--config", ""]
    with server([*arguments, "--auth-key", "key,secret"], port, tmp_path):
        yield os.environ | {
            "FSSPEC_S3_ENDPOINT_URL": f"http://{address}",
            "FSSPEC_S3_KEY": "key",
            "FSSPEC_S3_SECRET": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def test_a_job_that_is_killed_five_times_ends_with_each_row_once(environment, rig, served, url):
    """It is killed twice while rows run, and three times while parts and their keys are written."""
    (engine,) = rig.engines.values()
    job = ["run", "s3://bucket/in/*.parquet", "-o", "s3://bucket/out/", "--url", url]
    job += ["--model", "m", "--prompt", "{{ text }}", "--columns", "id,content"]

    def objects():
        return sum(len(names) for _, _, names in os.walk(OUT))

    draw = random.Random(27)
    moments = [(lambda: engine.sequences, n) for n in sorted(draw.sample(range(1, 1500), 2))]
    moments += [(objects, n) for n in sorted(draw.sample(range(2, 140), 3))]
    for measure, target in moments:
        with Watched([BATCHMILL, *job], Path("log"), env=environment) as run:
            run.event("folder_opened")
            until(lambda: measure() >= target or run.process.poll() is not None)  # noqa: B023
        assert run.process.returncode == -signal.SIGKILL, run.log.read_text()
        ids = [id for part in parts_of(OUT) for id in pyarrow.parquet.read_table(part)["id"]]
        assert len(ids) == len(set(ids))
    done = command(*job, env=environment)
    assert done.returncode == 0, done.stderr
    assert lines_of(OUT) == [{"id": id, "content": f"row {id}"} for id in range(SHARDS * ROWS)]
    assert [part["finished"] for part in manifest_of(OUT)["parts"]] == [True] * SHARDS
    assert (objects(), list(served.batches())) == (2 * SHARDS + 1, [])
