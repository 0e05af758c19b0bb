"""Leaves work half done in Redis, a storage and a `run` state folder, and finishes it later.

At a release that changes what is stored, save a sample for later releases to open:

    python -m tests.compatibility.stored_data tests/compatibility/formats/NUMBER REDIS_SERVER

Give it the oldest redis-server that is supported, because that cannot read a newer one's dump.
The model repeats its prompt, so that answers are the same on every machine.
"""

import asyncio
import json
import lzma
import shutil
import sys
import tarfile
import tempfile
import time
from contextlib import chdir, closing
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
import msgspec
import redis
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

import batchmill
from batchmill.cli import app, progress
from batchmill.store import activity, leases, tickets
from batchmill.store.connection import Connection
from batchmill_router.local import service
from batchmill_router.local.private_redis import private_redis
from tests.support import queue
from tests.support.http import ADA, jsonl, running_api
from tests.support.queue import (
    Rig,
    RigService,
    json_lines,
    numbered,
    row,
    until,
    use_storage,
    write_rows,
)

ANY = "<differs from run to run>"
HELD = row("hold go")  # runs until the file `go` exists
RUN = ["run", "in.jsonl", "-o", "out.jsonl", "--config", "run.yaml", "--set", "max_tokens=40"]
RUN_CONFIG = "models: {m: {source: ./model, engine: {dtype: float32}, profile: {stop: [END]}}}"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text('{"eos_token_id": 257}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def on_store(url, work):
    async def connected():
        connection = Connection(url)
        try:
            return await work(connection)
        finally:
            await connection.close()

    return asyncio.run(connected())


def run_command():
    with mock.patch.object(service, "LocalRay", partial(RigService, [])):
        return CliRunner().invoke(app, RUN, catch_exceptions=False)


def interrupt_a_run():
    def watch(batch, _):
        until(lambda: batch.status().pending == 3)
        raise KeyboardInterrupt

    rows = [*numbered(20), HELD, "{oops", row("long " * 900), HELD, row("x END y"), HELD]
    write_rows(Path("in.jsonl"), rows)
    Path("run.yaml").write_text(RUN_CONFIG)
    with mock.patch.object(progress, "watch", watch):
        assert run_command().exit_code == 130


def end_some_batches(client, http):
    rows = [row("café 文", metadata={"gold": 1.5}), row("cut short", max_tokens=3), "{oops"]
    client.submit(rows, key="in Redis", owner="bob", priority=3).wait()
    records, schema = [{"text": '{"n": 1}'}], {"properties": {"n": {"type": "integer"}}}
    client.submit(records, prompt="{{ text }}", schema=schema, key="table").wait()

    use_storage(client, "file://storage")  # relative, so that the sample can move
    cancelled = client.submit([row("quick"), HELD], model="alias", key="cancelled")
    until(lambda: cancelled.status().succeeded)
    cancelled.cancel()

    upload = {"file": ("in.jsonl", jsonl([*numbered(3), row("x", n=0)]))}
    file = http.post("files", data={"purpose": "batch"}, files=upload).json()["id"]
    asked = {"input_file_id": file, "endpoint": "/v1/chat/completions", "completion_window": "1h"}
    batch = http.post("batches", json=asked | {"metadata": {"team": "a"}}).json()["id"]
    until(lambda: http.get(f"batches/{batch}").json()["status"] == "completed")
    return tickets.BatchRequest(**asked)


def interrupt_a_service(url):
    """Returns where an HTTP client has got to in a running batch."""
    with (
        closing(Rig(url)) as rig,
        batchmill.Client(url) as client,
        redis.Redis.from_url(url) as raw,
    ):
        replica = rig.add_replica()
        with running_api(url) as base_url, httpx.Client(base_url=base_url, headers=ADA) as http:
            order = end_some_batches(client, http)
            counting = row("count to the seed", seed=2, n=3, max_tokens=12)
            retried = client.submit([counting, *numbered(70)], key="retried")
            retried.wait()
            rows = [HELD if n % 20 == 1 else each for n, each in enumerate(numbered(200))]
            running = client.submit(rows, owner="ada", key="running")
            until(lambda: running.status().pending == 10)
            page = http.get(f"batches/{running.id}/results", params={"limit": 182}).json()
        rig.stop_replica(replica)

        # One parcel had a row in an engine that died, and a replica that is lost holds the next.
        first, *_ = on_store(url, lambda store: leases.claim(store, ["m"], "lost", 2)).parcels
        suspects = {first.lease: {first.done.index("0"): leases.Suspicion(1, 2)}}
        on_store(url, lambda store: leases.release(store, [first.lease], suspects))
        retried.retry(flags=["truncated"], overrides={"max_tokens": 50})
        client.submit(numbered(5), key="queued")
        century = {"key": None, "window_seconds": 100 * 365 * 86400, "keep_seconds": None}
        ticket = on_store(url, lambda store: tickets.create(store, "ada", order, **century))
        on_store(
            url, lambda store: activity.save_speed(store, "m", activity.ModelSpeed(2.5, 90.0, 83))
        )
        raw.save()
    read = [line["custom_id"] for line in page["data"]]
    return {"batch": running.id, "cursor": page["cursor"], "read": read, "ticket": ticket}


def write_sample():
    """Fills the working folder."""
    write_model(Path("model"))
    interrupt_a_run()
    with tempfile.TemporaryDirectory() as folder, private_redis(Path(folder)) as url:
        Path("http_client.json").write_text(json.dumps(interrupt_a_service(url)))
        shutil.copy(Path(folder, "dump.rdb"), ".")
    for log in Path().rglob("*.log"):
        log.unlink()


def stored_batches(client, url):
    found = {}
    for status in client.batches():
        about = msgspec.to_builtins(status)
        for of_the_moment in ("waiting", "rows_per_second", "seconds_left"):
            del about[of_the_moment]
        printed = CliRunner().invoke(
            app, ["results", status.id, "--redis", url, "--raw", "-o", "r"]
        )
        assert printed.exit_code == 0, printed.output
        if status.total:  # the first release did not list one whose file had failed validation
            found[status.id] = {"status": about, "results": json_lines(Path("r").read_text())}
    return found


def finish_over_http(url, client):
    state = json.loads(Path("http_client.json").read_text())
    with running_api(url) as base_url, httpx.Client(base_url=base_url, headers=ADA) as http:
        until(lambda: http.get(f"batches/{state['ticket']}").json()["status"] == "completed")
        for status in list(client.batches()):
            client.batch(status.id).wait(120)
        page = http.get(f"batches/{state['batch']}/results", params={"after": state["cursor"]})
        batches = http.get("batches").json()["data"]
        files = http.get("files", params={"purpose": "batch"}).json()["data"]
        return {
            "read": sorted(state["read"] + [line["custom_id"] for line in page.json()["data"]]),
            "batches": [{k: v for k, v in b.items() if k != "batchmill"} for b in batches],
            "files": [[file, http.get(f"files/{file['id']}/content").text] for file in files],
            "outputs": [
                json_lines(http.get(f"files/{batch['output_file_id']}/content").text)
                for batch in batches
                if batch["input_file_id"]
            ],
        }


def finish_the_service():
    # Redis takes a dump for its append-only file, as when a backup is restored.
    Path("queue").mkdir()
    shutil.copy("dump.rdb", "queue/appendonly.aof")
    with private_redis(Path("queue").resolve()) as url, batchmill.Client(url) as client:
        seen = {"before": stored_batches(client, url)}
        with closing(Rig(url)) as rig:
            rig.add_replica()
            seen["http"] = finish_over_http(url, client)
        seen["after"] = stored_batches(client, url)
        seen["usage"] = client.usage(by=["owner", "model"])
        seen["speeds"] = on_store(url, lambda store: activity.read(store, {"m": "m"})).speeds
        seen["same key"] = client.submit(numbered(5), key="queued").id
        (table,) = [status.id for status in client.batches() if status.key == "table"]
        CliRunner().invoke(app, ["results", table, "--redis", url, "-o", "table.csv"])
        seen["table"] = Path("table.csv").read_text("utf-8-sig").splitlines()
    return msgspec.to_builtins(seen)


def finish_sample(archive):
    """What this release makes of a sample, as JSON values."""
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.object(queue, "MODEL", "./model"),
    ):
        with tarfile.open(archive) as sample:
            sample.extractall(filter="data")
        Path("go").touch()
        run = {
            "exit": run_command().exit_code,
            "results": json_lines(Path("out.jsonl").read_text()),
        }
        return {"run": run, **finish_the_service()}


def common_part(one, other):
    """What two runs agree on. That leaves out the ids and times of what they made themselves."""
    if isinstance(one, dict):
        return {key: common_part(one[key], other[key]) for key in one}
    if isinstance(one, list):
        return [common_part(*pair) for pair in zip(one, other, strict=True)]
    return one if one == other else ANY


def main(out, redis_server):
    out.mkdir(parents=True, exist_ok=True)
    archive = out / "sample.tar.xz"
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.object(queue, "MODEL", "./model"),
        mock.patch(f"{private_redis.__module__}.find_redis_server", lambda: redis_server),
    ):
        write_sample()
        with tarfile.open(archive, "w:xz") as sample:
            sample.add(".")
    runs = []
    for _ in range(2):
        time.sleep(leases.LEASE_SECONDS + 1)
        runs.append(finish_sample(archive))
    with lzma.open(out / "expected.json.xz", "wt") as file:
        json.dump(common_part(*runs), file)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
