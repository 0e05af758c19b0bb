"""A start that may take long, as on a busy machine: Ray waits for it, and `status` tells of it."""

import asyncio
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchmill.config import ServiceConfig
from batchmill.protocol import QueueUnavailable
from batchmill.store import Connection, ServiceInfo, fleet

START_SECONDS = 3600
HEARTBEAT_SECONDS = 2

# What any Ray needs on a busy machine. The chart sets these too.
BUSY_MACHINE_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # at Ray's 15, a worker gets a thirtieth of any command's CPU time
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "600",
}
# Ray's deadlines find the lost nodes of a cluster. Here the launcher watches Ray's processes.
PATIENT_RAY_ENVIRONMENT = {
    **BUSY_MACHINE_ENVIRONMENT,
    **dict.fromkeys(
        (
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S",
            "RAY_WORKER_PROCESS_SETUP_HOOK_LOAD_TIMEOUT",
            "RAY_gcs_server_port_wait_time_s",
            "RAY_raylet_start_wait_time_s",
            "RAY_worker_register_timeout_seconds",
        ),
        str(START_SECONDS),
    ),
    "RAY_agent_register_timeout_ms": str(START_SECONDS * 1000),
    "RAY_gcs_rpc_server_connect_timeout_s": "60",
    "RAY_health_check_timeout_ms": "60000",
    "RAY_raylet_client_num_connect_attempts": "60",  # a second apart
}


@contextmanager
def announcing_start(redis: str, config: ServiceConfig) -> Iterator[None]:
    """Stand in among the queue's services until the router can speak for itself."""
    service = ServiceInfo(
        f"start-{secrets.token_hex(6)}",
        config.names,
        obstacle="the service is starting",
        settings=config.settings_digests,
    )
    told, over = threading.Event(), threading.Event()

    async def announce() -> None:
        connection, last = Connection(redis, reconnect_seconds=0), False
        while not last:
            last = over.is_set()
            with suppress(QueueUnavailable):
                await fleet.heartbeat(connection, service, 0 if last else fleet.ALIVE_SECONDS)
            told.set()
            over.wait(HEARTBEAT_SECONDS)  # nothing else runs on this loop
        await connection.close()

    thread = threading.Thread(target=asyncio.run, args=[announce()], daemon=True)
    thread.start()
    try:
        told.wait(fleet.ALIVE_SECONDS)
        yield
    finally:
        over.set()
        thread.join(fleet.ALIVE_SECONDS)
