"""The launcher's child process: it runs a private Ray with the Serve application on it.

Orders come on standard input, and any further line or its end means stop. Reports go out on
standard output; everything else that is printed goes to standard error, which is the log.
"""

import asyncio
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec
import structlog

from batchmill.errors import BatchmillError, QueueUnavailable, ServiceError
from batchmill.logs import configure_logging
from batchmill.store import fleet
from batchmill.store.connection import Connection
from batchmill_router.launcher import STOP_SECONDS, Orders, Report
from batchmill_router.placement import place, vllm_is_cpu_build
from batchmill_router.processes import end_session

OBJECT_STORE_BYTES = 256 << 20  # only parcels pass through it
MOST_FAILED_RELOADS = 3

log = structlog.get_logger()


def start(orders: Orders, report: Callable[[Report], None]) -> None:
    import ray
    from ray import serve

    from batchmill_router.application import build

    ray.init(
        address="local",
        num_cpus=0,  # nothing asks for one, and Ray would start an idle worker for each
        num_gpus=orders.gpus,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        # Replicas get the real home back, with its model cache, tokens and credentials.
        runtime_env={"env_vars": {"HOME": orders.home}},
        _temp_dir=orders.scratch,
    )
    on_cpu = orders.gpus is None and vllm_is_cpu_build()
    gpus = None if on_cpu else int(ray.cluster_resources().get("GPU", 0))
    placements = place(orders.config.models, gpus)
    serve.start(proxy_location="Disabled")
    report(Report(f"loading {', '.join(placements)} on {'the CPU' if on_cpu else 'the GPUs'}"))
    application = build(orders.config, orders.redis, placements, orders.engine)
    try:
        serve.run(application, name="batchmill", route_prefix=None)
    except RuntimeError as error:
        failed = [r.failure for r in asyncio.run(own_replicas(orders)) if r.failure]
        died = "a process died while the model loaded, perhaps for lack of memory"
        raise ServiceError(failed[0] if failed else died) from error


async def own_replicas(orders: Orders) -> list[fleet.Replica]:
    from batchmill_workers.replica import service_id

    connection = Connection(orders.redis)
    try:
        return [r for r in (await fleet.look(connection)).replicas if r.service == service_id()]
    finally:
        await connection.close()


def watch(orders: Orders, stopping: threading.Event) -> None:
    """Raise when Ray has gone or a model no longer loads; Serve alone would try for ever."""
    import ray

    while not stopping.wait(2):
        if not any(node["Alive"] for node in ray.nodes()):
            raise ServiceError("Ray has stopped")
        with suppress(QueueUnavailable):
            replicas = asyncio.run(own_replicas(orders))
            for model in orders.config.models:
                own = [replica for replica in replicas if replica.model == model]
                failures = [replica.failure for replica in own if replica.failure]
                if len(failures) >= MOST_FAILED_RELOADS and all(r.state != "ready" for r in own):
                    raise ServiceError(failures[0])


def stop_when_told(orders: Orders, ready: threading.Event, stopping: threading.Event) -> None:
    sys.stdin.buffer.readline()
    stopping.set()
    try:
        if ready.is_set():  # before that, no replica has rows to hand back
            from ray import serve

            draining = threading.Thread(target=serve.delete, args=["batchmill"], daemon=True)
            draining.start()
            draining.join(STOP_SECONDS / 2)
    finally:
        end_session(os.getpid())
        shutil.rmtree(orders.scratch, ignore_errors=True)
        os._exit(0)


def main() -> None:
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    configure_logging()

    def report(news: Report) -> None:
        with suppress(BrokenPipeError):
            reports.write(msgspec.json.encode(news) + b"\n")

    orders = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    ready, stopping = threading.Event(), threading.Event()
    stopper = threading.Thread(target=stop_when_told, args=[orders, ready, stopping])
    stopper.start()
    try:
        start(orders, report)
        ready.set()
        report(Report(ready=True))
        watch(orders, stopping)
    except BaseException as error:  # Ray turns SIGTERM into SystemExit
        log.exception("service_failed")
        known = isinstance(error, BatchmillError)
        report(Report(failure=str(error) if known else f"the service failed: {error!r}"))
    stopper.join()


if __name__ == "__main__":
    main()
