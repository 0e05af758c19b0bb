"""One unruly owner beside a plain one, on a real Redis and Ray Serve with no `owners` block.

    python -m tests.chaos.soak --seconds 600 --seed 1

The simulated engine stands in for vLLM. The unruly owner does everything in `Unruly` at once, again
and again, with pauses that the seed chooses.
"""

import argparse
import json
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import httpx
import openai
import psutil

import batchmill
from batchmill.config import HttpConfig, ModelConfig, ServiceConfig
from batchmill.protocol import CHAT_URL
from batchmill_router.local.launcher import LocalRay
from batchmill_router.local.private_redis import private_redis
from tests.support.http import ADA, KEYS, batch_when, line, status_from, unread, upload
from tests.support.processes import free_port
from tests.support.queue import MODEL, numbered, row, until
from tests.support.simulated import REPLICA

SEATS, ROW_SECONDS = 32, 0.4
LOOPS = "{% for a in n %}{% for b in n %}{% for c in n %}{% endfor %}{% endfor %}{% endfor %}x"
MB = 1 << 20


def patient_sdk(base_url, key):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, http_client=http)


class Unruly:
    """Ada. Each `misuse_` method returns what it met."""

    def __init__(self, stack, base_url, operator, folder, seed):
        self.base_url, self.operator, self.folder = base_url, operator, folder
        self.api = stack.enter_context(patient_sdk(base_url, "ada-secret"))
        self.client = stack.enter_context(batchmill.Client(base_url, api_key="ada-secret"))
        self.http = stack.enter_context(httpx.Client(base_url=base_url, headers=ADA, timeout=600))
        self.random, self.stop = random.Random(seed), threading.Event()
        self.large = upload(self.api, self.random.randbytes(30 * MB)).id
        self.small = upload(self.api, [line("a")]).id
        keys = [row("x", metadata={f"{n}-{key}": 1 for key in range(10)}) for n in range(2000)]
        self.wide, self.paused = self.client.submit(keys), self.client.submit(numbered(1000))
        self.wide.cancel()
        operator.batch(self.paused.id).pause()

    def misuse_priority(self, random):
        return self.bulk.set_priority(random.randint(1, 1_000_000)).state

    def misuse_a_pause(self, random):
        self.paused.resume()

    def misuse_columns(self, random):
        return self.http.get(f"batches/{self.wide.id}/content?format=parquet").status_code

    def misuse_downloads(self, random):
        with ExitStack() as stack:
            path = f"files/{self.large}/content"
            opened = [stack.enter_context(unread(self.base_url, path)) for _ in range(40)]
            statuses = set(map(status_from, opened))
            self.stop.wait(random.choice([5, 10, 70]))
        return max(statuses)

    def misuse_metadata(self, random):
        ids = [self.create(self.small, metadata={"a": "x" * 1_000_000}).id for _ in range(20)]
        self.http.get("batches?limit=100")
        for id in ids:
            self.http.delete(f"batches/{id}")

    def misuse_a_retry(self, random):
        (batch := self.client.submit(numbered(64))).cancel()
        try:
            batch.retry(overrides={"user": "x" * 900_000})
        finally:
            batch.delete()

    def misuse_a_loop(self, random):
        with self.table(b"n\n" + b"1" * 9999 + b"\n", LOOPS):
            self.stop.wait(random.uniform(1, 5))

    def misuse_a_template(self, random):
        with self.table(b"n\n33000\n", '{{ "\N{GRINNING FACE}" * 33000000 }}{{ n }}') as batch:
            return batch_when(self.api, batch, lambda now: now.status != "validating").status

    def misuse_checks(self, random):
        text = " ".join(map(str, range(500_000)))
        url = self.base_url.replace("/v1", "/tokenize")
        return self.http.post(url, json={"prompt": text}).status_code

    def misuse_streams(self, random):
        body = row(f"hold {self.folder}/never", stream=True)
        with ExitStack() as stack:
            for _ in range(1024):
                stack.enter_context(unread(self.base_url, "chat/completions", body=body))
            self.stop.wait(random.uniform(10, 20))
        self.stop.wait(random.uniform(10, 20))

    def misuse_an_upload(self, random):
        uploads = self.api.uploads
        started = uploads.create(bytes=1, filename="a", mime_type="", purpose="batch").id
        done = uploads.complete(started, part_ids=[uploads.parts.create(started, data=b"a").id])
        try:
            uploads.complete(started, part_ids=["part_unknown"], md5="0" * 32)
        finally:
            self.api.files.delete(done.file.id)

    def create(self, file, **options):
        usual = {"endpoint": CHAT_URL, "completion_window": "1h"}
        return self.api.batches.create(input_file_id=file, **usual, **options)

    @contextmanager
    def table(self, content, prompt):
        file = upload(self.api, content, "in.csv").id
        batch = self.create(file, extra_body={"prompt": prompt})
        try:
            yield batch
        finally:
            self.http.delete(f"batches/{batch.id}")
            self.api.files.delete(file)

    def repeat(self, name, seed):
        own, met = random.Random(seed), Counter()
        while not (met and self.stop.wait(own.uniform(0.5, 4))):
            try:
                met[str(getattr(self, name)(own))] += 1
            except (batchmill.BatchmillError, openai.APIStatusError) as error:
                met[str(getattr(error, "status_code", type(error).__name__))] += 1
        return dict(met)


