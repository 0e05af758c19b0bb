"""Leaves work half done in Redis, a storage and a `run` state folder, and finishes it later.

At a release that changes what is stored, save a sample for later releases to open:

    python -m tests.compatibility.stored_data tests/compatibility/samples/COMMIT REDIS_SERVER

Give it the oldest redis-server that is supported, because that cannot read a newer one's dump.
The model repeats its prompt, so that answers are the same on every machine.
"""

import asyncio
import json
import lzma
import shutil
import struct
import sys
import tarfile
import tempfile
import time
from contextlib import chdir, closing, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
import msgspec
import redis
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

import batchmill
from batchmill.cli import app, progress
from batchmill.config.model import ProfileConfig
from batchmill.store import activity, leases, tickets
from batchmill.store.connection import Connection
from batchmill.submit import packing
from batchmill_router.local import service
from batchmill_router.local.private_redis import private_redis
from batchmill_workers.engines import Pooled, Pooler
from tests.chaos.dying import kill_after
from tests.support import queue, simulated
from tests.support.http import ADA, ENDED, jsonl, running_api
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
RUN_CONFIG = """
models:
  m: {source: ./model, engine: {dtype: float32}, profile: {stop: [END]}, defaults: {top_p: 0.5}}
"""
POOLERS = ("embed", "rerank")  # models that are named after their tasks
NAMES = {"alias": "m"} | {name: name for name in ("m", "other", "tuned", *POOLERS)}
CENTURY_MS = 100 * 365 * 86_400_000
TABLE = "id,text\na,café\nb,mill\nc,weir\n".encode()
LONGER = {"flags": ["truncated"], "overrides": {"max_tokens": 50}}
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


async def responder(name, config, usual=simulated.responder):
    """The model `tuned` has defaults. A pooler's output is made from the length of its input."""
    config = replace(config, profile=ProfileConfig(), defaults={})  # as when the samples were made
    if name == "tuned":
        config = replace(config, defaults={"top_p": 0.5})
    engine = simulated.SimulatedEngine(config)

    async def pool(given, urgent):
        await engine.obey(*engine.tokenizer.decode(given.ids).partition(" ")[::2])
        return Pooled(struct.pack("<2f", len(given.ids), 0.5))

    if name in POOLERS:
        tokenizer = mock.MagicMock(backend_tokenizer=engine.tokenizer, model_input_names=[])
        engine.info = replace(engine.info, tokenizer=tokenizer, pooler=Pooler(name, 2, False, pool))
    with mock.patch.object(simulated, "SimulatedEngine", lambda _: engine):
        return await usual(name, config)


@contextmanager
def in_new_folder():
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.object(queue, "MODEL", "./model"),
        mock.patch.object(simulated, "responder", responder),
    ):
        yield


def embedding(texts):
    return {"url": "/v1/embeddings", "body": {"input": texts}}


def add_replicas(rig):
    models = sorted(set(rig.service.names.values()))
    return [rig.add_replica(model, stall_seconds=300) for model in models]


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
    def watching(batch, _):
        until(lambda: batch.status().pending == 3)
        raise KeyboardInterrupt

    rows = [*numbered(20), HELD, "{oops", row("long " * 900), HELD, row("x END y"), HELD]
    write_rows(Path("in.jsonl"), rows)
    Path("run.yaml").write_text(RUN_CONFIG)
    with mock.patch.object(progress, "watching", watching):
        assert run_command().exit_code == 130


def end_some_batches(client):
    submit = partial(client.submit, model="m")
    rows = [row("café 文", metadata={"gold": 1.5}), row("cut short", max_tokens=3), "{oops"]
    submit(rows, key="in Redis", owner="bob", priority=3).wait()
    records, schema = [{"text": '{"n": 1}'}], {"properties": {"n": {"type": "integer"}}}
    submit(records, prompt="{{ text }}", schema=schema, key="table").wait()

    use_storage(client, "file://storage")  # relative, so that the sample can move
    submit(numbered(2), owner="ada", key="twice").wait()
    submit([embedding(["a", "mill"]), embedding("weir")], model="embed", key="embedded").wait()
    cancelled = submit([row("quick"), HELD], model="alias", key="cancelled")
    until(lambda: cancelled.status().succeeded)
    cancelled.cancel()


def retry_on_another_model(client):
    """Its one parcel has rows that stay, that have run again, and that are still to."""
    Path("go").touch()
    with mock.patch.object(packing, "SPREAD", 1):
        rows = [row("cut short", max_tokens=2), HELD | {"max_tokens": 2}, row("whole")]
        moved = client.submit(rows, model="m", owner="ada", key="moved")
    moved.wait()
    Path("go").unlink()
    moved.retry(**LONGER, model="other")
    until(lambda: moved.status().pending == 1)


