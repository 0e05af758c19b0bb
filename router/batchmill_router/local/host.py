"""The launcher's child process: it runs a private Ray with the Serve application on it.

Its config comes on standard input, and any further line or its end means stop. Its status goes to
standard output; everything else that is printed goes to standard error, which is the log.
"""

import asyncio
import os
import pkgutil
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import psutil
import structlog

from batchmill.config import configure_logging
from batchmill.protocol import BatchmillError, QueueUnavailable, ServiceError
from batchmill.store import Connection, QueueRefused, fleet, is_outage
from batchmill_router.local.gpus import (
    VISIBLE_VARIABLE,
    environment_without,
    gpus_to_leave_out,
    read_driver,
)
from batchmill_router.local.launcher import STOP_SECONDS, HostConfig, HostStatus
from batchmill_router.local.processes import end_session, is_alive
from batchmill_router.local.starting import START_SECONDS
from batchmill_router.ray_internals import WORKER_HOOK, allow_slow_start, init_ray

APPLICATION = "batchmill"
OBJECT_STORE_BYTES = 256 << 20  # only parcels pass through it
MAX_FAILED_RELOADS = 3
CORE_OF_RAY = ("gcs_server", "raylet")

log = structlog.get_logger()


def always_loaded(spec: HostConfig) -> list[str]:
    """The models without which the service is not ready. The others wait for rows."""
    return [name for name, m in spec.config.models.items() if m.replicas.min or not spec.scales]


def hide_busy_gpus(spec: HostConfig, report: Callable[[HostStatus], None]) -> None:
    """Ray would put a replica on each, and vLLM would refuse it."""
    visible = os.environ.get(VISIBLE_VARIABLE)
    try:
        gpus = read_driver(visible).gpus
    except ServiceError as error:  # Ray has the last word on whether there are GPUs
        log.warning("gpus_not_read", cause=str(error))
        return
    if busy := gpus_to_leave_out(gpus, spec.config.models, scales=spec.scales):
        os.environ.update(environment_without(busy, gpus, visible))
        report(HostStatus(busy_gpus=list(map(str, busy))))


def start(spec: HostConfig, report: Callable[[HostStatus], None]) -> None:
    import ray
    from ray import serve

    from batchmill_router.api import serve_options
    from batchmill_router.application import DeployTarget, build
    from batchmill_router.autoscale import limits_on_machine, vllm_is_cpu_build

    loads_any = not all(model.endpoint for model in spec.config.models.values())
    on_cpu = spec.gpus is None and (vllm_is_cpu_build() or not loads_any)
    if spec.gpus is None and not on_cpu:
        hide_busy_gpus(spec, report)
    allow_slow_start(START_SECONDS)
    init_ray(
        spec.scratch,
        num_cpus=0,  # nothing asks for one, and Ray would start an idle worker for each
        num_gpus=spec.gpus,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        # Replicas get the real home back, with its model cache, tokens and credentials.
        runtime_env={"env_vars": {"HOME": spec.home}, "worker_process_setup_hook": WORKER_HOOK},
    )
    gpus = None if on_cpu else int(ray.cluster_resources().get("GPU", 0))
    limits = limits_on_machine(spec.config.models, gpus, scales=spec.scales)
    serve.start(**serve_options(spec.config))
    if loaded := ", ".join(always_loaded(spec)):
        where = "the CPU" if on_cpu else "the GPUs"
        report(HostStatus(f"loading {loaded} on {where}" if loads_any else f"reaching {loaded}"))
    application = build(spec.config, limits, DeployTarget(), pkgutil.resolve_name(spec.replica))
    # Serve's own wait would fail if a row killed one replica while another was still loading.
    route = "/" if spec.config.http else None
    target = serve.RunTarget(application, name=APPLICATION, route_prefix=route)
    serve.run_many([target], wait_for_applications_running=False)