def megabytes():
    """Resident, of the API and of Serve's proxy in front of it."""
    found = Counter()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for name, title in {"api": "batchmill:api", "proxy": "ray::ProxyActor"}.items():
                if title in " ".join(process.cmdline()[:1]):
                    found[name] += process.memory_info().rss // MB
    return found


def ask_until(stop, api):
    seconds = []
    while not stop.wait(0.5):
        started, said = time.monotonic(), f"question {len(seconds)}"
        answer = api.chat.completions.create(model="m", **row(said), timeout=120)
        assert answer.choices[0].message.content == said
        seconds.append(time.monotonic() - started)
    return sorted(seconds)


def contend(unruly, plain, plain_api, seconds):
    rows = int(SEATS / ROW_SECONDS * (seconds + 120))
    unruly.bulk = unruly.client.submit(numbered(rows), priority=1_000_000)
    his, start = plain.submit(numbered(rows)), megabytes()

    def done():
        usage = unruly.operator.usage(by="owner")
        return Counter({entry.owner: entry.succeeded for entry in usage})

    until(lambda: his.status().succeeded)
    before, began, peak = done(), time.monotonic(), start
    names = sorted(name for name in vars(Unruly) if name.startswith("misuse_"))
    with ThreadPoolExecutor(len(names) + 1) as threads:
        try:
            misuses = {n: threads.submit(unruly.repeat, n, unruly.random.random()) for n in names}
            asking = threads.submit(ask_until, unruly.stop, plain_api)
            while time.monotonic() < began + seconds:
                time.sleep(0.5)
                peak = peak | megabytes()
            finished = done() - before
        finally:
            unruly.stop.set()
        waits, met = asking.result(), {n[7:]: each.result() for n, each in misuses.items()}
    finished["bob"] -= len(waits)
    for batch in (his, unruly.bulk):
        batch.cancel()
    with suppress(AssertionError, TimeoutError):
        until(lambda: megabytes()["api"] <= 1.2 * start["api"], 45)
    return {
        "plain_share_of_rows": round(finished["bob"] / finished.total(), 3),
        "rows": dict(finished),
        "direct_answers": len(waits),
        "direct_seconds": {"median": round(waits[len(waits) // 2], 2), "most": round(waits[-1], 2)},
        "megabytes": {"start": dict(start), "peak": dict(peak), "end": dict(megabytes())},
        "met": met,
    }


def soak(folder, seconds, seed):
    model = ModelConfig(
        MODEL, {"max_num_seqs": SEATS, "additional_config": {"seconds": ROW_SECONDS}}
    )
    config = ServiceConfig({"m": model}, http=HttpConfig(port=free_port()))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, BATCHMILL_API_KEYS=KEYS))
        url, base_url = stack.enter_context(private_redis(folder)), config.http.url
        stack.enter_context(LocalRay(config, url, folder, replica=REPLICA)).wait_until_ready()
        operator = stack.enter_context(batchmill.Client(url))
        plain = stack.enter_context(batchmill.Client(base_url, api_key="bob-secret"))
        plain_api = stack.enter_context(patient_sdk(base_url, "bob-secret"))
        unruly = Unruly(stack, base_url, operator, folder, seed)
        return contend(unruly, plain, plain_api, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bm-") as scratch:
        print(json.dumps(soak(Path(scratch), arguments.seconds, arguments.seed), indent=2))