def leave_half_done(client):
    for model, rows in {
        "embed": [embedding("a mill"), embedding("hold go")],
        "tuned": [row("quick"), HELD],
    }.items():
        batch = client.submit(rows, model=model, key=f"half {model}")
        until(lambda batch=batch: batch.status().succeeded)


def make_uploads(http, claim):
    """Returns each one's request, by its name. `claim` stands in for the validators' own."""
    made = {}

    def create(name, content, end, filename="in.jsonl", key=None, **options):
        file = http.post("files", data={"purpose": "batch"}, files={"file": (filename, content)})
        body = {"input_file_id": file.json()["id"], "endpoint": "/v1/chat/completions"}
        body |= {"completion_window": "1h", "model": "m", **options}
        headers = {"idempotency-key": key} if key else {}
        id = http.post("batches", json=body, headers=headers).json()["id"]
        made[name] = {"id": id, "json": body, "headers": headers}
        until(lambda: http.get(f"batches/{id}").json()["status"] in (end, *ENDED))
        batch = http.get(f"batches/{id}").json()
        assert batch["status"] == end, batch
        return batch

    lines, table = jsonl(numbered(2)), {"filename": "in.csv", "prompt": "Say {{ text }}/é"}
    with_error = jsonl([*numbered(3), row("x", n=0)])
    create("plain", with_error, "completed", key="once", metadata={"team": "a"})
    create("table", TABLE, "completed", **table, system="Be brief.", id_column="id")
    create("failed", lines * 2, "failed")
    emptied = create("emptied", lines, "completed")
    http.delete(f"files/{emptied['output_file_id']}").raise_for_status()
    until(lambda: http.get(f"batches/{emptied['id']}/results").status_code == 409)
    claim.return_value, calls = None, claim.await_count
    until(lambda: claim.await_count > calls)
    create("validating", lines, "validating")
    seed = {"overrides": {"seed": 2**62 + 1}}  # which no float can hold
    create("validating table", TABLE, "validating", key="later", limit=2, **table, **seed)
    return made


def interrupt_a_service(url):
    """Returns what its users know: their uploads, and where one has got to in a running batch."""
    with (
        closing(Rig(url, NAMES)) as rig,
        batchmill.Client(url) as client,
        redis.Redis.from_url(url) as raw,
    ):
        replicas, submit = add_replicas(rig), partial(client.submit, model="m")
        retry_on_another_model(client)
        end_some_batches(client)
        leave_half_done(client)
        counting = row("count to the seed", seed=2, n=3, max_tokens=12)
        retried = submit([counting, *numbered(6)], key="retried")
        retried.wait()
        killed = submit(numbered(6, max_tokens=2), key="killed")
        killed.wait()
        with (
            mock.patch.object(tickets, "claim", wraps=tickets.claim) as claim,
            running_api(url) as base_url,
            httpx.Client(base_url=base_url, headers=ADA) as http,
        ):
            uploads = make_uploads(http, claim)
            rows = [HELD if n % 10 == 1 else each for n, each in enumerate(numbered(100))]
            running = submit(rows, owner="ada", key="running")
            until(lambda: running.status().pending == 10)
            page = http.get(f"batches/{running.id}/results", params={"limit": 82}).json()
        for replica in replicas:
            rig.stop_replica(replica)

        # One parcel had a row in an engine that died, and a replica that is lost holds the rest.
        first, _, *_ = on_store(url, lambda store: leases.claim(store, ["m"], "lost", 10)).parcels
        suspects = {first.lease: {first.done.index("0"): leases.Suspicion(1, 2)}}
        on_store(url, lambda store: leases.release(store, [first.lease], suspects))
        retried.retry(**LONGER)
        submit(numbered(5), key="queued")
        submit([{"text": "a"}, {"text": "mill"}], embed="{{ text }}", model="embed", key="to embed")
        pair = {"query": "q", "documents": ["a", "mill"]}
        submit([{"url": "/v1/rerank", "body": pair}], model="rerank", key="to rerank")
        on_store(
            url, lambda store: activity.save_speed(store, "m", activity.ModelSpeed(2.5, 90.0, 83))
        )
        kill_after("stage", 1, "submit", "in.jsonl", "--model", "m", "--redis", url)
        longer = ("--flag", "truncated", "--set", "max_tokens=50")
        kill_after("reopen", 3, "retry", killed.id, *longer, "--redis", url)
        keep_from_expiring(raw)
        raw.save()
    return {
        "names": NAMES,
        "model": "m",
        "batch": running.id,
        "cursor": page["cursor"],
        "read": [line["custom_id"] for line in page["data"]],
        "uploads": uploads,
    }


