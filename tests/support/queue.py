"""Rows, waiting, and a service without Ray."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from batchmill import Client
from batchmill.client.loop_thread import LoopThread
from batchmill.config.model import ModelConfig
from batchmill.config.service import ServiceConfig
from batchmill.store import fleet, leases
from batchmill.store.connection import Connection
from batchmill.store.fleet.owners import adopt_limits
from batchmill.store.storage import choose_storage
from batchmill_router.dispatch.dispatcher import Dispatcher
from batchmill_workers.profile import identity_in
from batchmill_workers.replica.worker import Worker
from tests.support import simulated

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
BATCHMILL = str(Path(sys.executable).with_name("batchmill"))
# What may outlive every batch. The keys of claims and idle seats expire by themselves.
LASTING = {
    *("format", "turn", "services", "replicas", "served"),
    *("storage", "storages", "days", "ledger", "claim", "idle", "limits"),
}


def leftover_keys(raw):
    return [key for key in raw.scan_iter() if key.split(":")[1] not in LASTING]


def row(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def numbered(count, **fields):
    return [row(f"row {n}", custom_id=f"r{n}", **fields) for n in range(count)]


def write_rows(path, rows):
    lines = (r if isinstance(r, str) else json.dumps(r) for r in rows)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def use_storage(client, url):
    client._thread.run(choose_storage(client._transport.connection, url))


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def command(*arguments, **options):
    return subprocess.run(
        [BATCHMILL, *map(str, arguments)], capture_output=True, text=True, timeout=500, **options
    )


def until(condition, seconds=60):
    """Return the first true value of `condition`. The limit only keeps a failure from hanging."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.02)
    return value


class Rig:
    """The real dispatcher and replica code on one thread, with calls in place of Serve."""

    running: ClassVar = set()

    def __init__(self, url, names=None, id="service", retention=None, models=None):
        """`models` has the config of any model that is not the usual one."""
        self.models = models or {}
        self.thread = LoopThread()
        self.connection = Connection(url)
        self.service = fleet.ServiceInfo(id, names or {"m": "m", "alias": "m"})
        self.workers, self.engines = {}, {}
        self.retention = retention
        self.tasks = []
        self.thread.run(self._start())
        Rig.running.add(self)

    def add_replica(self, model="m", replaced=False, weights="", **engine):
        """With `replaced`, another takes its place whenever it stops, as under Serve."""
        id = self.thread.run(self._add_replica(model, engine, weights))
        if replaced:
            self.thread.run(self._spawn(self._replace(id, model, engine)))
        return id

    def claim(self, replica, capacity):
        """Take parcels as a replica that then does nothing."""
        return self.thread.run(leases.claim(self.connection, ["m"], replica, capacity)).parcels

    def stop_replica(self, id):
        self.thread.run(self._stop_replica(id))

    def close(self):
        if self not in Rig.running:
            return
        Rig.running.discard(self)
        self.thread.run(self._close())
        self.thread.close()

    async def _start(self):
        await fleet.heartbeat(self.connection, self.service)
        parts = (self.connection, self.service, self._send, self._identify, lambda: self.retention)
        self.dispatcher = Dispatcher(*parts)
        await self._spawn(self.dispatcher.run())

    async def _spawn(self, work):
        self.tasks.append(asyncio.create_task(work))

    async def _replace(self, id, model, engine):
        while True:
            if not self.workers[id].working:
                id = await self._add_replica(model, engine)
            await asyncio.sleep(0.01)

    async def _send(self, replica, parcels):
        return self.workers[replica.id].accept(parcels)

    def _config(self, model, arguments):
        names = [name for name, its in self.service.names.items() if its == model != name]
        usual = self.models.get(model) or ModelConfig(MODEL, aliases=names)
        stall = arguments.get("stall_seconds", 1)
        return replace(usual, engine=usual.engine | arguments, stall_seconds=stall)

    def _identify(self, name):
        model = self.service.names[name]
        return identity_in(ServiceConfig({model: self._config(model, {})}), name)

    async def _add_replica(self, model, arguments, weights=""):
        id = f"{self.service.id}-replica-{len(self.workers)}"
        config = self._config(model, arguments)
        responder = await simulated.responder(model, config)
        self.engines[id] = responder.engine
        me = fleet.ReplicaInfo(id, self.service.id, model, "loading", weights=weights)
        self.workers[id] = Worker(self.connection, responder, me, config)
        return id

    async def _stop_replica(self, id):
        await self.workers[id].stop()

    async def _close(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)
        for id in self.workers:
            await self._stop_replica(id)
        await self.connection.close()


CHATS = [
    row("What is the capital of France?"),
    row("Write a short poem about a mill."),
    row("Translate 'good morning' into Spanish. ¿Sí? 文"),
    row("Summarise this. " + "The river turns the wheel, and the wheel grinds the grain. " * 30),
    {
        "messages": [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": "My dog is called Biscuit."},
            {"role": "assistant", "content": "That is a fine name."},
            {"role": "user", "content": "What is my dog called?"},
        ]
    },
]


class RigService:
    """Stands in for `LocalRay`, and notes the folder of each start."""

    def __init__(self, starts, config, url, folder, may_scale):
        self.starts, self.config, self.url, self.folder = starts, config, url, folder
        self.log = folder / "service.log"

    def __enter__(self):
        self.starts.append(self.folder)
        self.rig = Rig(self.url, self.config.names, models=self.config.models)
        for name, model in self.config.models.items():
            self.rig.add_replica(name, replaced=True, **model.engine)
        return self

    def __exit__(self, *exception):
        self.rig.close()

    def doing(self):
        return ""


def reused(lines):
    return [line["batchmill"].get("reused", False) for line in lines]


def as_computed(lines):
    """Without the marks that tell a rerun's output from the first's."""
    return [
        x | {"batchmill": {n: v for n, v in x["batchmill"].items() if n != "reused"}} for x in lines
    ]


def passage(name, blocks=4):
    return f"{name} ".ljust(16, ".") * 4 * blocks


def tool(name):
    return {"type": "function", "function": {"name": "f", "description": passage(name)}}


GOOD = json.dumps(row("hi"))

ENVELOPE = {"custom_id": "e", "method": "POST", "url": "/v1/chat/completions", "body": row("hi")}


def outcomes(batch):
    return [(r.custom_id, r.content or r.error.message) for r in batch.results()]


def limit(url, **owners):
    """Set the owners' weights and quotas, as a starting service does."""
    with Client(url) as client:
        client._thread.run(adopt_limits(client._transport.connection, owners, alone=True))


def saying(path, text=""):
    """A request whose answer is what the test writes to `path`, up to a full stop."""
    path.write_text(text)
    return row(f"say {path}")


def add_text(path, text):
    with path.open("a") as file:
        file.write(text)
