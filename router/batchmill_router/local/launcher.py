"""Starts Ray and the Serve application in a child process, and stops them again.

The child holds Ray, so that Ray's environment, signal handlers and chatter stay out of the
caller, which may be a notebook.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, Self

import msgspec
import structlog
from msgspec import Struct

from batchmill.config import REDIS_VARIABLE, ModelConfig, ServiceConfig
from batchmill.protocol import ServiceError
from batchmill_router.local.loopback import private_ray_environment
from batchmill_router.local.private_redis import short_temp_dir
from batchmill_router.local.processes import end_session
from batchmill_router.local.starting import PATIENT_RAY_ENVIRONMENT, announcing_start
from batchmill_workers.engines import endpoint
from batchmill_workers.profile import locate_for

STOP_SECONDS = 30
RESTARTS_IN_A_ROW = 3
# Without this, Serve gives up for good on a model whose first three loads fail.
RETRY_LOADS_FOREVER = {"RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1000000"}


class HostConfig(Struct, frozen=True):
    """What the child is to run. It goes by pipe, as the Redis URL can hold a password."""

    config: ServiceConfig
    redis: str
    scratch: str
    home: str
    replica: str  # the import path of the class
    gpus: int | None
    scales: bool


class HostStatus(Struct, frozen=True):
    """What the child says back."""

    doing: str = ""
    busy_gpus: list[str] = []  # those that it leaves out
    ready: bool = False
    failure: str = ""
    at_fault: Literal["ray", "model", "queue"] = "ray"


def asks_to_scale(models: Mapping[str, ModelConfig]) -> bool:
    return any(m.replicas.min == 0 or m.replicas.idle_seconds is not None for m in models.values())


class HostProcess:
    """One life of the child process, with a scratch folder of its own."""

    def __init__(self, spec: HostConfig, log: Path) -> None:
        self._scratch = tempfile.mkdtemp(prefix="bm-", dir=short_temp_dir())
        own = {REDIS_VARIABLE: spec.redis} | (RETRY_LOADS_FOREVER if spec.scales else {})
        private = private_ray_environment(Path(self._scratch))
        with log.open("ab") as stderr:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "batchmill_router.local.host"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                env=PATIENT_RAY_ENVIRONMENT | os.environ | private | own,
                start_new_session=True,
            )
        self._tell(msgspec.json.encode(msgspec.structs.replace(spec, scratch=self._scratch)))

    def reports(self) -> Iterator[HostStatus]:
        assert self._child.stdout
        with self._child.stdout as lines:
            yield from (msgspec.json.decode(line, type=HostStatus) for line in lines)

    def ask_to_stop(self) -> None:
        self._tell(b"stop")
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(STOP_SECONDS)

    def end(self) -> None:
        end_session(self._child.pid)
        self._child.wait()
        assert self._child.stdin
        self._child.stdin.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _tell(self, line: bytes) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # the end of its reports shows a child that has gone
            self._child.stdin.write(line + b"\n")


class LocalRay:
    """A context manager that returns at once; the model loads in the background.

    The service is started again if its Ray is lost. With `may_scale`, replicas follow the backlog
    if the config asks for that; otherwise all start at once. `replica` and `gpus` let tests swap
    in a class with another engine, and logical GPUs.
    """

    def __init__(
        self,
        config: ServiceConfig,
        redis: str,
        folder: Path,
        *,
        may_scale: bool = False,
        replica: str = "batchmill_workers.replica:ModelReplica",
        gpus: int | None = None,
    ) -> None:
        for model in config.models.values():  # a wrong name should not cost the start of Ray
            locate_for(model)
        self.log = folder / "service.log"
        self._latest = HostStatus()
        scales = may_scale and asks_to_scale(config.models)
        self._spec = HostConfig(config, redis, "", str(Path.home()), replica, gpus, scales)
        self._settled = threading.Event()
        self._changing = threading.Lock()
        self._stopping = False

    def __enter__(self) -> Self:
        for model in self._spec.config.models.values():
            for cause in endpoint.check_servers(model) if model.endpoint else ():
                structlog.get_logger().warning("server_away", cause=cause)
        self._latest, self._stopping = HostStatus("starting Ray"), False
        self._settled.clear()
        self._host = HostProcess(self._spec, self.log)
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changing:
            self._stopping = True
        try:
            self._host.ask_to_stop()
        finally:  # a second Ctrl-C skips the wait, not this
            self._host.end()
        self._supervisor.join(STOP_SECONDS)

    def check(self) -> None:
        if self._latest.failure:
            raise ServiceError(self._latest.failure)

    def doing(self) -> str:
        """What the start is busy with, or nothing once it is over. Raises if it has failed."""
        self.check()
        return self._latest.doing

    def wait_until_ready(self, timeout: float | None = None) -> bool:
        settled = self._settled.wait(timeout)
        self.check()
        return settled

    def _supervise(self) -> None:
        restarts_left = RESTARTS_IN_A_ROW
        end = HostStatus(failure="the service stopped unexpectedly")
        try:
            while True:
                was_ready, reported = self._follow_host()
                end = reported or end
                restarts_left = RESTARTS_IN_A_ROW if was_ready else restarts_left
                # A model that fails at its first start would fail again.
                hopeless = ("queue",) if self._settled.is_set() else ("queue", "model")
                with self._changing:
                    if self._stopping or not restarts_left or end.at_fault in hopeless:
                        return
                    restarts_left -= 1
                    self._latest = HostStatus("starting Ray again")
                    self._host.end()
                    self._host = HostProcess(self._spec, self.log)
        finally:
            self._latest = HostStatus(failure=f"{end.failure} (log: {self.log})")
            self._settled.set()

    def _follow_host(self) -> tuple[bool, HostStatus | None]:
        """Once the child has ended: whether it had been ready, and the failure if it gave one."""
        was_ready = False
        with ExitStack() as starting:
            starting.enter_context(announcing_start(self._spec.redis, self._spec.config))
            for report in self._host.reports():
                if report.failure:
                    return was_ready, report
                if report.busy_gpus:
                    structlog.get_logger().warning("busy_gpus_left_out", gpus=report.busy_gpus)
                    continue
                self._latest = report
                if report.ready:
                    was_ready = True
                    starting.close()
                    self._settled.set()
        return was_ready, None