def keep_from_expiring(raw):
    for batch in raw.zrange("batchmill:validating", 0, -1):
        raw.hincrby(b"batchmill:ticket:" + batch, "expires", CENTURY_MS)
    for batch in raw.zrange("batchmill:ticket-ages", 0, -1):
        raw.zincrby("batchmill:ticket-ages", CENTURY_MS, batch)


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
        found[status.id] = {"status": about}
        if status.total and status.has_rows:
            words = ["results", status.id, "--redis", url, "--raw", "-o", "r"]
            printed = CliRunner().invoke(app, words)
            assert printed.exit_code == 0, printed.output
            found[status.id]["results"] = json_lines(Path("r").read_text())
    return found


def finish_over_http(http, client, known):
    for status in list(client.batches()):
        until(lambda id=status.id: client.batch(id).status().done, 120)
    page = http.get(f"batches/{known['batch']}/results", params={"after": known["cursor"]})
    batches = http.get("batches").json()["data"]
    files = http.get("files", params={"purpose": "batch"}).json()["data"]
    return {
        "read": sorted(known["read"] + [line["custom_id"] for line in page.json()["data"]]),
        "batches": [{k: v for k, v in b.items() if k != "batchmill"} for b in batches],
        "files": [[file, http.get(f"files/{file['id']}/content").text] for file in files],
        "outputs": [
            json_lines(http.get(f"files/{batch['output_file_id']}/content").text)
            for batch in batches
            if batch["input_file_id"] and "output_file_id" in batch
        ],
    }


def ask_again(http, client, uploads):
    """Repeats each request that had a key, and retries each batch that was left in a retry."""
    seen = {"client's key": client.submit(numbered(2), model="m", owner="ada", key="twice").id}
    for name, upload in uploads.items():
        if upload["headers"]:
            reply = http.post("batches", json=upload["json"], headers=upload["headers"]).json()
            seen[name] = reply.get("id") or reply["error"]["code"]
    batches = {status.key: client.batch(status.id) for status in client.batches()}
    batches["killed"].retry(**LONGER)
    http.post(f"batches/{batches['moved'].id}/retry", json={"text": "whole"}).raise_for_status()
    for key in ("killed", "moved"):
        seen[key] = [[each.content, each.body["model"]] for each in batches[key].results()]
    return seen


def finish_the_service(url):
    known = json.loads(Path("http_client.json").read_text())
    with batchmill.Client(url) as client:
        seen = {"before": stored_batches(client, url)}
        with (
            closing(Rig(url, known.get("names"))) as rig,
            running_api(url) as base_url,
            httpx.Client(base_url=base_url, headers=ADA) as http,
        ):
            add_replicas(rig)
            seen["http"] = finish_over_http(http, client, known)
            seen["after"] = stored_batches(client, url)
            seen["usage"] = client.usage(by=["owner", "model"])
            if "uploads" in known:
                seen["again"] = ask_again(http, client, known["uploads"])
        seen["speeds"] = on_store(url, lambda store: activity.read(store, {"m": "m"})).speeds
        seen["same key"] = client.submit(numbered(5), model=known.get("model"), key="queued").id
        (table,) = [status.id for status in client.batches() if status.key == "table"]
        CliRunner().invoke(app, ["results", table, "--redis", url, "-o", "table.csv"])
        seen["table"] = Path("table.csv").read_text("utf-8-sig").splitlines()
    return json.loads(msgspec.json.encode(seen))


@contextmanager
def opened(sample):
    """Unpacks a sample into a new working folder, and gives the URL of its service's Redis."""
    with in_new_folder():
        with tarfile.open(sample / "sample.tar.xz") as archive:
            archive.extractall(filter="data")
        # Redis takes a dump for its append-only file, as when a backup is restored.
        Path("queue").mkdir()
        shutil.copy("dump.rdb", "queue/appendonly.aof")
        with private_redis(Path("queue").resolve()) as url:
            yield url


def finish(url):
    """What this release makes of the sample that is open, as JSON values."""
    Path("go").touch()
    run = {"exit": run_command().exit_code, "results": json_lines(Path("out.jsonl").read_text())}
    return {"run": run, **finish_the_service(url)}


def common_part(one, other):
    """What two runs agree on. That leaves out the ids and times of what they made themselves."""
    if isinstance(one, dict):
        return {key: common_part(one[key], other[key]) for key in one}
    if isinstance(one, list):
        return [common_part(*pair) for pair in zip(one, other, strict=True)]
    return one if one == other else ANY


def main(out, redis_server):
    out.mkdir(parents=True, exist_ok=True)
    with (
        in_new_folder(),
        mock.patch(f"{private_redis.__module__}.find_redis_server", lambda: redis_server),
    ):
        write_sample()
        with tarfile.open(out / "sample.tar.xz", "w:xz") as archive:
            archive.add(".")
    runs = []
    for _ in range(2):
        time.sleep(leases.LEASE_SECONDS + 1)
        with opened(out) as url:
            runs.append(finish(url))
    with lzma.open(out / "expected.json.xz", "wt") as file:
        json.dump(common_part(*runs), file)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