def wait_until_each_has_run(spec: HostConfig) -> None:
    from ray import serve

    from batchmill_router.application import deployment_names

    loaded = always_loaded(spec)
    asleep = {name for model, name in deployment_names(spec.config).items() if model not in loaded}
    have_run: set[str] = set()
    while len(have_run) < len(spec.config.models) + 1 + bool(spec.config.http):  # + router, API
        time.sleep(0.2)
        for name, status in serve.status().applications[APPLICATION].deployments.items():
            if (
                name in asleep
                or status.replica_states.get("RUNNING")
                or status.status_trigger == "HEALTH_CHECK_FAILED"
            ):
                have_run.add(name)
            elif status.replica_states.get("STARTING"):
                continue  # once one of these runs, Serve starts again any that have failed
            elif name not in have_run and status.status == "DEPLOY_FAILED":
                failures = [r.failure for r in asyncio.run(own_replicas(spec)) if r.failure]
                died = "a process died while the model loaded, perhaps for lack of memory"
                raise ServiceError(failures[0] if failures else died)


async def own_replicas(spec: HostConfig) -> list[fleet.ReplicaInfo]:
    from batchmill_workers.service_id import service_id

    connection = Connection(spec.redis)
    try:
        return [r for r in (await fleet.read(connection)).replicas if r.service == service_id()]
    finally:
        await connection.close()


def watch_ray(stopping: threading.Event, report: Callable[[HostStatus], None]) -> None:
    """Ray takes a minute to notice that its core is gone, and while it starts, far longer."""
    core: set[psutil.Process] = set()
    while not stopping.wait(1):
        with suppress(psutil.Error):
            core |= {p for p in psutil.Process().children() if p.name() in CORE_OF_RAY}
        if not all(map(is_alive, core)):
            report(HostStatus(failure="Ray has failed: its GCS or its raylet has stopped"))
            return


def watch(spec: HostConfig, stopping: threading.Event) -> None:
    """Raise when Redis refuses or a model no longer loads; Serve would try on."""
    # By model and replica, since it was last ready. Reports can run out before slow loads fail.
    failures: dict[str, dict[str, str]] = {model: {} for model in always_loaded(spec)}
    while not stopping.wait(2):
        try:
            replicas = asyncio.run(own_replicas(spec))
        except QueueUnavailable as error:
            if is_outage(error):
                continue
            raise
        for model, failed in failures.items():
            own = [replica for replica in replicas if replica.model == model]
            for replica in own:
                # One that was taken for killed can come back.
                failed[replica.id] = replica.failure if replica.state == "failed" else ""
            causes = [cause for cause in failed.values() if cause]
            if any(replica.state == "ready" for replica in own):
                failed.clear()
            elif len(causes) >= MAX_FAILED_RELOADS:
                raise ServiceError(causes[-1])


def stop_when_told(spec: HostConfig, ready: threading.Event, stopping: threading.Event) -> None:
    sys.stdin.buffer.readline()
    stopping.set()
    try:
        if ready.is_set():  # before that, it would wait for models to finish loading
            from ray import serve

            draining = threading.Thread(target=serve.delete, args=[APPLICATION], daemon=True)
            draining.start()
            draining.join(STOP_SECONDS / 2)
    finally:
        # The launcher does this too, unless it was killed. Ray may end us once its raylet is gone.
        shutil.rmtree(spec.scratch, ignore_errors=True)
        end_session(os.getpid())
        os._exit(0)


def failure_from(error: BaseException) -> HostStatus:
    if isinstance(error, BatchmillError):
        refused = isinstance(error, QueueRefused)
        return HostStatus(failure=str(error), at_fault="queue" if refused else "model")
    cause = str(error).strip().partition("\n")[0]  # the repr of Ray's errors has only their names
    return HostStatus(failure=f"Ray has failed: {type(error).__name__}: {cause}")


def main() -> None:
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    configure_logging()

    def report(status: HostStatus) -> None:
        with suppress(BrokenPipeError):
            reports.write(msgspec.json.encode(status) + b"\n")

    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=HostConfig)
    ready, stopping = threading.Event(), threading.Event()
    stopper = threading.Thread(target=stop_when_told, args=[spec, ready, stopping])
    stopper.start()
    threading.Thread(target=watch_ray, args=[stopping, report], daemon=True).start()
    try:
        start(spec, report)
        wait_until_each_has_run(spec)
        ready.set()
        report(HostStatus(ready=True))
        watch(spec, stopping)
    except BaseException as error:  # Ray turns SIGTERM into SystemExit
        log.exception("service_failed")
        report(failure_from(error))
    stopper.join()


if __name__ == "__main__":
    main()
